from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from support.networks import load

import spcli
from spcli.errors import SettingError
from spcli.inputs.grid import VoxelSettings, make_grid

quiet = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")


def cloud_of(points, dtype=np.float64, **fields):
    columns = np.array(points, dtype).reshape(-1, 3).T
    return spcli.PointCloud(dict(zip("xyz", columns, strict=True)) | fields)


def voxelize(cloud, threads=2, **settings):
    return load([], sections={"voxelize": settings}, threads=threads).voxelize(cloud)


def one_point_at_a_time(points, values, settings):
    kind = np.dtype(settings["arithmetic"])
    size = np.array(settings["size"], kind)
    low, high = np.array(settings.get("range", [0] * 6), kind).reshape(2, 3)
    rounded = np.rint if settings["rounding"] == "nearest" else np.floor
    voxels, cells, fates = {}, [], Counter()
    for point, value in zip(points, values, strict=True):
        index = rounded((point.astype(kind) - low) / size)
        if not np.isfinite([*point, value]).all():
            fate = "non_finite"
        elif "range" in settings and ((index < 0) | (index >= np.round((high - low) / size))).any():
            fate = "out_of_range"
        elif (cell := tuple(index)) not in voxels and len(voxels) == settings.get("max_voxels"):
            fate = "over_voxel_cap"
        elif len(voxels.setdefault(cell, [])) == settings.get("max_points"):
            fate = "over_point_cap"
        else:
            fate = "kept"
            voxels[cell].append(float(value))
        fates[fate] += 1
        cells.append(cell if fate == "kept" else None)
    reducers = {"mean": lambda v: sum(v) / len(v), "sum": sum, "max": max, "first": lambda v: v[0]}
    rows = {cell: row for row, cell in enumerate(sorted(voxels))}
    coords = np.array(list(rows))
    if settings["origin"] == "min":
        coords -= coords.min(axis=0)
    features = np.float32([reducers[settings["reduce"]](voxels[cell]) for cell in rows])
    return coords, features, [rows.get(cell, -1) for cell in cells], fates


@quiet
@pytest.mark.parametrize("seed", range(40))
def test_against_one_point_at_a_time(seed):
    rng = np.random.default_rng(seed)
    count = 20_000 if seed < 3 else 1500
    points = rng.uniform(-2, 2, (count, 3)).round(2).astype(rng.choice(["f4", "f8"]))
    values = rng.standard_normal(count).astype(np.float32)
    points[rng.integers(count, size=9), rng.integers(3, size=9)] = [np.nan, np.inf, -np.inf] * 3
    values[rng.integers(count, size=5)] = np.nan
    settings = {
        "size": [0.3, 0.2, 0.7],
        "features": ["value"],
        "reduce": str(rng.choice(["mean", "first", "max", "sum"])),
        "arithmetic": str(rng.choice(["float32", "float64"])),
        "rounding": str(rng.choice(["floor", "nearest"])),
        "origin": str(rng.choice(["zero", "min"])),
    }
    optional = {"range": [-1.5, -1, -2.1, 1.6, 1.8, 1.4], "max_points": 2, "max_voxels": 300}
    settings |= {key: value for key, value in optional.items() if rng.random() < 0.5}
    found = voxelize(cloud_of(points, points.dtype, value=values), 1 + seed % 3, **settings)
    coords, features, point_voxel, fates = one_point_at_a_time(points, values, settings)
    np.testing.assert_array_equal(found.tensor.coords, np.pad(coords, ((0, 0), (1, 0))))
    np.testing.assert_array_equal(found.tensor.features[:, 0], features)
    np.testing.assert_array_equal(found.point_voxel, point_voxel)
    assert +Counter(asdict(found.counts)) == fates


def test_stored_computed_and_constant_features_keep_their_order():
    x = np.arange(40_001) + 0.25  # More points than are computed at once.
    cloud = cloud_of(np.stack([x, 0 * x, 0 * x], axis=1), value=-x)
    features = ["x % 2", "value", 7, {"field": "value", "scale": 2, "shift": 1}, "x * value"]
    found = voxelize(cloud, size=1, features=features).tensor.features
    expected = np.stack([x % 2, -x, 7 + 0 * x, 1 - 2 * x, -x * x], axis=1)
    np.testing.assert_array_equal(found, expected.astype(np.float32))


@pytest.mark.parametrize("reduce", ["sum", "first"])
def test_many_channels_of_both_types(reduce):
    rng = np.random.default_rng(0)
    x = rng.integers(5003, size=40_001)
    fields = {f"f{c}": rng.standard_normal(len(x)).astype(f"f{4 << c % 2}") for c in range(11)}
    cloud = cloud_of(np.stack([x, 0 * x, 0 * x], axis=1), **fields)
    found = voxelize(cloud, size=1, features=list(fields), reduce=reduce).tensor.features
    _, first, rows = np.unique(x, return_index=True, return_inverse=True)
    expected = [np.bincount(rows, v) if reduce == "sum" else v[first] for v in fields.values()]
    np.testing.assert_array_equal(found, np.float32(expected).T)


def test_the_only_voxel_is_kept():
    points = [[68.9309, 31.5947, 0.86], [69.0586, 31.459, 0.8594]]
    found = voxelize(cloud_of(points), size=[0.32, 0.32, 6], range=[0, -39.68, -3, 69.12, 39.68, 3])
    np.testing.assert_array_equal(found.tensor.features, np.float32([np.mean(points, axis=0)]))


