"""Nested folders with links, and many ways to spell a path through them."""

import os
from pathlib import Path

FOLDERS = ["a", "a/b", "a/b/c", "d"]


def make_tree(rng, write):
    files = [Path(folder, name) for folder in FOLDERS for name in ("x.ply", "y.ply")]
    for index, file in enumerate(files):
        file.parent.mkdir(parents=True, exist_ok=True)
        write(file, index)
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
