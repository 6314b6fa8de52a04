"""Random layers that are valid by the manual's rules. spcli has no say in which are kept."""

from dataclasses import dataclass, replace

import numpy as np

from support import oracle
from support.row_layers import ROW_LAYERS, settings_of

OPS = ["subm_conv", "conv", "inverse_conv", "add", "batch_norm"] * 3 + ["concat", "multiply"] * 2
OPS += ["conv_transpose", "max_pool", "avg_pool", "linear", "relu", *ROW_LAYERS]
OPS += ["global_pool", "bev", "rescale", "rearrange", "densify"]
_STRIDED = ("conv", "max_pool", "avg_pool")


@dataclass(frozen=True)
class _Made:
    tensor: oracle.Tensor  # Only its sites and its grid count.
    channels: int
    stride: tuple


def random_layers(rng, tensor, count=9, plain=False):
    """`plain` layers have no groups and no lists of offsets, which spconv lacks."""
    made, layers = {"input": _Made(oracle.Tensor.of(tensor), tensor.channels, tensor.stride)}, {}
    while len(layers) < count:
        layer = {"name": f"n{len(layers)}", **_propose(rng, made, layers, plain)}
        if not _is_valid(layer, made, layers):
            continue
        result = _result(layer, made, layers)
        if _is_small(result):
            layers[layer["name"]], made[layer["name"]] = layer, result
    return list(layers.values())


def _is_small(made):
    sites, shape = list(made.tensor.rows), made.tensor.shape or (1,)
    if made.channels > 200 or len(sites) > 1500 or min(shape) < 1 or np.prod(shape) >= 10**5:
        return False
    return not sites or np.log2(np.ptp(sites, axis=0) + 1).sum() < 50  # Keys have 63 bits.


def _propose(rng, made, layers, plain):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    names, op = list(made), pick(OPS)
    source = names[-1] if rng.random() < 0.7 else pick(names)
    layer, given = {"op": op, "from": [source]}, made[source]

    def per_axis(*choices):
        return [pick(choices) for _ in range(given.tensor.axes)]

    if op in ROW_LAYERS:
        return layer | ROW_LAYERS[op].settings(pick, given.channels)
    if "conv" in op or op == "linear":
        layer |= {"out": pick([1, 3, 8, 8, 8, 17, 33, 50, 70]), "bias": pick([True, False])}
    if "conv" in op and not plain and rng.random() < 0.3:
        groups = pick([n for n in (2, 3, 4, given.channels) if given.channels % n == 0])
        layer |= {"groups": groups, "out": groups * pick([1, 1, 2, 5])}
    if op in ("subm_conv", "conv_transpose", *_STRIDED):
        sizes = (1, 2, 3) if given.tensor.axes == 4 else (1, 2, 3, 3, 4, 5)
        layer |= {"kernel": per_axis(*sizes), "dilation": per_axis(1, 1, 1, 2, 3)}
        if not plain and rng.random() < 0.25:
            offsets = (tuple(per_axis(-2, -1, 0, 0, 0, 1, 1)) for _ in range(pick([1, 3, 7])))
            layer["kernel"] = [*map(list, dict.fromkeys(offsets))]
        if op != "subm_conv":
            layer |= {"stride": per_axis(1, 2, 2, 3), "padding": per_axis(0, 1, 2)}
        if op == "conv_transpose":
            layer["output_padding"] = per_axis(0, 1)
        elif op != "subm_conv":
            layer["sites"] = pick(["touched", "floor"])
    match op:
        case "inverse_conv":
            layer["undo"] = pick([n for n, la in layers.items() if la["op"] in _STRIDED] or [None])
        case "add" | "concat":
            layer["from"] += [pick(names) for _ in range(pick([1, 1, 2]))]
        case "multiply":
            layer["from"] = [source, pick(names)][:: pick([1, -1])]
        case "global_pool":
            layer["reduce"] = pick(["mean", "max"])
        case "bev":
            layer["reduce"] = pick(["stack", "sum", "mean", "max"])
        case "rescale":
            layer["factor"] = per_axis(1, 2, 3)
        case "rearrange" if given.tensor.shape:
            sizes = [given.channels, *map(int, given.tensor.shape)]
            layer["order"] = rng.permutation(len(sizes)).tolist()
            first, *rest = (sizes[dimension] for dimension in layer["order"])
            merges = len(rest) > 2 and pick([True, False])
            layer["shape"] = [first * rest[0], *rest[1:]] if merges else [first, *rest]
    return layer


