"""`untraced` marks a step that `spcli.capture` could not express, so that a draft still loads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
from msgspec import Meta

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.geometry import TensorSpec
from spcli.data.settings import Channels, Count, Length
from spcli.errors import SpcliError, listing
from spcli.ops.layer import Layer, Node, SiteBound
from spcli.ops.rearrange import WholeGrid

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights


class Untraced(WholeGrid, frozen=True, kw_only=True, tag="untraced"):
    """Gives zeros, so that `diff` can go on to the later layers. Other commands refuse it."""

    step: str = ""  # What the model did here.
    out: Channels
    # Set if the step leads to another grid than its first input's. The output then has no sites.
    stride: Annotated[tuple[Length, ...], Meta(min_length=2, max_length=3)] | None = None
    shape: tuple[Count, ...] | None = None

    input_counts: ClassVar[tuple[int, float]] = 1, np.inf

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        if self.shape is not None and len(self.shape) != len(self.stride or ()):
            raise SpcliError("'shape' needs a 'stride' with as many numbers")
        if self.stride is None:
            return Node(self, inputs, replace(inputs[0], channels=self.out))
        offset = (0.0,) * len(self.stride)
        return Node(self, inputs, TensorSpec(self.out, self.shape, self.stride, offset))

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        if self.stride is None:
            return inputs[0]
        return backend.load_sites(np.zeros((0, 1 + len(self.stride)), np.int32))

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        return inputs[0]

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return 0

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        sites = self.find_sites(node, backend, [inputs[0][0]])
        return sites, backend.load_features(np.zeros((len(sites), self.out), np.float32))

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        x = inputs[0]
        if self.stride is not None:
            x = replace(x, coords=np.zeros((0, 1 + len(self.stride)), int), shape=self.shape)
        return x.with_values(x.values.new_zeros(len(x.coords), self.out))


def untraced_steps(layers: Iterable[Layer]) -> dict[str, str]:
    """What each `untraced` layer stands for, by its name."""
    return {layer.name: layer.step for layer in layers if isinstance(layer, Untraced)}


def refuse_untraced(layers: Iterable[Layer]) -> None:
    if steps := untraced_steps(layers):
        named = listing((f"'{name}' ({step})" for name, step in steps.items()), 10)
        raise SpcliError(
            f"this draft has steps that are NOT TRACED, so its values would be wrong: {named}",
            "Replace each by layers that do the same, or remove it with the layers that follow it.",
        )
