"""Records the interface of the installed spcli: its names, flags, JSON keys and seeded bits.

To pin a release, install it and run `python interface.py CHECKOUT` in an empty folder. Keep the
output beside this file as COMMIT.json. Only what that checkout's user docs show is pinned.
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
    "run net.yaml cloud.laz --seed 0 -o labelled.laz",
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
    "evaluate labelled.laz labelled.laz",
    "merge cloud.laz labelled.laz -o merged.laz",
    "quantize net.yaml sample:street --seed 0 -o int8.safetensors",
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
    for name in ("Model", "DiffReport", "Voxels"):  # Users get these, and never construct them.
        names[f"spcli.{name}"] = None
    return names


def _parameters(value):
    if not callable(value) or value is spcli.SpcliWarning:
        return None
    return [
        [p.name, p.kind.name, p.default is not p.empty]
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
    checkout = Path(sys.argv[1])
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    docs = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", docs, re.DOTALL))
    shown = {*re.findall(r"\w+", code), *re.findall(r"(?<!\w)-[\w-]+", code)}
    members = {*re.findall(r"(?:`|\bmodel)\.(\w+)", code)}

    def is_shown(name):
        *owners, last = name.removeprefix("spcli.").removeprefix("nn.").split(".")
        return {*owners, last} <= shown and (not owners or last in members)

    def as_shown(parameters):
        """A parameter that the docs never name is pinned only by its place."""
        return parameters and [
            [name if name in shown else None, *rest]
            for name, *rest in parameters
            if name in shown or rest == ["POSITIONAL_OR_KEYWORD", False]
        ]

    pinned = {
        "python": {name: as_shown(p) for name, p in python_names().items() if is_shown(name)},
        "flags": {name: sorted(shown & {*found}) for name, found in flags().items()},
        "reports": {
            command: [key for key in keys if {*re.findall(r"\w+", key)} <= shown]
            for command, keys in report_keys().items()
        },
        "presets": {preset: preset_hash(preset) for preset in presets},
    }
    sections = (
        f' "{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for title, entries in pinned.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
