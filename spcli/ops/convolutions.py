"""The layers that multiply by weight matrices: four convolutions, and `linear`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from spcli.backends.protocol import Backend, Epilogue, Held, Loaded
from spcli.data.geometry import Geometry, TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import Channels, Count, Margins, Steps
from spcli.errors import SpcliError, listing, sizes
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node, Variant
from spcli.ops.windows import (
    SiteRule,
    Windowed,
    bind_strided,
    centred_padding,
    per_axis,
    resampled,
    window_of,
    window_variants,
)

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights


class Weighted(Windowed, frozen=True, kw_only=True):
    out: Channels
    bias: bool = False

    @property
    def stated_channels(self) -> int:
        return self.out

    @abstractmethod
    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        """The node with its geometry and sites. `bind` adds the channels and parameters."""

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        node = self.bind_window(source, earlier)
        kernel = node.geometry.kernel if node.geometry else ()
        parameters = {"weight": (self.out, source.channels, *kernel), "bias": (self.out,)}
        if not self.bias:
            del parameters["bias"]
        limit = _seeded_limit(source, node.geometry or Geometry.pointwise(source.axes))
        return replace(
            node,
            output=replace(node.output, channels=self.out),
            parameters=parameters,
            seeded_ranges={"weight": (-limit, limit), "bias": (-0.1, 0.1)},
        )

    def variants(self, node: Node) -> Iterable[Variant]:
        yield {"bias": False}
        if node.geometry is not None:
            yield from window_variants(node.geometry)

    def error_bound(self, node: Node) -> Summed:
        _, channels, *kernel = node.parameters["weight"]
        volume = math.prod(kernel)
        return Summed(channels * volume + self.bias, gradient_terms=self.out * volume)

    def load(
        self, node: Node, backend: Backend, weights: Mapping[str, Any], precision: Precision
    ) -> Loaded:
        if precision is not Precision.FP32 and not precision.holds(weights["weight"]):
            raise SpcliError(f"'{self.name}.weight' holds values too large for {precision}")
        return backend.load_kernel(weights["weight"], weights.get("bias"), precision)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        sites, pairs = self.find_pairs(node, backend, inputs)
        return sites, backend.convolve(inputs[0][1], pairs, loaded, Epilogue())[-1]


def _seeded_limit(source: TensorSpec, geometry: Geometry) -> float:
    """He's scaling, for a window with a third of its neighbours present, as on a surface."""
    window = geometry.volume
    if geometry.transposed:
        window = max(1, window // math.prod(geometry.stride))
    present = window if source.dense else 1 + (window - 1) / 3
    return math.sqrt(4 / (source.channels * present))


class SubmConv(Weighted, frozen=True, kw_only=True, tag="subm_conv"):
    kernel: Steps
    stride: Steps = 1
    padding: Margins | None = None
    dilation: Steps = 1

    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        kernel, dilation = (per_axis(self, key, source.axes) for key in ("kernel", "dilation"))
        centred = centred_padding(kernel, dilation)
        geometry = window_of(self, source.axes, centred if self.padding is None else None)
        if max(geometry.stride) > 1:
            raise SpcliError(
                "subm_conv keeps its sites, so its stride is 1", "To stride, use op: conv."
            )
        if any(k % 2 and p != c for k, p, c in zip(kernel, geometry.padding, centred, strict=True)):
            raise SpcliError(
                f"subm_conv centres an odd kernel, so its padding is {list(centred)}",
                "Remove 'padding'.",
            )
        return Node(self, (source,), source, geometry=geometry)

    def variants(self, node: Node) -> Iterable[Variant]:
        assert node.geometry is not None
        return *super().variants(node), {"op": "conv", "padding": node.geometry.padding}

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        return x.with_values(oracle.convolve_in_place(x, x.window(self), weights))


class Conv(Weighted, frozen=True, kw_only=True, tag="conv"):
    kernel: Steps
    stride: Steps = 1
    padding: Margins = 0
    dilation: Steps = 1
    sites: SiteRule = "touched"
    output_bound: Count | None = None  # The count of sites at which libspconv would truncate.

    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        return replace(bind_strided(self, source, self.sites), site_limit=self.output_bound)

    def variants(self, node: Node) -> Iterable[Variant]:
        yield from super().variants(node)
        yield from ({"sites": "touched"}, {"sites": "floor"}, {"op": "subm_conv", "padding": None})

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        window = x.window(self)
        coarse = oracle.coarse_grid(x, window, floor=self.sites == "floor")
        return coarse.with_values(oracle.convolve(x, coarse.coords, window, weights))


class ConvTranspose(Weighted, frozen=True, kw_only=True, tag="conv_transpose"):
    kernel: Steps
    stride: Steps = 1
    padding: Margins = 0
    dilation: Steps = 1
    output_padding: Margins = 0

    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        geometry = replace(window_of(self, source.axes), transposed=True)
        output = resampled(source, geometry, per_axis(self, "output_padding", source.axes))
        return Node(self, (source,), output, geometry=geometry, site_rule=geometry)

    def variants(self, node: Node) -> Iterable[Variant]:
        return *super().variants(node), {"output_padding": 0}, {"output_padding": 1}

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        window = x.window(self, transposed=True)
        fine = oracle.fine_grid(x, window, self.output_padding)
        return fine.with_values(oracle.convolve(x, fine.coords, window, weights))


class InverseConv(Weighted, frozen=True, kw_only=True, tag="inverse_conv"):
    undo: str
    kernel: Steps | None = None  # If stated, it must be that of the layer undone.

    layer_settings: ClassVar[tuple[str, ...]] = ("undo",)

    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        undone = earlier.get(self.undo)
        if undone is None or undone.geometry is None or undone.geometry.transposed:
            windows = (n for n in earlier.values() if n.geometry and not n.geometry.transposed)
            raise SpcliError(
                f"'undo' names '{self.undo}', which is not a conv or a pool",
                f"These can be undone: {listing(n.name for n in windows if n.site_rule)}.",
            )
        if source.stride != undone.output.stride:
            raise SpcliError(
                f"its input has stride {source.stride_text}, but '{self.undo}' gives "
                f"{undone.output.stride_text}",
                "Undo strided layers in the reverse of their order.",
            )
        kernel = undone.geometry.kernel
        if self.kernel is not None and per_axis(self, "kernel", source.axes) != kernel:
            raise SpcliError(
                f"its kernel is that of '{self.undo}', {sizes(kernel)}", "Remove 'kernel'."
            )
        geometry = replace(undone.geometry, transposed=True)
        fine, fine_name = undone.inputs[0], undone.sources[0]
        return Node(self, (source,), fine, geometry=geometry, sites_of=fine_name)

    def variants(self, node: Node) -> Iterable[Variant]:
        keys = ("kernel", "stride", "padding", "dilation")
        window = {key: getattr(node.geometry, key) for key in keys}
        return {"bias": False}, {"op": "conv_transpose", **window}

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        x, fine = inputs
        window = fine.window(oracle.layers[self.undo], transposed=True)
        return fine.with_values(oracle.convolve_back(x, fine.coords, window, weights))


class Linear(Weighted, frozen=True, kw_only=True, tag="linear"):
    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        return Node(self, (source,), source)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        return x.with_values(oracle.linear(x, weights))
