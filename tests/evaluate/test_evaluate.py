import numpy as np
import pytest

from spcli import PointCloud
from spcli.evaluate import reading
from spcli.io.clouds.writers import write_cloud

pytestmark = pytest.mark.filterwarnings("ignore::spcli.errors.SpcliWarning")


def save(path, codes, xyz=None, field="classification"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".label":
        return np.array(codes, "<u4").tofile(path)
    xyz = np.arange(3.0 * len(codes)).reshape(-1, 3) if xyz is None else xyz
    columns = dict(zip("xyz", xyz.T, strict=True))
    return write_cloud(path, PointCloud({**columns, field: np.array(codes, np.uint8)}))


def by_name(report, key="iou"):
    return {each["name"]: each[key] for each in report["classes"]}


def test_points_are_pooled_over_files_and_vegetation_is_merged(cli, tmp_path):
    save(tmp_path / "true/a.las", [2, 2, 2, 3, 6])
    save(tmp_path / "ours/a.laz", [2, 2, 6, 5, 6])
    save(tmp_path / "true/b.las", [4, 2])
    save(tmp_path / "ours/b.ply", [2, 2])
    command = ("evaluate", tmp_path / "ours", tmp_path / "true/*.las", "--classes", "asprs")
    report = cli(*command, "--json").json
    assert by_name(report) == {"ground": 3 / 5, "vegetation": 1 / 2, "building": 1 / 2}
    assert by_name(report, "precision") == {"ground": 3 / 4, "vegetation": 1, "building": 1 / 2}
    assert by_name(report, "recall") == {"ground": 3 / 4, "vegetation": 1 / 2, "building": 1}
    assert report["confusion"] == [[3, 0, 1, 0], [1, 1, 0, 0], [0, 0, 1, 0]]
    assert (report["mean_iou"], report["accuracy"]) == pytest.approx((1.6 / 3, 5 / 7))
    assert [file["mean_iou"] for file in report["files"]] == pytest.approx([13 / 18, 1 / 4])
    cli(*command, "--min-iou", 0.53)
    cli(*command, "--min-iou", 0.54, code=1)
    save(tmp_path / "true/c.las", [2])
    cli.refuses(*command, says=["c.las", "pairs with"])


def test_a_class_that_is_never_predicted_is_named(cli, tmp_path):
    files = tmp_path / "ours.las", tmp_path / "true.las"
    save(files[0], [2, 2, 6])
    save(files[1], [2, 9, 2])
    assert "Never predicted: water." in cli("evaluate", *files, "--classes", "asprs").out
    assert "Never" not in cli("evaluate", *files, "--classes", "asprs", "--ignore", 9).out


def test_semantic_kitti_merges_moving_classes_and_ignores_unlabelled_points(cli, tmp_path):
    for sequence, (true, ours) in {
        "00": ([252 + (7 << 16), 60, 0, 99], [10, 40, 50, 70]),
        "08": ([13, 48], [20, 48]),
    }.items():
        folder = tmp_path / "sequences" / sequence
        save(folder / "labels/000000.label", true)
        save(folder / "predictions/000000.label", ours)
        (folder / "poses.txt").write_text("1 0 0")
    command = ("evaluate", tmp_path, tmp_path, "--classes", "semantickitti")
    report = cli(*command, "--json").json
    assert by_name(report) == {"car": 1, "other-vehicle": 1, "road": 1, "sidewalk": 1}
    assert (report["mean_iou"], report["points"], report["warnings"]) == (1, 4, [])
    save(folder / "predictions/000000.label", [5, 0])  # A training index, and no class.
    report = cli(*command, "--json").json
    assert report["mean_iou"] == 0.5
    assert "not the data set's own: 5" in report["warnings"][0]


def test_a_config_lists_the_true_codes_of_each_class(cli, tmp_path):
    (tmp_path / "net.yaml").write_text(
        "input: {channels: 1}\nlayers: [{name: s, op: linear, out: 3}]\n"
        "classes: {names: [flat, bush, tree], truth: [[40, 48], [70], [70, 71]]}"
    )
    save(tmp_path / "true.label", [40, 48, 70, 70, 71, 9])
    save(tmp_path / "ours.ply", [0, 0, 1, 2, 1, 0], field="label")
    files = (tmp_path / "ours.ply", tmp_path / "true.label")
    report = cli("evaluate", *files, "--classes", tmp_path / "net.yaml", "--json").json
    assert by_name(report) == {"flat": 1, "bush": 1 / 2, "tree": 1 / 2}
    assert report["left_out"] == [{"code": 9, "points": 1}]
    cli.refuses("evaluate", *files, "--classes", "aspr", says=["asprs"])


@pytest.mark.parametrize("decimals", [None, 2])
def test_shuffled_points_are_matched_by_position(cli, tmp_path, monkeypatch, decimals):
    monkeypatch.setattr(reading, "POINTS_AT_ONCE", 700)
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, [9, 2, 0.1], (3000, 3)) + np.array([770_000, 6_277_000, 0])
    xyz[-300:] = xyz[1000:1300]  # With other classes.
    codes, order = rng.integers(1, 7, len(xyz)), np.r_[:800, 800 + rng.permutation(2200)]
    save(tmp_path / "true.npz", codes, xyz)
    stored = xyz if decimals is None else xyz.round(decimals)
    save(tmp_path / "ours.npz", codes[order], stored[order])
    command = ("evaluate", tmp_path / "ours.npz", tmp_path / "true.npz")
    report = cli(*command, "--json").json
    assert (report["accuracy"], report["points"]) == (1, 3000)
    stored[2000, 2] += 0.5
    save(tmp_path / "ours.npz", codes[order], stored[order])
    cli.refuses(*command, says=["only one of them", "same points"])
