"""Many files: the manifest, resuming, and jobs that are cut short."""

import json
import os
import pty
import signal
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.jobs import manifest, outputs, redone, start, terrain, unet, wait_until, write_sweeps

import spcli
from spcli.jobs import compute

JOB = ("run", "net.yaml", "in", "--seed", 0, "-o", "out")


@pytest.fixture(autouse=True)
def _a_small_job(_in_an_empty_folder):
    unet(range=[-20, -20, -5, 20, 20, 5])
    write_sweeps(4, points=1000)


def test_a_batch_has_the_bytes_of_single_runs_and_a_true_manifest(cli):
    done = cli(*JOB)
    assert "4 ok" in done.out
    assert "4 of 4" in done.err
    assert "in/drive1/003.bin: ok" in done.err
    entries = manifest("out")
    assert sorted(entries) == sorted(outputs("out"))
    for name, entry in entries.items():
        cli("run", "net.yaml", entry["path"], "--seed", 0, "-o", "one.npz")
        assert Path("one.npz").read_bytes() == outputs("out")[name]
        assert entry["input_sha256"] == sha256(Path(entry["path"]).read_bytes()).hexdigest()
        assert entry["output_sha256"] == sha256(outputs("out")[name]).hexdigest()
        assert (entry["status"], entry["points"]) == ("ok", 1000)
        assert entry["voxels"] == len(spcli.read_results("one.npz").tensors["input"])


@pytest.mark.slow
def test_a_file_for_each_process_and_one_too_large_for_that(cli, monkeypatch):
    write_sweeps(13)
    terrain(0, 9000).tofile("in/drive0/002.bin")
    cli("run", "net.yaml", "in", "--seed", 0, "-o", "calm", "--threads", 1)
    monkeypatch.setattr("spcli.jobs.workers._LARGEST_SHARED_FILE", 200_000)
    compute_tile = compute.compute_tile

    def watched(recipe, *arguments):
        with Path("threads").open("a") as log:
            print(recipe.model.device.threads, file=log)
        return compute_tile(recipe, *arguments)

    monkeypatch.setattr(compute, "compute_tile", watched)
    cli(*JOB, "--threads", 3)
    assert Path("threads").read_text().split() == ["3", *["1"] * 11, "3"]
    assert outputs("out") == outputs("calm")


def test_a_warning_for_every_file_is_counted(cli):
    write_sweeps(9)
    done = cli(*JOB, "--keep-classes", 9, "--json")
    assert len(done.json["warnings"]) == 9
    assert done.err.count("warning:") == 4
    assert "and 6 more" in done.err


def test_what_a_format_cannot_hold_is_reported_once(cli):
    files = cli(*JOB, "--format", "npy", "--json").json["files"]
    assert cli(*JOB, "--format", "npy", "--force").out.count(files[0]["losses"][0]) == 1


def test_bad_empty_and_mostly_dropped_files(cli):
    Path("in/bad.bin").write_bytes(bytes(10))
    (terrain(0) + 100).tofile("in/far.bin")
    (terrain(0) + np.float32([18, 0, 0, 0])).tofile("in/half.bin")
    assert "in/bad.bin" in cli(*JOB, code=3).err
    statuses = {name: entry["status"] for name, entry in manifest("out").items()}
    assert [statuses[f"{name}.npz"] for name in ("bad", "far", "half")] == ["failed", "empty", "ok"]
    assert redone(cli, *JOB, code=3) == ["bad"]
    assert redone(cli, *JOB, "--min-kept", 0.9, code=3) == ["bad", "far", "half"]
    assert "--min-kept 0.9" in manifest("out")["half.npz"]["error"]
    cli.refuses("run", "net.yaml", "in/half.bin", "--min-kept", 0.9, "-o", "x.npz", says=["kept"])


@pytest.mark.parametrize(
    "change",
    [
        ["--force"],
        ["--seed", 1],
        ["--precision", "bf16"],
        ["--tap", "mid"],
        ["--set", "voxelize.size=0.4"],
        ["--field", "intensity=1"],
        ["--crop", "-9,-9,-9,9,9,9"],
        ["--mosaic"],
        ["--keep-classes", "none"],
    ],
)
@pytest.mark.slow
def test_other_settings_redo_everything(cli, change):
    cli(*JOB)
    assert redone(cli, *JOB, "--threads", 1, "--device", "cpu:portable", "--tile", 9) == []
    assert len(redone(cli, *JOB, *change)) == 4


def test_other_weights_or_another_version_redo_everything(cli, monkeypatch):
    for seed in (1, 2):
        spcli.Model.load("net.yaml", seed=seed).save_weights("w.npz")
        assert len(redone(cli, *JOB, "-w", "w.npz")) == 4
    assert redone(cli, *JOB, "-w", "w.npz") == []
    monkeypatch.setattr("spcli.jobs.loop.__version__", "99")
    assert len(redone(cli, *JOB, "-w", "w.npz")) == 4


def test_an_edited_calibration_redoes_its_scan(cli):
    """KITTI's labels, and a crop to the camera's view, depend on it."""
    Path("in/calib").mkdir()
    (calibration := Path("in/calib/003.txt")).write_text("P2: 700 0 620 0 0 700 180 0 0 0 1 0")
    job = "run", "net.yaml", "in/drive1", "--seed", 0, "-o", "out"
    cli(*job)
    calibration.write_text("P2: 720 0 620 0 0 720 180 0 0 0 1 0")
    files = cli(*job, "--json").json["files"]
    assert [file["path"] for file in files if not file.get("skipped")] == ["in/drive1/003.bin"]


