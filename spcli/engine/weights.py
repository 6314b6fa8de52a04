"""A graph's parameters: checked when they come from a file, else drawn from a seed."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np

from spcli.data.tensor import Array, Shape
from spcli.engine.binding import Graph
from spcli.errors import SpcliError
from spcli.ops.layer import Node

Weights = dict[str, Array]


def checked_weights(graph: Graph, stored: Mapping[str, Array]) -> Weights:
    """The graph's parameters as float32, each one finite."""
    weights = {key: _checked(key, stored[key]) for key in graph.parameters}
    for node in graph.nodes.values():
        node.layer.check_weights(layer_weights(node, weights))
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


def seeded_weights(graph: Graph, seed: int) -> Weights:
    """Each array depends only on its name, its layer and the seed."""
    weights = {}
    for node in graph.nodes.values():
        for key, shape in node.parameters.items():
            name = f"{node.name}.{key}"
            weights[name] = _uniform(f"{seed}/{name}", shape, *node.seeded_ranges[key])
    return weights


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
    """A hash of the names, shapes and values, whatever file held them."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(f"{key}{weights[key].shape}".encode())
        digest.update(weights[key].data)
    return digest.hexdigest()
