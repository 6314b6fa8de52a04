"""`-` reads standard input and writes standard output, with the bytes that files would have."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import terrain, write_las


def piped(data, *arguments, code=0):
    command = [sys.executable, "-m", "spcli", *map(str, arguments)]
    done = subprocess.run(command, input=data, capture_output=True)
    assert done.returncode == code, done.stderr
    return done.stdout, done.stderr.decode()


@pytest.fixture(autouse=True)
def _clouds(_in_an_empty_folder):
    write_las("a.laz", terrain(0, 300))
    terrain(0, 300).tofile("a.bin")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "source", "kind"),
    [
        ("run street {} --field intensity=0 -o {}", "a.laz", "laz"),
        ("voxelize {} --size 1 -o {}", "a.bin", "ply"),
        ("convert {} {}", "a.laz", "csv"),
        ("merge {} -o {}", "a.laz", "las"),
    ],
)
def test_a_pipe_gives_the_bytes_of_a_file(cli, command, source, kind):
    cli(*command.format(source, f"out.{kind}").split())
    out, err = piped(Path(source).read_bytes(), *command.format("-", "-").split(), "--format", kind)
    assert out == Path(f"out.{kind}").read_bytes()
    assert "300 points" in err and "spcli-pipe" not in err
    assert not Path("-").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "options", "says"),
    [
        (b"", ["--format", "ply"], "standard input is empty"),
        (b"LASF cut short", ["--format", "ply", "--json"], '"error"'),
        (b"1 2 3\n4 5 6\n7 8 9\n", [], "--format"),
    ],
)
def test_a_failure_sends_nothing(data, options, says):
    out, err = piped(data, "voxelize", "-", "--size", 1, "-o", "-", *options, code=2)
    assert says in err and out == b""


def test_several_inputs_do_not_go_to_one_pipe(cli):
    job = "voxelize", "a.laz", "a.bin", "--size", 1, "-o", "-", "--format", "ply"
    cli.refuses(*job, says=["standard output takes one input"])
