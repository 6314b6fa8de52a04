"""The layers that multiply by weight matrices: four convolutions, and `linear`."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import UNSET, UnsetType

from spcli.backends.protocol import Backend, Epilogue, Held, Loaded
from spcli.data.geometry import Geometry, TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import Channels, Count, Kernel, Margins, Steps
from spcli.errors import SpcliError, listing, sizes
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node, Variant
from spcli.ops.windows import (
    SiteRule,
    Windowed,
    bind_strided,
    centred_padding,
    listed_offsets,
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

    @property
    def group_count(self) -> int:
        return 1

    @abstractmethod
    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        """The node with its geometry and sites. `bind` adds the channels and parameters."""

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (source,) = inputs
        node = self.bind_window(source, earlier)
        groups, kernel = self.group_count, node.geometry.weight_shape if node.geometry else ()
        if source.channels % groups or self.out % groups:
            raise SpcliError(
                f"{groups} groups do not divide both the input's {source.channels} channels "
                f"and the output's {self.out}",
                f"For a depthwise layer, 'groups' is {source.channels} and 'out' a multiple of it.",
            )
        into = source.channels // groups
        parameters = {"weight": (self.out, into, *kernel), "bias": (self.out,)}
        if not self.bias:
            del parameters["bias"]
        limit = _seeded_limit(into, source.dense, node.geometry or Geometry.pointwise(source.axes))
        return replace(
            node,
            output=replace(node.output, channels=self.out),
            parameters=parameters,
            seeded_ranges={"weight": (-limit, limit), "bias": (-0.1, 0.1)},
        )

    def variants(self, node: Node) -> Iterable[Variant]:
        yield {"bias": False}
        if node.geometry is not None:
            yield from window_variants(self, node.geometry)

    def error_bound(self, node: Node) -> Summed:
        _, channels, *kernel = node.parameters["weight"]
        volume = math.prod(kernel)
        return Summed(
            channels * volume + self.bias, gradient_terms=self.out // node.groups * volume
        )

    def load(
        self, node: Node, backend: Backend, weights: Mapping[str, Any], precision: Precision
    ) -> Loaded:
        if precision is not Precision.FP32 and not precision.holds(weights["weight"]):
            raise SpcliError(f"'{self.name}.weight' holds values too large for {precision}")
        return backend.load_kernel(weights["weight"], weights.get("bias"), precision, node.groups)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        sites, pairs = self.find_pairs(node, backend, inputs)
        return sites, backend.convolve(inputs[0][1], pairs, loaded, Epilogue())[-1]


def _seeded_limit(channels: int, is_dense: bool, geometry: Geometry) -> float:
    """He's scaling, for a window with a third of its neighbours present, as on a surface."""
    window = geometry.volume
    if geometry.transposed:
        window = max(1, window // math.prod(geometry.stride))
    present = window if is_dense else 1 + (window - 1) / 3
    return math.sqrt(4 / (channels * present))


class Convolution(Weighted, frozen=True, kw_only=True):
    groups: Channels | UnsetType | None = UNSET  # UNSET keeps it out of jobs' hashes.

    @property
    def group_count(self) -> int:
        return self.groups or 1


class SubmConv(Convolution, frozen=True, kw_only=True, tag="subm_conv"):
    kernel: Kernel
    stride: Steps = 1
    padding: Margins | None = None
    dilation: Steps = 1

    def bind_window(self, source: TensorSpec, earlier: Mapping[str, Node]) -> Node:
        # A list of offsets lies around the site already, as a kernel of size 1 does.
        is_listed = listed_offsets(self, source.axes) is not None
        kernel = (1,) * source.axes if is_listed else per_axis(self, "kernel", source.axes)
        dilation = per_axis(self, "dilation", source.axes)
        centred = centred_padding(kernel, dilation)
        geometry = window_of(self, source.axes, centred if self.padding is None else None)
        if max(geometry.stride) > 1:
            raise SpcliError(
                "subm_conv keeps its sites, so its stride is 1", "To stride, use op: conv."
            )
        padding = centred if self.padding is None else per_axis(self, "padding", source.axes)
        if any(k % 2 and p != c for k, p, c in zip(kernel, padding, centred, strict=True)):
            kind = "a list of offsets" if is_listed else "an odd kernel"
            raise SpcliError(
                f"subm_conv centres {kind}, so its padding is {list(centred)}",
                "Remove 'padding'.",
            )
        return Node(self, (source,), source, geometry=geometry)

    def variants(self, node: Node) -> Iterable[Variant]:
        assert node.geometry is not None
        padding = 0 if node.geometry.offsets else node.geometry.padding
        return *super().variants(node), {"op": "conv", "padding": padding}

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        return x.with_values(oracle.convolve_in_place(x, x.window(self), weights))


class Conv(Convolution, frozen=True, kw_only=True, tag="conv"):
    kernel: Kernel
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


class ConvTranspose(Convolution, frozen=True, kw_only=True, tag="conv_transpose"):
    kernel: Kernel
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


class InverseConv(Convolution, frozen=True, kw_only=True, tag="inverse_conv"):
    undo: str
    kernel: Kernel | None = None  # If stated, it must be that of the layer undone.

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
        offsets, box = listed_offsets(undone.layer, source.axes), undone.geometry.kernel
        if self.kernel is not None and (offsets or box) != (
            listed_offsets(self, source.axes) or per_axis(self, "kernel", source.axes)
        ):
            kernel = "a list of offsets" if offsets else sizes(box)
            raise SpcliError(f"its kernel is that of '{self.undo}', {kernel}", "Remove 'kernel'.")
        geometry = replace(undone.geometry, transposed=True)
        fine, fine_name = undone.inputs[0], undone.sources[0]
        return Node(self, (source,), fine, geometry=geometry, sites_of=fine_name)

    def variants(self, node: Node) -> Iterable[Variant]:
        yield {"bias": False}
        if node.geometry and not node.geometry.offsets:
            keys = ("kernel", "stride", "padding", "dilation")
            yield {"op": "conv_transpose"} | {key: getattr(node.geometry, key) for key in keys}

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
