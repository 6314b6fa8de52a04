"""A job destroys only what it wrote itself, and skips only what is really done."""

import errno
import shutil
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from support.jobs import manifest, outputs, redone, terrain, unet, write_las, write_sweeps

import spcli
from spcli.inputs.reader import CloudReader
from spcli.io.files import StagedFile
from spcli.jobs import compute, whole
from spcli.jobs.manifest import Manifest
from spcli.jobs.tiling import mosaic, tiles

JOB = ("voxelize", "in", "--size", 1, "-o", "out")


@pytest.fixture(autouse=True)
def _two_sweeps(_in_an_empty_folder):
    write_sweeps(2, points=200)


def after(monkeypatch, owner, name, action):
    """Do something once, as a function returns for the first time."""
    function, left = getattr(owner, name), [action]

    def wrapped(*arguments):
        result = function(*arguments)
        while left:
            left.pop()()
        return result

    monkeypatch.setattr(owner, name, wrapped)


def test_a_scan_inside_the_output_folder_is_an_input(cli):
    write_las("r/a.las", terrain(0, 50))
    write_las("r/sub/a.las", terrain(1, 50))
    before = outputs("r")
    job = "voxelize", "r", "--size", 1, "-o", "r/sub", "--format", "las"
    cli.refuses(*job, says=["overwrite an input", "r/sub/a.las"])
    assert outputs("r") == before


@pytest.mark.parametrize("options", [[], ["--force"], ["--tile", 9]])
def test_a_file_in_the_way_is_kept(cli, options):
    Path("out/drive1").mkdir(parents=True)
    Path("out/drive1/001.npz").write_text("theirs")
    assert "kept as out/drive1/001.kept-1.npz" in cli(*JOB, *options).err
    written = outputs("out")
    Path("out/drive1/001.npz").write_text("edited")
    assert "kept as out/drive1/001.kept-2.npz" in cli(*JOB, *options).err
    assert written["drive1/001.kept-1.npz"] == b"theirs"
    assert outputs("out") == written | {"drive1/001.kept-2.npz": b"edited"}


def test_an_edit_while_the_job_runs_is_kept(cli, monkeypatch):
    cli(*JOB)
    after(
        monkeypatch,
        compute,
        "compute_tile",
        lambda: Path("out/drive0/000.npz").write_text("edited"),
    )
    cli(*JOB, "--force", "--max-memory", "4G")
    assert outputs("out")["drive0/000.kept-1.npz"] == b"edited"


def test_its_own_outputs_are_replaced_even_after_a_failure_or_without_a_manifest(cli):
    cli(*JOB)
    Path("out/manifest.jsonl").unlink()
    cli(*JOB)
    Path("in/drive0/000.bin").write_bytes(bytes(10))
    cli(*JOB, code=3)
    terrain(7, 200).tofile("in/drive0/000.bin")
    cli(*JOB, "--set", "voxelize.size=2")
    assert sorted(outputs("out")) == ["drive0/000.npz", "drive1/001.npz"]


@pytest.mark.parametrize("how", ["in place", "by renaming"])
def test_an_input_that_is_replaced_while_it_is_computed(cli, monkeypatch, how):
    scan = Path("in/drive0/000.bin")
    read = sha256(scan.read_bytes()).hexdigest()

    def replace():
        terrain(9, 200).tofile(scan if how == "in place" else "new.bin")
        if how == "by renaming":
            Path("new.bin").replace(scan)

    after(monkeypatch, whole, "_network_input", replace)
    cli(*JOB, "--max-memory", "4G")
    assert manifest("out")["drive0/000.npz"]["input_sha256"] == read
    assert spcli.read_results("out/drive0/000.npz").meta["input"]["sha256"] == read
    assert redone(cli, *JOB) == ["000"]


@pytest.mark.parametrize(
    ("owner", "step", "options"),
    [
        (CloudReader, "read_as_it_is", []),
        (tiles, "store_file", ["--tile", 9]),
        (mosaic, "store_file", ["--mosaic", "--format", "ply"]),
    ],
)
def test_an_input_that_changes_while_it_is_read_fails(cli, monkeypatch, owner, step, options):
    after(monkeypatch, owner, step, lambda: terrain(9, 150).tofile("in/drive0/000.bin"))
    assert "000.bin: it changed while" in cli(*JOB, *options, code=3).err
    assert [Path(name).stem for name in outputs("out")] == ["001"]
    assert "000" in redone(cli, *JOB, *options)


def test_weights_that_are_replaced_after_loading(cli, monkeypatch):
    for seed, name in enumerate(["w.npz", "other.npz"]):
        spcli.Model.load(unet(), seed=seed).save_weights(name)
    job = "run", "net.yaml", "in", "-w", "w.npz", "-o", "out"
    after(monkeypatch, CloudReader, "sources", lambda: Path("other.npz").replace("w.npz"))
    cli(*job)
    assert len(redone(cli, *job)) == 2


def test_a_sidecar_counts_as_part_of_its_scan(cli):
    job = *JOB, "--format", "ply"
    cli(*job)
    np.arange(200, dtype="<u4").tofile("in/drive1/001.label")
    assert redone(cli, *job) == ["001"]


@pytest.mark.parametrize(
    ("inputs", "folder", "kind"),
    [
        ("in", "in", "npz"),
        ("in", "in/out", "ply"),
        ("in", "new/../in/drive0/out", "ply"),
        ("in/**/*", "in/out", "laz"),
        ("in/*/*", "in/drive0", "npz"),
    ],
)
def test_a_job_whose_inputs_cover_its_outputs_resumes(cli, inputs, folder, kind):
    job = "voxelize", inputs, "--size", 1, "-o", folder, "--format", kind
    assert redone(cli, *job) == ["000", "001"]
    assert redone(cli, *job) == []
    edited = next(Path("in").rglob(f"000.{kind}"))
    edited.write_text("edited")
    assert redone(cli, *job) == ["000"]
    assert len(cli(*job, "--json").json["files"]) == 2


