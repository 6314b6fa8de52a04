"""Whole commands from start to finish, on sweeps and on surveys, and reading a file in Python."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import laspy
import numpy as np
from network_cases import scan_arguments, scan_for
from sides import Call, Case, Command, Peer, Setup, if_installed
from sides import spcli as command

import spcli

SURVEY_POINTS = 9_500_000  # A third of a national survey's square kilometre.
_READ = """
import sys, laspy
for path in sys.argv[1:]:
    with laspy.open(path) as reader:
        for points in reader.chunk_iterator(1_000_000):
            pass
"""
_COPY = """
import sys, laspy
with laspy.open(sys.argv[1]) as reader, laspy.open("out.laz", "w", header=reader.header) as writer:
    for points in reader.chunk_iterator(1_000_000):
        writer.write_points(points)
"""


def write_sweeps(folder: Path, scan: Path, count: int) -> Path:
    """Copies of a KITTI sweep, each moved by a hair, so that all take the same work."""
    points = np.fromfile(scan, np.float32).reshape(-1, 4)
    folder.mkdir()
    for index in range(count):
        (points + np.array([index * 1e-4, 0, 0, 0], np.float32)).tofile(folder / f"{index:06}.bin")
    return folder


def sweeps(setup: Setup) -> Iterator[Case]:
    def case(title: str, *arguments: object, peer: Command | None = None) -> Case:
        ours = command(*arguments)
        peers = if_installed("spconv", Peer("A spconv script", peer, 3)) if peer else []
        return Case(title, {"": ours}, peers + setup.on_baseline(ours))

    def script(source: Path) -> Command:
        path = Path(__file__).with_name("spconv_script.py").resolve()
        return Command([sys.executable, path, source, "out", setup.threads])

    scan, count = scan_for(setup, "second")[0], math.ceil(40 * setup.scale)
    folder, threads = write_sweeps(setup.scratch / "in", scan, count), f"--threads={setup.threads}"
    yield case("`--help`", "--help")
    run, to_laz = (
        ("run", "second", threads),
        ("run", "street", threads, "--format=laz", "-o", "out"),
    )
    yield case("`run second`, one sweep", *run, scan, "-o", "out.npz", peer=script(scan))
    yield case(f"`run second`, {count} sweeps", *run, folder, "-o", "out", peer=script(folder))
    yield case(f"`run street`, {count} sweeps to LAZ", *to_laz, folder)
    yield case(f"`voxelize`, {count} sweeps", "voxelize", folder, "-c", "second", "-o", "out")
    for preset, size in (("second", "one sweep"), ("centerpoint", "ten joined sweeps")):
        given = preset, *scan_arguments(setup, preset), threads
        yield case(f"`bench {preset}`, {size}", "bench", *given)
        yield case(f"`check {preset}`, {size}", "check", *given)
        yield case(f"`diff {preset} --against dense`, {size}", "diff", *given, "--against=dense")
        yield case(f"`quantize {preset}`, {size}", "quantize", *given, "--seed=0", "-o", "q.npz")


def write_survey(path: Path, tile: laspy.LasData, points: int) -> Path:
    """Copies of the tile on a grid, mirrored so that the terrain is continuous across the seams."""
    copies = math.ceil(points / len(tile))
    columns = math.ceil(math.sqrt(copies))
    with laspy.open(path, "w", header=tile.header) as writer:
        for index in range(copies):
            records = tile.points[: points - index * len(tile)].copy()
            for axis, place in zip("XY", divmod(index, columns), strict=True):
                low, high = tile.points.array[axis].min(), tile.points.array[axis].max()
                values = records.array[axis]
                if place % 2:
                    values[:] = high - (values - low)
                values += place * (high - low + 1)
            writer.write_points(records)
    return path


def write_mosaic(folder: Path, survey: Path, side: int = 10) -> Path:
    """The survey as side x side files, each of which is smaller than `airborne`'s halo."""
    folder.mkdir()
    whole = laspy.read(survey)
    column, row = ((axis - axis.min()) // (np.ptp(axis) // side + 1) for axis in (whole.X, whole.Y))
    for place in np.unique(places := column * side + row):
        whole[places == place].write(folder / f"{place:03}.laz")
    return folder


def surveys(setup: Setup) -> Iterator[Case]:
    if (tile := setup.tile) is None:
        command("convert", "sample:survey", tile := setup.scratch / "tile.las").cost()
    sizes = [round(SURVEY_POINTS * setup.scale)] + [100_000] * (setup.scale == 1)
    for points in sizes:
        survey = write_survey(setup.scratch / f"{points}.laz", laspy.read(tile), points)
        yield from survey_cases(setup, survey, points)


def survey_cases(setup: Setup, survey: Path, points: int) -> Iterator[Case]:
    """laspy only reads, or reads and writes, in chunks. That is a floor, and not a rival."""
    is_large, twin = points > 1e6, survey.with_stem(f"{survey.stem}_twin")
    twin.write_bytes(survey.read_bytes())

    def case(title: str, ours: Command, *peers: Peer, megabytes: float | None = None) -> Case:
        installed = [p for peer in peers for p in if_installed(peer.name.lower(), peer)]
        installed += [] if is_large else setup.on_baseline(ours)
        return Case(f"{title}, {points:,} points", {"": ours}, installed, most_megabytes=megabytes)

    def floor(script: str, most_times: float, *more: Path) -> Peer:
        side = Command([sys.executable, "-c", script, survey, *more])
        return Peer("laspy", side, 1 / most_times if is_large else 0)

    def pdal(*arguments: object) -> Peer:
        return Peer("PDAL", Command(["pdal", *arguments]), 1 if is_large else 0)

    out, translate = ("-o", "out.laz"), ("translate", survey, "out.laz")
    ours = command("info", survey)
    yield case("`info`", ours, floor(_READ, 1.5), pdal("info", "--stats", survey), megabytes=500)
    ours = command("view", survey, "-o", "out.png")
    yield case("`view -o`", ours, floor(_READ, 3), megabytes=700)
    ours = command("evaluate", twin, survey, "--classes=asprs")
    yield case("`evaluate`", ours, floor(_READ, 1.5, twin), megabytes=500)
    ours, theirs = command("convert", survey, "out.laz"), pdal(*translate)
    yield case("`convert`", ours, floor(_COPY, 1.5), theirs, megabytes=500)
    ours, theirs = command("merge", survey, twin, *out), pdal("merge", survey, twin, "out.laz")
    yield case("`merge` of two", ours, theirs, megabytes=500)
    ours = command("voxelize", survey, "--size=0.5", *out)
    theirs = pdal(*translate, "voxeldownsize", "--filters.voxeldownsize.cell=0.5")
    yield case("`voxelize`", ours, floor(_COPY, 2.5), theirs)
    ours, megabytes = command("run", "airborne", survey, *out), 1500 if points < 1e7 else None
    yield case("`run airborne`", ours, floor(_COPY, 2.5), megabytes=megabytes)
    ours = command("run", "airborne", survey, *out, "--max-memory=1G")
    yield case("`run airborne --max-memory 1G`", ours, floor(_COPY, 3.5), megabytes=1000)
    if points <= SURVEY_POINTS:  # laspy cuts it in memory.
        mosaic = write_mosaic(survey.with_suffix(""), survey)
        ours = command("run", "airborne", mosaic, "--mosaic", "--format=laz", "-o", "out")
        yield case("`run airborne --mosaic` on 100 files", ours, floor(_COPY, math.inf))
    ours = command("quantize", "airborne", survey, "-o", "q.npz")
    yield case("`quantize airborne`", ours)
    ours = command("train", "airborne", survey, "--steps=10", "-o", "tuned")
    yield case("`train airborne --steps 10`", ours)


def read_with(module: str, function: str, path: Path) -> Callable[[], None]:
    read = getattr(import_module(module), function)

    def call() -> None:
        read(str(path))

    return call


def reading(setup: Setup) -> Iterator[Case]:
    street, points = spcli.read_cloud("sample:street").xyz, round(1e6 * setup.scale)
    xyz = np.concatenate([street + 7.0 * copy for copy in range(1 + points // len(street))])
    np.save(source := setup.scratch / "points.npy", xyz := xyz[:points].astype(float).round(3))
    files = {"points.laz": ("laspy", "read", 0.8), "points.csv": ("pyarrow.csv", "read_csv", 0.7)}
    for name in files:
        command("convert", source, setup.scratch / name).cost()
    if find_spec("open3d"):
        import open3d

        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(xyz))
        cloud.colors = open3d.utility.Vector3dVector(xyz % 1)
        for name in ("binary.pcd", "compressed.pcd", "ascii.pcd", "binary.ply", "ascii.ply"):
            options = {"write_ascii": "ascii" in name, "compressed": "compressed" in name}
            open3d.io.write_point_cloud(str(setup.scratch / name), cloud, **options)
            files[name] = "open3d.io", "read_point_cloud", 2
        np.savetxt(setup.scratch / "aligned.xyz", xyz, "%12.3f")
        files["aligned.xyz"] = "open3d.io", "read_point_cloud", 2
    for name, (module, function, least) in files.items():
        ours = Call(partial(read_with, "spcli", "read_cloud", setup.scratch / name))
        theirs = Call(partial(read_with, module, function, setup.scratch / name))
        peers = [Peer(module.partition(".")[0], theirs, least), *setup.on_baseline(ours)]
        yield Case(f"`{name}`, {points:,} points", {"": ours}, peers)
