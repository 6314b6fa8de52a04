import numpy as np
import pytest
from support.networks import write_config

from spcli import read_cloud
from spcli.inputs.footprint import density
from spcli.inputs.intake import _scan_kind


def warnings_of(cli, expects, cloud, *options):
    layers = [{"name": "scores", "op": "linear", "out": 2}]
    config = write_config(
        layers, voxelize={"size": [0.5, 0.5, 0.125], "features": [1]}, expects=expects
    )
    return " ".join(cli("run", config, cloud, *options, "--json").json["warnings"])


def survey(scale=1.0, per_metre=0.2, points=4000):
    side = np.sqrt(points / per_metre)
    xyz = np.random.default_rng(0).uniform(-0.5, 0.5, (points, 3)) * [side, side, 20]
    np.save("survey.npy", xyz * scale)
    return "survey.npy"


@pytest.mark.parametrize("tiles", [(), ("--tile", 1e5)])
def test_each_kind_of_model_warns_of_the_other_kind_of_cloud(cli, tiles):
    assert warnings_of(cli, "survey", survey(), *tiles) == ""
    assert warnings_of(cli, "sweep", "sample:street", *tiles) == ""
    assert "'street'" in warnings_of(cli, "survey", "sample:street", *tiles)
    assert "'airborne'" in warnings_of(cli, "sweep", survey(), *tiles)
    for cloud in ((1000,), (0.001,), (0.002, 0.1), (1, 0.03)):
        assert "--units" in warnings_of(cli, "survey", survey(*cloud), *tiles)


@pytest.mark.parametrize(("scale", "per_metre"), [(0.001, 1), (0.002, 0.1), (100, 300)])
def test_trained_weights_refuse_a_survey_in_kilometres_or_a_dense_one_in_centimetres(
    cli, scale, per_metre
):
    cloud = survey(scale, per_metre, points=12_000)
    cli.refuses("run", "airborne", cloud, says=["survey.npy", "--units"])
    assert "--units" in cli("run", "airborne", cloud, "--units", "m").err


def test_trained_weights_refuse_a_cloud_in_centimetres(cli):
    for sample in ("survey", "street"):
        np.save(f"{sample}.npy", read_cloud(f"sample:{sample}").xyz[:12_000].astype("f8") * 100)
    cli.refuses("run", "airborne", "survey.npy", "-o", "out.laz", says=["survey.npy", "--units"])
    run = "run", "street", "street.npy"
    for tiles in ([], ["--tile", 1e5]):
        cli.refuses(*run, *tiles, "-o", "out.laz", says=["street.npy", "--units"])
    assert "isolated" not in cli(*run, "--units", "cm").err
    for settled in (["--trust-input"], ["--units", "m"]):
        assert "isolated" in cli(*run, *settled).err


@pytest.mark.parametrize("tiles", [(), ("--tile", 1e5)])
@pytest.mark.parametrize(("model", "sample"), [("airborne", "survey"), ("street", "street")])
def test_trained_weights_refuse_longitudes_and_latitudes(cli, model, sample, tiles):
    xyz = read_cloud(f"sample:{sample}").xyz[::10].astype("f8")
    degrees = (xyz - xyz.mean(axis=0)) / [80_000, 111_000, 1] + [3.9, 43.6, 0]
    degrees[::100] = 0  # Without a fix.
    np.save("degrees.npy", degrees)
    run = "run", model, "degrees.npy", *tiles
    cli.refuses(*run, "-o", "out.laz", says=["degrees.npy", "longitude", "--units"])
    assert "longitude" in cli(*run, "--trust-input").err


@pytest.mark.parametrize("zeros", [0.5, 0.89, 0.97, 1])
def test_a_sweep_with_many_zeros_is_not_taken_for_degrees(cli, zeros):
    xyz = read_cloud("sample:street").xyz.copy()
    xyz[np.random.default_rng(0).random(len(xyz)) < zeros] = 0
    np.save("covered.npy", xyz)
    assert "longitude" not in cli("run", "street", "covered.npy").err


def test_an_object_within_one_voxel_only_gets_a_warning(cli):
    np.save("small.npy", np.random.default_rng(0).uniform(0, [0.1, 0.15, 0.2], (2000, 3)))
    assert "one voxel's width" in cli("run", "street", "small.npy").err


def test_density_leaves_out_gaps_and_stray_points():
    xy = np.random.default_rng(0).uniform(0, [100, 50], (20_000, 2))
    assert density(np.vstack([xy, xy + 1000, [[-9e4, 0]]])) == pytest.approx(4, rel=0.1)


@pytest.mark.slow
def test_real_scans_are_told_apart(outside):
    data = outside / "data"
    for kind, pattern in (("sweep", "streets/*.bin"), ("survey", "airborne/*/*.laz")):
        clouds = (read_cloud(path).xyz[:, :2].astype("f8") for path in data.glob(pattern))
        assert {_scan_kind(xy[:: 1 + len(xy) // 15_000]) for xy in clouds} == {kind}
