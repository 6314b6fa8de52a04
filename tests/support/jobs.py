"""Clouds to run jobs on, and `spcli` as a process of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path

import laspy
import numpy as np

from support.networks import write_config

UNET = [
    {"name": "stem", "op": "subm_conv", "out": 6, "kernel": [3, 5, 3], "bias": True},
    {"name": "down", "op": "conv", "out": 7, "kernel": 3, "stride": [2, 3, 2], "padding": 1},
    {"name": "mid", "op": "subm_conv", "out": 7, "kernel": 3, "dilation": [2, 1, 1]},
    {"name": "act", "op": "relu"},
    {"name": "up", "op": "inverse_conv", "undo": "down", "out": 6},
    {"name": "sum", "op": "add", "from": ["up", "stem"]},
    {"name": "scores", "op": "linear", "out": 4},
]


def unet(layers=UNET, **grid):
    return write_config(layers, voxelize={"size": 0.5, "features": ["z", "intensity"]} | grid)


def deep_unet(**grid):
    """Three strides of 2, so that the coarse levels are a stage of their own."""
    layers = [{"name": "level0", "op": "subm_conv", "out": 5, "kernel": 3}]
    for level, kernel in ((1, 3), (2, 2), (3, 3)):
        layers += [
            {"name": f"down{level}", "op": "conv", "out": 5, "kernel": kernel, "stride": 2}
            | {"padding": kernel - 2},
            {"op": "subm_conv", "out": 5, "kernel": 3},
            {"name": f"level{level}", "op": "relu"},
        ]
    for level in (3, 2, 1):
        layers += [
            {"name": f"up{level}", "op": "inverse_conv", "undo": f"down{level}", "out": 5},
            {"op": "add" if level % 2 else "concat", "from": [f"up{level}", f"level{level - 1}"]},
            {"op": "subm_conv", "out": 5, "kernel": 3},
        ]
    return unet([*layers, UNET[-1]], **grid)


def terrain(seed, points=3000, extent=(24, 17)):
    """x, y, z and intensity, about the origin."""
    rng = np.random.default_rng(seed)
    x, y = (rng.uniform(-0.4, 0.6, points) * length for length in extent)
    z = np.sin(x / 3) + rng.uniform(0, 0.7, points)
    return np.column_stack([x, y, z, rng.integers(0, 9, points)]).round(2).astype(np.float32)


def write_sweeps(count, folder="in", points=3000):
    for index in range(count):
        path = Path(folder, f"drive{index % 2}", f"{index:03}.bin")
        path.parent.mkdir(parents=True, exist_ok=True)
        terrain(index, points).tofile(path)
    return folder


def write_las(path, rows, point_format=7, corner=(0, 0, 0), **fields):
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.01] * 3, corner
    header.vlrs.append(laspy.VLR("someone", 7, "theirs", b"kept"))
    data = laspy.LasData(header)
    data.x, data.y, data.z = (rows[:, :3] + np.float64(corner)).T
    for name, values in {"intensity": rows[:, 3].astype("u2"), **fields}.items():
        data[name] = values
    Path(path).parent.mkdir(exist_ok=True)
    data.write(path)
    return path


def outputs(folder):
    """Every file but the manifest, hidden ones too."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in files if p.name != "manifest.jsonl"}


def manifest(folder):
    lines = Path(folder, "manifest.jsonl").read_text().splitlines()
    return {entry["output"]: entry for entry in map(json.loads, lines)}


class _Process(subprocess.Popen):
    def __exit__(self, kind, *details):
        if kind:  # A test that has failed must not wait for a process that hangs.
            self.kill()
        return super().__exit__(kind, *details)


def start(*arguments, prelude="", **options):
    script = f"{prelude}\nfrom spcli.cli.main import main\nmain()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return _Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_with_peak(*arguments):
    """The exit code, the standard error and the most memory that the process held, in MiB."""
    tell = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    with start(*arguments, prelude=tell) as run:
        out, errors = run.communicate()
    return run.returncode, errors, int(out.split("VmHWM:")[1].split()[0]) / 1024


def redone(cli, *arguments, code=0):
    """The stems of the files that a job did not skip."""
    files = cli(*arguments, "--json", code=code).json["files"]
    return [Path(file["path"]).stem for file in files if not file.get("skipped")]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
