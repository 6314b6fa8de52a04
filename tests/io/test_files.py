"""The guard for writing. The oracle is the file system: what a write would really replace."""

import os
import random
from pathlib import Path

import pytest
from support.trees import make_tree, wander

from spcli.errors import SpcliError
from spcli.io.files import (
    atomic_write,
    guard_writes,
    guarding_inputs,
    note_inputs,
    read_head,
    staging_writes,
)


@pytest.mark.parametrize("seed", range(5))
def test_a_write_is_refused_exactly_if_it_would_change_an_input(seed):
    rng = random.Random(seed)
    make_tree(rng, lambda file, index: file.write_text(f"scan {index}"))
    verdicts = []
    while len(verdicts) < 40:
        reads = [path for _ in range(3) if (path := wander(rng, False)).exists()]
        target, before = wander(rng, True), [path.read_bytes() for path in reads]
        try:
            with guarding_inputs():
                note_inputs(reads)
                guard_writes([target])
            verdicts.append("allowed")
        except SpcliError:
            verdicts.append("refused")
        with atomic_write(target) as file:
            file.write(f"result {len(verdicts)}".encode())
        changed = before != [path.read_bytes() for path in reads]
        assert changed == (verdicts[-1] == "refused"), (target, reads)
    assert set(verdicts) == {"allowed", "refused"}


@guarding_inputs()
def test_a_file_that_was_opened_is_guarded_through_any_link():
    Path("bag").mkdir()
    Path("bag/0.db3").write_text("frames")
    os.link("bag/0.db3", "twin")
    Path("way").symlink_to("bag")
    read_head(Path("bag/0.db3"))
    for target in ("twin", "way/0.db3"):
        with pytest.raises(SpcliError, match="overwrite an input"), atomic_write(Path(target)):
            pass
    guard_writes([Path("bag/new.ply"), None])
    with pytest.raises(SpcliError, match="same file"):
        guard_writes([Path("bag/new.ply"), Path("way/new.ply")])


def test_a_killed_writers_file_is_removed_but_not_a_living_ones():
    Path(".out.0123abcd.partial").write_text("killed")
    with atomic_write(Path("out")) as slow:
        slow.write(b"slow")
        with atomic_write(Path("out")) as quick:
            quick.write(b"quick")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("out", b"slow")]


def test_a_private_file_stays_private_when_it_is_replaced():
    Path("out").touch(0o600)
    with atomic_write(Path("out")) as file:
        file.write(b"new")
    assert Path("out").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("target", ["loop", "loop/x.ply", "file/x.ply", "folder", "x" * 300])
def test_a_path_that_cannot_be_a_file(target):
    Path("loop").symlink_to("loop")
    Path("file").touch()
    Path("folder").mkdir()
    with pytest.raises(SpcliError, match="cannot write"):
        guard_writes([Path(target)])


def test_a_staged_file_appears_only_when_it_is_committed():
    with staging_writes() as staged, atomic_write(Path("out")) as file:
        file.write(b"whole")
    assert not Path("out").exists()
    staged[0].commit()
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("out", b"whole")]
