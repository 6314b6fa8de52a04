"""What convolutions and pools share: a window that joins fine sites to coarse ones."""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from spcli.backends.protocol import Backend, Held
from spcli.backends.sites import Pairs, Sites
from spcli.data.geometry import Box, Geometry, TensorSpec, hull
from spcli.data.tensor import GRID_AXES, INT32_MAX, Shape
from spcli.errors import SpcliError, sizes
from spcli.ops.background import Background
from spcli.ops.layer import Layer, Node, SiteBound, Variant

MAX_KERNEL_VOLUME = 32_768
MAX_CELLS = 2**28  # The limit for a dense tensor, over all its samples.
KEY_BYTES, PAIR_BYTES = 8, 6  # What the core stores for a site, and for a pair in a kernel map.

SiteRule = Literal["touched", "floor"]


class Windowed(Layer, frozen=True, kw_only=True):
    """A layer whose sites come from its node's `site_rule` or `sites_of`, or else its input."""

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        if node.site_rule is None:
            return inputs[-1]
        if node.output.dense:  # Including cells that no input reaches, as in torch.
            return grid_sites(backend, inputs[0], node.output)
        return backend.output_sites(inputs[0], node.site_rule, node.output.shape)

    def find_pairs(
        self, node: Node, backend: Backend, inputs: Sequence[Held]
    ) -> tuple[Sites, Pairs]:
        """The output's sites, and the kernel map that leads to them."""
        sites = self.find_sites(node, backend, [held[0] for held in inputs])
        geometry = node.geometry or Geometry.pointwise(node.output.axes)
        return sites, backend.kernel_map(inputs[0][0], sites, geometry)

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        source, rule = inputs[-1], node.site_rule
        if rule is None:
            return source
        per_axis = zip(rule.kernel, rule.reach, rule.stride, strict=True)
        windows = math.prod(min(kernel, reach // step + 1) for kernel, reach, step in per_axis)
        count = source.count * (rule.volume if rule.transposed else min(windows, rule.volume))
        if node.output.shape is not None:
            cells = source.samples * math.prod(node.output.shape)
            count = cells if node.output.dense else min(count, cells)
        return SiteBound(count, source.samples)

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        volume = node.geometry.volume if node.geometry else 1
        return KEY_BYTES * sites + PAIR_BYTES * volume * min(sites, inputs[0])

    def reach(self, node: Node, box: Box) -> Sequence[Box] | None:
        windows = [window for window in (node.geometry, node.site_rule) if window]
        read = hull(*(window.read_through(box) for window in windows)) if windows else box
        return [read] if node.sites_of is None else [read, box]

    def background(self, node: Node, inputs: Sequence[Background | None]) -> Background | None:
        if inputs[0] is None or node.sites_of or not (node.output.dense and node.output.shape):
            return None
        return inputs[0].through(node.geometry, node.output.shape) if node.geometry else inputs[0]


def grid_sites(backend: Backend, like: Sites, spec: TensorSpec) -> Sites:
    """Every cell of the grid, for each sample that has a site in `like`."""
    samples, shape = np.unique(backend.coords(like)[:, 0]), spec.shape or ()
    if len(samples) * math.prod(shape) > MAX_CELLS:
        raise SpcliError(
            f"{len(samples):,} dense grids of {sizes(shape)} pass the limit of {MAX_CELLS:,} cells"
        )
    coords = np.indices((len(samples), *shape), np.int32).reshape(1 + len(shape), -1)
    coords[0] = samples[coords[0]]
    return backend.load_sites(np.ascontiguousarray(coords.T))


def per_axis(layer: Layer, key: str, axes: int) -> Shape:
    value = getattr(layer, key)
    values = value if isinstance(value, tuple) else (value,) * axes
    if len(values) != axes:
        raise SpcliError(
            f"'{key}' has {len(values)} numbers, but the input has {axes} axes",
            "Give one number, or one for each axis.",
        )
    return values


def listed_offsets(layer: Layer, axes: int) -> tuple[Shape, ...] | None:
    """The layer's kernel if that is a list of offsets, and None if it gives the sizes of a box."""
    kernel = getattr(layer, "kernel", None)
    if not isinstance(kernel, tuple) or not any(isinstance(each, tuple) for each in kernel):
        return None
    for offset, count in Counter(kernel).items():
        shown = list(offset) if isinstance(offset, tuple) else offset
        if not isinstance(offset, tuple) or len(offset) != axes:
            raise SpcliError(
                f"'kernel' lists the offset {shown}, but the input has {axes} axes",
                f"Give each offset {axes} numbers, such as {[0] * axes}.",
            )
        if count > 1:
            raise SpcliError(f"'kernel' lists the offset {shown} {count} times")
    return kernel


def window_of(layer: Layer, axes: int, padding: Shape | None = None) -> Geometry:
    """The layer's window. `padding` takes the place of the layer's own."""
    offsets = listed_offsets(layer, axes)
    kernel = () if offsets else per_axis(layer, "kernel", axes)
    stride, dilation = (per_axis(layer, key, axes) for key in ("stride", "dilation"))
    padding = padding or per_axis(layer, "padding", axes)
    if offsets:
        geometry = Geometry.of_offsets(offsets, stride, dilation)
        geometry = replace(geometry, padding=tuple(map(operator.add, geometry.padding, padding)))
    else:
        geometry = Geometry(kernel, stride, padding, dilation)
    if geometry.volume > MAX_KERNEL_VOLUME:
        raise SpcliError(
            f"the kernel has {geometry.volume:,} offsets, over the limit of {MAX_KERNEL_VOLUME:,}"
        )
    return geometry


def window_variants(layer: Layer, window: Geometry) -> Iterator[Variant]:
    """A dilation, padding or stride that is ignored, assumed, or read with its axes reversed."""
    ones, twos = ((n,) * len(window.kernel) for n in (1, 2))
    offsets = listed_offsets(layer, len(ones))
    for dilation in sorted({ones, twos, window.dilation[::-1]} - {window.dilation}):
        yield {"dilation": dilation}
        if not offsets:
            yield {"dilation": dilation, "padding": centred_padding(window.kernel, dilation)}
    if offsets:
        yield {"kernel": tuple(tuple(-step for step in offset) for offset in offsets)}
        yield {"kernel": tuple(offset[::-1] for offset in offsets)}
    else:
        halves = tuple(size // 2 for size in window.kernel)
        centred = centred_padding(window.kernel, window.dilation)
        paddings = [(0,) * len(ones), centred, halves, ones, window.padding[::-1]]
        yield from ({"padding": p} for p in dict.fromkeys(paddings) if p != window.padding)
    strides = [ones, twos, window.kernel, window.stride[::-1]]
    yield from ({"stride": s} for s in dict.fromkeys(strides) if s != window.stride)


def centred_padding(kernel: Shape, dilation: Shape) -> Shape:
    return tuple((size - 1) // 2 * step for size, step in zip(kernel, dilation, strict=True))


def bind_strided(layer: Layer, source: TensorSpec, sites: SiteRule) -> Node:
    rule = geometry = window_of(layer, source.axes)
    if sites == "floor":
        pointwise = Geometry.pointwise(source.axes)
        rule = replace(pointwise, kernel=geometry.stride, stride=geometry.stride)
    return Node(layer, (source,), resampled(source, geometry), geometry=geometry, site_rule=rule)


def resampled(source: TensorSpec, geometry: Geometry, extra: Shape | None = None) -> TensorSpec:
    """The output grid of a convolution or a pool. `extra` cells are added to its shape."""
    stride, offset = [], []
    for axis in range(source.axes):
        before, step = source.stride[axis], geometry.stride[axis]
        centre = geometry.reach[axis] / 2 - geometry.padding[axis]  # In fine sites.
        stride.append(before / step if geometry.transposed else before * step)
        offset.append(
            source.offset[axis] + centre * (-stride[-1] if geometry.transposed else before)
        )
    shape = None
    if source.shape is not None:
        dense = geometry.output_shape(source.shape)
        shape = tuple(n + more for n, more in zip(dense, extra or (0,) * source.axes, strict=True))
        for axis, size in enumerate(shape):
            _check_extent(axis, source.shape[axis], size, geometry)
    pooled = source.pooled and geometry == Geometry.pointwise(source.axes)
    return TensorSpec(source.channels, shape, tuple(stride), tuple(offset), pooled, source.dense)


def _check_extent(axis: int, before: int, after: int, geometry: Geometry) -> None:
    if after > INT32_MAX:
        raise SpcliError(f"the {GRID_AXES[axis]} axis grows to {after:,}, beyond int32")
    if after < 1:
        raise SpcliError(
            f"the {GRID_AXES[axis]} axis shrinks from {before} to nothing under kernel "
            f"{geometry.kernel[axis]}, stride {geometry.stride[axis]} and padding "
            f"{geometry.padding[axis]}",
            f"Give the grid more cells along {GRID_AXES[axis]}, or change the layer's padding.",
        )
