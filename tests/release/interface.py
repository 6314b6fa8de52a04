"""Records all that a program can depend on, for the spcli that is installed.

To pin a release, run this file in an empty folder and keep its output beside it as COMMIT.json.
"""

import hashlib
import inspect
import io
import json
import re
import signal
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np

import spcli
import spcli.nn
from spcli.cli.main import main

NETWORK = """
voxelize: {size: 0.5, features: [z, intensity]}
layers:
  - {name: stem, op: subm_conv, out: 4, kernel: 3, bias: true}
  - {name: norm, op: batch_norm}
  - {name: head, op: linear, out: 2}
classes: {names: [low, high], asprs: [2, 6], ids: [1, 2]}
"""
# In this order, since later commands read what earlier ones wrote.
REPORTS = [
    "convert sample:street cloud.laz --crop 0,-6,-3,7,0,3",
    "info cloud.laz",
    "voxelize cloud.laz --size 0.5 -o thin.ply",
    "describe",
    "describe net.yaml",
    "run net.yaml cloud.laz --tap all -o a.npz",
    "run net.yaml cloud.laz --tap all --seed 1 -o b.npz",
    "run net.yaml cloud.laz -o labelled.laz",
    "run net.yaml cloud.laz thin.ply --field intensity=0 -o folder",
    "info a.npz",
    "diff net.yaml cloud.laz --against dense",
    "diff net.yaml cloud.laz --against b.npz",
    "compare a.npz b.npz",
    "compare labelled.laz labelled.laz --labels",
    "check net.yaml cloud.laz",
    "view cloud.laz -o cloud.png",
    "weights own.safetensors",
    "bench net.yaml cloud.laz",
    "doctor",
]


def command_output(*arguments):
    printed, handler = io.StringIO(), signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.object(sys, "argv", ["spcli", *arguments]),
        redirect_stdout(printed),
        redirect_stderr(io.StringIO()),
        suppress(SystemExit),
    ):
        main()
    signal.signal(signal.SIGTERM, handler)
    return printed.getvalue()


def python_names():
    """Each public name, with its parameters where it can be called."""
    names = {}
    for module in (spcli, spcli.nn):
        for name in module.__all__:
            value = getattr(module, name)
            names[f"{module.__name__}.{name}"] = _parameters(value)
            for owner in getattr(value, "__mro__", ()):
                if not owner.__module__.startswith("spcli"):
                    continue
                for member in (*vars(owner), *inspect.get_annotations(owner)):
                    if not member.startswith("_"):
                        found = getattr(value, member, None)
                        names[f"{module.__name__}.{name}.{member}"] = _parameters(found)
    del names["spcli.Model"]  # Its constructor is private: users call Model.load.
    return names


def _parameters(value):
    if not callable(value) or value is spcli.SpcliWarning:
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def flags():
    commands = re.findall(r"^  (\w+)  ", command_output("--help").partition("Commands:")[2], re.M)
    found = {}
    for command in commands:
        options = command_output(command, "--help").rpartition("Options:")[2]
        spelt = re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)", options, re.M)
        found[command] = sorted(re.findall(r"-[\w-]+", " ".join(spelt)))
    return found


def report_keys():
    Path("net.yaml").write_text(NETWORK)
    spcli.Model.load("net.yaml").save_weights("own.safetensors")
    return {
        command: sorted(set(_key_paths(json.loads(command_output(*command.split(), "--json")))))
        for command in REPORTS
    }


def _key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _key_paths(item, f"{path}.{key}")


def preset_hash(preset):
    colors = {"r": "intensity * 255", "g": "ring * 5", "b": "label * 50"}
    cloud = spcli.read_cloud("sample:street")
    cloud = spcli.adjust_cloud(cloud, fields=colors, crop=[0, -6, -3, 7, 0, 3])
    model, digest = spcli.Model.load(preset, overrides=["weights=null"]), hashlib.sha256()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = model.run(model.voxelize(cloud).tensor)
    for name, tensor in results.items():
        digest.update(f"{name} {tensor.shape} {tensor.stride} {tensor.offset}".encode())
        digest.update(np.ascontiguousarray(tensor.coords))
        digest.update(np.ascontiguousarray(tensor.features))
    return digest.hexdigest()


if __name__ == "__main__":
    presets = [
        preset["name"] for preset in json.loads(command_output("describe", "--json"))["presets"]
    ]
    pinned = {
        "python": python_names(),
        "flags": flags(),
        "reports": report_keys(),
        "presets": {preset: preset_hash(preset) for preset in presets},
    }
    sections = (
        f' "{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for title, entries in pinned.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
