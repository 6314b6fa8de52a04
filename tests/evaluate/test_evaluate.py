import laspy
import numpy as np
import pytest
from support.jobs import write_las

from spcli import PointCloud
from spcli.evaluate import reading
from spcli.evaluate.scores import compare_labels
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


def test_a_text_cloud_that_is_left_out_of_a_folder_is_named(cli, tmp_path):
    for side in ("ours", "true"):
        save(tmp_path / side / "a.las", [2, 6])
        save(tmp_path / side / "b.txt", [2, 6])
        (tmp_path / side / "README.txt").write_text("Two tiles")
    warned = cli("evaluate", tmp_path / "ours", tmp_path / "true", "--json").json["warnings"]
    assert [text.rpartition(": ")[2] for text in warned] == ["b.txt"] * 2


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


def test_a_wide_prediction_keeps_in_step_with_a_narrow_truth(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "POINTS_AT_ONCE", 70)
    true = {axis: np.arange(200.0) for axis in "xyz"} | {"label": 1 + np.arange(200) % 3}
    scores = {f"f{index}": np.full(200, 0.1) for index in range(40)}
    write_cloud(tmp_path / "true.ply", PointCloud(true))
    ours = scores | true | {"label": np.where(np.arange(200) < 150, true["label"], 4)}
    write_cloud(tmp_path / "ours.ply", PointCloud(ours))
    report = cli("evaluate", tmp_path / "ours.ply", tmp_path / "true.ply", "--json").json
    assert (report["accuracy"], report["points"]) == (0.75, 200)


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


def survey(path, codes, **fields):
    rows = np.arange(4.0 * len(codes)).reshape(-1, 4)
    return write_las(path, rows, classification=np.array(codes), **fields)


def test_a_prediction_that_is_always_wrong_scores_zero_everywhere(cli):
    files = survey("ours.las", [6, 6, 2]), survey("true.las", [2, 2, 6])
    report = cli("evaluate", *files, "--min-iou", 0.01, "--json", code=1).json
    assert (report["mean_iou"], report["accuracy"]) == (0, 0)
    for key in ("iou", "precision", "recall"):
        assert by_name(report, key) == {"2": 0, "6": 0}
    compared = compare_labels(files, [], [])
    assert (compared["verdict"], compared["mean_iou"], compared["differing"]) == ("mismatch", 0, 3)


def test_compare_and_evaluate_average_over_the_same_classes(cli):
    files = survey("ours.las", [2, 2, 2, 3, 4, 6]), survey("true.las", [2, 2, 2, 2, 2, 6])
    assert cli("evaluate", *files, "--json").json["mean_iou"] == 0.8
    assert cli("compare", *files, "--labels", "--json", code=1).json["mean_iou"] == 0.8


def test_withheld_points_do_not_count_but_still_differ(cli):
    survey("ours.las", [2, 6, 6, 6])
    survey("true.las", [2, 6, 2, 9], withheld=np.array([0, 0, 1, 1]))
    report = cli("evaluate", "ours.las", "true.las", "--json").json
    assert (by_name(report), report["withheld"]) == ({"2": 1, "6": 1}, 2)
    assert compare_labels(["ours.las", "true.las"], [], [])["verdict"] == "mismatch"


def test_noise_counts_only_where_another_program_classified_it(cli):
    survey("true.las", [2, 2, 7, 7])
    copied = cli("evaluate", survey("copied.las", [2, 6, 7, 7]), "true.las", "--json").json
    assert (copied["mean_iou"], copied["not_classified"]) == (0.5, 2)
    found = cli("evaluate", survey("found.las", [2, 2, 7, 2]), "true.las", "--json").json
    assert by_name(found) == {"2": 2 / 3, "7": 1 / 2}


def test_codes_that_were_copied_to_a_format_without_a_record_are_noticed(cli):
    survey("true.las", [2, 2, 7, *[9] * 1000])
    cli("convert", survey("ours.las", [2, 6, 7, *[9] * 1000]), "ours.csv")
    assert "--ignore 9" in cli("evaluate", "ours.csv", "true.las").err
    report = cli("evaluate", "ours.csv", "true.las", "--ignore", 9, "--json").json
    assert (report["mean_iou"], report["warnings"]) == (0.5, [])


