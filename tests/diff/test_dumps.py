"""What diff and compare accept as the other side, and what they refuse."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from support.diffing import (
    DIFF,
    LAYERS,
    OtherEngine,
    first_of,
    save_dump,
    save_input,
    save_tensor_file,
)
from support.networks import scattered, write_config

from spcli.jobs.folders import locked

RUN = ("run", *DIFF[1:])


@pytest.fixture
def tensors(cli):
    made = OtherEngine(tensor=scattered(0, 260, (11, 8, 6), 3, batch=2, bounded=True)).run()
    cli(*RUN, "--tap", "mid", "-o", "ours.npz")
    return made


def verdict(cli, *arguments, code=0):
    return cli(*arguments, "--json", code=code).json["verdict"]


def test_our_own_results_are_identical(cli, tensors):
    assert verdict(cli, *DIFF, "--against", "ours.npz") == "identical"
    report = cli("compare", "ours.npz", "ours.npz", "--json").json
    assert (report["verdict"], report["first_difference"]) == ("identical", None)
    expected = {
        "name": "mid",
        "only_a": 0,
        "only_b": 0,
        "max_abs": 0,
        "relative_l2": 0,
        "causes": [],
    }
    assert expected.items() <= report["tensors"][0].items()
    listed = cli("info", "ours.npz", "--json").json["files"][0]["tensors"]
    assert [(t["name"], t["channels"]) for t in listed] == [("mid", 8), ("head", 5)]


def test_the_measures_of_error(cli):
    coords = [[0, 0, 0], [0, 1, 0]]
    save_dump("a.npz", {"t": (coords, [[3, 0], [0, 4]])})
    save_dump("b.npz", {"t": (coords, np.uint8([[3, 0], [0, 2]]))})
    (tensor,) = cli("compare", "a.npz", "b.npz", "--json", code=1).json["tensors"]
    assert (tensor["max_abs"], tensor["relative_l2"]) == (2, 0.4)
    assert {"site": [0, 1, 0], "channel": 1, "a": 4, "b": 2}.items() <= tensor["worst_sites"][
        0
    ].items()


@pytest.mark.parametrize("dtypes", [("i8", "f8"), ("f4", ">f4"), ("u1", "f4"), ("f2", "g")])
def test_a_dump_in_any_type(cli, tensors, dtypes):
    cast = {n: [a.astype(d) for a, d in zip(t, dtypes, strict=True)] for n, t in tensors.items()}
    assert verdict(cli, *DIFF, "--against", save_dump("dump.npz", cast)) == "rounding"


@pytest.mark.parametrize(("suffix", "save"), [("npy", np.save), ("tensor", save_tensor_file)])
def test_a_pair_of_arrays(cli, tensors, suffix, save):
    coords, values = f"c.{suffix}", f"v.{suffix}"
    save(coords, np.int32(tensors["head"][0]))
    save(values, tensors["head"][1])
    pair = f"{values}:{coords}"
    assert verdict(cli, *DIFF, "--against", pair) == "rounding"
    assert verdict(cli, "compare", "ours.npz", coords, values, "--tap", "head") == "rounding"
    assert verdict(cli, "compare", values, coords, values, coords) == "identical"
    cli.refuses("compare", "ours.npz", pair, says=["mid, head", "--tap"])
    cli.refuses("compare", "ours.npz", values, "--tap", "head", says=[values, "no coords"])
    Path(values).write_bytes(Path(values).read_bytes()[:-4])
    cli.refuses("compare", pair, pair, says=[values, "cut short"])


def test_real_libspconv_tensors(cli, outside):
    folder = outside / "data/formats"
    pair = f"{folder}/libspconv_features_fp16.tensor:{folder}/libspconv_indices_zyx.tensor"
    assert cli("compare", pair, pair, "--json").json["tensors"][0]["sites_b"] == 79_745


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, -1])
def test_a_dense_array(cli, tensors, channels):
    coords, values = tensors["mid"]
    grid = np.zeros((2, 11, 8, 6, 8), np.float32)
    grid[tuple(coords.T)] = values
    np.save("dense.npy", np.moveaxis(grid, -1, channels))
    assert verdict(cli, "compare", "ours.npz", "dense.npy", "--tap", "mid") == "rounding"
    assert verdict(cli, "compare", "dense.npy", "ours.npz", "--tap", "mid") == "rounding"
    assert verdict(cli, *DIFF, "--against", "dense.npy", "--tap", "mid") == "rounding"
    assert verdict(cli, "compare", "dense.npy", "dense.npy") == "identical"
    grid[tuple(coords[0])] = 0
    np.save("other.npy", np.moveaxis(grid, -1, channels))
    assert verdict(cli, "compare", "dense.npy", "other.npy", code=1) == "mismatch"
    assert verdict(cli, "compare", "ours.npz", "other.npy", "--tap", "mid", code=1) == "mismatch"


def test_a_dense_array_whose_channels_could_be_either_axis(cli, tensors):
    np.save("dense.npy", np.ones((2, 8, 8, 6, 8)))
    cli.refuses("compare", "ours.npz", "dense.npy", "--tap", "mid", says=["--their-channels"])


@pytest.mark.slow
def test_folders(cli, tensors):
    Path("scans").mkdir()
    for seed in range(2):
        save_input(scattered(seed, 99, (9, 8, 7), 3), f"scans/{seed}.npz")
    batch = ("net.yaml", "scans", "-w", "saved.npz")
    for folder in "ab":
        cli("run", *batch, "-o", folder)
    assert verdict(cli, "compare", "a", "b") == "identical"
    assert verdict(cli, "diff", *batch, "--against", "b") == "identical"
    assert "scans/1.npz" in cli("check", *batch).out
    Path("b/1.npz").unlink()
    assert cli("compare", "a", "b", "--json", code=1).json["first_difference"] == "1/head"
    assert "failed" in cli("diff", *batch, "--against", "b", code=3).out

    Path("arrays").mkdir()
    np.save("arrays/mid_indices.npy", tensors["mid"][0])
    save_tensor_file("arrays/mid.features.tensor", tensors["mid"][1])
    assert verdict(cli, "compare", "ours.npz", "arrays") == "rounding"
    assert verdict(cli, *DIFF, "--against", "arrays") == "rounding"


@pytest.mark.parametrize("command", [(*DIFF, "--against"), ("compare", "ours.npz")])
def test_tensors_that_one_side_lacks(cli, tensors, command):
    dump = save_dump("dump.npz", {"mid": tensors["mid"], "extra": tensors["act"]})
    report = cli(*command, dump, "--json").json
    assert (report["tensors_only_a"], report["tensors_only_b"]) == (["head"], ["extra"])
    for named in (["--tap", "mid", "--tap", "head"], ["--map", "logits=head"]):
        assert first_of(cli(*command, dump, *named, "--json", code=1).json)[0] == "head"
    with np.load("ours.npz") as ours:
        np.savez("cut.npz", **{key: ours[key] for key in ours if not key.startswith("head")})
    assert first_of(cli(*command, "cut.npz", "--json", code=1).json)[0] == "head"


@pytest.mark.slow
@pytest.mark.parametrize("command", [(*DIFF, "--against"), ("compare", "all.npz")])
@pytest.mark.parametrize(
    ("arrays", "says"),
    [
        ({"x/coords": [[0] * 4], "x/features": [[1]]}, ["nothing to compare", "--map"]),
        ({"head/coords": [[0] * 4]}, ["'head'", "no features"]),
        ({"head/features": np.ones((4, 5))}, ["'head'", "no coords"]),
        ({"head/coords": [[0.5] * 4], "head/features": [[1]]}, ["not whole numbers"]),
        ({"head/coords": [[0] * 4], "head/features": [["a"]]}, ["not real numbers"]),
        ({"head/coords": [[0] * 4], "head/features": [[{}]]}, ["pickled"]),
    ],
)
def test_a_bad_dump_is_refused(cli, tensors, command, arrays, says):
    cli(*RUN, "--tap", "all", "-o", "all.npz")
    given = dict(zip(("input/coords", "input/features"), tensors["input"], strict=True))
    np.savez("dump.npz", **given, **arrays)
    cli.refuses(*command, "dump.npz", says=["dump.npz", *says])


def test_seeded_weights_are_refused_against_a_dump(cli, tensors):
    seeded = DIFF[:3]
    cli.refuses(*seeded, "--against", save_dump("dump.npz", tensors), says=["seeded", "-w"])
    cli("run", *seeded[1:], "--seed", 5, "-o", "seeded.npz")
    assert verdict(cli, *seeded, "--seed", 5, "--against", "seeded.npz") == "identical"
    assert "other weights, from --seed 5" in cli(*seeded, "--against", "seeded.npz", code=1).out


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--against", "dnese"], ["Did you mean 'dense'"]),
        (["--against", "cuda:99"], ["cuda:99"]),
        (["--their-axes", "zyx"], ["describe a file"]),
        (["--against", "ours.npz", "--their-axes", "xxz"], ["--their-axes"]),
        (["--against", "ours.npz", "--their-scale", "7"], ["not multiples"]),
        (["--against", "ours.npz", "--map", "head=mid"], ["two tensors"]),
        (["--plot", "a.txt"], ["a.txt", ".png"]),
    ],
)
def test_bad_usage_is_refused(cli, tensors, flags, says):
    cli.refuses(*DIFF, *flags, says=says)


@pytest.mark.slow
def test_the_plot_marks_a_mismatch_and_takes_names_as_text(cli):
    coords = np.argwhere(np.ones((1, 4, 3)))
    save_dump("a.npz", {"[red]$x^$": (coords, coords)})
    save_dump("b.npz", {"[red]$x^$": (coords[4:], coords[4:])})

    def vermilion(other, code):
        assert "[red]$x^$" in cli("compare", "a.npz", other, "--plot", "plot.png", code=code).out
        return (np.abs(imread("plot.png")[..., :3] * 255 - [0xD5, 0x5E, 0]).max(axis=2) < 2).sum()

    assert vermilion("b.npz", code=1) > 2 * vermilion("a.npz", code=0)


def test_libspconvs_tensors_under_other_names(cli, tensors):
    Path("dump").mkdir()
    for name, layer in (("infer.xyz", "input"), ("dump/head", "head")):
        save_tensor_file(f"{name}.coors", np.int32(tensors[layer][0]))
        save_tensor_file(f"{name}.voxels", tensors[layer][1])
    Path("dump/notes.txt").write_text("This is no tensor.")
    pair = "dump/head.voxels", "dump/head.coors"
    given = ("diff", "net.yaml", "infer.xyz.voxels", "infer.xyz.coors", "-w", "saved.npz")
    assert verdict(cli, *given, "--against", "dense") == "rounding"
    for theirs in (["dump"], [":".join(pair)], pair):
        assert verdict(cli, "compare", "ours.npz", *theirs, "--tap", "head") == "rounding"


def test_the_verdict_says_how_much_was_not_compared(cli, tensors):
    with np.load("ours.npz") as ours:
        np.savez("part.npz", **{key: ours[key] for key in ours if key.startswith("mid")})
    for command, says in (
        ((*DIFF, "--against"), "4 of 6 layers"),
        (("compare", "ours.npz"), "1 of 2 tensors"),
    ):
        line = cli(*command, "part.npz").out.splitlines()[-1]
        assert line.startswith("Verdict: identical")
        assert line.endswith(f"Not compared: {says}, and B lacks head.")
        assert "Not compared" not in cli(*command, "ours.npz").out


@pytest.mark.parametrize("rule", ["net.3d.*=*", "net.3d.=", "net.3d=", "net.3d.*="])
def test_one_map_for_a_prefix(cli, tensors, rule):
    dump = save_dump("dump.npz", {f"net.3d.{name}": t for name, t in tensors.items()})
    assert len(cli(*DIFF, "--against", dump, "--map", rule, "--json").json["tensors"]) == 7
    assert verdict(cli, "compare", "ours.npz", dump, "--map", rule) == "rounding"


def test_a_prefix_is_suggested_added_and_refused_where_it_fits_nothing(cli, tensors):
    prefixed = {("input" if n == "input" else f"x_{n}"): t for n, t in tensors.items()}
    dump, plain = save_dump("dump.npz", prefixed), save_dump("plain.npz", tensors)
    cli.refuses(*DIFF, "--against", dump, says=["With --map 'x_*=*', 6 of them would match"])
    cli.refuses(*DIFF, "--against", dump, "--map", "y_*=*", says=["matches no tensor"])
    report = cli("compare", dump, plain, "--map", "*=x_*", "--json").json
    assert (report["compared"], report["not_compared"]) == (7, [])
    # A whole name wins over a pattern.
    report = cli("compare", plain, dump, "--map", "x_*=*", "--map", "x_act=other", "--json", code=1)
    assert report.json["not_compared"] == ["act", "other"]


def test_no_picture_or_case_replaces_a_file_that_is_read(cli, tensors):
    save_dump("theirs.npz", tensors)
    Path("picture.png").symlink_to("theirs.npz")
    says = ["would overwrite an input"]
    cli.refuses(*DIFF, "--against", "theirs.npz", "--shrink", "new/..", says=says)
    cli.refuses(*DIFF, "--against", "theirs.npz", "--plot", "picture.png", says=says)
    cli.refuses("compare", "ours.npz", "theirs.npz", "--plot", "picture.png", says=says)


@pytest.mark.slow
def test_an_untraced_step_is_called_so_and_hides_no_later_fault(cli, tensors):
    stand_in = {"name": "act", "op": "untraced", "step": "tanh", "out": 8}
    write_config([stand_in if layer["name"] == "act" else layer for layer in LAYERS])
    coords, values = tensors["head"]
    dump = save_dump("dump.npz", tensors | {"head": (coords, 2 * values)})
    report = cli(*DIFF, "--against", dump, "--json", code=1).json
    causes = {t["name"]: t["causes"] for t in report["tensors"] if t["verdict"] == "mismatch"}
    assert causes == {"act": ["untraced"], "head": ["scale"]}
    shown = cli(*DIFF, "--against", dump, "--plot", "plot.png", code=1).out
    assert "not traced (tanh)" in shown
    assert "Apart from untraced steps, the first difference is at 'head'" in shown
    assert verdict(cli, *DIFF, "--against", dump, "--tap", "down") == "rounding"

    report = cli(
        *DIFF, "--against", save_dump("end.npz", {"head": tensors["head"]}), "--json", code=1
    )
    assert [t["causes"] for t in report.json["tensors"]] == [["untraced"]] * 2
    report = cli(*DIFF, "--against", "dense", "--json", code=1).json
    assert first_of(report) == ("act", "mismatch", {"untraced"})
    assert report["not_compared"] == ["act", "down", "head"]


def test_shrinking_keeps_the_files_that_are_in_its_way(cli, tensors):
    coords, values = tensors["head"]
    dump = save_dump("dump.npz", tensors | {"head": (coords, -values)})
    names = "README.md", "config.yaml", "weights.safetensors", "input.npz", "theirs.npz"
    Path("bug").mkdir()
    for name in names:
        Path("bug", name).write_text(f"my {name}")
    for _ in range(2):
        cli(*DIFF, "--against", dump, "--shrink", "bug", code=1)
    kept = {path.read_text() for path in Path("bug").glob("*.kept-*")}
    assert kept == {f"my {name}" for name in names}
    cli("diff", "bug/config.yaml", "bug/input.npz", "--against", "bug/theirs.npz", code=1)
    with locked(Path("bug")):
        cli.refuses(*DIFF, "--against", dump, "--shrink", "bug", says=["another job"])
