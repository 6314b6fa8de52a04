"""Which input voxels a tile's results depend on.

Tiles keep the whole cloud's coordinates, so every stride falls where it does without them. They
reach through all heights.
"""

import math
from collections.abc import Collection

from spcli.data.geometry import Box, TensorSpec, hull
from spcli.data.tensor import Array
from spcli.engine.binding import Graph
from spcli.errors import SpcliError
from spcli.ops.layer import INPUT


def inside(x: Array, y: Array, box: Box) -> Array:
    (left, right), (near, far) = box
    return (x >= left) & (x < right) & (y >= near) & (y < far)


def overlap(a: Box, b: Box) -> bool:
    return all(p[0] < q[1] and q[0] < p[1] for p, q in zip(a, b, strict=True))


def owned(box: Box, spec: TensorSpec) -> Box:
    """The sites of a tensor that belong to this box of voxels, and to no other."""
    per_axis = zip(box, spec.stride, strict=False)
    return tuple((math.ceil(low / step), math.ceil(high / step)) for (low, high), step in per_axis)


def _nearest(box: Box, spec: TensorSpec) -> Box:
    """The sites that the box's points take their values from."""
    return tuple(
        (math.ceil((low - offset) / step - 0.5), math.ceil((high - 1 - offset) / step + 0.5))
        for (low, high), step, offset in zip(box, spec.stride, spec.offset, strict=False)
    )


class Halo:
    def __init__(self, graph: Graph, names: Collection[str]) -> None:
        self._graph, self._names = graph, [*names, INPUT]
        # Tiles that are multiples of these cut no site of any layer, or of any result, in two.
        self.unit = _common_stride(graph.specs.values())
        self.result_unit = _common_stride([graph.specs[name] for name in self._names])
        around = self.around(tuple((0, unit) for unit in self.unit))
        self.width = max(
            max(-low, high - u) for (low, high), u in zip(around, self.unit, strict=True)
        )

    def rounded(self, box: Box, margin: int = 0) -> Box:
        """Outwards, with the margin, so that it cuts no site of a result in two."""
        return tuple(
            ((low - margin) // unit * unit, -(-(high + margin) // unit) * unit)
            for (low, high), unit in zip(box, self.result_unit, strict=True)
        )

    def around(self, box: Box) -> Box:
        """The box with its halo: all that decides which of its sites exist, and their values."""
        specs = self._graph.specs
        needed = {n: hull(owned(box, specs[n]), _nearest(box, specs[n])) for n in self._names}
        for node in reversed(self._graph.nodes.values()):
            if (own := needed.get(node.name)) is None:
                continue
            if (boxes := node.layer.reach(node, own)) is None:
                raise SpcliError(
                    f"it cannot be tiled, since the layer '{node.name}' is a {node.layer.op}, "
                    "which takes in the whole cloud at once"
                )
            for name, read in zip(node.reads, boxes, strict=True):
                needed[name] = hull(needed.get(name, read), read)
        return needed[INPUT]


def _common_stride(specs: Collection[TensorSpec]) -> tuple[int, ...]:
    return tuple(math.lcm(*(math.ceil(spec.stride[axis]) for spec in specs)) for axis in (0, 1))
