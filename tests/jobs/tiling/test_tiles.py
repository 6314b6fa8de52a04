"""Tiles, mosaics and limits on memory. The oracle is the same cloud in one piece."""

import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import UNET, deep_unet, outputs, run_with_peak, terrain, unet, write_las
from support.networks import random_network, seeds

import spcli
from spcli.io.clouds.las import laz
from spcli.io.clouds.writers import write_cloud
from spcli.jobs.tiling.cutting import cut_coarse_stage

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")


def assert_same_file(cli, *arguments, tiling, suffix=".npz"):
    arguments += ("--seed", 0) if arguments[0] == "run" else ()
    (whole,) = cli(*arguments, "-o", f"whole{suffix}", "--json").json["files"]
    (tiled,) = cli(*arguments, *tiling, "-o", f"tiled{suffix}", "--json").json["files"]
    assert Path(f"tiled{suffix}").read_bytes() == Path(f"whole{suffix}").read_bytes()
    for key in ("status", "voxels", "point_counts", "grid_origin", "adjustments", "classes"):
        assert tiled.get(key) == whole.get(key)
    assert not any(Path().glob(".*"))
    return tiled["tiles"]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("spcli.jobs.tiling.stored.POINTS_AT_ONCE", 700)


@pytest.mark.parametrize("seed", seeds(2, 25, 900))
def test_a_random_network_has_no_seams(cli, seed):
    layers, tensor = random_network(seed)
    grid = {"size": [1] * tensor.axes, "features": ["intensity", "x", "z"] * 3}
    grid["features"] = grid["features"][: tensor.channels]
    if tensor.axes == 4:
        grid |= {"size": [1, 1, 1, 0.25], "fourth_axis": "intensity"}
    if tensor.shape:
        grid["range"] = [0] * tensor.axes + list(tensor.shape)
        grid["range"][-1] *= grid["size"][-1]
    terrain(seed, 250, (20, 20) if tensor.shape else (45, 35)).tofile("in.bin")
    run = "run", unet(layers, **grid), "in.bin", "--tap", "all"
    if any(layer["op"] in ("global_pool", "rearrange", "densify") for layer in layers):
        cli.refuses(*run, "--tile", 5, says=["cannot be tiled", "whole cloud"])
    elif not any(layer["op"] in ("concat", "multiply") for layer in layers) or runs(run):
        assert_same_file(cli, *run, tiling=["--tile", 3 + seed % 7])


def runs(arguments):
    """A concat or a product of two branches needs sites that happen to be equal."""
    model = spcli.Model.load(arguments[1])
    try:
        return bool(model.run(model.voxelize(spcli.read_cloud(arguments[2])).tensor))
    except spcli.SpcliError:
        return False


@pytest.mark.parametrize(
    "grid",
    [
        {},
        {"origin": "min", "rounding": "nearest", "arithmetic": "float32", "reduce": "first"},
        {"range": [-7, -5, -1, 9.5, 8, 1], "origin": "min", "max_points": 2},
        {"size": [0.3, 0.7], "reduce": "max"},
    ],
)
@pytest.mark.parametrize("suffix", [".npz", ".ply"])
@pytest.mark.slow
def test_every_kind_of_grid(cli, small_parts, grid, suffix):
    rows = terrain(0, 6000)
    rows[::97, 0], rows[5::101, 3] = np.nan, np.inf
    rows[5, :2] = -50  # The lowest corner is not a kept point's.
    rows.tofile("in.bin")
    layers = [
        {k: 3 if isinstance(v, list) and k != "from" else v for k, v in la.items()} for la in UNET
    ]
    layers[2]["dilation"] = 2
    run = "run", unet(layers, **grid), "in.bin"
    assert assert_same_file(cli, *run, tiling=["--tile", 5], suffix=suffix) >= 9


@pytest.mark.parametrize("tile", [pytest.param(0.01, marks=pytest.mark.slow), 4.3, 1e30])
def test_any_size_of_tile(cli, tile):
    terrain(1, 500, (9, 9)).tofile("in.bin")
    assert_same_file(cli, "run", unet(), "in.bin", "--tap", "mid", tiling=["--tile", tile])


