from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from spcli.cli import output
from spcli.errors import SpcliError

Script = Annotated[
    list[str],
    Argument(metavar="SCRIPT.py [ARGS...]", help="All that follows the script is the script's."),
]
IsModule = Annotated[bool, Option("-m", help="Run a module instead, as `python -m MODULE` does.")]
TorchSparse = Annotated[
    str | None,
    Option(
        metavar="1.4|2.1",
        help="The TorchSparse that the script expects. 1.4 also stands for 2.0.  [default: 2.1]",
    ),
]
Shadow = Annotated[
    bool, Option("--shadow", help="Run it on the real library, and judge each sparse layer.")
]
ReportFile = Annotated[
    Path | None,
    Option("--report", metavar="FILE.json", help="With --shadow, also write the verdicts here."),
]


def exec(
    script: Script,
    *,
    is_module: IsModule = False,
    torchsparse: TorchSparse = None,
    shadow: Shadow = False,
    report_file: ReportFile = None,
) -> int:
    """Run a script that was written for spconv or TorchSparse on spcli, unchanged.

    It behaves as under `python`, and neither library needs to be installed. With --shadow it runs
    on the installed library instead, while spcli computes each sparse layer again from the same
    input. The exit code is then 1 if a layer differs.

    \b
    Examples:
      spcli exec train.py --epochs 10
      spcli exec --torchsparse 1.4 -m tools.test
      spcli exec --shadow --report layers.json infer.py scan.bin
    """
    from spcli.compat.importing import TORCHSPARSE_VERSIONS
    from spcli.compat.launch import become_script

    if torchsparse not in (None, *TORCHSPARSE_VERSIONS):
        raise SpcliError(
            f"--torchsparse {torchsparse} is not supported",
            "Pass 2.1, or 1.4, which also stands for 2.0.",
        )
    if shadow and torchsparse:
        raise SpcliError("--shadow uses the installed TorchSparse", "Leave out --torchsparse.")
    if report_file and not shadow:
        raise SpcliError("--report holds the verdicts of --shadow", "Add --shadow.")
    if not is_module and script[0] != "-" and not Path(script[0]).exists():
        raise SpcliError(f"{script[0]}: there is no such script")
    arguments = ["-m" if is_module else "--", *script]
    if not shadow:
        become_script(arguments, torchsparse or TORCHSPARSE_VERSIONS[0])
    return _shadow(arguments, report_file)


def _shadow(arguments: list[str], report_file: Path | None) -> int:
    import tempfile

    from spcli.compat.launch import run_shadowed
    from spcli.compat.shadow.journal import read_journal
    from spcli.io.files import guard_writes, note_inputs

    name = arguments[1]
    named = [word.rpartition("=")[2] for word in arguments[1:]]
    note_inputs(map(Path, [name, *named]))
    guard_writes([report_file])
    with tempfile.TemporaryDirectory(prefix="spcli-shadow-") as journal:
        script_code = run_shadowed(arguments, Path(journal))
        comparison, libraries = read_journal(Path(journal))
    if not any(finding.sites_a or finding.sites_b for finding in comparison.findings):
        hint = "\n".join(comparison.notes) or (
            "--shadow needs spconv 2 or TorchSparse installed, and a call such as layer(x). "
            "Without --shadow, spcli stands in for them."
        )
        output.print_error(SpcliError(f"{name}: no sparse layer was judged", hint))
        return script_code or 2

    from spcli.cli import verdicts

    report = _heading(name, libraries, script_code) | verdicts.comparison_report(comparison)
    output.say(
        "", "A: spcli on cpu, fp32, from each layer's own input", f"B: {report['against']}", ""
    )
    verdicts.print_tensors(report, with_drift=False)
    verdicts.print_conclusion(report)
    if report_file is not None:
        _write_report(report, report_file)
    return verdicts.exit_code(report) or script_code


def _heading(script: str, libraries: list[str], script_code: int) -> dict[str, Any]:
    """The keys with which `diff --json` describes its two sides."""
    ours = {"config": None, "threads": 1, "device": "cpu", "precision": "fp32"}
    theirs = {"against": " and ".join(libraries), "default_against": False}
    run = {"path": script, "status": "ok", "script_exit_code": script_code, "warnings": []}
    return {**ours, "weights": {"path": None, "seed": None}, **theirs, **run}


def _write_report(report: dict[str, Any], path: Path) -> None:
    import msgspec

    from spcli.io.files import atomic_write

    with atomic_write(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(report), indent=2) + b"\n")
