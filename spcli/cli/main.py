"""The `spcli` command. To start quickly, it imports only the command that was asked for."""

import gc
import importlib
import os
import signal
import sys
from typing import Annotated

import typer

from spcli import __version__
from spcli.cli import output
from spcli.errors import SpcliError, spelling_options

# Each is the function of that name, in the module of that name.
COMMANDS = {
    "info": "Show what a cloud or a results file holds.",
    "voxelize": "Turn clouds into voxels, or thin them.",
    "describe": "Check a config and show its layers, or list the presets.",
    "run": "Run a network on clouds or tensors.",
    "diff": "Say where and why a network's run differs from another.",
    "compare": "Compare two saved results, dumps or labelled clouds.",
    "check": "Test that this device's bits survive what must not change them.",
    "exec": "Run a spconv or TorchSparse script on spcli, or judge its layers.",
    "convert": "Write a cloud in another format.",
    "merge": "Write several clouds or sweeps as one.",
    "view": "Show a cloud or results, or draw a picture of them.",
    "weights": "List or convert a checkpoint.",
    "bench": "Time voxelizing and each layer.",
    "doctor": "Show what is built and present, and test each device.",
}


def _application(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in [word for word in arguments[:1] if word in COMMANDS] or COMMANDS:
        # Options after the script of `exec` are the script's.
        parsing = {"allow_interspersed_args": name != "exec"}
        register = app.command(name, short_help=COMMANDS[name], context_settings=parsing)
        if arguments[:1] in (["--help"], ["-h"], ["--version"]):
            register(lambda: None)  # These end before any command runs.
        else:
            from spcli.cli.options import as_command

            register(
                as_command(getattr(importlib.import_module(f"spcli.cli.commands.{name}"), name))
            )
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"spcli {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Voxelize point clouds and run sparse convolution networks on them.

    \b
    Examples:
      spcli run street sample:street -o labelled.laz
      spcli diff second sample:street --against dense
      spcli info scan.laz

    Exit codes: 0 success, 1 a difference was found, 2 bad input, bad usage or an unavailable
    device, 3 some files of a batch failed.
    """


def main() -> None:
    # NumPy's idle threads would spin for a tenth of a second, beside the core's.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    gc.set_threshold(50_000)  # Imports make many objects, and next to no garbage.
    # Unwinding, rather than dying at once, removes a half-written file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with output.reporting_warnings(), spelling_options(output.as_flag):
            try:
                _application(sys.argv[1:])(prog_name="spcli")
            finally:
                sys.stdout.flush()
    except SpcliError as error:
        output.print_error(error)
    except MemoryError:
        output.print_error(SpcliError("there is not enough memory"))
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            output.print_error(SpcliError(f"{error.filename or 'output'}: {error.strerror}"))
        # Python flushes once more as it ends, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(2)