def _is_valid(layer, made, layers):
    first, *others = inputs = [made[name] for name in layer["from"]]
    shape = first.tensor.shape
    same_stride = all(other.stride == first.stride for other in others)
    same_sites = all(other.tensor.rows.keys() == first.tensor.rows.keys() for other in others)
    channels = {each.channels for each in inputs}
    match layer["op"]:
        case "add":
            return same_stride and len(channels) == 1
        case "concat":
            return same_stride and same_sites
        case "multiply":
            other = others[0].tensor
            broadcasts = first.tensor.pooled != other.pooled and first.tensor.axes == other.axes
            return len(channels - {1}) <= 1 and (broadcasts or (same_stride and same_sites))
        case "inverse_conv":
            return layer["undo"] is not None and made[layer["undo"]].stride == first.stride
        case "bev":
            return first.tensor.axes == 3 and (shape is not None or layer["reduce"] != "stack")
        case "rearrange":
            return shape is not None and layer["shape"][0] <= 200
        case "densify":
            return shape is not None and np.prod(shape) <= 1500
    return True


def _result(layer, made, layers):
    op, inputs = layer["op"], [made[name] for name in layer["from"]]
    given, tensors = inputs[0], {name: each.tensor for name, each in made.items()}
    channels = layer.get("out", given.channels)
    if op in ROW_LAYERS:
        row = ROW_LAYERS[op].function(np.zeros(channels), **settings_of(layer))
        return replace(given, channels=len(row))
    if op == "linear":
        return replace(given, channels=channels)
    if op in oracle.WINDOWED:
        tensor = oracle.window_sites(layer, given.tensor, tensors, layers)
    else:
        for name, each in zip(layer["from"], inputs, strict=True):
            rows = dict.fromkeys(each.tensor.rows, np.zeros(each.channels))
            tensors[name] = replace(each.tensor, rows=rows)
        tensor = oracle.evaluate(layer, tensors, {}, layers)
    if op in ("concat", "multiply"):
        channels = (sum if op == "concat" else max)(each.channels for each in inputs)
    elif op == "rearrange":
        channels = layer["shape"][0]
    elif layer.get("reduce") == "stack":
        channels *= int(given.tensor.shape[2])
    return _Made(tensor, channels, tuple(_stride(layer, made, layers)))


def _stride(layer, made, layers):
    first, last = (made[layer["from"][index]] for index in (0, -1))
    match layer["op"]:
        case "conv" | "max_pool" | "avg_pool":
            return np.multiply(first.stride, layer["stride"])
        case "conv_transpose" | "rescale":
            return np.divide(first.stride, layer.get("factor") or layer["stride"])
        case "inverse_conv":
            return made[layers[layer["undo"]]["from"][0]].stride
        case "multiply":
            return last.stride if first.tensor.pooled else first.stride
        case "bev":
            return first.stride[:2]
        case "rearrange":  # The last axes keep their stride, as long as they keep their size.
            stride, sizes = [1] * (len(layer["shape"]) - 1), [None, *first.tensor.shape]
            for axis in range(-1, -len(stride) - 1, -1):
                if layer["shape"][axis] != sizes[dimension := layer["order"][axis]]:
                    break
                stride[axis] = first.stride[dimension - 1]
            return stride
    return first.stride
