"""No command loses a file, however its inputs and its output are spelt, linked and nested.

The oracle is the file system: each file's bytes before the command are looked for after it.
"""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from support.jobs import UNET, terrain
from support.networks import write_config
from support.trees import make_tree, wander

import spcli
from spcli.io.clouds.writers import write_cloud

# INPUT is a file or a folder. FILE and FOLDER are outputs.
COMMANDS = [
    "run net.yaml INPUT -o FOLDER --format ply",
    "run net.yaml INPUT -o FILE",
    "voxelize INPUT --size 0.5 -o FOLDER --format ply",
    "voxelize INPUT --size 0.5 -o FILE",
    "convert INPUT FOLDER --format ply",
    "convert INPUT FILE",
    "merge INPUT -o FILE",
    "train net.yaml INPUT -o FOLDER --label-field label --set training.steps=1",
]


def write_scan(path, seed):
    x, y, z, intensity = terrain(seed, 40 + seed, extent=(3, 2)).T
    fields = {"x": x, "y": y, "z": z, "intensity": intensity, "label": np.uint8(intensity % 4)}
    write_cloud(path, spcli.PointCloud(fields))


def contents():
    files = (Path(root, name) for root, _, names in os.walk(Path.cwd()) for name in names)
    return {path: path.read_bytes() for path in files if not path.is_symlink()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_loses_no_file(cli, tmp_path, monkeypatch, command):
    classes = {"names": list("abcd"), "ids": [0, 1, 2, 3]}
    voxels = {"size": 0.5, "features": ["z", "intensity"]}
    rng, codes = random.Random(command), set()
    for trial in range(4 if command.startswith("train") else 16):
        (tmp_path / str(trial)).mkdir()
        monkeypatch.chdir(tmp_path / str(trial))
        write_config(UNET, "base.yaml", voxelize=voxels, classes=classes)
        spcli.Model.load("base.yaml", seed=1).save_weights("w.npz")
        Path("net.yaml").write_text("extends: base.yaml\nweights: w.npz")
        scans = [path.resolve() for path in make_tree(rng, write_scan)]
        for folder in {scan.parent for scan in scans}:
            for name in ("model.yaml", "model.safetensors"):
                (folder / name).write_text(f"The user's own, in {folder}")
        while not (source := wander(rng, False)).exists():
            pass
        target = wander(rng, True)
        if "FOLDER" in command or (command.startswith("merge") and trial % 2):
            source = source.parent
        places = {"INPUT": source, "FILE": target, "FOLDER": target.parent}
        before, read = contents(), source.resolve()

        done = cli(*(places.get(word, word) for word in command.split()), code=None)

        after = contents()
        codes.add(done.code)
        assert done.code in (0, 2) and "unexpectedly" not in done.err, done.err
        if done.code == 2:
            assert after == before, done.err
        for path, data in before.items():
            if path in scans and read in (path, *path.parents):
                assert after.get(path) == data, (places, path)
            elif "FILE" not in command or path != Path(os.path.realpath(target)):
                assert data in after.values(), (places, path)
    assert 0 in codes