@pytest.mark.slow
def test_a_halo_that_is_one_voxel_short_shows(cli, monkeypatch):
    from spcli.engine.halo import Halo

    around = Halo.around

    def short(halo, box):
        return {name: tuple((a, b - 1) for a, b in s) for name, s in around(halo, box).items()}

    terrain(1, 9000).tofile("in.bin")
    monkeypatch.setattr(Halo, "around", short)
    with pytest.raises(AssertionError):
        assert_same_file(cli, "run", unet(), "in.bin", tiling=["--tile", 6])


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".laz", []),
        (".las", ["--channels", "mid:0,5", "--precision", "bf16"]),
        (".npz", ["--units", "ft", "--field", "intensity=intensity/3"]),
        (".parquet", ["--crop", "-5,-5,-5,5,5,5"]),
    ],
)
@pytest.mark.slow
def test_a_survey_that_is_read_in_parts(cli, small_parts, suffix, options):
    red = np.arange(3000) // 8  # Only the last parts show that colours have 16 bits.
    write_las("in.laz", terrain(2), corner=(500_000, 4_100_000, 30), red=red)
    run = "run", unet(features=["x", "red"], origin="min"), "in.laz", "--recenter", *options
    assert assert_same_file(cli, *run, tiling=["--tile", 3], suffix=suffix) > 1


@pytest.mark.parametrize("name", ["in.laz", "in.ply"])
@pytest.mark.parametrize("suffix", [".laz", ".npz"])
def test_wide_points_keep_their_results(cli, small_parts, name, suffix):
    fields = dict(zip(["x", "y", "z", "intensity"], terrain(2).T, strict=True))
    fields |= {f"f{index}": np.arange(3000) / (index + 2) for index in range(40)}
    write_cloud(Path(name), spcli.PointCloud(fields))
    assert_same_file(cli, "run", unet(), name, "--recenter", tiling=["--tile", 9], suffix=suffix)


def test_a_laz_is_decompressed_in_whole_parts(cli, small_parts, monkeypatch):
    """Checking its `exact_intensity` takes a pass of its own, and storing it another."""
    fields = dict(zip("xyz", terrain(2).T, strict=False)) | {"intensity": np.arange(3000) / 7}
    write_cloud(Path("in.laz"), spcli.PointCloud(fields))
    lengths, read_points = [], laz.read_points

    def counted(*arguments):
        for records in read_points(*arguments):
            lengths.append(len(records))
            yield records

    monkeypatch.setattr(laz, "read_points", counted)
    cli("run", unet(), "in.laz", "--seed", 0, "--tile", 9, "-o", "out.laz")
    assert lengths == [700, 700, 700, 700, 200] * 2


def test_labels_of_a_coloured_survey_that_is_read_in_parts(cli, small_parts):
    write_las("in.laz", terrain(2), red=np.arange(3000))
    assert_same_file(cli, "run", unet(), "in.laz", tiling=["--tile", 9], suffix=".label")


@pytest.mark.parametrize("suffix", [".npz", ".laz"])
def test_voxelize_in_tiles(cli, small_parts, suffix):
    write_las("in.las", terrain(3), point_format=1)
    assert_same_file(cli, "voxelize", "in.las", "--size", 0.9, tiling=["--tile", 4], suffix=suffix)


@pytest.mark.parametrize("suffix", [".npz", ".laz"])
def test_a_cloud_with_nothing_kept(cli, suffix):
    write_las("in.laz", terrain(3))
    run = "run", unet(range=[90, 90, 90, 99, 99, 99]), "in.laz"
    assert assert_same_file(cli, *run, tiling=["--tile", 4], suffix=suffix) == 0


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("street", []),
        ("minkunet", ["--set", "params.width=0.125"]),
        ("second", ["--set", "voxelize.max_voxels=null"]),
    ],
)
@pytest.mark.slow
def test_presets(cli, preset, options):
    assert (
        assert_same_file(cli, "run", preset, "sample:street", *options, tiling=["--tile", 30]) > 3
    )


def test_the_site_wise_layers_have_no_seams(cli):
    layers = [
        *UNET[:3],
        {"name": "norm", "op": "layer_norm"},
        {"name": "smooth", "op": "gelu"},
        {"name": "part", "op": "slice_channels", "start": 1, "stop": 7},
        {"name": "wide", "op": "subm_conv", "out": 3, "kernel": [5, 3, 1]},
        {"name": "gate", "op": "sum_channels", "group": 3},
        {"name": "soft", "op": "silu"},
        {"name": "gated", "op": "multiply", "from": ["part", "soft"]},
        {"name": "squared", "op": "multiply", "from": ["gated", "part"]},
        {"name": "bounded", "op": "clamp", "min": -0.02, "max": 0.05},
        UNET[4],
    ]
    terrain(7).tofile("in.bin")
    run = "run", unet(layers), "in.bin", "--tap", "all"
    assert assert_same_file(cli, *run, tiling=["--tile", 7]) > 4


