"""Where a network's own pipeline prepares the cloud, its preset does the same or warns."""

from pathlib import Path

import numpy as np
import pytest

import spcli


def trunk():
    """A cylinder along y, and for each point the direction to its axis."""
    rng = np.random.default_rng(0)
    angle, height = rng.uniform(0, 2 * np.pi, 12_000), rng.uniform(0, 1, 12_000)
    outwards = np.stack([np.cos(angle), 0 * angle, np.sin(angle)], axis=1)
    return 0.1 * outwards + height[:, None] * [0, 1, 0], -outwards


@pytest.mark.parametrize(("distance", "flags"), [(0, []), (20, []), (500, ["--recenter"])])
def test_smarttree_points_to_the_axis_of_a_trunk(cli, outside, distance, flags):
    points, inwards = trunk()
    np.save("trunk.npy", points - [distance, 0, 0])
    weights = outside / "data/weights/smarttree_noble-elevator-58_weights.pt"
    assert cli("run", "smarttree", "trunk.npy", "-w", weights, *flags, "-o", "out.npz").err == ""
    results = spcli.read_results("out.npz")
    directions = results.tensors["direction_head"].features[results.point_voxel]
    assert np.mean((directions * inwards).sum(1) / np.linalg.norm(directions, axis=1)) > 0.97


@pytest.mark.parametrize("offset", [[-35, 0, 0], [0, 100, 0], [0, 0, 50]])
def test_smarttree_warns_of_a_distant_cloud(cli, offset):
    np.save("trunk.npy", trunk()[0] + offset)
    assert "--recenter" in cli("voxelize", "trunk.npy", "-c", "smarttree", "-o", "out.npz").err


def test_spunet_clamps_as_pointcept_does():
    points = [[1, 2, -1, 0.1], [50, -36, 3, 0.2], [60, -40, 2.5, 0.3], [np.inf, 0, 0, 0.4]]
    points = np.array(points + 3 * points[:1], np.float32)
    Path("mine.yaml").write_text("extends: spunet\nparams: {width: 0.04}")

    def voxels(*overrides):
        return spcli.Model.load("mine.yaml", overrides=overrides).voxelize(points).tensor

    for clamped in (voxels(), voxels("voxelize.limits.clamp=null")):
        np.testing.assert_allclose(clamped.features, [[1, 2, -1, 0.1], [35.2, -35.2, 2, 0.2]])
        assert clamped.coords[:, 1:].tolist() == [[0, 744, 0], [684, 0, 60]]
    assert len(voxels("voxelize.limits.clamp=false")) == 3
    with pytest.raises(spcli.SpcliError, match="min above its max"):
        voxels("voxelize.limits.min=0,40,0")
