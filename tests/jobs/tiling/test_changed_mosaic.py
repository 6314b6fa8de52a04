"""Resuming a mosaic after a file has changed or failed."""

from pathlib import Path

import pytest
from support.jobs import manifest, outputs, redone, terrain, unet, write_las

from spcli.jobs.tiling import mosaic


@pytest.mark.parametrize(("kind", "origin"), [("laz", "zero"), ("npz", "min")])
def test_only_a_changed_tile_and_those_that_it_touches_are_redone(cli, monkeypatch, kind, origin):
    def write(place, seed, east=0):
        corner = (12 * place + east, 0, 0)
        write_las(f"in/{place}.las", terrain(seed, 400, (12, 8)), corner=corner)

    for place in range(6):
        write(place, place)
    command = ("run", unet(origin=origin), "in", "--seed", 0, "--mosaic", "--format", kind, "-o")
    assert len(redone(cli, *command, "out")) == 6
    read, store_file = [], mosaic.store_file

    def noting(recipe, task, *others):
        read.append(task.index)
        return store_file(recipe, task, *others)

    monkeypatch.setattr(mosaic, "store_file", noting)
    assert (redone(cli, *command, "out"), read) == ([], [])
    write(4, 14, east=0.5)
    assert redone(cli, *command, "out") == ["3", "4", "5"]
    assert 1 not in read
    Path("in/2.las").unlink()
    Path(f"out/2.{kind}").unlink()
    assert redone(cli, *command, "out") == ["1", "3"]
    cli(*command, "fresh")
    assert outputs("out") == outputs("fresh")


@pytest.mark.parametrize("was_done", [False, True])
@pytest.mark.parametrize(("kept_bytes", "failed"), [(-300, "234"), (20, "012345")])
def test_the_neighbours_of_a_file_that_fails_fail_too(cli, was_done, kept_bytes, failed):
    """Without the file's header, any other file may be its neighbour."""
    for place in range(6):
        write_las(f"in/{place}.las", terrain(place, 400, (12, 8)), corner=(12 * place, 0, 0))
    command = "run", unet(), "in", "--seed", 0, "--mosaic", "--format", "laz", "-o"
    cli(*command, "fresh")
    if was_done:
        cli(*command, "out")
    whole = Path("in/3.las").read_bytes()
    Path("in/3.las").write_bytes(whole[:kept_bytes])
    assert "on the points of in/3.las, which failed" in cli(*command, "out", code=3).err
    entries = manifest("out")
    assert [name[0] for name in sorted(entries) if entries[name]["status"] != "ok"] == [*failed]
    Path("in/3.las").write_bytes(whole)
    assert redone(cli, *command, "out") == [*failed]
    assert outputs("out") == outputs("fresh")