def test_only_what_changed_is_redone(cli):
    cli(*JOB)
    before, changed = outputs("out"), Path("in/drive0/000.bin")
    status = changed.stat()
    terrain(9).tofile(changed)
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    Path("out/drive0/002.npz").unlink()
    Path("out/drive1/001.npz").write_bytes(before["drive1/001.npz"][::-1])
    assert redone(cli, *JOB) == ["000", "002", "001"]
    assert [name for name in before if outputs("out")[name] != before[name]] == ["drive0/000.npz"]
    lines = Path("out/manifest.jsonl").read_text()
    assert lines.count("\n") == 4
    Path("out/manifest.jsonl").write_text(lines[:-40])
    assert redone(cli, *JOB) == ["003"]
    assert len(manifest("out")) == 4


@pytest.mark.parametrize(
    ("text", "says"),
    [('{"mine": 1}\n', "did not write it"), ('{"format_version": 2, "output": "a"}\n', "Upgrade")],
)
def test_a_foreign_manifest_is_left_alone(cli, text, says):
    Path("out").mkdir()
    Path("out/manifest.jsonl").write_text(text)
    cli.refuses(*JOB, says=["manifest.jsonl", says])
    assert Path("out/manifest.jsonl").read_text() == text


def test_voxelize_resumes_too(cli):
    job = "voxelize", "in", "--size", 1, "--format", "laz", "-o", "out"
    assert len(redone(cli, *job)) == 4
    assert redone(cli, *job) == []
    assert len(redone(cli, *job, "--set", "voxelize.size=2")) == 4


# The third file's writer stops halfway, and says so.
STALLING = """
import itertools, os, pathlib, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
calls, sync = itertools.count(1), os.fsync
def stalling(descriptor):
    if next(calls) == 3:
        pathlib.Path("stalled").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
    sync(descriptor)
os.fsync = stalling
"""


def assert_resumes(cli, *options, most=4):
    cli("run", "net.yaml", "in", "--seed", 0, "-o", "calm", *options)
    calm = outputs("calm")
    visible = {name: data for name, data in outputs("out").items() if "/." not in f"/{name}"}
    assert visible.items() <= calm.items()
    assert 0 < len(redone(cli, *JOB, *options)) <= most
    assert outputs("out") == calm
    assert manifest("out").keys() == calm.keys()


@pytest.mark.parametrize("options", [[], ["--tile", 8, "--format", "laz"]])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_job_that_is_stopped_while_it_writes(cli, number, options):
    write_sweeps(count := 4 if options else 12)
    with start(*JOB, *options, "--threads", 2, prelude=STALLING) as job:
        wait_until(Path("stalled").exists)
        record = Path("out/manifest.jsonl")
        wait_until(lambda: record.exists() and record.read_text().count("\n") >= 2)
        assert "another job" in cli(*JOB, code=2).err
        children = psutil.Process(job.pid).children()
        job.send_signal(number)
        if number != signal.SIGKILL:
            Path("go").touch()
        errors = job.communicate()[1]  # This also waits for every child to close the pipe.
    assert job.returncode in (-number, 128 + number)
    assert "Traceback" not in errors
    assert len(children) == (0 if options else 2)
    if not (children and number == signal.SIGKILL):  # Forked processes may have cleared up.
        assert any(Path("out").rglob("*.partial")) == (number == signal.SIGKILL)
    assert_resumes(cli, *options, most=count - 2)


@pytest.mark.slow
def test_a_job_whose_process_is_killed_ends_and_resumes(cli):
    write_sweeps(12)
    with start(*JOB, "--threads", 2, prelude=STALLING) as job:
        wait_until(Path("stalled").exists)
        psutil.Process(job.pid).children()[0].kill()
        errors = job.communicate()[1]
    assert job.returncode == 2
    assert "a process of the job was killed" in errors
    assert not any(Path("out").rglob(".*"))
    assert_resumes(cli, most=11)


# From the third file on, writes beyond the first kilobyte fail as they do on a full disk.
FULL_DISK = """
import errno, io, itertools
class Small(io.FileIO):
    opened = itertools.count()
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.room = 1e9 if next(self.opened) < 2 else 1000
    def write(self, data):
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)
io.FileIO = Small
"""


@pytest.mark.parametrize("kind", ["npz", "laz", "parquet", "npy"])
@pytest.mark.slow
def test_a_full_disk_ends_the_job(cli, kind):
    write_sweeps(9)
    with start(*JOB, "--format", kind, prelude=FULL_DISK) as job:
        errors = job.communicate()[1]
    assert job.returncode == 2
    assert errors.count("No space left") == 1
    assert not any(Path("out").rglob(".*"))
    assert_resumes(cli, "--format", kind, most=7)


@pytest.mark.slow
def test_a_limit_on_the_size_of_files(cli):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    with start(*JOB, "--format", "laz", prelude=limit) as job:
        assert job.communicate()[1].count("File too large") == 4
    assert (job.returncode, outputs("out")) == (3, {})
    assert_resumes(cli, "--format", "laz")


@pytest.mark.slow
def test_a_terminal_gets_a_bar():
    Path("in/drive0/000.bin").rename("in/[red]x.bin")
    ours, theirs = pty.openpty()
    prelude = f"import os; os.dup2({theirs}, 2); os.environ['TERM'] = 'xterm'"
    shown = b""
    with start(*JOB, "--tile", 9, "--json", prelude=prelude, pass_fds=[theirs]) as job:
        os.close(theirs)
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        assert len(json.loads(job.communicate()[0])["files"]) == 4
    os.close(ours)
    for words in (b"/4", b"tiles of in/[red]x.bin"):
        assert words in shown


@pytest.mark.parametrize(
    "flags", [["--tile", 0], ["--tile", "nan"], ["--min-kept", 50], ["--max-memory", "lots"]]
)
def test_bad_options(cli, flags):
    cli.refuses(*JOB, *flags, says=[flags[0]])
