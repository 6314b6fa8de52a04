"""The guard for writing. The oracle is the file system: what a write would really replace."""

import os
import random
from pathlib import Path

import pytest

from spcli.errors import SpcliError
from spcli.io.files import atomic_write, guard_writes, staging_writes

FOLDERS = ["a", "a/b", "a/b/c", "d"]


def make_tree(rng):
    files = [Path(folder, name) for folder in FOLDERS for name in ("x.ply", "y.ply")]
    for index, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"scan {index}")
    for folder in FOLDERS:
        for name, choices in (("way", FOLDERS), ("link.ply", files)):
            goal = Path(rng.choice(choices)).absolute()
            Path(folder, name).symlink_to(rng.choice([goal, os.path.relpath(goal, folder)]))
    return files


def wander(rng, with_missing_folders):
    """A path through links and parents, which the system resolves step by step."""
    top, spelt = Path.cwd(), rng.choice([".", str(Path.cwd())])
    here = top
    for _ in range(rng.randint(1, 6)):
        steps = [path.name for path in sorted(here.iterdir()) if path.is_dir()]
        step = rng.choice([*steps, ".", *([] if here == top else [".."])])
        detours = ["", "new/../", "new/er/../../"] if with_missing_folders else [""]
        spelt, here = f"{spelt}/{rng.choice(detours)}{step}", (here / step).resolve(strict=True)
    return Path(spelt, rng.choice(["x.ply", "y.ply", "link.ply"]))


@pytest.mark.parametrize("seed", range(5))
def test_a_write_is_refused_exactly_if_it_would_change_an_input(seed):
    rng = random.Random(seed)
    make_tree(rng)
    verdicts = []
    while len(verdicts) < 40:
        reads = [path for _ in range(3) if (path := wander(rng, False)).exists()]
        target, before = wander(rng, True), [path.read_bytes() for path in reads]
        try:
            guard_writes([target], reads)
            verdicts.append("allowed")
        except SpcliError:
            verdicts.append("refused")
        with atomic_write(target) as file:
            file.write(f"result {len(verdicts)}".encode())
        changed = before != [path.read_bytes() for path in reads]
        assert changed == (verdicts[-1] == "refused"), (target, reads)
    assert set(verdicts) == {"allowed", "refused"}


def test_hard_links_folders_of_inputs_and_outputs_that_are_one_file():
    Path("bag").mkdir()
    Path("bag/0.db3").write_text("frames")
    os.link("bag/0.db3", "twin")
    Path("way").symlink_to("bag")
    for target in ("twin", "way/0.db3"):
        with pytest.raises(SpcliError, match="overwrite an input"):
            guard_writes([Path(target)], [None, Path("bag")])
    guard_writes([Path("bag/new.ply"), None], [Path("bag")])
    with pytest.raises(SpcliError, match="same file"):
        guard_writes([Path("bag/new.ply"), Path("way/new.ply")])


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
