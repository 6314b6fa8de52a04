import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.detectors import box

import spcli

open3d = pytest.importorskip("open3d", exc_type=ImportError)


@pytest.mark.parametrize("suffix", ["pcd", "ply"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_reads_what_the_other_writes(cli, suffix, dtype):
    rng = np.random.default_rng(0)
    xyz, normals = rng.standard_normal((2, 50, 3)).astype(dtype)
    colors = rng.integers(256, size=(50, 3), dtype="u1")
    np.savez("in.npz", points=xyz, colors=colors, normals=normals, label=np.arange(50))
    stored = "f4" if suffix == "pcd" else dtype  # PCL's point types load nothing else.
    assert cli("convert", "in.npz", f"ours.{suffix}").err == ""
    xyz, normals = xyz.astype(stored), normals.astype(stored)
    read = open3d.t.io.read_point_cloud(f"ours.{suffix}")
    for found, expected in (
        (read.point.positions, xyz),
        (read.point.colors, colors),
        (read.point.normals, normals),
    ):
        np.testing.assert_array_equal(found.numpy(), expected)
    np.testing.assert_array_equal(open3d.io.read_point_cloud(f"ours.{suffix}").points, xyz)
    for options in ({}, {"compressed": True}, {"write_ascii": True}):
        open3d.io.write_point_cloud(f"theirs.{suffix}", read.to_legacy(), **options)
        cloud = spcli.read_cloud(f"theirs.{suffix}")
        np.testing.assert_allclose(cloud.xyz, xyz, rtol=1e-5)
        np.testing.assert_array_equal(cloud["g"], colors[:, 1])


def test_normals_and_outliers_on_a_slope_far_from_the_origin(cli):
    x, y = np.mgrid[:20, :20].reshape(2, -1) / 10
    points = np.vstack([np.stack([x, y, -0.75 * x], 1), [[1, 1, 30], [np.nan] * 3]])
    np.save("in.npy", np.add(points, [770_600, 6_277_500, 20]))
    flags = ("--remove-outliers", "--normals", "--set", "voxelize.features=nx,ny,nz")
    assert "1 stray points" in cli("voxelize", "in.npy", "--size", 0.5, *flags, "-o", "a.npz").out
    results = spcli.read_results("a.npz")
    assert np.flatnonzero(results.point_voxel < 0).tolist() == [400, 401]
    assert np.abs(results.tensors["input"].features - [0.6, 0, 0.8]).max() < 1e-5


@pytest.mark.skipif(not (shutil.which("xvfb-run") and shutil.which("xdotool")), reason="needs Xvfb")
@pytest.mark.parametrize("file", ["sample:street", "voxels.npz", "sample:street --boxes b.json"])
def test_the_window_opens_draws_and_closes(cli, file):
    cli("voxelize", "sample:street", "--size", 0.5, "-o", "voxels.npz")
    Path("b.json").write_text(json.dumps([box(center=(0, 0, 9), size=(30, 12, 4))]))
    # In Open3D's window, P saves the screen and Q closes it.
    script = f"""{sys.executable} -m spcli view {file} &
        window=$(xdotool search --sync --onlyvisible --name '^spcli: ')
        for attempt in $(seq 30); do
          sleep 0.5; xdotool windowfocus $window key p; ls ScreenCapture*.png && break
        done
        sleep 1; xdotool key q; wait $!"""
    subprocess.run(["xvfb-run", "-a", "timeout", "90", "sh", "-c", script], check=True)
    picture = np.asarray(open3d.io.read_image(str(min(Path().glob("ScreenCapture*.png")))))
    assert (picture.min(axis=2) < 200).mean() > 0.002
    if "--boxes" in file:  # The points are grey, and the first class is blue.
        assert (picture[..., 2].astype(int) - picture[..., 0] > 100).sum() > 200
