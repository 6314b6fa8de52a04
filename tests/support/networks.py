"""Small networks and inputs for tests: stated ones, and seeded random ones."""

import json
from pathlib import Path

import numpy as np

import spcli
from spcli.backends.devices import cpu_devices, gpu_devices

DEVICES = [*gpu_devices()[:1], *cpu_devices()]


def write_config(layers=(), path="net.yaml", **sections):
    Path(path).write_text(json.dumps({"version": 1, **sections, "layers": list(layers)}, indent=1))
    return path


def load(layers, weights=None, *, sections=None, **options):
    if weights is not None:
        np.savez("weights.npz", **{key: np.asarray(v, np.float32) for key, v in weights.items()})
    config = write_config(layers, **sections or {})
    return spcli.Model.load(config, weights and "weights.npz", **options)


def run_layer(layer, coords, features, shape=None, device="cpu", **parameters):
    weights = {f"layer.{key}": values for key, values in parameters.items()}
    model = load([{"name": "layer", **layer}], weights or None, device=device)
    return model.run(spcli.SparseTensor(coords, features, shape))["layer"]


def weights_of(model):
    model.save_weights("saved.npz")
    with np.load("saved.npz") as saved:
        return {key: saved[key] for key in saved if not key.startswith("spcli")}


def scattered(seed, sites, extent, channels, batch=1, low=0, bounded=False):
    rng = np.random.default_rng(seed)
    coords = np.unique(rng.integers(0, [batch, *extent], (sites, 1 + len(extent))), axis=0)
    coords[:, 1:] += low
    features = rng.standard_normal((len(coords), channels))
    return spcli.SparseTensor(coords, features, extent if bounded else None)


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name].coords, tensor.coords, name)
        bits = (t.features.view(np.uint32) for t in (found[name], tensor))
        np.testing.assert_array_equal(*bits, name)


def random_network(seed):
    """Layers of every kind, wired at random, and an input for them."""
    rng = np.random.default_rng(seed)
    axes, bounded = int(rng.integers(2, 4)), bool(rng.integers(2))
    extent = rng.integers(5, 13, axes).tolist()
    low = 0 if bounded else int(rng.choice([-7, -(2**20), 3]))
    sites = int(rng.choice([0, 1, 20, 60, 60, 150]))
    tensor = scattered(seed, sites, extent, int(rng.integers(1, 9)), 3, low, bounded)
    layers, made = [], {"input": tensor}
    while len(layers) < 9:
        layer = {"name": f"n{len(layers)}", **_propose(rng, made, layers)}
        try:
            result = load([*layers, layer]).run(tensor)[layer["name"]]
        except spcli.SpcliError:
            continue  # Unequal strides, an axis that vanishes, and the like.
        if len(result) <= 1500 and result.channels <= 200 and np.prod(result.shape or 1) < 10**5:
            layers.append(layer)
            made[layer["name"]] = result
    return layers, tensor


_OPS = ["subm_conv", "conv", "inverse_conv", "add", "batch_norm"] * 3 + ["concat", "relu"] * 2
_OPS += ["conv_transpose", "max_pool", "avg_pool", "linear", "leaky_relu", "sigmoid", "softmax"]
_OPS += ["global_pool", "bev", "rescale", "rearrange"]


def _propose(rng, made, layers):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    names, op = list(made), pick(_OPS)
    source = names[-1] if rng.random() < 0.7 else pick(names)
    layer = {"op": op, "from": [source]}

    def per_axis(*choices):
        return [pick(choices) for _ in range(made[source].axes)]

    if "conv" in op or op == "linear":
        layer |= {"out": pick([1, 3, 8, 8, 8, 17, 33, 50, 70]), "bias": pick([True, False])}
    if op in ("subm_conv", "conv", "conv_transpose", "max_pool", "avg_pool"):
        layer |= {"kernel": per_axis(1, 2, 3, 3, 4, 5), "dilation": per_axis(1, 1, 1, 2, 3)}
        if op != "subm_conv":
            layer |= {"stride": per_axis(1, 2, 2, 3), "padding": per_axis(0, 1, 2)}
        if op == "conv_transpose":
            layer["output_padding"] = per_axis(0, 1)
        elif op != "subm_conv":
            layer["sites"] = pick(["touched", "floor"])
    match op:
        case "inverse_conv":
            layer["undo"] = pick([la["name"] for la in layers if "stride" in la] or ["input"])
        case "add" | "concat":
            layer["from"] += [pick(names) for _ in range(pick([1, 1, 2]))]
        case "global_pool":
            layer["reduce"] = pick(["mean", "max"])
        case "bev":
            layer["reduce"] = pick(["stack", "sum", "mean", "max"])
        case "rescale":
            layer["factor"] = per_axis(1, 2, 3)
        case "rearrange":
            sizes = [made[source].channels, *(made[source].shape or ())]
            layer["order"] = rng.permutation(len(sizes)).tolist()
            first, *rest = (sizes[dimension] for dimension in layer["order"])
            merges = len(rest) == 3 and pick([True, False])
            layer["shape"] = [first * rest[0], *rest[1:]] if merges else [first, *rest]
        case "leaky_relu":
            layer["slope"] = 0.25
    return layer
