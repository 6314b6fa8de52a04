"""A graph's parameters: checked when they come from a file, else drawn from a seed."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np

from spcli.config import schema
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.graph.binding import Graph, Node

Weights = dict[str, Array]

_NORM_RANGES = {
    "weight": (0.7, 1.1),
    "bias": (-0.2, 0.2),
    "running_mean": (-0.2, 0.2),
    "running_var": (0.8, 1.2),
}


def checked_weights(graph: Graph, stored: Mapping[str, Array]) -> Weights:
    """The graph's parameters as float32, each one finite."""
    weights = {key: _checked(key, stored[key]) for key in graph.parameters}
    for node in graph.nodes.values():
        if isinstance(node.layer, schema.BatchNorm):
            with np.errstate(all="ignore"):
                terms = np.array(norm_terms(node.layer, layer_weights(node, weights)), np.float32)
            if not np.isfinite(terms).all():
                raise SpcliError(f"'{node.name}.running_var' plus eps is not safely above zero")
    return weights


def _checked(key: str, array: Array) -> Array:
    if array.dtype.kind not in "iuf":
        raise SpcliError(f"'{key}' holds {array.dtype} values, not real numbers")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array, np.float32)
    if not np.isfinite(values).all():
        raise SpcliError(f"'{key}' holds values that are not finite")
    return values


def layer_weights(node: Node, weights: Mapping[str, Array]) -> Weights:
    return {key: weights[f"{node.name}.{key}"] for key in node.parameters}


def norm_terms(layer: schema.BatchNorm, weights: Mapping[str, Array]) -> tuple[Array, Array]:
    """A norm's scale and shift, in float64."""
    wide = {key: values.astype(np.float64) for key, values in weights.items()}
    scale = wide["weight"] / np.sqrt(wide["running_var"] + layer.eps)
    return scale, wide["bias"] - wide["running_mean"] * scale


def seeded_weights(graph: Graph, seed: int) -> Weights:
    """Each array depends only on its name, its layer and the seed."""
    weights = {}
    for node in graph.nodes.values():
        for key, shape in node.parameters.items():
            name = f"{node.name}.{key}"
            weights[name] = _uniform(f"{seed}/{name}", shape, *_seeded_range(node, key, shape))
    return weights


def _seeded_range(node: Node, key: str, shape: Shape) -> tuple[float, float]:
    if node.geometry is None:
        return _NORM_RANGES[key]
    if key == "bias":
        return -0.1, 0.1
    # He's scaling, for a window in which a third of the neighbours are present, as on a surface.
    window = node.geometry.taps
    if node.geometry.transposed:
        window = max(1, window // math.prod(node.geometry.stride))
    bound = math.sqrt(4 / (shape[1] * (1 + (window - 1) / 3)))
    return -bound, bound


def _uniform(key: str, shape: Shape, low: float, high: float) -> Array:
    # NumPy promises a stable stream for its bit generators, but not for its distributions.
    generator = np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest(), "little"))
    count = math.prod(shape)
    bits = generator.random_raw((count + 1) // 2).view(np.uint32)[:count] >> 8
    values: Array = bits.astype(np.float32)
    values *= np.float32((high - low) / 2**24)
    values += np.float32(low)
    return values.reshape(shape)


def weights_hash(weights: Mapping[str, Array]) -> str:
    """Of the names, shapes and values, so it does not depend on the file that held them."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(f"{key}{weights[key].shape}".encode())
        digest.update(weights[key].data)
    return digest.hexdigest()
