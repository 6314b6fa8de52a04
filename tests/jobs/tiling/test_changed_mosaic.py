from pathlib import Path

import pytest
from support.jobs import outputs, redone, terrain, unet, write_las

from spcli.jobs.tiling import schedule


@pytest.mark.parametrize(("kind", "origin"), [("laz", "zero"), ("npz", "min")])
def test_only_a_changed_tile_and_those_that_it_touches_are_redone(cli, monkeypatch, kind, origin):
    def write(place, seed, east=0):
        corner = (12 * place + east, 0, 0)
        write_las(f"in/{place}.las", terrain(seed, 400, (12, 8)), corner=corner)

    for place in range(6):
        write(place, place)
    command = ("run", unet(origin=origin), "in", "--mosaic", "--format", kind, "-o")
    assert len(redone(cli, *command, "out")) == 6
    read, store_file = [], schedule.store_file

    def noting(recipe, task, *others):
        read.append(task.index)
        return store_file(recipe, task, *others)

    monkeypatch.setattr(schedule, "store_file", noting)
    assert (redone(cli, *command, "out"), read) == ([], [])
    write(4, 14, east=0.5)
    assert redone(cli, *command, "out") == ["3", "4", "5"]
    assert 1 not in read
    Path("in/2.las").unlink()
    Path(f"out/2.{kind}").unlink()
    assert redone(cli, *command, "out") == ["1", "3"]
    cli(*command, "fresh")
    assert outputs("out") == outputs("fresh")