def test_a_copy_of_the_truth_is_suspected(cli):
    data = laspy.read(survey("true.las", [2, 6] * 500))
    data.write("ours.las")
    assert "If it is a copy" in cli("evaluate", "ours.las", "true.las").err
    data.user_data[:] = 2
    data.write("ours.las")
    fields = ("--label-field", "user_data", "--label-field", "classification")
    report = cli("evaluate", "ours.las", "true.las", *fields, "--json").json
    assert (report["mean_iou"], report["warnings"]) == (0.25, [])
    data.add_extra_dim(laspy.ExtraBytesParams("pred", "u1"))
    data.write("added.las")
    cli.refuses("evaluate", "added.las", "true.las", says=["'pred' was added", "--label-field"])
    cli("compare", "added.las", "true.las", "--labels")


def test_a_score_of_hardly_any_points_is_refused(cli, tmp_path):
    files = tmp_path / "ours.las", tmp_path / "true.las"
    survey(files[0], [2] * 20), survey(files[1], [2, *[40] * 19])
    command = ("evaluate", *files, "--classes", "airborne")
    cli.refuses(*command, says=["95.0%", "--ignore 40"])
    assert cli(*command, "--ignore", 40, "--json").json["points"] == 1


def test_files_of_different_lengths_are_refused_with_both_counts(cli, monkeypatch):
    monkeypatch.setattr(reading, "POINTS_AT_ONCE", 4)
    files = survey("a.las", [2] * 8), survey("b.las", [2] * 13)
    cli.refuses("evaluate", *files, says=["has 8 points", "has 13"])


def test_nuscenes_labels_are_bytes_and_merge_into_the_challenges_classes(cli, tmp_path):
    for folder, codes in {"true": [2, 3, 17, 17, 31], "ours": [7, 7, 4, 10, 1]}.items():
        (tmp_path / folder).mkdir()
        np.uint8(codes).tofile(f"{folder}/0a_lidarseg.bin")
    report = cli("evaluate", "ours", "true", "--classes", "nuscenes", "--json").json
    assert by_name(report) == {"car": 1 / 2, "pedestrian": 1, "truck": 0}
    assert report["left_out"] == [{"code": 31, "points": 1}]


def test_street_takes_semantic_kittis_ids_or_its_own_indices(cli, tmp_path):
    save(tmp_path / "ours.label", [0, 0, 0, 1, 2, 3, 4, 4])
    save(tmp_path / "kitti.label", [0, 1, 72, 50, 71, 252, 30, 40])
    save(tmp_path / "own.label", [0, 0, 0, 1, 2, 3, 4, 0])
    kitti = cli("evaluate", "ours.label", "kitti.label", "--classes", "street", "--json").json
    assert list(by_name(kitti).values()) == [1 / 2, 1, 1, 1, 1 / 2]
    own = cli("evaluate", "ours.label", "own.label", "--classes", "street", "--json").json
    assert list(by_name(own).values()) == [3 / 4, 1, 1, 1, 1 / 2]


def test_many_classes_print_in_lines_that_grow_with_the_classes(cli, tmp_path):
    true = np.arange(1000).repeat(2)
    save(tmp_path / "true.label", true)
    save(tmp_path / "ours.label", np.r_[999, 999, true[2:]])
    lines = cli("evaluate", "ours.label", "true.label").out.splitlines()
    assert len(lines) < 1050 and max(map(len, lines)) < 100
    assert lines[-1].split() == ["0", "999", "2"]
    save(tmp_path / "ours.label", true + 1)
    cli.refuses("evaluate", "ours.label", "true.label", says=["1,001 classes"])


def test_a_class_name_cannot_control_the_terminal(cli, tmp_path):
    (tmp_path / "net.yaml").write_text(
        "input: {channels: 1}\nlayers: [{name: s, op: linear, out: 2}]\n"
        r'classes: {names: ["\e[2J[red]", "b\nerror: c"]}'
    )
    save(tmp_path / "true.label", [0, 1])
    save(tmp_path / "ours.label", [0, 0])
    out = cli("evaluate", "ours.label", "true.label", "--classes", "net.yaml").out
    assert r"\x1b[2J[red]" in out and "\x1b" not in out and "\nerror" not in out
