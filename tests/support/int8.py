"""int8 as the manual defines it, with whole numbers, and networks with ranges to try it on."""

from dataclasses import replace

import numpy as np

from support import oracle

F32 = np.float32


def codes(values, limit):
    factor = F32(127) / F32(limit)
    return np.rint(np.clip(F32(values) * factor, -127, 127)).astype(np.int64)


def step(limit):
    return F32(limit) / F32(127)


def each_value(tensor, change):
    return replace(
        tensor, rows={site: np.asarray(change(r), np.float64) for site, r in tensor.rows.items()}
    )


def product(layer, tensors, weights, layers):
    """A convolution or linear layer. Its sums are whole numbers, which float64 holds exactly."""
    name, (source,) = layer["name"], layer["from"]
    weight, (limit,), limits = (
        weights[f"{name}.{k}"] for k in ("weight", "input_range", "weight_range")
    )
    whole = {f"{name}.weight": np.stack([codes(*own) for own in zip(weight, limits, strict=True)])}
    given = each_value(tensors[source], lambda row: codes(row, limit))
    sums = oracle.evaluate(layer, tensors | {source: given}, whole, layers)
    bias = weights.get(f"{name}.bias", F32(0))
    return each_value(sums, lambda row: F32(row) * (step(limits) * step(limit)) + bias)


def with_ranges(layers, weights, tensors, rng):
    """Ranges for most products and some other layers. Some clip, and some tensors get only one."""
    ranges = {}
    for layer in layers:
        name, weight = layer["name"], weights.get(f"{layer['name']}.weight", np.zeros(0))
        if layer.get("groups", 1) > 1 or rng.random() > (0.8 if weight.ndim > 1 else 0.25):
            continue
        largest = [np.abs(tensors[source].features).max(initial=0.1) for source in layer["from"]]
        shares = [1, 1, 0.6] if weight.ndim > 1 or len(largest) == 1 else [1, 0.6, 0]
        ranges[f"{name}.input_range"] = F32(largest * rng.choice(shares, len(largest)))
        if weight.ndim > 1:
            largest = np.abs(weight).reshape(len(weight), -1).max(axis=1)
            ranges[f"{name}.weight_range"] = F32(largest * rng.uniform(0.8, 1.2, len(weight)))
    return weights | ranges


def rounded(tensor, limit):
    return each_value(tensor, lambda row: F32(codes(row, limit)) * step(limit))
