"""What the two compiled cores have in common. Their modules have the same functions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from spcli.backends.protocol import Epilogue, Features, KernelMap, Sites, Stages
from spcli.config import schema
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.graph.binding import Node
from spcli.graph.weights import norm_terms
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
        return self._call("pack_sites", coords)

    def load_layer(
        self, node: Node, weights: Mapping[str, Array], precision: Precision
    ) -> Kernel | list[Features]:
        if isinstance(node.layer, schema.BatchNorm):
            return [self.load_features(term[None]) for term in norm_terms(node.layer, weights)]
        weight = weights["weight"]
        if precision != Precision.FP32 and not np.isfinite(precision.round(weight)).all():
            raise SpcliError(f"'{node.name}.weight' holds values too large for {precision}")
        bias = self.load_features(weights["bias"][None]) if "bias" in weights else None
        flat = self.load_features(weight.reshape(len(weight), -1))
        return Kernel(self._pack(flat, weight[0, 0].size, precision), bias, precision)

    def coords(self, sites: Sites) -> Array:
        coords: Array = self._call("unpack_sites", sites)
        return coords

    def output_sites(self, sites: Sites, geometry: Geometry, shape: Shape | None) -> Sites:
        return self._call("output_sites", sites, self._geometry(geometry), shape)

    def same_sites(self, a: Sites, b: Sites) -> bool:
        return bool(self._call("same_sites", a, b))

    def unite_sites(self, a: Sites, b: Sites) -> Sites:
        return self._call("unite_sites", a, b)

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> KernelMap:
        return self._call("build_kernel_map", source, target, self._geometry(geometry))

    def count_pairs(self, pairs: KernelMap) -> int:
        return int(self._call("count_pairs", pairs))

    def convolve(
        self, features: Features, pairs: KernelMap, layer: Kernel, epilogue: Epilogue
    ) -> Stages:
        steps = self._epilogue(layer.bias, epilogue)
        stages: Stages = self._call("convolve", features, pairs, layer.weights, steps)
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

    def pool(self, features: Features, pairs: KernelMap, reduce: str) -> Features:
        return self._call("pool", features, pairs, self._choice("Reduction", reduce))

    def pool_samples(self, sites: Sites, features: Features, reduce: str) -> Any:
        return self._call("pool_samples", sites, features, self._choice("Reduction", reduce))

    def pool_columns(self, sites: Sites, features: Features, reduce: str) -> Any:
        return self._call("pool_columns", sites, features, self._choice("Reduction", reduce))

    def stack_columns(self, sites: Sites, features: Features, depth: int) -> Any:
        return self._call("stack_columns", sites, features, depth)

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
        coords, values = self.coords(sites), self.values(values)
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
        layer = epilogue.activation
        activation = self._choice("Activation", "none" if layer is None else layer.op)
        slope = layer.slope if isinstance(layer, schema.LeakyRelu) else 0.0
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
