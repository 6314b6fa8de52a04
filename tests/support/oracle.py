"""Every layer as its definition reads, in float64, on dictionaries. It shares no spcli code."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from support.row_layers import ROW_LAYERS, settings_of

WINDOWED = ("subm_conv", "conv", "conv_transpose", "inverse_conv", "max_pool", "avg_pool")


@dataclass
class Tensor:
    rows: dict  # From (batch, x, y[, z]) to a row of features.
    shape: tuple | None
    axes: int
    pooled: bool = False  # It has one row for each sample.
    dense: bool = False  # Layers fill their whole output grid.

    @classmethod
    def of(cls, tensor, pooled=False, dense=False):
        sites = map(tuple, tensor.coords.tolist())
        rows = dict(zip(sites, tensor.features.astype(np.float64), strict=True))
        return cls(rows, tensor.shape, tensor.axes, pooled, dense)

    def absolute(self):
        return replace(self, rows={site: np.abs(row) for site, row in self.rows.items()})


class Window:
    def __init__(self, layer, axes):
        def per_axis(key, default):
            return np.broadcast_to(layer.get(key, default), axes)

        self.s, self.d = per_axis("stride", 1), per_axis("dilation", 1)
        self.extra, self.is_listed = per_axis("output_padding", 0), np.ndim(layer["kernel"]) == 2
        if self.is_listed:
            offsets, padding = np.array(layer["kernel"]), per_axis("padding", 0)
            self._offsets = {(i,): (o * self.d - padding).tolist() for i, o in enumerate(offsets)}
            before, after = -offsets.min(0).clip(max=0), offsets.max(0).clip(min=0)
            self.k, self.p = before + 1 + after, padding + before * self.d
        else:
            self.k = per_axis("kernel", 1)
            centred = (self.k - 1) // 2 * self.d
            self.p = per_axis("padding", centred if layer["op"] == "subm_conv" else 0)
            taps = itertools.product(*map(range, self.k))
            self._offsets = {tap: (tap * self.d - self.p).tolist() for tap in taps}
        self.taps = list(self._offsets)
        self._strides = self.s.tolist()

    def fine(self, site, tap):
        steps = zip(site[1:], self._strides, self._offsets[tap], strict=True)
        return (site[0], *(c * s + offset for c, s, offset in steps))

    def coarse(self, site, tap):
        steps = zip(site[1:], self._strides, self._offsets[tap], strict=True)
        found = (site[0], *((f - offset) // s for f, s, offset in steps))
        return found if self.fine(found, tap) == site else None


def evaluate(layer, tensors, weights, layers):
    """The layer's result. `tensors` holds its inputs and `layers` the network, both by name."""
    op, given = layer["op"], tensors[layer["from"][0]]
    own = _own_weights(layer, weights)
    if op in ("add", "concat", "multiply"):
        return _merge(op, [tensors[name] for name in layer["from"]])
    if op == "rearrange":
        return _rearrange(layer, given)
    if op in ("global_pool", "bev", "rescale"):
        return _regroup(layer, given)
    if op == "densify":
        rows = {site: 0 * next(iter(given.rows.values())) for site in _cells(given, given.shape)}
        return replace(given, rows=rows | given.rows, dense=True)
    if op in WINDOWED:
        return _windowed(layer, given, own, tensors, layers)
    if op == "linear":
        rows = {s: own["weight"] @ row + own.get("bias", 0) for s, row in given.rows.items()}
    else:
        function = ROW_LAYERS[op].function
        rows = {s: function(row, **settings_of(layer), **own) for s, row in given.rows.items()}
    return replace(given, rows=rows)


def _own_weights(layer, weights):
    named = ((*key.rpartition("."), values) for key, values in weights.items())
    return {key: v.astype(np.float64) for name, _, key, v in named if name == layer["name"]}


def _cells(tensor, shape):
    return set(itertools.product({site[0] for site in tensor.rows}, *map(range, shape)))


def _merge(op, parts):
    first, axes = parts[0], parts[0].axes
    if op == "multiply" and first.pooled != parts[1].pooled:
        x, gate = parts[::-1] if first.pooled else parts
        nothing = np.zeros(1)
        rows = {s: row * gate.rows.get((s[0], *[0] * axes), nothing) for s, row in x.rows.items()}
        return replace(x, rows=rows)
    shapes = [part.shape for part in parts]
    shape = None if None in shapes else tuple(np.max(shapes, axis=0).tolist())
    sites = set().union(*(part.rows for part in parts))
    if op == "add":
        rows = {site: sum(part.rows.get(site, 0) for part in parts) for site in sites}
    else:
        join = np.concatenate if op == "concat" else math.prod
        rows = {site: join([part.rows[site] for part in parts]) for site in sites}
    dense = all(part.dense and part.shape == shape for part in parts)
    return Tensor(rows, shape, axes, all(part.pooled for part in parts), dense)


