"""The layers that select or add up a site's channels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.data.geometry import TensorSpec
from spcli.data.settings import Channels
from spcli.errors import SpcliError
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node, SiteWise

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights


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
