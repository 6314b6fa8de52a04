"""What users stored with an earlier release opens whole. The fixtures are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.jobs import manifest
from support.networks import assert_same_bits

import spcli


@pytest.fixture(
    autouse=True, params=sorted((Path(__file__).parent.parent / "fixtures").glob("version*"))
)
def _stored(request, _in_an_empty_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


def test_results_open_whole():
    results = spcli.read_results("results/points.npz")
    with np.load("results/points.npz") as arrays:
        assert json.loads(arrays["meta"].item()).items() <= results.meta.items()
        np.testing.assert_array_equal(results.point_voxel, arrays["point_voxel"])
        for key in arrays.keys() - {"meta", "point_voxel"}:
            name, part = key.split("/")
            np.testing.assert_array_equal(getattr(results.tensors[name], part), arrays[key])


@pytest.mark.parametrize(
    "weights", [[], ["-w", "weights.npz"], ["--set", "weights=null", "--seed", 3]]
)
@pytest.mark.parametrize("given", ["clouds/points.csv", "results/points.npz"])
def test_the_config_and_weights_give_the_stored_bits(cli, weights, given):
    cli("run", "net.yaml", given, *weights, "--tap", "stem", "-o", "again.npz")
    again, stored = (spcli.read_results(path) for path in ("again.npz", "results/points.npz"))
    assert again.tensors.keys() == stored.tensors.keys()
    assert_same_bits(again.tensors, stored.tensors)
    np.testing.assert_array_equal(again.point_voxel, stored.point_voxel)


def test_a_job_keeps_the_manifests_entries(cli):
    earlier = manifest("results")
    Path("clouds/points.csv").rename("clouds/other.csv")
    cli("run", "net.yaml", "clouds", "-o", "results")
    assert manifest("results").keys() == {"points.npz", "other.npz"}
    assert manifest("results")["points.npz"] == earlier["points.npz"]


def test_int8_weights_give_the_stored_bits(cli):
    stored = Path(__file__).parent.parent / "fixtures/quantized1"
    in_int8 = "-w", stored / "weights.safetensors", "--precision", "int8"
    done = cli("run", "net.yaml", "clouds/points.csv", *in_int8, "-o", "again.npz")
    assert "does not use" not in done.err
    again, earlier = (spcli.read_results(path) for path in ("again.npz", stored / "results.npz"))
    assert_same_bits(again.tensors, earlier.tensors)


@pytest.mark.parametrize(
    ("name", "cloud"), [("on_street", "sweep"), ("on_airborne", "survey"), ("on_second", "sweep")]
)
def test_a_config_that_extends_a_preset_gives_the_stored_bits(cli, name, cloud):
    stored = Path(__file__).parent.parent / "fixtures/extends1"
    cli("run", stored / f"{name}.yaml", stored / f"{cloud}.npz", "-o", "again.npz")
    again, earlier = (spcli.read_results(path) for path in ("again.npz", stored / f"{name}.npz"))
    assert again.tensors.keys() == earlier.tensors.keys()
    assert_same_bits(again.tensors, earlier.tensors)
