"""Other programs spell the same fields differently, which must not change a result."""

from pathlib import Path

import numpy as np
import pytest

import spcli
from spcli.io.clouds.writers import write_cloud

XYZ = {"x": np.array([0.0, 1, 2]), "y": np.array([0.0, 2, 5]), "z": np.array([0.0, 3, 1])}
QUARTER_TURN = [[0, -1, 0, 7], [1, 0, 0, 0], [0, 0, 1, 0]]


def saved(name, **fields):
    columns = {key: np.array(values) for key, values in fields.items()}
    write_cloud(Path(name), spcli.PointCloud(XYZ | columns))
    return name


@pytest.mark.parametrize(
    "names",
    [
        ("return_number", "number_of_returns"),
        ("ReturnNumber", "NumberOfReturns"),
        ("returnnumber", "numberofreturns"),
        ("scalar_Return_Number", "scalar_Number_Of_Returns"),
    ],
)
def test_an_optional_field_is_not_taken_for_absent(names):
    returns = dict(zip(names, np.array([[1, 2, 1], [2, 2, 3]]), strict=True))
    voxels = spcli.Model.load("airborne").voxelize(spcli.PointCloud(XYZ | returns))
    assert voxels.tensor.features[:, -1].tolist() == [1, 0, 1]  # Later returns follow.


def test_two_fields_that_are_spelt_alike_are_not_chosen_between():
    cloud = spcli.PointCloud(XYZ | {"GpsTime": XYZ["x"], "scalar_Gps_Time": XYZ["y"]})
    with pytest.raises(spcli.SpcliError, match="could be 'gps_time': GpsTime, scalar_Gps_Time"):
        cloud["gps_time"]


def test_an_optional_field_under_two_spellings_is_not_taken_for_absent(cli):
    both = saved("a.csv", ReturnNumber=[1, 1, 1], scalar_Return_Number=[1, 2, 1])
    cli.refuses("run", "airborne", both, says=["a.csv", "ReturnNumber", "scalar_Return_Number"])
    cli("run", "airborne", both, "--field", "return_number=ReturnNumber")


def test_info_counts_the_classes_under_each_spelling(cli):
    both = saved("a.csv", Classification_=[6, 6, 6], scalar_Classification=[2, 2, 2])
    shown = cli("info", both).out
    assert "building" in shown and "ground" in shown


@pytest.mark.parametrize(
    "names",
    ["nx ny nz", "Nx Ny Nz", "NX NY NZ", "NormalX NormalY NormalZ", "normal_0 normal_1 normal_2"],
)
def test_normals_turn_with_the_points(names):
    normals = np.array([[1.0, 0, 0], [0, 0.6, 0.8], [0, 0, 0]])
    fields = dict(zip(names.split(), normals.T, strict=True)) | {"normal": normals}
    moved = spcli.adjust_cloud(spcli.PointCloud(XYZ | fields), transform=QUARTER_TURN)
    expected = [[0, 1, 0], [-0.6, 0, 0.8], [0, 0, 0]]
    np.testing.assert_allclose(np.transpose([moved[name] for name in names.split()]), expected)
    np.testing.assert_allclose(moved.fields["normal"], expected)


@pytest.mark.parametrize("step", [1, -1])
def test_merging_joins_the_spellings_of_a_field(cli, step):
    las = saved("a.las", classification=[2, 6, 2], return_number=[1, 2, 3])
    csv = saved("b.csv", Classification=[9, 9, 1], ReturnNumber=[2, 2, 1])
    cli("merge", *[las, csv][::step], "-o", "both.las")
    both = spcli.read_cloud("both.las")
    assert both["classification"].reshape(2, 3).tolist() == [[2, 6, 2], [9, 9, 1]][::step]
    assert both["return_number"].reshape(2, 3).tolist() == [[1, 2, 3], [2, 2, 1]][::step]
    assert not {"Classification", "ReturnNumber"} & {*both.fields}


def test_merging_keeps_apart_the_fields_that_one_cloud_keeps_apart(cli):
    first = saved("a.ply", x_=[7, 8, 9], gps_time=[1, 2, 3], GpsTime=[4, 5, 6])
    cli("merge", first, saved("b.ply", gps_time=[3, 2, 1]), "-o", "both.ply")
    both = spcli.read_cloud("both.ply").fields
    assert both["x"].tolist() == [0, 1, 2] * 2 and both["x_"].tolist() == [7, 8, 9, 0, 0, 0]
    assert both["gps_time"].tolist() == [1, 2, 3, 3, 2, 1]
    assert both["GpsTime"].tolist() == [4, 5, 6, 0, 0, 0]


def test_run_keeps_cloudcompares_water(cli):
    cloud = saved("a.ply", scalar_Classification=[9.0, 1, 17])
    cli("run", "airborne", cloud, "-o", "b.las")
    assert spcli.read_cloud("b.las")["classification"][::2].tolist() == [9, 17]


@pytest.mark.parametrize("output", ["b.las", "b.csv"])
def test_cloudcompares_withheld_and_kept_points_are_not_scored(cli, output):
    cloud = saved("a.ply", scalar_Classification=[9.0, 2, 6], scalar_Withheld_flag=[0.0, 1, 0])
    (file,) = cli("run", "airborne", cloud, "-o", output, "--json").json["files"]
    assert file["point_counts"]["held_back"] == 1
    report = cli("evaluate", output, cloud, "--classes", "asprs", "--json").json
    assert (report["points"], report["withheld"], report["not_classified"]) == (1, 1, 1)


def test_a_picture_names_classes_that_are_stored_as_floats(cli):
    cloud = saved("a.ply", scalar_Classification=[9.0, 2, 2])
    classes = cli("view", cloud, "-o", "a.png", "--json").json["classes"]
    assert len(classes) == 2 and any("water" in name for name in classes)


def test_a_bin_gets_cloudcompares_intensity(cli):
    cli("convert", saved("a.ply", scalar_Intensity=[0.5, 0.25, 1]), "a.bin")
    assert np.fromfile("a.bin", "f4")[3::4].tolist() == [0.5, 0.25, 1]


@pytest.mark.parametrize(
    "named", [[], ["--label-field", "label", "--label-field", "scalar_Classification"]]
)
def test_cloudcompares_classification_holds_asprs_codes(cli, named):
    Path("net.yaml").write_text(
        "voxelize: {size: 1}\nlayers: [{name: head, op: linear, out: 3}]\n"
        "classes: {from: head, names: [other, building, ground], asprs: [1, 6, 2]}\n"
    )
    predicted = saved("a.ply", classification=[2, 6, 1], label=[2, 1, 0])
    truth = saved("b.ply", scalar_Classification=[2.0, 6, 2])
    report = cli("evaluate", predicted, truth, "--classes", "net.yaml", *named, "--json").json
    assert report["points"] == 3 and report["accuracy"] == pytest.approx(2 / 3)