def _rearrange(layer, given):
    def moved(grid):
        return grid.transpose(layer["order"]).reshape(layer["shape"])

    rows = {}
    for batch in {site[0] for site in given.rows}:
        own = {site[1:]: row for site, row in given.rows.items() if site[0] == batch}
        values, stored = np.zeros((2, len(next(iter(own.values()))), *given.shape))
        for site, row in own.items():
            values[(..., *site)], stored[(..., *site)] = row, 1
        cells, values = np.argwhere(moved(stored).any(axis=0)).tolist(), moved(values)
        rows |= {(batch, *cell): values[(..., *cell)] for cell in cells}
    shape = tuple(layer["shape"][1:])
    return Tensor(rows, shape, len(shape), dense=given.dense)


def _regroup(layer, given):
    axes, shape, groups = given.axes, given.shape, defaultdict(list)
    if layer["op"] == "rescale":
        factor = np.broadcast_to(layer["factor"], axes)
        rows = {(s[0], *(s[1:] * factor).tolist()): row for s, row in given.rows.items()}
        return Tensor(rows, shape and tuple((np.array(shape) - 1) * factor + 1), axes)
    for site, row in given.rows.items():
        if layer["op"] == "global_pool":
            groups[(site[0], *[0] * axes)].append(row)
        elif layer["reduce"] == "stack":
            groups[site[:3]].append(np.outer(row, np.arange(shape[2]) == site[3]).ravel())
        else:
            groups[site[:3]].append(row)
    reduce = {"mean": np.mean, "max": np.max, "sum": np.sum, "stack": np.sum}[layer["reduce"]]
    rows = {site: reduce(group, axis=0) for site, group in groups.items()}
    if layer["op"] == "bev":
        return Tensor(rows, shape and shape[:2], 2, dense=given.dense)
    return Tensor(rows, shape and (1,) * axes, axes, pooled=True)


def window_sites(layer, given, tensors, layers):
    """The result of a windowed layer, with None for each row."""
    op = layer["op"]
    w = Window(layers[layer["undo"]] if op == "inverse_conv" else layer, given.axes)
    reach, size = w.d * (w.k - 1), np.array(given.shape or 0)
    if op in ("subm_conv", "inverse_conv"):
        like = given if op == "subm_conv" else tensors[layers[layer["undo"]]["from"][0]]
        return replace(like, rows=dict.fromkeys(like.rows))
    if op == "conv_transpose":
        sites = {w.fine(site, tap) for site in given.rows for tap in w.taps}
        shape = given.shape and tuple((size - 1) * w.s - 2 * w.p + reach + 1 + w.extra)
    else:
        if layer.get("sites") == "floor":
            sites = {(site[0], *(site[1:] // w.s).tolist()) for site in given.rows}
        else:
            sites = {w.coarse(site, tap) for site in given.rows for tap in w.taps} - {None}
        shape = given.shape and tuple((size + 2 * w.p - reach - 1) // w.s + 1)
    if given.dense:
        sites = _cells(given, shape)
    elif shape:
        sites = {s for s in sites if all(0 <= c < n for c, n in zip(s[1:], shape, strict=True))}
    is_pointwise = not w.is_listed and (w.k * w.s == 1).all() and not w.p.any()
    unmoved = op != "conv_transpose" and is_pointwise
    return Tensor(dict.fromkeys(sites), shape, given.axes, given.pooled and unmoved, given.dense)


def _windowed(layer, given, own, tensors, layers):
    op, result = layer["op"], window_sites(layer, given, tensors, layers)
    w = Window(layers[layer["undo"]] if op == "inverse_conv" else layer, given.axes)
    read = w.coarse if op in ("inverse_conv", "conv_transpose") else w.fine
    rows = {}
    for site in result.rows:
        found = {tap: given.rows[at] for tap in w.taps if (at := read(site, tap)) in given.rows}
        if op.endswith("_pool"):
            present = list(found.values()) or [0 * next(iter(given.rows.values()))]
            rows[site] = (np.max if op == "max_pool" else np.mean)(present, axis=0)
        else:
            start = own.get("bias", np.zeros(layer["out"]))
            products = (_grouped(own["weight"][(..., *tap)], row) for tap, row in found.items())
            rows[site] = sum(products, start)
    return replace(result, rows=rows)


def _grouped(matrix, row):
    """Each run of the outputs comes from its own run of the inputs."""
    groups = len(row) // matrix.shape[1]
    return (matrix.reshape(groups, -1, matrix.shape[1]) @ row.reshape(groups, -1, 1)).ravel()


def error_bound(layer, tensors, weights, layers, exact):
    """For each site, how far float32 arithmetic may stray from `exact`."""
    if layer["op"] in ROW_LAYERS and (error := ROW_LAYERS[layer["op"]].error):
        inputs, own = tensors[layer["from"][0]].rows, _own_weights(layer, weights)
        return {
            site: error(inputs[site], row, **settings_of(layer), **own) * 2.0**-24 + 2.0**-126
            for site, row in exact.rows.items()
        }
    positive = {key: np.abs(values) for key, values in weights.items()}
    positive |= {key: -values for key, values in positive.items() if key.endswith("running_mean")}
    sizes = evaluate(layer, {n: t.absolute() for n, t in tensors.items()}, positive, layers)
    weight = weights.get(f"{layer['name']}.weight", np.zeros(1))
    terms = math.prod(weight.shape[1:]) + layer.get("group", len(layer["from"])) + 1
    return {site: terms * (2.0**-24 * row + 2.0**-126) for site, row in sizes.rows.items()}
