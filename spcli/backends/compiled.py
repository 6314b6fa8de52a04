"""The operations that the two compiled cores share, with their gradient kernels."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from typing_extensions import Self

from spcli._core import SiteLimitError
from spcli.backends.int8 import Codes, Int8Kernel, Int8Operations
from spcli.backends.protocol import Activation, Epilogue, Features, Held, Loaded, Stages, norm_terms
from spcli.backends.sites import KernelMap, Keys, Pairs, Sites
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.errors import DeviceError
from spcli.inputs.grid import Grid
from spcli.inputs.voxelize import RawVoxels

if TYPE_CHECKING:
    from spcli._operations import Operations, PackedWeights

__all__ = [
    "CompiledBackend",
    "DepthwiseWeights",
    "GroupedWeights",
    "Kernel",
    "SiteLimitError",
    "UnavailableDeviceError",
]

_ISOLATION_SAMPLES = 200


class UnavailableDeviceError(DeviceError):
    cause = ""

    @classmethod
    def of(cls, name: str, cause: str, hint: str) -> Self:
        error = cls(f"{name} is not available: {cause}", hint)
        error.cause = cause
        return error


class GroupedWeights(NamedTuple):
    parts: Sequence["PackedWeights"]  # Each group is a convolution of its own.


class DepthwiseWeights(NamedTuple):
    values: Features  # [out, kernel volume]
    multiplier: int  # The output channels for each input channel.


class Kernel(NamedTuple):
    weights: "PackedWeights | GroupedWeights | DepthwiseWeights"
    bias: Features | None
    precision: Precision


class CompiledBackend(Int8Operations):
    """A backend on a compiled core. Each subclass moves features to and from its device."""

    def __init__(self, name: str, threads: int, device: "Operations[Features]") -> None:
        self.name, self.threads, self._device = name, threads, device
        self.site_limit: int | None = None  # The default of `output_sites`.

    def synchronize(self) -> None:
        pass

    def limit_memory(self, size: int) -> None:
        pass

    def cancel(self) -> None:
        """From any thread: make the long calls that are running raise KeyboardInterrupt."""

    def load_sites(self, coords: Array) -> Sites:
        return Sites(self._device.load_sites(coords))

    def sort_sites(self, coords: Features) -> tuple[Sites, Features | None, Features | None]:
        """The sites of rows in any order, the first row at each site, and the site of each row.

        The last two are single columns, or None if the rows were sorted and unique. They and
        `coords` are features that hold the bits of int32 values, so that they stay on the device.
        """
        keys, first_rows, site_of_row = self._device.sort_sites(coords)
        return Sites(keys), first_rows, site_of_row

    def identity_pairs(self, rows: int) -> Pairs:
        """Each row reads itself, as in a 1x1 convolution, which needs no coordinates."""
        line = np.zeros((rows, 3), np.int32)
        line[:, 2] = np.arange(rows)
        sites = self.load_sites(line)
        return self.kernel_map(sites, sites, Geometry.pointwise(2))

    def load_row(self, values: Array) -> Features:
        return self.load_features(values[None])

    def pack_weights(
        self, weights: Features, volume: int, precision: Precision, groups: int = 1
    ) -> "PackedWeights | GroupedWeights | DepthwiseWeights":
        """Pack weights of shape [out, in / groups * volume]. `volume` counts the kernel offsets."""
        device, outs = self._device, weights.shape[0] // groups
        if groups == 1:
            return device.pack_weights(weights, volume, precision)
        if precision != Precision.FP32:
            raise ValueError("a convolution with groups computes in fp32")
        if weights.shape[1] == volume:
            return DepthwiseWeights(device.slice_rows(weights, 0, outs * groups), outs)
        parts = (device.slice_rows(weights, group * outs, outs) for group in range(groups))
        return GroupedWeights([device.pack_weights(part, volume, precision) for part in parts])

    def load_kernel(
        self, weight: Array, bias: Array | None, precision: Precision, groups: int = 1
    ) -> Kernel:
        flat = self.load_features(weight.reshape(len(weight), -1))
        row = None if bias is None else self.load_row(bias)
        return Kernel(self.pack_weights(flat, weight[0, 0].size, precision, groups), row, precision)

    def load_norm(self, weights: Mapping[str, Array], eps: float) -> list[Features]:
        return [self.load_row(term) for term in norm_terms(weights, eps)]

    def coords(self, sites: Sites) -> Array:
        return self._device.coords(sites.keys)

    def output_sites(
        self, sites: Sites, geometry: Geometry, shape: Shape | None, limit: int | None = None
    ) -> Sites:
        """Raises SiteLimitError past `limit` sites, having used about 24 bytes for each."""
        known = sites.reached.get((geometry, shape))
        if known is None or (reached := known()) is None:
            limit = self.site_limit if limit is None else limit
            reached = Sites(self._output_keys(sites.keys, geometry, shape, limit))
            sites.reached[geometry, shape] = weakref.ref(reached)
        return reached

    def _output_keys(
        self, keys: Keys, geometry: Geometry, shape: Shape | None, limit: int | None
    ) -> Keys:
        """The cores take only whole boxes, so a list of offsets is halved until one is left."""
        if (offsets := geometry.offsets) is None:
            return self._device.output_sites(keys, geometry, shape, limit)
        if (half := len(offsets) // 2) == 0:
            return self._output_keys(keys, geometry.only(offsets[0]), shape, limit)
        halves = (replace(geometry, offsets=part) for part in (offsets[:half], offsets[half:]))
        united = self._device.unite_sites(
            *(self._output_keys(keys, each, shape, limit) for each in halves)
        )
        if limit is not None and len(united) > limit:
            raise SiteLimitError(f"it would make more than {limit} sites")
        return united

    def same_sites(self, a: Sites, b: Sites) -> bool:
        return a is b or self._device.same_sites(a.keys, b.keys)

    def unite_sites(self, a: Sites, b: Sites) -> Sites:
        return Sites(self._device.unite_sites(a.keys, b.keys))

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> Pairs:
        if not geometry.transposed:
            return Pairs(source.link(target, geometry, self._build_map), upwards=False)
        return Pairs(target.link(source, geometry.reversed, self._build_map), upwards=True)

    def renumber_pairs(
        self, pairs: Pairs, source_rows: Features | None, target_rows: Features | None
    ) -> Pairs:
        """Pairs for `convolve` that read or write rows in a caller's order.

        Each side has its first rows from `sort_sites`, or None to stay sorted.
        """
        known, key = pairs.link.renumbered, (pairs.upwards, id(source_rows), id(target_rows))
        if key not in known:  # The map keeps the rows alive, so their ids are not reused.
            built = self._device.renumber_kernel_map(pairs.map, source_rows, target_rows)
            known[key] = Pairs.of_map(built)
        return known[key]

    def _build_map(
        self, source: Keys, target: Keys, geometry: Geometry, opposite: KernelMap | None
    ) -> KernelMap:
        if opposite is None:
            return self._device.kernel_map(source, target, geometry)
        return self._device.reverse_kernel_map(opposite)

    def count_pairs(self, pairs: Pairs) -> int:
        return self._device.count_pairs(pairs.map)

    def convolve(
        self, features: Features, pairs: Pairs, kernel: Loaded, epilogue: Epilogue
    ) -> Stages:
        if isinstance(kernel, Int8Kernel):
            return self.convolve_int8(features, pairs, kernel, epilogue)
        device, weights = self._device, kernel.weights
        if isinstance(weights, GroupedWeights):
            summed = self._convolve_groups(features, pairs, weights, kernel.bias)
            return self.apply_in_stages(summed, epilogue)
        scale, shift = epilogue.norm or (None, None)
        residual = self.rounded(epilogue.residual, epilogue.residual_range)
        steps = kernel.bias, scale, shift, residual, epilogue.activation, epilogue.keep
        if isinstance(weights, DepthwiseWeights):
            features = self._repeated(features, weights.multiplier)
            stages = device.convolve_depthwise(
                features, pairs.map, weights.values, *steps, epilogue.read_as
            )
        else:
            stages = device.convolve(features, pairs.map, weights, *steps, epilogue.read_as)
        stages[-1] = self.to_codes(stages[-1], epilogue.result_range)
        return stages

    def _convolve_groups(
        self, features: Features, pairs: Pairs, weights: GroupedWeights, bias: Features | None
    ) -> Features:
        groups, sums = len(weights.parts), []
        biases = [None] * groups if bias is None else self._split(bias, groups)
        for inputs, part, row in zip(
            self._split(features, groups), weights.parts, biases, strict=True
        ):
            kernel = Kernel(part, row, Precision.FP32)
            sums.append(self.convolve(inputs, pairs, kernel, Epilogue())[-1])
        return self.concatenate(sums)

    def _split(self, features: Features, groups: int) -> Iterator[Features]:
        width = features.shape[1] // groups
        for group in range(groups):
            yield self._device.slice_channels(features, group * width, width)

    def _repeated(self, features: Features, times: int) -> Features:
        return features if times == 1 else self._device.repeat_channels(features, times)

    def apply(self, features: Features, epilogue: Epilogue) -> Features:
        scale, shift = epilogue.norm or (None, None)
        steps = scale, shift, epilogue.residual, epilogue.activation
        return self._device.apply(features, *steps, epilogue.read_as)

    def softmax(self, features: Features) -> Features:
        return self._device.softmax(features)

    def layer_norm(
        self, features: Features, weight: Features, bias: Features, eps: float
    ) -> Features:
        return self._device.layer_norm(features, weight, bias, eps)

    def multiply(self, a: Features, b: Features) -> Features:
        return self._device.multiply(a, b)

    def concatenate(self, parts: Sequence[Features]) -> Features:
        if isinstance(parts[0], Codes):
            return self.concatenate_codes(parts)
        return self._device.concatenate(parts)

    def slice_channels(self, features: Features, start: int, stop: int) -> Features:
        return self._device.slice_channels(features, start, stop - start)

    def sum_channels(self, features: Features, group: int) -> Features:
        return self._device.sum_channels(features, group)

    def scatter(self, features: Features, places: Array, shape: Shape) -> Features:
        """Runs on the host, since this only moves values at the end of a network."""
        moved = np.zeros(shape, np.float32)
        moved.ravel()[places] = self.values(features).ravel()
        return self.load_features(moved)

    def pool(self, features: Features, pairs: Pairs, reduce: str) -> Features:
        return self._device.pool(features, pairs.map, reduce)

    def pool_samples(self, sites: Sites, features: Features, reduce: str) -> Held:
        keys, pooled = self._device.pool_samples(sites.keys, features, reduce)
        return Sites(keys), pooled

    def spread_samples(self, pooled_sites: Sites, pooled: Features, sites: Sites) -> Features:
        return self._device.spread_samples(pooled_sites.keys, pooled, sites.keys)

    def pool_columns(self, sites: Sites, features: Features, reduce: str) -> Held:
        keys, pooled = self._device.pool_columns(sites.keys, features, reduce)
        return Sites(keys), pooled

    def stack_columns(self, sites: Sites, features: Features, depth: int) -> Held:
        keys, stacked = self._device.stack_columns(sites.keys, features, depth)
        return Sites(keys), stacked

    def voxelize(
        self,
        position: Sequence[Array],
        features: Sequence[Array],
        selected: Array | None,
        grid: Grid,
    ) -> RawVoxels:
        device = self._device
        keys, values, point_voxel, counts, shift = device.voxelize(
            position, features, selected, grid
        )
        isolated = device.isolated_share(keys, _ISOLATION_SAMPLES)
        coords, values = device.coords(keys), self.values(values)
        extent = list(zip(*keys.bounds(), strict=True))[1:]
        return RawVoxels(coords, values, point_voxel, counts, shift, extent, isolated)

    # In the methods below, `gradient` is the gradient of the layer's result. The gradient of a
    # convolution's input comes from `convolve`, on the reversed pairs.

    def weight_gradient(
        self, features: Features, gradient: Features, pairs: Pairs, groups: int = 1
    ) -> Features:
        """The weight's gradient, as [out / groups, groups * (in / groups) * kernel volume]."""
        device = self._device
        if groups == 1:
            return device.weight_gradient(features, gradient, pairs.map)
        if groups == features.shape[1] == gradient.shape[1]:
            return device.depthwise_weight_gradient(features, gradient, pairs.map)
        parts = zip(self._split(features, groups), self._split(gradient, groups), strict=True)
        return device.concatenate([device.weight_gradient(*each, pairs.map) for each in parts])

    def channel_sums(self, a: Features, b: Features, centres: Features) -> Features:
        """Two rows: the sums of (a - centres[0]), and of that times (b - centres[1])."""
        return self._device.channel_sums(a, b, centres)

    def gradient_reads_output(self, activation: Activation) -> bool:
        """Whether `activation_gradient` takes the activation's result, and not its input."""
        return self._device.gradient_reads_output(activation)

    def activation_gradient(
        self, values: Features, gradient: Features, activation: Activation
    ) -> Features:
        return self._device.activation_gradient(values, gradient, activation)

    def norm_gradient(self, features: Features, gradient: Features, terms: Features) -> Features:
        """gradient * terms[0] + (features - terms[1]) * terms[2] + terms[3]"""
        return self._device.norm_gradient(features, gradient, terms)

    def softmax_gradient(self, result: Features, gradient: Features) -> Features:
        return self._device.softmax_gradient(result, gradient)

    # Each method below takes `gradient` and then the arguments of the operation that it is named
    # after. It returns the gradient of the features among those, or a tuple if there are several.

    def layer_norm_gradient(
        self, gradient: Features, features: Features, weight: Features, bias: Features, eps: float
    ) -> tuple[Features, Features, Features]:
        device, channels = self._device, features.shape[1]
        by_features, normalized = device.layer_norm_gradient(features, weight, gradient, eps)
        zeros = self.load_features(np.zeros((2, channels), np.float32))
        sums = device.channel_sums(gradient, normalized, zeros)
        return by_features, device.slice_rows(sums, 1, 1), device.slice_rows(sums, 0, 1)

    def multiply_gradient(self, gradient: Features, a: Features, b: Features) -> Features:
        def of(operand: Features, other: Features) -> Features:
            product = self._device.multiply(gradient, other)
            group = gradient.shape[1] // operand.shape[1]
            return product if group == 1 else self._device.sum_channels(product, group)

        return of(a, b), of(b, a)

    def sum_channels_gradient(self, gradient: Features, features: Features, group: int) -> Features:
        return self._device.repeat_channels(gradient, group)

    def spread_samples_gradient(
        self, gradient: Features, pooled_sites: Sites, pooled: Features, sites: Sites
    ) -> Features:
        samples, sums = self._device.pool_samples(sites.keys, gradient, "sum")
        return self._device.spread_samples(samples, sums, pooled_sites.keys)

    def pool_gradient(
        self, gradient: Features, features: Features, pairs: Pairs, reduce: str
    ) -> Features:
        return self._device.pool_gradient(features, gradient, pairs.map, pairs.reversed.map, reduce)

    def pool_samples_gradient(
        self, gradient: Features, sites: Sites, features: Features, reduce: str
    ) -> Features:
        return self._device.group_gradient(features, gradient, sites.keys, False, reduce)

    def pool_columns_gradient(
        self, gradient: Features, sites: Sites, features: Features, reduce: str
    ) -> Features:
        return self._device.group_gradient(features, gradient, sites.keys, True, reduce)

    def stack_columns_gradient(
        self, gradient: Features, sites: Sites, features: Features, depth: int
    ) -> Features:
        return self._device.stack_gradient(features, gradient, sites.keys)
