import sys
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from spcli import __version__
from spcli.cli import output
from spcli.cli.options import Json, Threads
from spcli.errors import SpcliError

_PACKAGES = ("numpy", "torch", "laspy", "lazrs", "safetensors", "open3d", "spconv")
_REFERENCE = "cpu:portable"


Full = Annotated[
    bool, Option("--full", help="Run every layer type and awkward size against the CPU.")
]
Required = Annotated[
    list[str] | None,
    Option("--require", metavar="DEVICE", help="Exit with 2 if it is absent. Repeatable."),
]


def doctor(
    *, full: Full = False, required: Required = None, threads: Threads = None, as_json: Json = False
) -> int:
    """Show what is built and present, and run a real kernel on each device.

    Exits with 1 if a device gives wrong values, or other bits than the rest.

    \b
    Examples:
      spcli doctor
      spcli doctor --full --require cuda
      spcli doctor --json > report.json
    """
    from spcli import _core
    from spcli.backends import cpu, cuda
    from spcli.backends.devices import full_name, gpu_devices, open_device
    from spcli.machine import processor_name

    default = open_device("cpu", threads)
    needed = [full_name(name) for name in required or ()]
    names = [*(f"cpu:{name}" for name in cpu.INSTRUCTION_SETS), *(gpu_devices() or ["cuda:0"])]
    devices = [_test_device(name, threads, full) for name in dict.fromkeys([*names, *needed])]
    ran = [device for device in devices if device["status"] != "unavailable"]
    plain = next(device for device in ran if device["name"] == _REFERENCE)
    for device in ran:
        if device["status"] == "ok" and device["bits"] != plain["bits"]:
            device.update(status="wrong", detail=f"other bits than {_REFERENCE}")
    absent = [device for device in devices if device["name"] in needed and device not in ran]
    report: dict[str, Any] = {
        "version": __version__,
        "python": sys.version.split()[0],
        "compiler": _core.compiler,
        "cuda_toolkit": cuda.toolkit(),
        "processor": processor_name(),
        "default_device": default.name,
        "threads": default.threads,
        "packages": {name: _version(name) for name in _PACKAGES},
        "devices": devices,
        "ok": not absent and all(device["status"] == "ok" for device in ran),
    }
    (output.print_json if as_json else _print)(report)
    if absent:
        name, detail, hint = (absent[0][key] for key in ("name", "detail", "hint"))
        raise SpcliError(f"{name} is required, but {detail}", hint)
    return 0 if report["ok"] else 1


def _test_device(name: str, threads: int | None, full: bool) -> dict[str, Any]:
    from spcli.backends.compiled import UnavailableDeviceError
    from spcli.backends.devices import open_device
    from spcli.data.precision import DEVICE_PRECISIONS
    from spcli.doctor.device_table import run_table
    from spcli.doctor.selftest import probe

    try:
        device = open_device(name, threads)
    except UnavailableDeviceError as error:
        return {"name": name, "status": "unavailable", "detail": error.cause, "hint": error.hint}
    model = f"{device.model}: " if hasattr(device, "model") else ""
    try:
        result = probe(device)
        precisions = getattr(device, "precisions", DEVICE_PRECISIONS)
        cases = run_table(device, open_device(_REFERENCE, 1), precisions) if full else []
    except SpcliError as error:
        return {"name": name, "status": "wrong", "detail": model + error.message}
    wrong = [case for case in cases if case.verdict == "wrong"]
    detail = f"a convolution is within {result.max_error:.1e} of float64"
    return {
        "name": name,
        "status": "ok" if result.correct and not wrong else "wrong",
        "detail": model + (f"{len(wrong)} of {len(cases)} cases are wrong" if wrong else detail),
        "bits": result.bits,
        "cases": [asdict(case) for case in cases],
    }


def _version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _print(report: dict[str, Any]) -> None:
    output.say(
        f"spcli {report['version']}, Python {report['python']}, built by {report['compiler']}"
    )
    output.say(f"CUDA core: {report['cuda_toolkit'] or 'not built'}")
    output.say(f"Processor: {report['processor']}")
    output.say(f"Default: {report['default_device']}, {report['threads']} threads", "")
    rows = [(d["name"], d["status"], d.get("bits"), d["detail"]) for d in report["devices"]]
    styles = {"ok": "green", "wrong": "bold red"}
    output.print_table(("device", "status", "bits", "detail"), rows, styles=styles)
    for hint in (d["hint"] for d in report["devices"] if d["name"] == "cuda:0" and d.get("hint")):
        output.say("", f"For CUDA: {hint}")
    if tried := [device for device in report["devices"] if device.get("cases")]:
        output.say("", f"Against {_REFERENCE} on one thread:", "")
        _print_cases(tried)
    output.say()
    packages = [(name, version or "not installed") for name, version in report["packages"].items()]
    output.print_table(("package", "version"), packages)


def _print_cases(devices: list[dict[str, Any]]) -> None:
    def cell(device: dict[str, Any], name: str) -> str:
        cases = [case for case in device["cases"] if case["case"] == name]
        for verdict in ("wrong", "rounding"):
            if precisions := [case["precision"] for case in cases if case["verdict"] == verdict]:
                rest = "" if verdict == "wrong" else "fp32 and int8 identical; "
                return f"{rest}{verdict} in {', '.join(precisions)}"
        return "identical"

    names = dict.fromkeys(case["case"] for case in devices[0]["cases"])
    rows = [(name, *(cell(device, name) for device in devices)) for name in names]
    output.print_table(("case", *(device["name"] for device in devices)), rows)
