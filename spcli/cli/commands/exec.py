from typing import Annotated

from typer import Argument, Option

from spcli.errors import SpcliError

Script = Annotated[
    list[str],
    Argument(metavar="SCRIPT.py [ARGS...]", help="All that follows the script is the script's."),
]
IsModule = Annotated[bool, Option("-m", help="Run a module instead, as `python -m MODULE` does.")]
TorchSparse = Annotated[
    str | None,
    Option(
        metavar="VERSION",
        help="The TorchSparse that the script expects: 2.1, or 1.4, which also stands for 2.0."
        "  [default: 2.1]",
    ),
]


def exec(script: Script, *, is_module: IsModule = False, torchsparse: TorchSparse = None) -> int:
    """Run a script that was written for spconv or TorchSparse on spcli, unchanged.

    It behaves as under `python`, and neither library needs to be installed.

    \b
    Examples:
      spcli exec train.py --epochs 10
      spcli exec --torchsparse 1.4 -m tools.test
    """
    from spcli.compat.launch import become_script

    if torchsparse not in (None, "1.4", "2.0", "2.1"):
        raise SpcliError(
            f"--torchsparse {torchsparse} is not supported",
            "Pass 2.1, or 1.4, which also stands for 2.0.",
        )
    arguments = ["-m" if is_module else "--", *script]
    become_script(arguments, "1.4" if torchsparse in ("1.4", "2.0") else "2.1")
