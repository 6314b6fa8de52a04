import sys
from typing import Any

from spcli import __version__
from spcli.cli import output
from spcli.cli.options import Json, Threads
from spcli.errors import SpcliError

_PACKAGES = ("numpy", "torch", "laspy", "lazrs", "safetensors", "open3d", "spconv")


def doctor(*, threads: Threads = None, as_json: Json = False) -> int:
    """Show what is built and present, and run a real kernel on each device.

    Exits with 1 if a device gives wrong values, or other bits than the rest.

    \b
    Examples:
      spcli doctor
      spcli doctor --json > report.json
    """
    from spcli import _core
    from spcli.backends.cpu import INSTRUCTION_SETS
    from spcli.backends.devices import open_device
    from spcli.machine import processor_name

    default = open_device("cpu", threads)
    devices = [_try(name, threads) for name in (*(f"cpu:{s}" for s in INSTRUCTION_SETS), "cuda")]
    ran = [device for device in devices if device["status"] != "unavailable"]
    for device in ran:
        if device["status"] == "ok" and device["bits"] != ran[-1]["bits"]:
            device.update(status="wrong", detail=f"other bits than {ran[-1]['name']}")
    report: dict[str, Any] = {
        "version": __version__,
        "python": sys.version.split()[0],
        "compiler": _core.compiler,
        "processor": processor_name(),
        "default_device": default.name,
        "threads": default.threads,
        "packages": {name: _version(name) for name in _PACKAGES},
        "devices": devices,
        "ok": all(device["status"] == "ok" for device in ran),
    }
    (output.print_json if as_json else _print)(report)
    return 0 if report["ok"] else 1


def _try(name: str, threads: int | None) -> dict[str, Any]:
    from spcli.backends.devices import open_device
    from spcli.selftest import probe

    try:
        device = open_device(name, threads)
    except SpcliError as error:
        return {"name": name, "status": "unavailable", "detail": error.message.partition(": ")[2]}
    result = probe(device)
    return {
        "name": name,
        "status": "ok" if result.correct else "wrong",
        "detail": f"a convolution is within {result.max_error:.1e} of float64",
        "bits": result.bits,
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
    output.say(f"Processor: {report['processor']}")
    output.say(f"Default: {report['default_device']}, {report['threads']} threads\n")
    rows = [(d["name"], d["status"], d.get("bits"), d["detail"]) for d in report["devices"]]
    styles = {"ok": "green", "wrong": "bold red"}
    output.print_table(("device", "status", "bits", "detail"), rows, styles=styles)
    output.say()
    packages = [(name, version or "not installed") for name, version in report["packages"].items()]
    output.print_table(("package", "version"), packages)