def test_a_mean_does_not_carry_over():
    cloud = cloud_of([[0, 0, 0], [1, 0, 0]], value=[2, 10])
    found = voxelize(cloud, size=0.5, max_points=10, features=["value"])
    assert found.tensor.features.tolist() == [[2], [10]]


def test_open_voxels_keep_filling_past_the_cap():
    found = voxelize(cloud_of([[5, 0, 0], [1, 0, 0], [2, 0, 0], [5, 0, 0]]), size=1, max_voxels=2)
    assert (found.point_voxel.tolist(), found.counts.over_voxel_cap) == ([1, 0, -1, 1], 1)


def test_the_upper_end_of_the_range():
    cloud = cloud_of([[0, 39.999996, 0], [0, 0, 0], [1e30, 0, 0], [0, 0, 0]], np.float32)
    settings = {"size": 0.05, "range": [0, -40, 0, 1, 40, 1], "shape": [20, 1700, 20]}
    assert voxelize(cloud, **settings).tensor.coords[:, 2].tolist() == [800, 1599]
    assert voxelize(cloud, **settings, arithmetic="float32").counts.out_of_range == 2


def test_two_axes():
    found = voxelize(cloud_of([[0.5, -1.5, 7], [0.6, -1.1, 9]]), size=[1, 1], features=["z"])
    assert (found.tensor.coords.tolist(), found.tensor.features.tolist()) == ([[0, 0, -2]], [[8]])


@pytest.mark.parametrize("rounding", ["floor", "nearest"])
def test_the_origin_places_each_voxel_around_its_points(rounding):
    points = np.random.default_rng(0).uniform(-3, -2, (200, 3))
    found = voxelize(cloud_of(points), size=0.25, origin="min", rounding=rounding)
    corners = found.origin + found.tensor.coords[found.point_voxel, 1:] * 0.25
    assert ((corners <= points) & (points <= corners + 0.25)).all()


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 255), ("u2", 65535), ("f4", 1)])
def test_one_config_serves_every_colour_scale(dtype, top):
    colors = {"red": [top], "green": [top / 5], "blue": [0]}
    cloud = cloud_of([[0, 0, 0]], **{name: np.array(v).astype(dtype) for name, v in colors.items()})
    features = [{"field": name, "scale": 1 / 255, "shift": -0.5} for name in ("r", "green", "b")]
    assert cloud.color_scale == top
    found = voxelize(cloud, size=1, features=features).tensor.features
    np.testing.assert_allclose(found, [[0.5, -0.3, -0.5]], atol=1e-7)


def test_adjustments_apply_in_order():
    cloud = cloud_of([[1, 0, 0], [2, 0, 0], [9, 0, 0]], reflectivity=[51, 255, 0])
    turn = [[0, -1, 0, 100], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    fields = {"intensity": "reflectivity/255", "time": "0"}
    box = [-1, -2, -1, 1, 2, 1]
    moved = spcli.adjust_cloud(cloud, fields=fields, transform=turn, recenter=True, crop=box)
    found = voxelize(moved, size=1, features=["x", "y", "intensity", "time"])
    np.testing.assert_allclose(found.tensor.features, [[0, -1, 0.2, 0], [0, 0, 1, 0]])
    assert (found.point_voxel.tolist(), found.counts.cropped) == ([0, 1, -1], 1)


@pytest.mark.parametrize("text", ["__import__('os').getcwd()", "x.real", "x[0]", "(" * 9999, "1 +"])
def test_a_field_is_never_code(text):
    with pytest.raises(spcli.SpcliError):
        spcli.adjust_cloud(cloud_of([[0, 0, 0]]), fields={"time": text})


def test_float32_is_refused_where_it_is_coarser_than_a_voxel():
    cloud = cloud_of([[770_600, 6_277_500, 20]])
    with pytest.raises(spcli.SpcliError, match=r"(?s)coarser than a voxel.*recenter=True"):
        voxelize(cloud, size=0.05, arithmetic="float32")
    assert len(voxelize(cloud, size=0.05).tensor) == 1


@pytest.mark.parametrize(
    ("preset", "flags", "warning"),
    [
        ("second", ["--transform", "1,0,0,500,0,1,0,0,0,0,1,0"], "all points were dropped"),
        ("second", ["--set", "voxelize.max_voxels=99"], "most points were dropped"),
        ("minkunet", ["--transform", "100,0,0,0,0,100,0,0,0,0,100,0"], "isolated"),
        ("second", ["--field", "intensity=intensity*255"], "far outside the range 0 to 1"),
    ],
)
def test_a_scan_that_does_not_fit_is_pointed_out(cli, preset, flags, warning):
    assert cli("voxelize", "sample:street", "-c", preset).err == ""
    assert warning in cli("voxelize", "sample:street", "-c", preset, *flags).err


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("size", {"size": (1, 1, 1, 1)}),
        ("range", {"range": (0, 0, 0)}),
        ("range", {"range": (0, 0, 0, 1, 1, -1)}),
        ("shape", {"shape": (2, 2, 2)}),
        ("shape", {"range": (0, 0, 0, 3, 3, 3), "shape": (2, 2, 2)}),
        ("features", {"features": ("x +",)}),
    ],
)
def test_a_bad_setting_is_named_by_its_key(key, settings):
    with pytest.raises(SettingError) as refused:
        make_grid(VoxelSettings(**{"size": 1} | settings))
    assert refused.value.key == key
