"""How a command ends: exit codes, errors as JSON, closed pipes and signals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.jobs import start, terrain, wait_until, write_sweeps
from support.networks import write_config

from spcli.cli import output
from spcli.cli.options import Json


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["info", "missing.ply"], "missing.ply"),
        (["run", "street"], "INPUT"),
        (["run", "street", "sample:street", "--seed", "one"], "--seed"),
        (["describe", "--nonsense"], "--nonsense"),
        (["nonsense"], "nonsense"),
    ],
)
def test_an_error_is_one_json_object(cli, arguments, says):
    done = cli(*arguments, "--json", code=2)
    assert says in done.json["error"]
    assert says in done.err
    assert cli(*arguments, code=2).out == ""


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize("error", [ZeroDivisionError, EOFError, AssertionError, Panic])
def test_a_bug_is_no_difference(cli, monkeypatch, error):
    def describe(as_json: Json = False):
        output.print_json({"done": "half"})
        raise error

    monkeypatch.setattr("spcli.cli.commands.describe.describe", describe)
    done = cli("describe", "--json", code=2)
    assert "Traceback" in done.err
    assert done.json["done"] == "half"
    assert "bug" in done.json["error"]


def test_an_output_that_is_a_symlink_loop(cli):
    write_sweeps(2, points=50)
    for name in ("loop.ply", "loop"):
        Path(name).symlink_to(name)
    says = ["loop", "symbolic links"]
    cli.refuses("convert", "in/drive0/000.bin", "loop.ply", says=says)
    cli.refuses("voxelize", "in/drive0/000.bin", "--size", 1, "-o", "loop.ply", says=says)
    cli.refuses("voxelize", "in", "--size", 1, "-o", "loop", says=says)
    cli.refuses("voxelize", "loop", "--size", 1, says=says)


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_is_no_difference(stream, options):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    arguments = ["describe", "minkunet" if stream == "stdout" else "missing", *options]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writing_end}
    done = subprocess.run([sys.executable, "-u", "-m", "spcli", *arguments], **streams)
    os.close(writing_end)
    assert (done.returncode, done.stderr or b"") == (2, b"")


HEARS_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"

# Another library's native call, which lets other threads run but never looks at signals.
DEAF_CALL = """
import hashlib, os, pathlib
def stall(descriptor):
    pathlib.Path("started").touch()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
os.fsync = stall
"""

# It says when the network starts.
LONG_LAYER = """
import pathlib
from spcli.engine.executor import Program
run = Program.run
def announced(*arguments, **options):
    pathlib.Path("started").touch()
    return run(*arguments, **options)
Program.run = announced
"""


def assert_stops(process, number):
    try:
        wait_until(Path("started").exists)
        time.sleep(1)
        process.send_signal(number)
        errors = process.communicate(timeout=15)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    assert not [*Path().rglob(".*"), *Path().rglob("*.npz")]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_another_librarys_call(number):
    terrain(0, 50).tofile("in.bin")
    with start("convert", "in.bin", "out.ply", prelude=HEARS_CTRL_C + DEAF_CALL) as process:
        assert_stops(process, number)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "inputs"),
    [
        (signal.SIGINT, ["in/drive0/000.bin", "-o", "out.npz"]),
        (signal.SIGTERM, ["in", "-o", "out"]),
    ],
)
def test_a_signal_ends_the_cores_calls_on_every_thread(number, inputs):
    write_sweeps(2, points=30_000)
    wide = [{"op": "subm_conv", "out": 128, "kernel": 5} for _ in range(12)]
    config = write_config(wide, voxelize={"size": 0.1})
    job = "run", config, *inputs, "--threads", 1, "--device", "cpu:portable"
    with start(*job, prelude=HEARS_CTRL_C + LONG_LAYER) as process:
        assert_stops(process, number)


def test_a_short_run_loads_only_what_it_needs():
    slow = {"torch", "laspy", "pyarrow", "filelock", "spcli.detection", "spcli.jobs.tiling"}
    prelude = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    with start("run", "street", "sample:street", "-o", "out.label", prelude=prelude) as process:
        loaded = set(process.communicate()[1].split())
    assert (process.returncode, "numpy" in loaded, loaded & slow) == (0, True, set())


def test_arrow_uses_the_system_allocator(monkeypatch):
    """In a new process, since Arrow chooses its allocator only once."""
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    Path("a.csv").write_text("x,y,z\n1,2,3\n")
    code = """
import atexit, sys
atexit.register(lambda: print(sys.modules["pyarrow"].default_memory_pool().backend_name))
from spcli.cli.main import main
main()
"""
    done = subprocess.run([sys.executable, "-c", code, "info", "a.csv"], capture_output=True)
    assert done.stdout.split()[-1] == b"system"
