from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spcli.cli import output
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.compat.shadow.script import ShadowRun

Script = Annotated[
    list[str],
    Argument(metavar="SCRIPT.py [ARGS...]", help="The script, and then its own arguments."),
]
IsModule = Annotated[bool, Option("-m", help="Run a module instead, as `python -m MODULE` does.")]
TorchSparse = Annotated[
    str | None,
    Option(
        metavar="1.4|2.1",
        help="The TorchSparse that the script expects. 1.4 also stands for 2.0.  [default: 2.1]",
    ),
]
Device = Annotated[
    str | None,
    Option("--device", metavar="cpu", help="Keep on the CPU whatever the script puts on CUDA."),
]
Shadow = Annotated[
    bool, Option("--shadow", help="Run on the installed library, and judge each sparse layer.")
]
ReportFile = Annotated[
    Path | None,
    Option("--report", metavar="FILE.json", help="With --shadow, also write the verdicts here."),
]


def exec(
    script: Script,
    *,
    is_module: IsModule = False,
    device: Device = None,
    torchsparse: TorchSparse = None,
    shadow: Shadow = False,
    report_file: ReportFile = None,
) -> int:
    """Run a script that was written for spconv, TorchSparse or MinkowskiEngine, unchanged.

    It behaves as under `python`, but computes on spcli, and none of those libraries needs to be
    installed. With --shadow it runs on the installed library instead, while spcli computes each
    sparse layer again from the same input. The exit code is then 1 if a layer differs.

    \b
    Examples:
      spcli exec train.py --epochs 10
      spcli exec --device cpu demo.py
      spcli exec --torchsparse 1.4 -m tools.test
      spcli exec --shadow --report layers.json infer.py scan.bin
    """
    from spcli.compat.importing import become_script

    if shadow and torchsparse:
        raise SpcliError("--shadow uses the installed TorchSparse", "Leave out --torchsparse.")
    if report_file and not shadow:
        raise SpcliError("--report holds the verdicts of --shadow", "Add --shadow.")
    if not shadow:
        become_script(script, is_module, torchsparse, device)

    from spcli.compat.shadow.script import shadow_script

    return _report(script[0], shadow_script(script, is_module, device, report_file), report_file)


def _report(script: str, run: "ShadowRun", report_file: Path | None) -> int:
    if not run.has_verdict:
        hint = "\n".join(run.report.notes) or (
            "--shadow needs spconv 2, TorchSparse or MinkowskiEngine installed, and a call such as "
            "layer(x). Without --shadow, spcli stands in for them."
        )
        output.print_error(SpcliError(f"{script}: no sparse layer was judged", hint))
        return run.exit_code or 2

    from spcli.cli import verdicts

    run.report.require_values()
    report, against = run.report, " and ".join(run.libraries)
    output.say("", "A: spcli on cpu, fp32, from each layer's own input", f"B: {against}", "")
    verdicts.print_tensors(report, with_drift=False)
    verdicts.print_conclusion(report)
    if report_file is not None:
        # The keys of `diff --json`.
        ours = {"config": None, "threads": 1, "device": "cpu", "precision": "fp32"}
        theirs = {"against": against, "default_against": False}
        file = {"path": script, "status": "ok", "output": None, "wall_seconds": run.seconds}
        rest = {"weights": {"path": None, "seed": None}, "script_exit_code": run.exit_code}
        _write_json(
            {**ours, **theirs, **file, **rest, "warnings": [], **report.as_dict()}, report_file
        )
    return verdicts.exit_code(report) or run.exit_code


def _write_json(report: dict[str, object], path: Path) -> None:
    import msgspec

    from spcli.io.files import atomic_write

    with atomic_write(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(report), indent=2) + b"\n")
