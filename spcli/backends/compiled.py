"""What the two compiled cores have in common. Their modules have the same functions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from spcli.backends.protocol import Epilogue, Features, Held, Stages, norm_terms
from spcli.backends.sites import KernelMap, Keys, Pairs, Sites
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.preprocess.grid import Grid
from spcli.preprocess.voxelize import RawVoxels

_ISOLATION_SAMPLES = 200


@dataclass(frozen=True)
class Kernel:
    weights: Any
    bias: Features | None
    precision: Precision


class CompiledBackend:
    """A subclass moves features to and from its device, and packs weights."""

    def __init__(self, name: str, threads: int, module: Any, *arguments: object) -> None:
        self.name, self.threads, self._module = name, threads, module
        with self._refusals():
            self._device = module.Device(*arguments)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except self._module.InputError as error:
            raise SpcliError(str(error)) from None

    def _call(self, function: str, *arguments: object) -> Any:
        with self._refusals():
            return getattr(self._module, function)(self._device, *arguments)

    def _choice(self, kind: str, name: str) -> Any:
        return getattr(getattr(self._module, kind), name)

    def load_features(self, features: Array) -> Features:
        raise NotImplementedError

    def values(self, features: Features) -> Array:
        raise NotImplementedError

    def synchronize(self) -> None:
        pass

    def limit_memory(self, size: int) -> None:
        pass

    def _pack(self, weights: Features, taps: int, precision: Precision) -> Any:
        """From [out, in * taps]."""
        raise NotImplementedError

    def load_sites(self, coords: Array) -> Sites:
        return Sites(self._call("pack_sites", coords))

    def load_row(self, values: Array) -> Features:
        return self.load_features(values[None])

    def load_kernel(self, weight: Array, bias: Array | None, precision: Precision) -> Kernel:
        flat = self.load_features(weight.reshape(len(weight), -1))
        row = None if bias is None else self.load_row(bias)
        return Kernel(self._pack(flat, weight[0, 0].size, precision), row, precision)

    def load_norm(self, weights: Mapping[str, Array], eps: float) -> list[Features]:
        return [self.load_row(term) for term in norm_terms(weights, eps)]

    def coords(self, sites: Sites) -> Array:
        coords: Array = self._call("unpack_sites", sites.keys)
        return coords

    def output_sites(self, sites: Sites, geometry: Geometry, shape: Shape | None) -> Sites:
        if (reached := sites.reached.get((geometry, shape))) is None:
            keys = self._call("output_sites", sites.keys, self._geometry(geometry), shape)
            reached = sites.reached[geometry, shape] = Sites(keys)
        return reached

    def same_sites(self, a: Sites, b: Sites) -> bool:
        return a is b or bool(self._call("same_sites", a.keys, b.keys))

    def unite_sites(self, a: Sites, b: Sites) -> Sites:
        return Sites(self._call("unite_sites", a.keys, b.keys))

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> Pairs:
        if not geometry.transposed:
            return Pairs(source.link(target, geometry, self._build_map), upwards=False)
        downwards = replace(geometry, transposed=False)
        return Pairs(target.link(source, downwards, self._build_map), upwards=True)

    def _build_map(self, source: Keys, target: Keys, geometry: Geometry) -> KernelMap:
        return self._call("build_kernel_map", source, target, self._geometry(geometry))

    def count_pairs(self, pairs: Pairs) -> int:
        return int(self._call("count_pairs", pairs.map))

    def convolve(
        self, features: Features, pairs: Pairs, kernel: Kernel, epilogue: Epilogue
    ) -> Stages:
        steps = self._epilogue(kernel.bias, epilogue)
        stages: Stages = self._call("convolve", features, pairs.map, kernel.weights, steps)
        return stages

    def apply(self, features: Features, epilogue: Epilogue) -> Features:
        return self._call("apply_epilogue", features, self._epilogue(None, epilogue))[-1]

    def softmax(self, features: Features) -> Features:
        return self._call("softmax", features)

    def concatenate(self, parts: Sequence[Features]) -> Features:
        return self._call("concatenate", parts)

    def scatter(self, features: Features, places: Array, shape: Shape) -> Features:
        """It only moves values, at the end of a network, so the host does it."""
        moved = np.zeros(shape, np.float32)
        moved.ravel()[places] = self.values(features).ravel()
        return self.load_features(moved)

    def pool(self, features: Features, pairs: Pairs, reduce: str) -> Features:
        return self._call("pool", features, pairs.map, self._choice("Reduction", reduce))

    def pool_samples(self, sites: Sites, features: Features, reduce: str) -> Held:
        keys, pooled = self._call(
            "pool_samples", sites.keys, features, self._choice("Reduction", reduce)
        )
        return Sites(keys), pooled

    def pool_columns(self, sites: Sites, features: Features, reduce: str) -> Held:
        keys, pooled = self._call(
            "pool_columns", sites.keys, features, self._choice("Reduction", reduce)
        )
        return Sites(keys), pooled

    def stack_columns(self, sites: Sites, features: Features, depth: int) -> Held:
        keys, stacked = self._call("stack_columns", sites.keys, features, depth)
        return Sites(keys), stacked

    def voxelize(
        self,
        position: Sequence[Array],
        features: Sequence[Array],
        selected: Array | None,
        grid: Grid,
    ) -> RawVoxels:
        sites, values, point_voxel, counts, shift = self._call(
            "voxelize", position, features, selected, self._voxel_grid(grid)
        )
        isolated = self._call("isolated_share", sites, _ISOLATION_SAMPLES)
        coords, values = self.coords(Sites(sites)), self.values(values)
        return RawVoxels(
            coords,
            values,
            point_voxel,
            counts,
            shift[: grid.axes],
            sites.extent[-grid.axes :],
            isolated,
        )

    def _geometry(self, geometry: Geometry) -> Any:
        per_axis = geometry.kernel, geometry.stride, geometry.padding, geometry.dilation
        return self._module.Geometry(*per_axis, geometry.transposed)

    def _epilogue(self, bias: Features | None, epilogue: Epilogue) -> Any:
        scale, shift = epilogue.norm or (None, None)
        kind, settings = epilogue.activation or ("none", ())
        activation, slope = self._choice("Activation", kind), settings[0] if settings else 0.0
        steps = bias, scale, shift, epilogue.residual, activation, slope
        return self._module.Epilogue(*steps, epilogue.keep)

    def _voxel_grid(self, grid: Grid) -> Any:
        settings, unused = grid.settings, (1,) * (3 - grid.axes)
        made = self._module.VoxelGrid()
        made.axes = grid.axes
        made.size = (*grid.size, *unused)
        made.low = (*grid.low, *unused)
        made.cells = grid.cells and (*grid.cells, *unused)
        made.float32 = settings.arithmetic == "float32"
        made.nearest = settings.rounding == "nearest"
        made.shift_to_minimum = settings.origin == "min"
        made.max_points = settings.max_points or made.max_points
        made.max_voxels = settings.max_voxels or made.max_voxels
        made.reduction = self._choice("Reduction", settings.reduce)
        return made