def test_a_glob_that_the_shell_expands_resumes(cli):
    for expected in (["000", "001"], []):
        found = sorted(Path("in").iterdir())
        assert redone(cli, "voxelize", *found, "--size", 1, "-o", "in") == expected


def test_labels_beside_their_scans_resume_but_never_replace_the_truth(cli):
    job = "run", unet(), "in", "-o", "in", "--seed", 0, "--format", "label"
    truth = Path("in/drive0/000.label")
    np.zeros(200, "<u4").tofile(truth)
    cli.refuses(*job, says=["overwrite an input"])
    truth.unlink()
    assert len(redone(cli, *job)) == 2
    assert redone(cli, *job) == []


@pytest.mark.parametrize(("owner", "step"), [(StagedFile, "commit"), (Manifest, "_append")])
def test_a_job_that_dies_between_renaming_and_recording(cli, monkeypatch, owner, step):
    def die():
        raise KeyboardInterrupt

    job = "voxelize", "in", "--size", 1, "-o", "in/out", "--max-memory", "4G"
    after(monkeypatch, owner, step, die)
    cli(*job, code=130)
    assert redone(cli, *job) == (["001"] if step == "commit" else ["000", "001"])
    assert sorted(outputs("in/out")) == ["drive0/000.npz", "drive1/001.npz"]


def test_a_bug_in_one_file_does_not_end_the_batch(cli, monkeypatch):
    after(monkeypatch, CloudReader, "read_as_it_is", lambda: 1 / 0)
    assert "000.bin: spcli failed unexpectedly" in cli(*JOB, code=3).err
    assert redone(cli, *JOB) == ["000"]


def test_a_copc_input_gets_a_plain_name(cli):
    write_las("survey/a.copc.laz", terrain(0, 50))
    cli("voxelize", "survey", "--size", 1, "--format", "laz", "-o", "out")
    assert list(outputs("out")) == ["a.laz"]
    cli.refuses("run", unet(), "survey/a.copc.laz", "-o", "b.copc.laz", says=["COPC", "pdal"])


@pytest.mark.parametrize("name", ["out.bag", "out.db3", "out.e57", "out.laz"])
def test_a_folder_is_never_named_like_a_file(cli, name):
    cli.refuses("run", unet(), "in", "-o", name, says=["names a folder"])


def test_a_folder_that_is_one_cloud(cli):
    Path("scenes/room").mkdir(parents=True)
    np.save("scenes/room/coord.npy", terrain(0, 24)[:, :3])
    np.save("scenes/room/segment.npy", np.arange(24))
    shutil.copytree("scenes/room", "scenes/hall")
    (file,) = cli("voxelize", "scenes/room", "--size", 1, "-o", "one.npz", "--json").json["files"]
    assert file["points"] == 24
    for inputs in ("scenes", "scenes/*"):
        job = "voxelize", inputs, "--size", 1, "-o", f"out{len(inputs)}"
        assert redone(cli, *job) == ["hall", "room"]
        np.save("scenes/hall/segment.npy", np.full(24, len(inputs)))
        assert redone(cli, *job) == ["hall"]
    target = "scenes/room/coord.npy"
    cli.refuses("voxelize", "scenes/room", "--size", 1, "-o", target, says=["overwrite an input"])


def test_a_file_system_without_locks(cli, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert "cannot be locked" in cli(*JOB).err
    assert len(outputs("out")) == 2


@pytest.mark.parametrize("working_folder", [".", "2024"])
def test_an_output_that_came_from_another_input_is_kept(cli, monkeypatch, working_folder):
    out = Path("out").absolute()
    cli("convert", "in", out, "--format", "ply")
    first = outputs(out)
    Path("2024/in/drive0").mkdir(parents=True)
    terrain(5, 70).tofile("2024/in/drive0/000.bin")
    other = Path("2024/in").relative_to(working_folder)
    monkeypatch.chdir(working_folder)
    cli("convert", other, out, "--format", "ply")
    assert outputs(out)["drive0/000.kept-1.ply"] == first["drive0/000.ply"]
    assert len(spcli.read_cloud(out / "drive0/000.ply")) == 70


def test_another_jobs_outputs_are_inputs(cli):
    cli("convert", "in", "work", "--format", "ply")
    terrain(5, 70).tofile("work/extra.bin")
    job = "voxelize", "work", "--size", 1, "-o", "work"
    assert redone(cli, *job) == ["000", "001", "extra"]
    assert redone(cli, *job) == []


def test_linked_folders_are_walked_once(cli):
    write_sweeps(1, "elsewhere", points=50)
    for name, goal in {"a": "../elsewhere", "b": "../elsewhere", "up": "..", "c": "drive0"}.items():
        Path("in", name).symlink_to(goal)
    job = "voxelize", "in", "--size", 1, "-o", "in/out"
    assert len(redone(cli, *job)) == 3
    assert sorted(outputs("in/out")) == ["a/drive0/000.npz", "drive0/000.npz", "drive1/001.npz"]
    assert redone(cli, *job) == []


def test_only_a_file_that_may_be_a_cloud_is_warned_of_when_it_is_left_out(cli):
    for name in ("README.md", "calib.txt", "poses.txt", "times.txt", "index.shp", "000.png"):
        Path("in", name).write_text("1 2 3")
    assert cli(*JOB, "--json").json["warnings"] == []
    Path("in/scan.txt").write_text("1 2 3")
    assert "scan.txt" in cli(*JOB).err
