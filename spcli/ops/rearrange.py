"""The layers that move values to other sites without computing: rearrange, densify, rescale."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta

from spcli.backends.protocol import Backend, Epilogue, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.geometry import Box, Geometry, TensorSpec
from spcli.data.settings import Steps
from spcli.data.tensor import INT32_MAX, Array, Shape, unique_rows
from spcli.errors import SpcliError, sizes
from spcli.ops.bounds import Summed
from spcli.ops.joins import spread_over
from spcli.ops.layer import Layer, Node, SiteBound
from spcli.ops.windows import MAX_CELLS, Windowed, grid_sites, per_axis, resampled

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

_BYTES_OF_A_SITE = 48  # A site's coordinates on the host, its key and its kernel map entry.
_BYTES_OF_A_VALUE = 160  # The indices that `placement` makes and sorts for each value.


class WholeGrid(Layer, frozen=True, kw_only=True):
    """A layer that rounds nothing, and any of whose sites may depend on a point anywhere."""

    def reach(self, node: Node, box: Box) -> None:
        return None

    def error_bound(self, node: Node) -> Summed:
        return Summed(0)


class Rearrange(WholeGrid, frozen=True, kw_only=True, tag="rearrange"):
    """Transposes and then reshapes each sample, as a dense [channels, x, y, ...] array."""

    order: tuple[Annotated[int, Meta(ge=0, le=4)], ...] | None = None
    shape: tuple[Annotated[int, Meta(ge=-1, le=INT32_MAX)], ...] | None = None

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        if source.shape is None:
            raise SpcliError("rearrange needs a bounded grid", "Give the input a range or a shape.")
        before = (source.channels, *source.shape)
        order = self.order or tuple(range(len(before)))
        if sorted(order) != list(range(len(before))):
            raise SpcliError(
                f"'order' must hold each of 0 to {source.axes} once; 0 is the channels"
            )
        turned, count = [before[dimension] for dimension in order], math.prod(before)
        known = math.prod(size for size in self.shape or turned if size != -1) or 1
        after = [count // known if size == -1 else size for size in self.shape or turned]
        if len(after) not in (3, 4, 5) or math.prod(after) != count or count >= 2**62:
            raise SpcliError(
                f"{sizes(turned)} cannot be reshaped to {sizes(after)}",
                "Give the channels and two to four axes, with as many values.",
            )
        # The last axes keep their stride and offset as long as they keep their size.
        stride, offset, kept = [], [], True
        for size, was, dimension in zip(after[:0:-1], turned[::-1], order[::-1], strict=False):
            kept = kept and size == was and dimension > 0
            stride.append(source.stride[dimension - 1] if kept else 1.0)
            offset.append(source.offset[dimension - 1] if kept else 0.0)
        output = TensorSpec(after[0], tuple(after[1:]), tuple(stride[::-1]), tuple(offset[::-1]))
        return Node(self, inputs, replace(output, dense=source.dense))

    def _move(self, node: Node) -> tuple[Shape, Shape, Shape] | None:
        """The arguments of `placement`, or None where nothing moves."""
        before, after = ((s.channels, *(s.shape or ())) for s in (node.inputs[0], node.output))
        order = self.order or tuple(range(len(before)))
        return None if (before, order) == (after, tuple(sorted(order))) else (before, order, after)

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        if (move := self._move(node)) is None:
            return inputs[0]
        return backend.load_sites(placement(backend.coords(inputs[0]), *move)[0])

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        (source,) = inputs
        cells = source.samples * math.prod(node.output.shape or ())
        return SiteBound(min(source.count * node.inputs[0].channels, cells), source.samples)

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return _BYTES_OF_A_VALUE * inputs[0] * node.inputs[0].channels if self._move(node) else 0

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        if (move := self._move(node)) is None:
            return sites, features
        coords, places = placement(backend.coords(sites), *move)
        moved = backend.scatter(features, places, (len(coords), node.output.channels))
        return backend.load_sites(coords), moved

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        order = self.order or range(1 + x.axes)
        turned = [(x.channels, *(x.shape or ()))[dimension] for dimension in order]
        after = oracle.torch.empty(turned, device="meta").reshape(self.shape or turned).shape
        batch, *position = np.repeat(x.coords, x.channels, axis=0).T
        index = [np.tile(np.arange(x.channels), len(x.coords)), *position]
        flat = np.ravel_multi_index([index[dimension] for dimension in order], turned)
        channel, *cell = np.unravel_index(flat, after)
        return x.moved(np.stack([batch, *cell], axis=1), channel, tuple(after))


def placement(coords: Array, before: Shape, order: Shape, after: Shape) -> tuple[Array, Array]:
    """The new sites, and where each value goes among their flattened values.

    `before` and `after` start with the channels. A site exists where any stored value lands.
    """
    turned = [before[dimension] for dimension in order]
    steps = np.empty(len(before), np.int64)
    steps[list(order)] = np.cumprod([1, *turned[:0:-1]])[::-1]
    flat = (coords[:, 1:] @ steps[1:])[:, None] + np.arange(before[0]) * steps[0]
    channel, cell = np.divmod(flat.ravel(), np.prod(after[1:]))
    batch = np.repeat(coords[:, 0], before[0])
    sites, rows = unique_rows(np.stack([batch, *np.unravel_index(cell, after[1:])], axis=1))
    return sites.astype(np.int32), rows * after[0] + channel


class Densify(WholeGrid, frozen=True, kw_only=True, tag="densify"):
    """Gives every cell of a bounded grid a site, with zeros where there was none.

    A sample without any site stays absent, as it does in every other layer.
    """

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        if source.shape is None:
            raise SpcliError("densify needs a bounded grid", "Give the input a range or a shape.")
        if math.prod(source.shape) > MAX_CELLS:
            raise SpcliError(
                f"a grid of {sizes(source.shape)} is over densify's limit of {MAX_CELLS:,} cells",
                "Downsample it first, or drop z with bev.",
            )
        return Node(self, inputs, replace(source, dense=True), fills_grid=True)

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        return grid_sites(backend, inputs[0], node.output)

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        samples = inputs[0].samples
        return SiteBound(samples * math.prod(node.output.shape or ()), samples)

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return _BYTES_OF_A_SITE * sites

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        grid = self.find_sites(node, backend, [inputs[0][0]])
        return grid, spread_over(backend, inputs[0], grid, node.output.axes)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        cells = x.cells(x.shape or ())
        return replace(x, coords=cells, values=x.at(cells), dense=True)


class Rescale(Windowed, frozen=True, kw_only=True, tag="rescale"):
    """Multiplies the coordinates, which puts the same rows on a finer grid."""

    factor: Steps

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        factor = per_axis(self, "factor", source.axes)
        rule = replace(Geometry.pointwise(source.axes), stride=factor, transposed=True)
        return Node(self, inputs, resampled(replace(source, dense=False), rule), site_rule=rule)

    def error_bound(self, node: Node) -> Summed:
        return Summed(0)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return self.find_sites(node, backend, [sites]), backend.apply(features, Epilogue())

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        factor = np.broadcast_to(self.factor, x.axes)
        shape = x.shape and tuple(((np.array(x.shape) - 1) * factor + 1).tolist())
        return replace(x, coords=x.coords * [1, *factor], shape=shape, pooled=False, dense=False)
