import numpy as np
import pytest
from matplotlib.image import imread
from support.networks import write_config

from spcli.view import picture
from spcli.view.colors import Coloring
from spcli.view.scene import Scene


@pytest.mark.slow
def test_pictures(cli):
    def shown(*arguments):
        return cli("view", *arguments, "-o", "a.png", "--json").json

    assert len(shown("sample:street")["classes"]) == 5
    pixels = np.rint(imread("a.png")[:, :1300, :3] * 255)
    assert (pixels == [0x1F, 0x77, 0xB4]).all(axis=2).sum() > 5_000  # The ground's colour.
    assert shown("sample:street", "--color", "ring")["span"][1] > 40

    head = {"name": "head", "op": "linear", "out": 2, "bias": True}
    voxels, classes = {"size": 1, "features": ["z"]}, {"names": ["low", "high"]}
    np.savez("w.npz", **{"head.weight": [[0.0], [1]], "head.bias": [1.0, 0]})
    np.save("in.npy", [[2.5, 0, 3], [0, 0, 0], [0.01, 0, 0]])
    config = write_config([head], voxelize=voxels, classes=classes)
    cli("run", config, "in.npy", "-w", "w.npz", "-o", "out.npz")
    assert list(shown("out.npz")["classes"]) == ["0 low", "1 high"]
    assert shown("out.npz", "--tap", "input")["points"] == 2

    cli("run", "second", "sample:street", "-o", "out.npz")
    assert "components" in shown("out.npz")["color"]
    cli.refuses("view", "out.npz", "--color", "999", "-o", "b.png", says=["0 to 255"])


@pytest.mark.parametrize(("in_front", "seen"), [(None, 1), (np.array([0, 0, 1], bool), 2)])
def test_the_nearest_point_hides_the_others_unless_one_is_in_front(monkeypatch, in_front, seen):
    monkeypatch.setattr(picture, "_POINTS_AT_ONCE", 2)
    xyz = np.array([[100.0, 200, 1], [100, 200, 3], [100, 200, 2]])
    scene = Scene("", xyz, Coloring("", np.eye(3), in_front=in_front))
    image = picture._rasterized(scene, np.eye(3), np.zeros(2), 1.0)
    assert image[200, 100].tolist() == np.eye(3)[seen].tolist() and image[100, 200].all()
