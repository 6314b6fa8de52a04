"""The detector presets against what OpenPCDet computed from seeded checkpoints."""

import subprocess
import sys

import numpy as np
import pytest

import spcli

pytestmark = pytest.mark.slow

NUSCENES = (
    "nuscenes_multisweep_ff9eff43.bin",
    {"fields": "x,y,z,intensity,time", "dtype": "float16"},
)
SCANS = {
    "second_detector": ("kitti_seq_000000.bin", {}),
    "centerpoint_detector": NUSCENES,
    "voxelnext_detector": NUSCENES,
}


@pytest.mark.parametrize("preset", SCANS)
def test_boxes_and_maps_are_openpcdets(cli, outside, preset):
    reference, (name, layout) = outside / "reference", SCANS[preset]
    scan, expected = outside / "data/scans" / name, reference / f"{preset}.expected.npz"
    subprocess.run([sys.executable, reference / "checkpoint.py", preset, "model.pth"], check=True)
    flags = [f"--{key}={value}" for key, value in layout.items()]
    assert cli("run", preset, scan, *flags, "-w", "model.pth", "-o", "boxes.json").err == ""
    check = [sys.executable, reference / "verify_boxes.py", expected, "boxes.json"]
    subprocess.run(check, check=True)

    model, arrays = spcli.Model.load(preset, "model.pth"), np.load(expected)
    ours = {name: "shared_conv" if name == "backbone_3d" else name for name in arrays["maps"]}
    maps = model.run(model.voxelize(spcli.read_cloud(scan, **layout)).tensor, ours.values())
    for theirs, name in ours.items():
        tensor, tolerance = maps[name], 1e-4 * arrays[f"{theirs}/largest"]
        rows = [np.flatnonzero((tensor.coords[:, 1:] == xy).all(axis=1))[0] for xy in arrays["xy"]]
        sampled, means = tensor.features[rows], tensor.features.mean(axis=0, dtype=np.float64)
        np.testing.assert_allclose(sampled, arrays[f"{theirs}/features"], rtol=0, atol=tolerance)
        np.testing.assert_allclose(means, arrays[f"{theirs}/channel_means"], rtol=0, atol=tolerance)

    with pytest.warns(spcli.SpcliWarning, match=preset):
        spcli.Model.load(preset.removesuffix("_detector"), "model.pth")


@pytest.mark.parametrize("preset", SCANS)
def test_every_layer_is_within_its_bound_of_torch(cli, preset):
    smaller = {"second_detector": "4,-2.4,-3,7.2,2.4,1"}.get(preset, "4,-3.6,-5,8.8,3.6,3")
    changes = ["--set", f"voxelize.range={smaller}", "--set", "voxelize.shape=64,96,41"]
    crop = "--crop", "6,-1.5,-3,7,-0.5,1", "--field", "time=0"
    report = cli(
        "diff", preset, "sample:street", *changes, *crop, "--against", "dense", "--json"
    ).json
    assert report["verdict"] == "rounding"
    assert any(tensor["name"].startswith("dense_head.") for tensor in report["tensors"])
