"""From a script to a config, and on to tiles, a job and int8, with no other library."""

from pathlib import Path

import numpy as np
import pytest
from support.jobs import terrain
from support.scripts import spcli_exec, write_script

import spcli

SCRIPT = """
    import numpy as np, torch, spcli
    import spconv.pytorch as spconv, torchsparse.nn as ts, torchsparse, MinkowskiEngine as me
    from spcli import nn
    from torch.nn import BatchNorm1d, ReLU, Sequential

    rows = torch.from_numpy(np.fromfile("in/0.bin", np.float32).reshape(-1, 4))
    coords, features = torch.nn.functional.pad(rows[:, :3].int(), (1, 0)), rows[:, 3:]

    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.down = nn.SubmConv(1, 16, 3), nn.Conv(16, 16, 2, 2)
            self.up = nn.InverseConv(16, 3, self.down)

        def forward(self, x):
            x = nn.functional.relu(self.stem(x))
            return self.up(self.down(x), x)

    torch.manual_seed(0)
    models = {
        "nn": (Own(), nn.SparseTensor(coords, features)),
        "spconv": (
            spconv.SparseSequential(
                spconv.SubMConv3d(1, 16, 3), BatchNorm1d(16), ReLU(),
                spconv.SparseConv3d(16, 16, 3, 2, 1, indice_key="a"),
                spconv.SparseInverseConv3d(16, 3, 3, "a"),
            ),
            spconv.SparseConvTensor(features, coords, [128, 128, 128], 1),
        ),
        "torchsparse": (
            Sequential(
                ts.Conv3d(1, 16, 3), ts.BatchNorm(16), ts.ReLU(),
                ts.Conv3d(16, 16, 2, 2), ts.Conv3d(16, 3, 2, 2, transposed=True),
            ),
            torchsparse.SparseTensor(features, coords.roll(-1, 1)),
        ),
        "minkowski": (
            Sequential(
                me.MinkowskiConvolution(1, 16, 3, dimension=3), me.MinkowskiBatchNorm(16),
                me.MinkowskiReLU(), me.MinkowskiChannelwiseConvolution(16, 3, dimension=3),
                me.MinkowskiConvolution(16, 16, 2, 2, dimension=3),
                me.MinkowskiConvolutionTranspose(16, 3, 2, 2, dimension=3),
            ),
            me.SparseTensor(features, coords, device="cuda"),
        ),
    }
    for name, (model, x) in models.items():
        with torch.no_grad(), spcli.capture(model.cuda().eval(), f"{name}.npz"):
            y = model(x)
        np.save(f"{name}.npy", y.F if hasattr(y, "F") else y.features)
"""


@pytest.mark.slow
def test_a_script_leads_to_tiles_jobs_and_int8(cli):
    Path("in").mkdir()
    for seed in (0, 1):  # One point in each cell of 1 m, in the order of the sites.
        cells = np.floor(terrain(seed, 20_000)[:, :3] * 3)
        cells = np.unique(cells - cells.min(axis=0), axis=0)
        intensity = np.random.default_rng(seed).random(len(cells))
        np.column_stack([cells + 0.5, intensity]).astype(np.float32).tofile(f"in/{seed}.bin")
    done = spcli_exec("--device", "cpu", "--torchsparse", "1.4", write_script(SCRIPT))
    assert done.stderr == ""
    grid = "voxelize: {size: 1, range: [0, 0, 0, 128, 128, 128], features: [intensity]}"
    for name in ("nn", "spconv", "torchsparse", "minkowski"):
        config, expected = Path(f"{name}.yaml"), np.load(f"{name}.npy")
        lines = config.read_text().splitlines()
        config.write_text("\n".join(grid if line.startswith("input:") else line for line in lines))
        cli("run", config, "in", "-o", name, "--format", "npz")
        cli("run", config, "in/0.bin", "-o", "tiled.npz", "--tile", "16")
        cli("quantize", config, "in", "-o", f"{name}8.safetensors")
        int8 = "-w", f"{name}8.safetensors", "--precision", "int8"
        cli("run", config, "in/0.bin", "-o", "int8.npz", *int8)
        job, tiled, quantized = map(only_result, (f"{name}/0.npz", "tiled.npz", "int8.npz"))
        largest = np.abs(expected).max()
        np.testing.assert_allclose(job, expected, 0, 1e-5 * largest, err_msg=name)
        np.testing.assert_array_equal(tiled, job, name)
        assert 0 < np.abs(quantized - job).max() < 0.05 * largest, name


def only_result(path):
    (tensor,) = (v for key, v in spcli.read_results(path).tensors.items() if key != "input")
    return tensor.features
