"""Reading a cloud in parts gives what reading it whole does."""

import laspy
import numpy as np
import pytest

from spcli.inputs.reader import CloudReader


@pytest.mark.parametrize("name", ["a.laz", "a.npy"])
@pytest.mark.parametrize("recenter", [False, True])
def test_parts_together_are_the_whole_cloud(tmp_path, name, recenter):
    xyz = np.random.default_rng(0).uniform(0, 100, (1000, 3)).round(2)
    if name == "a.laz":
        file = laspy.create(point_format=3)
        file.x, file.y, file.z = xyz.T
        file.red = np.arange(1000) // 3  # Only the last parts pass 255.
        file.write(tmp_path / name)
    else:
        np.save(tmp_path / name, xyz)
    reader = CloudReader(recenter=recenter)
    parts = list(reader.parts(reader.only_source(str(tmp_path / name)), exactly=300))
    joined = np.concatenate([part.xyz for part in parts])
    np.testing.assert_allclose(joined, xyz - recenter * np.median(xyz, axis=0), atol=1e-9)
    if name == "a.laz":
        assert [(len(p), p.color_scale) for p in parts] == [(300, 65535)] * 3 + [(100, 65535)]
