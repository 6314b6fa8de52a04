"""The `spcli` command. Commands import their machinery when called, so that --help is quick."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from spcli import __version__
from spcli.cli import (
    bench,
    check,
    compare,
    convert,
    describe,
    diff,
    doctor,
    info,
    output,
    run,
    view,
    voxelize,
    weights,
)
from spcli.cli.options import as_command
from spcli.errors import SpcliError

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for command in (
    info.info,
    voxelize.voxelize,
    describe.describe,
    run.run,
    diff.diff,
    compare.compare,
    check.check,
    convert.convert,
    view.view,
    weights.weights,
    bench.bench,
    doctor.doctor,
):
    app.command()(as_command(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"spcli {__version__}")
        raise typer.Exit


@app.callback()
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
        with output.reporting_warnings():
            try:
                app(prog_name="spcli")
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
