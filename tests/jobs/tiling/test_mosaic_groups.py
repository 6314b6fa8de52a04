"""Adjacent files of a mosaic are computed together. The oracle computes each file alone."""

from pathlib import Path

import pytest
from support.jobs import UNET, deep_unet, manifest, outputs, terrain, write_las

from spcli.engine.executor import Program
from spcli.errors import SpcliError
from spcli.jobs.tiling import mosaic

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")


@pytest.fixture
def job():
    """Two rows of six files, whose names are not in the order of their places, and an empty one."""
    for place in range(12):
        corner = 7.3 * (place * 5 % 6), 5.1 * (place // 6), 0
        write_las(f"in/{place:02}.las", terrain(place, 150, (7.5, 5.3)), corner=corner)
    write_las("in/05a.las", terrain(0, 0))
    classes = "--set", f"classes={{names: {[*'abcdefgh'][: UNET[-1]['out']]}}}"
    return "run", deep_unet(), "in", *classes, "--seed", 0, "--mosaic", "--json"


@pytest.fixture
def runs(monkeypatch):
    """The input voxels of each run of the engine."""
    seen, run = [], Program.run

    def recorded(program, inputs, *rest):
        if isinstance(inputs, dict) and "input" in inputs:
            seen.append(inputs["input"].coords)
        return run(program, inputs, *rest)

    monkeypatch.setattr(Program, "run", recorded)
    return seen


@pytest.mark.parametrize("tiling", [[], ["--tile", 9]])
@pytest.mark.parametrize("kind", ["las", "npz", None])
def test_any_groups_give_the_same_outputs_and_counts(cli, job, monkeypatch, kind, tiling):
    def counts(name, most_points):
        monkeypatch.setattr(mosaic, "_MOST_POINTS_TOGETHER", most_points)
        files = cli(*job, *tiling, *(["--format", kind, "-o", name] if kind else [])).json["files"]
        return [[file.get(key) for key in ("status", "voxels", "classes")] for file in files]

    alone = counts("alone", 0)
    assert counts("some", 500) == counts("all", 10**6) == alone
    assert [sum(each["points"] for each in file[2] or ()) for file in alone].count(150) == 12
    if kind:
        assert outputs("some") == outputs("all") == outputs("alone")


def test_a_halo_that_is_wider_than_the_files_is_computed_once(cli, job, runs):
    files = cli(*job, "--format", "las", "-o", "out").json["files"]
    assert sum(map(len, runs)) <= sum(file["voxels"] for file in files)


def test_files_that_lie_far_apart_are_not_computed_together(cli, job, runs):
    write_las("in/far.las", terrain(0, 150), corner=(5000, 0, 0))
    cli(*job, "--format", "las", "-o", "out")
    assert sorted(len(coords) > 150 for coords in runs) == [False, True]


def test_a_fault_in_a_group_fails_only_the_files_near_it(cli, monkeypatch):
    for place in range(8):
        write_las(f"in/{place}.las", terrain(place, 300, (100, 8)), corner=(100 * place + 40, 0, 0))
    job = "run", deep_unet(size=1), "in", "--seed", 0, "--mosaic", "--format", "las", "-o"
    cli(*job, "fresh")
    run = Program.run

    def faulty(program, inputs, *rest):
        if isinstance(inputs, dict) and inputs["input"].coords[:, 1].max() > 790:
            raise SpcliError("the planted fault")
        return run(program, inputs, *rest)

    monkeypatch.setattr(Program, "run", faulty)
    assert "the planted fault" in cli(*job, "out", code=3).err
    assert [name for name, entry in manifest("out").items() if entry["status"] != "ok"] == ["7.las"]
    assert Path("out/6.las").read_bytes() == Path("fresh/6.las").read_bytes()
