from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.cli import output
from spcli.cli.options import Json, Threads
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.doctor.devices import DeviceReport, DoctorReport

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

    Exits with 1 if a device gives wrong values, or other bits than the other devices.

    \b
    Examples:
      spcli doctor
      spcli doctor --full --require cuda
      spcli doctor --json > report.json
    """
    from spcli.doctor.devices import examine_machine

    report, absent = examine_machine(threads, full, required or ())
    if as_json:
        output.print_json(report)
    else:
        _print(report)
    for device in absent:
        raise SpcliError(f"{device['name']} is required, but {device['detail']}", device["hint"])
    return 0 if report["ok"] else 1


def _print(report: "DoctorReport") -> None:
    from spcli.doctor.devices import REFERENCE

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
        output.say("", f"Against {REFERENCE} on one thread:", "")
        _print_cases(tried)
    output.say()
    packages = [(name, version or "not installed") for name, version in report["packages"].items()]
    output.print_table(("package", "version"), packages)


def _print_cases(devices: list["DeviceReport"]) -> None:
    def cell(device: "DeviceReport", name: str) -> str:
        cases = [case for case in device["cases"] if case["case"] == name]
        for verdict in ("wrong", "rounding"):
            if precisions := [case["precision"] for case in cases if case["verdict"] == verdict]:
                rest = "" if verdict == "wrong" else "fp32 and int8 identical; "
                return f"{rest}{verdict} in {', '.join(precisions)}"
        return "identical"

    names = dict.fromkeys(case["case"] for case in devices[0]["cases"])
    rows = [(name, *(cell(device, name) for device in devices)) for name in names]
    output.print_table(("case", *(device["name"] for device in devices)), rows)
