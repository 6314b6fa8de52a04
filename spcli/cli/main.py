"""The `spcli` command. To start quickly, it imports only the command that was asked for."""

import atexit
import gc
import importlib
import itertools
import os
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from spcli import __version__
from spcli.cli import output
from spcli.cli.progress import displaying_progress
from spcli.cli.signals import stopping_on_signals
from spcli.errors import SpcliError, spelling_options
from spcli.io.files import guarding_inputs
from spcli.io.pipes import piping
from spcli.machine import shorten_idle_spinning

_FAILED, _INTERRUPTED = 2, 130
_UsageError: Any = typer.BadParameter.__base__  # Typer exports only this subclass of it.

# Each is the function of that name, in the module of that name.
COMMANDS = {
    "info": "Show what a cloud or a results file holds.",
    "voxelize": "Turn clouds into voxels, or thin them.",
    "describe": "Check a config and show its layers, or list the presets.",
    "run": "Run a network on clouds or tensors.",
    "train": "Train or tune a network on labelled clouds.",
    "evaluate": "Score predicted classes or boxes against the truth.",
    "diff": "Say where and why a network's run differs from another.",
    "compare": "Compare two saved results, dumps or labelled clouds.",
    "check": "Test that this device's bits survive what must not change them.",
    "exec": "Run another library's script on spcli, or judge its layers.",
    "convert": "Write a cloud in another format.",
    "merge": "Write several clouds or sweeps as one.",
    "view": "Show a cloud or results, or draw a picture of them.",
    "weights": "List or convert a checkpoint.",
    "quantize": "Calibrate a network for int8, and show each layer's error.",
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

    Exit codes: 0 success, 1 a difference, a missed score or a failed self-test, 2 bad input,
    bad usage or any other error, 3 some files of a batch failed.
    """


def main() -> None:
    shorten_idle_spinning()
    # Arrow's default allocator keeps hundreds of MB of freed memory, enough to exceed --max-memory.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    gc.set_threshold(100_000)  # Imports make many objects, and next to no garbage.
    atexit.register(gc.freeze)  # Else Python searches them all for cycles, several times over.
    try:
        with stopping_on_signals(), spelling_options(output.as_flag), piping():
            code = _run_and_report(sys.argv[1:])
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except OSError as error:  # Standard output or standard error cannot be written to.
        code = _FAILED
        if not isinstance(error, BrokenPipeError):
            with suppress(OSError):
                print(f"error: output: {error.strerror}", file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):  # Python flushes them once more as it ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def _run_and_report(arguments: list[str]) -> int:
    """The exit code. It is 1 only if the command returns that, for a verdict that failed."""
    code, failure = _FAILED, None
    with output.reporting_warnings(), displaying_progress(), guarding_inputs():
        try:
            code = _application(arguments)(arguments, "spcli", standalone_mode=False) or 0
        except SystemExit as stop:
            if stop.code != 1:
                raise
            raise BrokenPipeError from None  # This is how typer meets a closed pipe.
        except (KeyboardInterrupt, BrokenPipeError):
            raise
        except BaseException as error:  # A panic in a Rust library is no Exception.
            failure = _print_failure(error)
    wants_json = "--json" in itertools.takewhile(lambda word: word != "--", arguments)
    output.flush_json(failure if wants_json else None)
    sys.stdout.flush()
    return code


def _print_failure(error: BaseException) -> str:
    """Print it to standard error, and return its message."""
    if isinstance(error, _UsageError):
        error.show()
        return str(error.format_message())
    if isinstance(error, SpcliError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = "there is not enough memory"
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename or 'output'}: {error.strerror}"
    else:
        import traceback

        traceback.print_exception(error)
        message = f"spcli failed unexpectedly with {error!r}\nThis is a bug. Please report it."
    output.print_labelled("error", message)
    return message
