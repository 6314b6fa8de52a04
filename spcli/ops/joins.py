"""The layers that join tensors, by coordinate and never by row, and that split or sum channels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from spcli.backends.protocol import Backend, Epilogue, Features, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.geometry import Box, Geometry, TensorSpec
from spcli.data.settings import Channels
from spcli.errors import SpcliError
from spcli.ops.background import Background, joined
from spcli.ops.bounds import BLOCK_TERMS, Summed
from spcli.ops.layer import Layer, Node, SiteBound, SiteWise, Variant
from spcli.ops.windows import KEY_BYTES, PAIR_BYTES

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights


class Add(Layer, frozen=True, kw_only=True, tag="add"):
    """Sums on the union of the sites."""

    input_counts: ClassVar[tuple[int, float]] = 2, math.inf

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        output = _common_grid(self, inputs)
        for name, other in zip(self.sources, inputs, strict=True):
            if other.channels != output.channels:
                raise SpcliError(
                    f"'{self.sources[0]}' has {output.channels} channels, but '{name}' has "
                    f"{other.channels}",
                    "Project one of them with a convolution of kernel 1.",
                )
        return Node(self, inputs, output)

    def variants(self, node: Node) -> Iterable[Variant]:
        yield {"op": "multiply"}
        for index, source in enumerate(self.sources):
            yield {"from": (*self.sources, source)}
            yield {"from": self.sources[:index] + self.sources[index + 1 :]}

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        union, *others = inputs
        for other in others:
            if not backend.same_sites(union, other):
                union = backend.unite_sites(union, other)
        return union

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        if len(distinct := set(inputs)) == 1:
            return inputs[0]
        return SiteBound(sum(bound.count for bound in distinct), inputs[0].samples)

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        """On a union of sites, this holds one spread-out input and the running sum."""
        if set(inputs) == {sites}:
            return 4 * sites * node.output.channels if len(inputs) > 2 else 0
        return sites * (2 * 4 * node.output.channels + KEY_BYTES + PAIR_BYTES)

    def reach(self, node: Node, box: Box) -> Sequence[Box]:
        return [box] * len(self.sources)

    def background(self, node: Node, inputs: Sequence[Background | None]) -> Background | None:
        return joined(inputs)

    def error_bound(self, node: Node) -> Summed:
        return Summed(len(self.sources) + 1)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        union = self.find_sites(node, backend, [sites for sites, _ in inputs])
        total = spread_over(backend, inputs[0], union, node.output.axes)
        for other in inputs[1:]:
            addend = spread_over(backend, other, union, node.output.axes)
            total = backend.apply(total, Epilogue(residual=addend))
        return union, total

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        union = oracle.union(inputs)
        first, *others = (x.at(union.coords) for x in inputs)
        return union.with_values(sum(others, first))


def spread_over(backend: Backend, tensor: Held, superset: Sites, axes: int) -> Features:
    """The tensor's rows among more sites, with zeros at the others."""
    sites, features = tensor
    if len(sites) == len(superset):
        return features
    pairs = backend.kernel_map(sites, superset, Geometry.pointwise(axes))
    return backend.pool(features, pairs, "sum")


class Concat(SiteWise, frozen=True, kw_only=True, tag="concat"):
    input_counts: ClassVar[tuple[int, float]] = 2, math.inf
    only_moves_values: ClassVar[bool] = True

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        channels = sum(spec.channels for spec in inputs)
        return Node(self, inputs, replace(_common_grid(self, inputs), channels=channels))

    def variants(self, node: Node) -> Iterable[Variant]:
        return [{"from": self.sources[::-1]}]

    def error_bound(self, node: Node) -> Summed:
        return Summed(0)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        _require_equal_sites(self, backend, inputs)
        return inputs[0][0], backend.concatenate([features for _, features in inputs])

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        values = oracle.torch.cat([x.values for x in inputs], 1)
        return oracle.shared_grid(inputs).with_values(values)