@pytest.mark.parametrize(
    ("layers", "op"),
    [
        ([{"op": "densify"}], "densify"),
        (
            [{"name": "mean", "op": "global_pool"}, {"op": "multiply", "from": ["input", "mean"]}],
            "global_pool",
        ),
    ],
)
def test_a_layer_that_sees_the_whole_cloud_is_refused(cli, layers, op):
    terrain(7, 50).tofile("in.bin")
    config = unet(layers, range=[-9, -9, -2, 9, 9, 2])
    cli.refuses("run", config, "in.bin", "--tile", 5, says=["cannot be tiled", op])


def test_what_cannot_be_tiled_says_why(cli):
    cli.refuses("run", "second", "sample:street", "--tile", 9, says=["max_voxels", "--set"])
    np.savez("in.npz", coords=[[0, 1, 2, 3]], features=[[1, 2]])
    cli.refuses("run", unet(), "in.npz", "--tile", 9, says=["in.npz", "a tensor"])


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".laz", []),
        (".npz", ["--tap", "level1"]),
        (".npz", ["--precision", "bf16"]),
        (".npz", ["--precision", "int8", "-w", "q.safetensors"]),
    ],
)
def test_coarse_levels_are_computed_once(cli, small_parts, monkeypatch, suffix, options):
    write_las("in.laz", terrain(8, 2000, (60, 20)))
    run = "run", deep_unet(), "in.laz", *options
    if "int8" in options:
        cli("quantize", *run[1:3], "--seed", 0, "-o", "q.safetensors")
    monkeypatch.setattr("spcli.jobs.tiling.cutting._TILE_ROWS", 100)  # The coarse stage is cut too.
    assert assert_same_file(cli, *run, tiling=["--tile", 25], suffix=suffix) >= 4


def test_coarse_levels_are_cut_without_a_limit_on_memory(cli, monkeypatch):
    write_las("in.laz", terrain(8, 6000, (120, 20)))
    monkeypatch.setattr("spcli.jobs.whole._LARGEST_HELD_FILE", 1000)
    monkeypatch.setattr("spcli.jobs.tiling.cutting._TILE_ROWS", 20)
    boxes = []

    def cut(*arguments):
        boxes.extend(cut_coarse_stage(*arguments))
        return boxes

    monkeypatch.setattr("spcli.jobs.tiling.tiles.cut_coarse_stage", cut)
    cli("run", deep_unet(), "in.laz")
    assert len(boxes) > 1


