import numpy as np
import pytest
from matplotlib.image import imread
from support.networks import write_config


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