class Multiply(SiteWise, frozen=True, kw_only=True, tag="multiply"):
    """The elementwise product. An input with one channel, or one row a sample, is broadcast."""

    input_counts: ClassVar[tuple[int, float]] = 2, 2

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (a, b), (first, second) = inputs, self.sources
        if a.channels != b.channels and 1 not in (a.channels, b.channels):
            raise SpcliError(
                f"'{first}' has {a.channels} channels, but '{second}' has {b.channels}",
                "multiply needs equal channels, or one channel on one side.",
            )
        if a.pooled == b.pooled or a.axes != b.axes:
            grid = _common_grid(self, inputs)
        else:
            grid = b if a.pooled else a
        return Node(self, inputs, replace(grid, channels=max(a.channels, b.channels)))

    def variants(self, node: Node) -> Iterable[Variant]:
        return [{"op": "add"}]

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        return inputs[1] if node.inputs[0].pooled else inputs[0]

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        return inputs[1] if node.inputs[0].pooled else inputs[0]

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return sum(4 * sites * spec.channels for spec in node.inputs if spec.pooled)

    def error_bound(self, node: Node) -> Summed:
        # Both factors may come from one tensor, whose error then counts twice.
        return Summed(1, gradient_terms=node.output.channels + BLOCK_TERMS, gain=2)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        sites = self.find_sites(node, backend, [held_sites for held_sites, _ in inputs])
        if node.inputs[0].pooled == node.inputs[1].pooled:
            _require_equal_sites(self, backend, inputs)
            return sites, backend.multiply(inputs[0][1], inputs[1][1])
        a, b = (
            backend.spread_samples(*held, sites) if spec.pooled else held[1]
            for held, spec in zip(inputs, node.inputs, strict=True)
        )
        return sites, backend.multiply(a, b)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        a, b = inputs
        if a.pooled == b.pooled:
            return oracle.shared_grid(inputs).with_values(a.values * b.values)
        x, gate = (b, a) if a.pooled else (a, b)
        return x.with_values(x.values * gate.at(x.coords * ([1] + [0] * x.axes)))


def _common_grid(layer: Layer, inputs: Sequence[TensorSpec]) -> TensorSpec:
    first = inputs[0]
    for name, other in zip(layer.sources, inputs, strict=True):
        if other.stride != first.stride:
            raise SpcliError(
                f"'{layer.sources[0]}' has stride {first.stride_text}, but '{name}' has "
                f"{other.stride_text}",
                f"{layer.op} needs equal strides: bring both to one grid first.",
            )
    shapes = [spec.shape for spec in inputs if spec.shape is not None]
    shape = tuple(map(max, zip(*shapes, strict=True))) if len(shapes) == len(inputs) else None
    pooled = all(spec.pooled for spec in inputs)
    dense = all(spec.dense and spec.shape == shape for spec in inputs)
    return replace(first, shape=shape, pooled=pooled, dense=dense)


def _require_equal_sites(layer: Layer, backend: Backend, inputs: Sequence[Held]) -> None:
    first = inputs[0][0]
    for name, (sites, _) in zip(layer.sources, inputs, strict=True):
        if not backend.same_sites(first, sites):
            raise SpcliError(
                f"{layer.op} needs equal sites, but '{layer.sources[0]}' has {len(first):,} "
                f"and '{name}' has {len(sites):,} that are not the same",
                "Return to the earlier sites with inverse_conv, or join them with add.",
            )


class SliceChannels(SiteWise, frozen=True, kw_only=True, tag="slice_channels"):
    """As `features[:, start:stop]`, but an end beyond the channels is refused."""

    start: int = 0
    stop: int | None = None

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        kept = range(source.channels)[self.start : self.stop]
        if not kept or max(abs(self.start), abs(self.stop or 0)) > source.channels:
            stop = source.channels if self.stop is None else self.stop
            raise SpcliError(
                f"channels {self.start} to {stop} are not a range of the input's {source.channels}",
                "'start' is the first channel to keep, and 'stop' is the one after the last.",
            )
        return Node(self, inputs, replace(source, channels=len(kept)))

    def variants(self, node: Node) -> Iterable[Variant]:
        width, channels = node.output.channels, node.inputs[0].channels
        starts = dict.fromkeys([0, channels - width, self.start - 1, self.start + 1])
        return [{"start": start, "stop": start + width} for start in starts]

    def error_bound(self, node: Node) -> Summed:
        return Summed(0)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        kept = range(node.inputs[0].channels)[self.start : self.stop]
        return sites, backend.slice_channels(features, kept.start, kept.stop)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        return inputs[0].with_values(inputs[0].values[:, self.start : self.stop])


class SumChannels(SiteWise, frozen=True, kw_only=True, tag="sum_channels"):
    """Sums each run of `group` adjacent channels."""

    group: Channels

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        if source.channels % self.group:
            raise SpcliError(
                f"the input's {source.channels} channels do not divide into groups of {self.group}"
            )
        return Node(self, inputs, replace(source, channels=source.channels // self.group))

    def error_bound(self, node: Node) -> Summed:
        return Summed(self.group)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return sites, backend.sum_channels(features, self.group)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        groups = x.values.reshape(len(x.values), x.channels // self.group, self.group)
        return x.with_values(groups.sum(dim=2))
