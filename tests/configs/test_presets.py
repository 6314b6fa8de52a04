import subprocess
import sys

import numpy as np
import pytest

import spcli
from spcli.config.extends import presets

NUSCENES = [
    "nuscenes_multisweep_ff9eff43.bin",
    "--dtype",
    "float16",
    "--fields",
    "x,y,z,intensity,time",
]
SCANS = {
    "second": ["kitti_seq_000000.bin"],
    "centerpoint": NUSCENES,
    "voxelnext": NUSCENES,
    "minkunet": ["semantickitti_spvnas_000000.bin"],
    # The reference values are the network's alone, without Pointcept's clamp.
    "spunet": ["semantickitti_spvnas_000000.bin", "--set", "voxelize.limits.clamp=false"],
    "minkunet34c": ["pcl_office1_rgb.pcd"],
    "smarttree": ["pcl_office1_rgb.pcd"],
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", SCANS)
def test_a_checkpoint_gives_its_own_librarys_numbers(cli, outside, preset):
    reference, (scan, *flags) = outside / "reference", SCANS[preset]
    checkpoint = outside / "data/weights/smarttree_noble-elevator-58_weights.pt"
    if preset != "smarttree":
        checkpoint = "model.pth"
        subprocess.run(
            [sys.executable, reference / "checkpoint.py", preset, checkpoint], check=True
        )
    expected = reference / f"{preset}.expected.npz"
    taps = [word for name in np.load(expected)["names"] for word in ("--tap", name)]
    cli(
        "run",
        preset,
        outside / "data/scans" / scan,
        *flags,
        *taps,
        "-w",
        checkpoint,
        "-o",
        "out.npz",
    )
    subprocess.run([sys.executable, reference / "verify.py", expected, "out.npz"], check=True)
    assert [fit["name"] for fit in cli("weights", checkpoint, "--json").json["presets"]] == [preset]


@pytest.mark.parametrize(
    ("preset", "changes", "parameters"),
    [
        ("second", [], 711_872),
        ("centerpoint", [], 2_695_312),
        ("voxelnext", [], 7_368_720),
        ("minkunet34", [], 37_875_123),
        (
            "spunet",
            ["--set", "params.classes=20", "--set", "voxelize.features=r,g,b,nx,ny,nz"],
            39_157_844,
        ),
    ],
)
def test_parameter_counts_are_the_published_ones(cli, preset, changes, parameters):
    assert cli("describe", preset, *changes, "--json").json["parameters"] == parameters


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*single sweep")
@pytest.mark.parametrize("preset", presets())
@pytest.mark.filterwarnings("ignore:.*isolated")  # The sample is too sparse for 1 cm voxels.
def test_seeded_weights_keep_activations_in_a_sane_range(preset):
    model, cloud = spcli.Model.load(preset), spcli.read_cloud("sample:street")
    colors = {"r": "intensity * 255", "g": "ring * 5", "b": "label * 50"}
    cloud = spcli.adjust_cloud(cloud, fields=colors, crop=[0, -6, -3, 7, 0, 3])
    for name, tensor in model.run(model.voxelize(cloud).tensor, ["all"]).items():
        assert 0.005 < np.std(tensor.features) < 300, name


def test_class_names_hold_only_for_their_own_count(cli):
    def classes(*changes):
        return cli("describe", "minkunet", *changes, "--json").json["resolved"].get("classes")

    assert classes("--set", "params.width=1")["names"][8] == "road"
    assert classes("--set", "params.classes=16") is None


@pytest.mark.slow
def test_a_whole_detectors_checkpoint_names_its_preset(cli, outside):
    script = outside / "reference/checkpoint.py"
    subprocess.run([sys.executable, script, "second_detector", "model.pth"], check=True)
    assert (
        "The preset second_detector uses them all"
        in cli("weights", "model.pth", "-c", "second").err
    )
    assert cli("weights", "model.pth", "-c", "second_detector").err == ""
    cli.refuses(
        "weights", "model.pth", "-c", "voxelnext", says=["It fits the preset second_detector"]
    )
    fits = cli("weights", "model.pth", "--json").json["presets"]
    assert [fit["name"] for fit in fits] == ["second_detector", "second"]