def test_halos_are_narrow_and_sites_count_once(cli):
    write_las("in.laz", terrain(8, 6000, (90, 70)))
    run = "run", deep_unet(), "in.laz", "--json"
    (whole,), (tiled,) = cli(*run).json["files"], cli(*run, "--tile", 32).json["files"]
    assert tiled["tiled_voxels"] < 2 * whole["voxels"]  # The whole halo would make it over 4.
    sites = [{layer["name"]: layer["sites"] for layer in f["layers"]} for f in (whole, tiled)]
    assert sites[0] == sites[1]


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".npz"])
def test_a_large_file_streams_without_being_asked(cli, small_parts, monkeypatch, suffix):
    write_las("in.laz", terrain(8, 3000, (60, 40)), red=np.arange(3000) // 8)
    run = "run", deep_unet(), "in.laz", "--seed", 0, "-o"
    cli(*run, f"whole{suffix}")
    monkeypatch.setattr("spcli.jobs.whole._LARGEST_HELD_FILE", 1000)
    assert cli(*run, f"streamed{suffix}", "--json").json["files"][0]["tiles"] == 1
    assert Path(f"streamed{suffix}").read_bytes() == Path(f"whole{suffix}").read_bytes()


def write_mosaic(network=unet):
    """Three files, whose borders cut through voxels, and the cloud that they make."""
    rows, corner = terrain(4, 5000), (500_000, 4_100_000, 0)
    side = np.where(rows[:, 0] < 1.13, 0, np.where(rows[:, 1] < 2.71, 1, 2))
    for index in range(3):
        write_las(f"in/{index}.laz", rows[side == index], corner=corner)
    write_las("all.laz", rows[np.argsort(side, kind="stable")], corner=corner)
    return "run", network(origin="min", features=["x", "intensity"]), "--recenter", "--seed", 0


@pytest.mark.parametrize("tiling", [[], ["--tile", 4]])
@pytest.mark.parametrize("network", [unet, deep_unet])
def test_a_mosaic_is_labelled_as_one_cloud(cli, network, tiling):
    run = *write_mosaic(network), "--channels", "scores"
    cli(*run, "all.laz", "-o", "whole.laz")
    cli(*run, "in", "--mosaic", *tiling, "--format", "laz", "-o", "out")
    parts = [laspy.read(f"out/{index}.laz").points.array for index in range(3)]
    assert np.concatenate(parts).tobytes() == laspy.read("whole.laz").points.array.tobytes()


@pytest.mark.slow
def test_a_mosaics_results_files(cli):
    def on_points(path):
        results = spcli.read_results(path)
        return results.tensors["scores"].features[results.point_voxel]

    run = write_mosaic()
    cli(*run, "all.laz", "-o", "whole.npz")
    cli(*run, "in", "--mosaic", "-o", "out")
    parts = [on_points(f"out/{index}.npz") for index in range(3)]
    np.testing.assert_array_equal(np.concatenate(parts), on_points("whole.npz"))


def test_a_mosaic_resumes_with_the_halos_of_files_that_are_done(cli):
    job = *write_mosaic(), "in", "--mosaic", "--format", "laz", "-o", "out", "--json"

    def skipped(code=0):
        return [file.get("skipped", False) for file in cli(*job, code=code).json["files"]]

    assert skipped() == [False] * 3
    before = outputs("out")
    Path("out/1.laz").unlink()
    assert skipped() == [True, False, True]
    assert outputs("out") == before
    Path("in/2.laz").write_bytes(Path("in/2.laz").read_bytes()[:-500])
    assert skipped(code=3) == [False] * 3
    assert "may depend on the points of in/2.laz" in cli(*job, code=3).err


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_tiled_or_refused(cli, monkeypatch):
    terrain(5, 40_000, (90, 90)).tofile("in.bin")
    wide = [{**layer, "out": 256} if layer["name"] == "scores" else layer for layer in UNET]
    run = "run", unet(wide), "in.bin"
    cli(*run, "-o", "whole.npz")
    monkeypatch.setattr("spcli.jobs.memory.available_memory", lambda: 0)
    assert cli(*run, "-o", "tiled.npz", "--json").json["files"][0]["tiles"] > 1
    assert Path("tiled.npz").read_bytes() == Path("whole.npz").read_bytes()
    unet([*wide, {"op": "global_pool"}])
    cli.refuses(*run, "-o", "none.npz", says=["in.bin", "needs about", "global_pool"])
    cli.refuses(*run, "--max-memory", "20M", says=["less than"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("suffix", [".laz", ".npz"])
@pytest.mark.slow
def test_the_process_stays_within_max_memory(suffix):
    write_las("in.laz", terrain(6, 900_000, (500, 400)))
    layers = [{"op": "subm_conv", "out": 96, "kernel": 3}, {"op": "linear", "out": 96}, UNET[-1]]

    def peak(target, *options):
        options += "--seed", 0
        code, errors, most = run_with_peak("run", unet(layers), "in.laz", "-o", target, *options)
        assert code == 0, errors
        return most

    assert peak(f"tiled{suffix}", "--max-memory", "300M") < 300 < peak(f"whole{suffix}") / 1.5
    assert Path(f"tiled{suffix}").read_bytes() == Path(f"whole{suffix}").read_bytes()


def test_a_dense_cloud_is_not_cut_finer_than_the_store(cli, monkeypatch):
    write_las("in.las", terrain(0, 2000, (9, 9)))
    monkeypatch.setattr("spcli.jobs.whole._LARGEST_HELD_FILE", 1000)
    monkeypatch.setattr("spcli.jobs.tiling.cutting._TILE_ROWS", 100)
    assert cli("voxelize", "in.las", "--size", 1, "--json").json["files"][0]["tiles"] == 1
