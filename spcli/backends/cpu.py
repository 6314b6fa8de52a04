"""The compiled core, behind the Backend protocol. Features are float32 NumPy arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from spcli import _core
from spcli._core import KernelMap, Sites
from spcli.backends.protocol import Epilogue, RawVoxels, Stages
from spcli.errors import SpcliError
from spcli.model import schema
from spcli.model.geometry import Geometry
from spcli.model.graph import Node
from spcli.model.grid import Grid
from spcli.model.weights import norm_terms
from spcli.tensor import Array, Shape

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")
_ISOLATION_SAMPLES = 200

_ACTIVATIONS = _core.Activation.__members__
_PRECISIONS = _core.Precision.__members__
_REDUCTIONS = _core.Reduction.__members__


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return _core.instruction_sets()


@dataclass(frozen=True)
class _Kernel:
    weights: _core.PackedWeights
    bias: Array | None
    precision: str


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except _core.InputError as error:
        raise SpcliError(str(error)) from None


class CpuBackend:
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.name = f"cpu:{instruction_set}"
        self.threads = threads
        self._device = _core.Device(instruction_set, threads)

    def load_sites(self, coords: Array) -> Sites:
        with _refusals():
            return _core.pack_sites(self._device, coords)

    def load_features(self, features: Array) -> Array:
        return np.ascontiguousarray(features, np.float32)

    def load_layer(
        self, node: Node, weights: Mapping[str, Array], precision: str
    ) -> _Kernel | list[Array]:
        if isinstance(node.layer, schema.BatchNorm):
            return [term.astype(np.float32) for term in norm_terms(node.layer, weights)]
        weight = weights["weight"]
        rounded = self._rounded(weight.reshape(len(weight), -1), precision)
        if precision != "fp32" and not np.isfinite(rounded).all():
            raise SpcliError(f"'{node.name}.weight' holds values too large for {precision}")
        packed = _core.PackedWeights(self._device, rounded.reshape(*weight.shape[:2], -1))
        return _Kernel(packed, weights.get("bias"), precision)

    def _rounded(self, values: Array, precision: str) -> Array:
        if precision == "fp32":
            return values
        return _core.round_values(self._device, values, _PRECISIONS[precision])

    def coords(self, sites: Sites) -> Array:
        return _core.unpack_sites(self._device, sites)

    def values(self, features: Array) -> Array:
        return features

    def output_sites(self, sites: Sites, geometry: Geometry, shape: Shape | None) -> Sites:
        with _refusals():
            return _core.output_sites(self._device, sites, _geometry(geometry), shape)

    def same_sites(self, a: Sites, b: Sites) -> bool:
        return _core.same_sites(a, b)

    def unite_sites(self, a: Sites, b: Sites) -> Sites:
        with _refusals():
            return _core.unite_sites(self._device, a, b)

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> KernelMap:
        return _core.build_kernel_map(self._device, source, target, _geometry(geometry))

    def convolve(
        self, features: Array, pairs: KernelMap, layer: _Kernel, epilogue: Epilogue
    ) -> Stages:
        operand = self._rounded(features, layer.precision)
        steps = _epilogue(layer.bias, epilogue)
        return _core.convolve(self._device, operand, pairs, layer.weights, steps)

    def apply(self, features: Array, epilogue: Epilogue) -> Array | None:
        return _core.apply_epilogue(self._device, features, _epilogue(None, epilogue))[-1]

    def softmax(self, features: Array) -> Array:
        return _core.softmax(self._device, features)

    def concatenate(self, parts: Sequence[Array]) -> Array:
        return _core.concatenate(self._device, parts)

    def pool(self, features: Array, pairs: KernelMap, reduce: str) -> Array:
        return _core.pool(self._device, features, pairs, _REDUCTIONS[reduce])

    def pool_samples(self, sites: Sites, features: Array, reduce: str) -> tuple[Sites, Array]:
        return _core.pool_samples(self._device, sites, features, _REDUCTIONS[reduce])

    def pool_columns(self, sites: Sites, features: Array, reduce: str) -> tuple[Sites, Array]:
        return _core.pool_columns(self._device, sites, features, _REDUCTIONS[reduce])

    def stack_columns(self, sites: Sites, features: Array, depth: int) -> tuple[Sites, Array]:
        return _core.stack_columns(self._device, sites, features, depth)

    def voxelize(
        self,
        position: Sequence[Array],
        features: Sequence[Array],
        selected: Array | None,
        grid: Grid,
    ) -> RawVoxels:
        with _refusals():
            sites, values, point_voxel, counts, shift = _core.voxelize(
                self._device, position, features, selected, _voxel_grid(grid)
            )
        isolated = _core.isolated_share(sites, _ISOLATION_SAMPLES)
        coords = self.coords(sites)
        return RawVoxels(coords, values, point_voxel, counts, shift[: grid.axes], isolated)


def _geometry(geometry: Geometry) -> _core.Geometry:
    return _core.Geometry(
        geometry.kernel, geometry.stride, geometry.padding, geometry.dilation, geometry.transposed
    )


def _epilogue(bias: Array | None, epilogue: Epilogue) -> _core.Epilogue:
    scale, shift = epilogue.norm or (None, None)
    layer = epilogue.activation
    activation = _ACTIVATIONS["none" if layer is None else layer.op]
    slope = layer.slope if isinstance(layer, schema.LeakyRelu) else 0.0
    return _core.Epilogue(bias, scale, shift, epilogue.residual, activation, slope, epilogue.keep)


def _voxel_grid(grid: Grid) -> _core.VoxelGrid:
    settings, unused = grid.settings, (1,) * (3 - grid.axes)
    made = _core.VoxelGrid()
    made.axes = grid.axes
    made.size = (*grid.size, *unused)
    made.low = (*grid.low, *unused)
    made.cells = grid.cells and (*grid.cells, *unused)
    made.float32 = settings.arithmetic == "float32"
    made.nearest = settings.rounding == "nearest"
    made.shift_to_minimum = settings.origin == "min"
    made.max_points = settings.max_points or made.max_points
    made.max_voxels = settings.max_voxels or made.max_voxels
    made.reduction = _REDUCTIONS[settings.reduce]
    return made
