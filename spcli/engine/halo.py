"""Which sites a tile's results depend on, and how a U-Net is split so that its halos stay narrow.

Tiles keep the whole cloud's coordinates, so every stride falls where it does without them. A tile
is a box of input voxels along x and y, and reaches through all heights.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from spcli.data.geometry import Box, TensorSpec, hull
from spcli.data.tensor import Array
from spcli.engine.binding import Graph
from spcli.engine.plan import Step, needed_steps
from spcli.errors import SpcliError
from spcli.ops.layer import INPUT

# From this stride on, a level has few sites and needs most of the halo.
_COARSE_STRIDE = 4


@dataclass(frozen=True)
class Stage:
    """A part of the network that runs on all tiles before the next part starts."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]


def split_at_coarse_levels(steps: Sequence[Step], results: Collection[str]) -> list[Stage]:
    """Three stages: down to the coarse levels, the coarse levels, and the fine levels.

    Only the second needs a wide halo. The third computes the skip connections again, which costs
    less than storing them. A network that is not shaped like a U-Net is one stage.
    """
    steps = needed_steps(steps, results)
    strides = {INPUT: 1.0} | {n.name: min(n.output.stride[:2]) for step in steps for n in step}
    candidates = (step[-1].name for step in steps if strides[step[-1].name] >= _COARSE_STRIDE)
    for last in sorted(candidates, key=strides.__getitem__):
        fine = [node for step in needed_steps(steps, results, [last]) for node in step]
        # An inverse convolution takes its sites from the fine side, so cropping `last` is safe.
        readers = [node for node in fine if last in node.reads]
        if last in results or any(node.sites_of in (None, last) for node in readers):
            continue
        if any(strides[node.name] >= strides[last] for node in fine):
            continue
        entries = [
            step[-1].name
            for step in needed_steps(steps, [last])
            if strides[step[-1].name] >= strides[last]
            and any(strides[name] < strides[last] for node in step for name in node.reads)
        ]
        coarse = [node for step in needed_steps(steps, [last], entries) for node in step]
        if len(entries) == 1 and coarse and all(INPUT not in node.reads for node in coarse):
            return [
                Stage((INPUT,), (entries[0],)),
                Stage((entries[0],), (last,)),
                Stage((INPUT, last), tuple(results)),
            ]
    return [Stage((INPUT,), tuple(results))]


class Halo:
    """What one stage reads around a tile."""

    def __init__(self, graph: Graph, stage: Stage) -> None:
        self._graph, self.stage = graph, stage
        specs = graph.specs
        # Tiles that are multiples of these cut no site of any layer, or of any result, in two.
        self.unit = _common_stride([specs[name] for name in self._needed(((0, 1), (0, 1)))])
        self.result_unit = _common_stride([specs[name] for name in stage.results])
        first = stage.inputs[0]
        around = voxels_of_sites(self.around(tuple((0, n) for n in self.unit))[first], specs[first])
        self.width = max(
            max(-low, high - unit) for (low, high), unit in zip(around, self.unit, strict=True)
        )

    def rounded(self, box: Box, margin: int = 0) -> Box:
        """The box and a margin, rounded outwards so that it cuts no site of a result in two."""
        return tuple(
            ((low - margin) // unit * unit, -(-(high + margin) // unit) * unit)
            for (low, high), unit in zip(box, self.result_unit, strict=True)
        )

    def around(self, box: Box) -> dict[str, Box]:
        """For each input, the sites that decide which of a tile's sites exist, and their values."""
        needed = self._needed(box)
        return {name: needed[name] for name in self.stage.inputs}

    def _needed(self, box: Box) -> dict[str, Box]:
        specs, stage = self._graph.specs, self.stage
        wanted = [*stage.results, *({INPUT} & {*stage.inputs})]
        needed = {n: hull(owned(box, specs[n]), _nearest(box, specs[n])) for n in wanted}
        for node in reversed(self._graph.nodes.values()):
            if node.name not in needed or node.name in stage.inputs:
                continue
            if (boxes := node.layer.reach(node, needed[node.name])) is None:
                raise SpcliError(
                    f"it cannot be tiled, since the layer '{node.name}' is a {node.layer.op}, "
                    "which takes in the whole cloud at once"
                )
            for name, read in zip(node.reads, boxes, strict=True):
                needed[name] = hull(needed.get(name, read), read)
        return needed


def inside(coords: Array, box: Box) -> Array:
    """Which rows of a tensor's coordinates lie in a box of its sites."""
    (left, right), (near, far) = box
    x, y = coords[:, 1], coords[:, 2]
    return (x >= left) & (x < right) & (y >= near) & (y < far)


def overlap(a: Box, b: Box) -> Box | None:
    """The intersection, or None if that is empty."""
    both = tuple((max(p[0], q[0]), min(p[1], q[1])) for p, q in zip(a, b, strict=True))
    return both if all(low < high for low, high in both) else None


def owned(box: Box, spec: TensorSpec) -> Box:
    """The sites of a tensor that belong to this box of voxels, and to no other."""
    per_axis = zip(box, spec.stride, strict=False)
    return tuple((math.ceil(low / step), math.ceil(high / step)) for (low, high), step in per_axis)


def voxels_of_sites(sites: Box, spec: TensorSpec) -> Box:
    """A box of voxels that owns these sites of a tensor."""
    per_axis = zip(sites, spec.stride, strict=False)
    return tuple((math.floor(low * step), math.ceil(high * step)) for (low, high), step in per_axis)


def _nearest(box: Box, spec: TensorSpec) -> Box:
    """The sites that the box's points take their values from."""
    return tuple(
        (math.ceil((low - offset) / step - 0.5), math.ceil((high - 1 - offset) / step + 0.5))
        for (low, high), step, offset in zip(box, spec.stride, spec.offset, strict=False)
    )


def _common_stride(specs: Collection[TensorSpec]) -> tuple[int, ...]:
    return tuple(math.lcm(*(math.ceil(spec.stride[axis]) for spec in specs)) for axis in (0, 1))
