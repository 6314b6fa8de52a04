"""The layers that reduce a window, a column or a whole sample to one site."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.geometry import Box, TensorSpec
from spcli.data.settings import Kernel, Margins, Steps
from spcli.data.tensor import unique_rows
from spcli.errors import SpcliError
from spcli.ops.bounds import Summed
from spcli.ops.layer import Layer, Node, SiteBound, Variant
from spcli.ops.windows import KEY_BYTES, SiteRule, Windowed, bind_strided, window_variants

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

# How many rows a group has depends on the data. Other libraries sum them in float32, in blocks.
_GROUP_TERMS = 1024


class Pool(Windowed, frozen=True, kw_only=True):
    kernel: Kernel
    stride: Steps = 1
    padding: Margins = 0
    dilation: Steps = 1
    sites: SiteRule = "touched"

    reduce: ClassVar[str]

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        return bind_strided(self, inputs[0], self.sites)

    def variants(self, node: Node) -> Iterable[Variant]:
        assert node.geometry is not None
        yield from ({"op": "max_pool"}, {"op": "avg_pool"}, {"kernel": 2}, {"kernel": 3})
        yield from ({"sites": "touched"}, {"sites": "floor"})
        yield from window_variants(self, node.geometry)

    def error_bound(self, node: Node) -> Summed:
        assert node.geometry is not None
        volume = node.geometry.volume
        if self.reduce == "max":
            return Summed(0, gradient_terms=volume, selects=True)
        return Summed(volume + 1, gradient_terms=volume)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        sites, pairs = self.find_pairs(node, backend, inputs)
        return sites, backend.pool(inputs[0][1], pairs, self.reduce)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        window = x.window(self)
        coarse = oracle.coarse_grid(x, window, floor=self.sites == "floor")
        return coarse.with_values(oracle.pool(x, coarse.coords, window, self.reduce))


class MaxPool(Pool, frozen=True, kw_only=True, tag="max_pool"):
    reduce: ClassVar[str] = "max"


class AvgPool(Pool, frozen=True, kw_only=True, tag="avg_pool"):
    reduce: ClassVar[str] = "mean"


class GlobalPool(Layer, frozen=True, kw_only=True, tag="global_pool"):
    """Gives each sample one site, at the origin."""

    reduce: Literal["mean", "max"] = "mean"

    def variants(self, node: Node) -> Iterable[Variant]:
        return {"reduce": "mean"}, {"reduce": "max"}

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        shape = source.shape and (1,) * source.axes
        return Node(self, inputs, replace(source, shape=shape, pooled=True, dense=False))

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        samples = np.unique(backend.coords(inputs[0])[:, :1])
        return backend.load_sites(np.pad(samples[:, None], ((0, 0), (0, node.output.axes))))

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        return SiteBound(inputs[0].samples, inputs[0].samples)

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return KEY_BYTES * inputs[0]

    def reach(self, node: Node, box: Box) -> None:
        return None

    def error_bound(self, node: Node) -> Summed:
        return Summed(0, selects=True) if self.reduce == "max" else Summed(_GROUP_TERMS)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        return backend.pool_samples(*inputs[0], self.reduce)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        origins = x.coords * ([1] + [0] * x.axes)
        pooled = x.merged(origins, x.shape and (1,) * x.axes, self.reduce)
        return replace(pooled, pooled=True, dense=False)


class Bev(Layer, frozen=True, kw_only=True, tag="bev"):
    """Drops z, for a bird's-eye view."""

    reduce: Literal["stack", "sum", "mean", "max"] = "stack"

    def variants(self, node: Node) -> Iterable[Variant]:
        return [{"reduce": reduce} for reduce in ("sum", "mean", "max", "stack")]

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        if source.axes != 3:
            raise SpcliError(f"bev drops z from three axes, and its input has {source.axes}")
        channels = source.channels
        if self.reduce == "stack":
            if source.shape is None:
                raise SpcliError(
                    "stacking heights needs a bounded grid",
                    "Give the input a range or a shape, or use reduce: sum, mean or max.",
                )
            channels *= source.shape[2]
        shape = source.shape and source.shape[:2]
        output = TensorSpec(
            channels, shape, source.stride[:2], source.offset[:2], dense=source.dense
        )
        return Node(self, inputs, output)

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        return backend.load_sites(unique_rows(backend.coords(inputs[0])[:, :3])[0])

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        return replace(inputs[0])

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return KEY_BYTES * (inputs[0] + sites)

    def reach(self, node: Node, box: Box) -> Sequence[Box]:
        return [box]

    def error_bound(self, node: Node) -> Summed:
        adds_up = self.reduce in ("sum", "mean")
        return Summed(_GROUP_TERMS if adds_up else 0, selects=self.reduce == "max")

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        if self.reduce != "stack":
            return backend.pool_columns(*inputs[0], self.reduce)
        return backend.stack_columns(*inputs[0], node.output.channels // node.inputs[0].channels)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        if self.reduce != "stack":
            return x.merged(x.coords[:, :3], x.shape and x.shape[:2], self.reduce)
        assert x.shape is not None
        channels = np.arange(x.channels) * x.shape[2] + x.coords[:, 3:]
        sites = np.repeat(x.coords[:, :3], x.channels, axis=0)
        return x.moved(sites, channels.ravel(), (x.channels * x.shape[2], *x.shape[:2]))
