"""A small network, and dumps of it as another engine would write them, with planted faults."""

import struct
from pathlib import Path

import numpy as np
import torch

from support import oracle
from support.networks import load, scattered, weights_of

LAYERS = [
    {"name": "stem", "op": "subm_conv", "from": ["input"], "out": 8, "kernel": 3, "bias": True},
    {"name": "mid", "op": "subm_conv", "from": ["stem"], "out": 8, "kernel": 3, "bias": True},
    {"name": "norm", "op": "batch_norm", "from": ["mid"]},
    {"name": "act", "op": "relu", "from": ["norm"]},
    {"name": "down", "op": "conv", "from": ["act"], "out": 6, "kernel": [3, 2, 2], "stride": 2},
    {"name": "head", "op": "linear", "from": ["down"], "out": 5},
]
DIFF = ("diff", "net.yaml", "in.npz", "-w", "saved.npz")

# Plainly broken results, which no verdict may accept. Each takes the right float32 values.
BROKEN = {
    "zeros": np.zeros_like,
    "nan": lambda v: np.full_like(v, np.nan),
    "noise": lambda v: np.float32(np.random.default_rng(0).normal(v.mean(0), v.std(0), v.shape)),
    "shuffled": lambda v: np.random.default_rng(0).permutation(v),
    "sign": np.negative,
    "constant": lambda v: np.broadcast_to(v.mean(0), v.shape).copy(),
}


def save_input(tensor, path="in.npz"):
    shape = {} if tensor.shape is None else {"shape": tensor.shape}
    np.savez(path, coords=tensor.coords, features=tensor.features, **shape)


def save_dump(path, tensors):
    """From names to (coords, features)."""
    roles = ("coords", "features")
    np.savez(
        path, **{f"{n}/{r}": a for n, t in tensors.items() for r, a in zip(roles, t, strict=True)}
    )
    return path


def save_tensor_file(path, array):
    code = {"int32": 1, "float16": 2, "float32": 3}[array.dtype.name]
    header = struct.pack(f"<{3 + array.ndim}i", 0x33FF1101, array.ndim, code, *array.shape)
    Path(path).write_bytes(header + array.tobytes())


class OtherEngine:
    """Writes net.yaml, saved.npz and in.npz, and computes them with the float64 oracle."""

    def __init__(self, layers=LAYERS, tensor=None):
        self.layers = {layer["name"]: layer for layer in layers}
        self.tensor = scattered(0, 260, (11, 8, 6), 3, batch=2) if tensor is None else tensor
        model = load(layers)
        model.run(self.tensor)
        self.weights = weights_of(model)
        save_input(self.tensor)

    def run(self, weights=None, before=None, after=None, at=None):
        """`before` changes what the layers named in `at` read, and `after` what they give."""
        tensors = {"input": oracle.Tensor.of(self.tensor)}
        for name, layer in self.layers.items():
            faulty, read = at is None or name in at, dict(tensors)
            if before and faulty:
                read[layer["from"][0]] = before(read[layer["from"][0]])
            result = oracle.evaluate(layer, read, self.weights | (weights or {}), self.layers)
            result = each_row(np.float32)(result)
            tensors[name] = after(result) if after and faulty else result
        return {
            name: (np.array(sorted(t.rows)), np.float32([t.rows[site] for site in sorted(t.rows)]))
            for name, t in tensors.items()
            if t.rows
        }


def each_row(change):
    def changed(tensor):
        rows = {site: np.float64(change(row)) for site, row in tensor.rows.items()}
        return oracle.Tensor(rows, tensor.shape, tensor.axes)

    return changed


def narrow(values, precision):
    if precision == "tf32":
        fraction, exponent = np.frexp(np.float64(values))
        return np.float32(np.ldexp(np.rint(fraction * 2**11), exponent - 11))
    dtype = torch.half if precision == "fp16" else torch.bfloat16
    return torch.tensor(values).to(dtype).float().numpy()


def first_of(report):
    """The first difference's name, verdict and causes, apart from the harmless one."""
    first = next(t for t in report["tensors"] if t["name"] == report["first_difference"])
    return first["name"], first["verdict"], set(first["causes"]) - {"row_order"}
