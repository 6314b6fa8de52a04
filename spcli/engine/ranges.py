"""The int8 ranges that a weights file holds beside a graph's parameters.

`NAME.input_range` has one value for each input of the layer, which reads it rounded to 255 levels
within that magnitude, or as it is where the value is zero. A layer that multiplies by a matrix also
has `NAME.weight_range`, with one value for each output channel.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.engine.binding import Graph
from spcli.errors import SpcliError, option
from spcli.io.weights.files import WeightsFile
from spcli.ops.layer import Node

INPUT_RANGE, WEIGHT_RANGE = "input_range", "weight_range"
MOST_TERMS = (2**31 - 1) // 127**2  # So that no sum overflows 32 bits.
LEAST_RANGE, MOST_RANGE = 2.0**-56, 2.0**56  # So that the product of two steps is a normal float.

InputRanges = Mapping[str, tuple[float, ...]]  # Of the layers that round any input.
NO_RANGES: InputRanges = MappingProxyType({})


def is_range(key: str) -> bool:
    return key.rpartition(".")[2] in (INPUT_RANGE, WEIGHT_RANGE)


def without_ranges(weights: Mapping[str, Array]) -> dict[str, Array]:
    return {key: values for key, values in weights.items() if not is_range(key)}


def require_ranges(weights: Mapping[str, Array]) -> None:
    if not any(map(is_range, weights)):
        raise SpcliError(
            "int8 needs each layer's range, and these weights have none",
            "Calibrate with `spcli quantize CONFIG INPUT... -o q.safetensors`, and pass "
            f"{option('weights', 'q.safetensors')}.",
        )


def input_ranges(graph: Graph, weights: Mapping[str, Array]) -> InputRanges:
    keys = {name: f"{name}.{INPUT_RANGE}" for name in graph.nodes}
    return {name: tuple(weights[key].tolist()) for name, key in keys.items() if key in weights}


def int8_precisions(graph: Graph, weights: Mapping[str, Array]) -> dict[str, Precision]:
    ranges = input_ranges(graph, weights)
    return {name: Precision.INT8 if name in ranges else Precision.FP32 for name in graph.nodes}


def range_of(source: str, reader: Node, ranges: InputRanges) -> float:
    """The range in which a layer reads one of its inputs, or zero if it reads floats."""
    per_input = ranges.get(reader.name)
    return per_input[reader.sources.index(source)] if per_input else 0.0


def terms_of(node: Node) -> int:
    """How many products each output value sums."""
    return math.prod(node.parameters["weight"][1:])


def read_ranges(graph: Graph, stored: WeightsFile) -> dict[str, Array]:
    ranges: dict[str, Array] = {}
    for name, node in graph.nodes.items():
        shapes = {f"{name}.{INPUT_RANGE}": (len(node.sources),)}
        if node.is_weighted:
            shapes[f"{name}.{WEIGHT_RANGE}"] = (node.output.channels,)
        if stored.arrays.keys().isdisjoint(shapes):
            continue
        if node.groups > 1:
            raise SpcliError(f"'{name}' has int8 ranges, but a layer with groups runs in fp32")
        ranges |= {key: _read_range(stored, key, shape) for key, shape in shapes.items()}
        if node.is_weighted and not ranges[f"{name}.{INPUT_RANGE}"].all():
            raise SpcliError(f"'{name}.{INPUT_RANGE}' is zero, but int8 products need a range")
        if node.is_weighted and terms_of(node) > MOST_TERMS:
            raise SpcliError(
                f"'{name}' sums {terms_of(node):,} products, and int8's limit is {MOST_TERMS:,}"
            )
    return ranges


def _read_range(stored: WeightsFile, key: str, shape: Shape) -> Array:
    if key not in stored.arrays:
        raise SpcliError(f"'{key}' is missing, though the layer has another int8 range")
    if (values := stored.read(key)).shape != shape:
        raise SpcliError(f"'{key}' has shape {list(values.shape)}, not {list(shape)}")
    wide = values.astype(np.float64) if values.dtype.kind in "iuf" else np.array(np.nan)
    if not ((wide == 0) | ((wide >= LEAST_RANGE) & (wide <= MOST_RANGE))).all():
        raise SpcliError(
            f"'{key}' must hold zeros or ranges from {LEAST_RANGE:.2g} to {MOST_RANGE:.2g}"
        )
    return wide.astype(np.float32)
