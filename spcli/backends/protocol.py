"""The interface between the layers and a device.

Features and loaded parameters are opaque objects of the backend. Layers only pass them back to it,
so they never leave a GPU. No method changes its arguments.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from spcli.backends.sites import Pairs, Sites
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.inputs.voxelize import Voxelizer

Features = Any
Loaded = Any
Held = tuple[Sites, Features]  # A tensor in its backend's own form.


class Activation(NamedTuple):
    """An activation function of the core, by name, with its settings."""

    kind: str
    settings: tuple[float, ...] = ()


class Epilogue(NamedTuple):
    """The steps fused after a convolution's sum and bias, in this order. Each is optional."""

    norm: Loaded | None = None
    residual: Features | None = None
    activation: Activation | None = None
    # Whether to store, too, the values after the bias, after the norm and after the residual.
    keep: tuple[bool, bool, bool] = (False, False, False)
    # The precisions in which later layers read the result. A GPU stores no other copy.
    read_as: frozenset[Precision] = frozenset({Precision.FP32})
    # The int8 ranges to which the residual is rounded, and the result if it is held as codes.
    residual_range: float = 0.0
    result_range: float = 0.0


# The three values that `keep` may ask for, or None, and then the result.
Stages = Sequence[Features | None]


def norm_terms(weights: Mapping[str, Array], eps: float) -> tuple[Array, Array]:
    """A batch norm's scale and shift, in float64."""
    wide = {key: values.astype(np.float64) for key, values in weights.items()}
    scale = wide["weight"] / np.sqrt(wide["running_var"] + eps)
    return scale, wide["bias"] - wide["running_mean"] * scale


class Backend(Protocol):
    """Parameters come as NumPy arrays, or to a differentiable backend as torch tensors."""

    @property
    def name(self) -> str: ...

    def load_sites(self, coords: Array) -> Sites:
        """Load sorted, unique int32 coordinates."""

    def load_features(self, features: Array) -> Features: ...

    def load_row(self, values: Any) -> Features:
        """A parameter with one value for each channel."""

    def load_kernel(
        self, weight: Any, bias: Any | None, precision: Precision, groups: int = 1
    ) -> Loaded:
        """`weight` is [out, in / groups, *kernel]. With several groups the precision is fp32."""

    def load_norm(self, weights: Mapping[str, Any], eps: float) -> Loaded: ...

    def coords(self, sites: Sites) -> Array: ...

    def values(self, features: Features) -> Array: ...

    def output_sites(self, sites: Sites, geometry: Geometry, shape: Shape | None) -> Sites:
        """Every site inside `shape` that some kernel offset joins to one of `sites`."""

    def same_sites(self, a: Sites, b: Sites) -> bool: ...

    def unite_sites(self, a: Sites, b: Sites) -> Sites: ...

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> Pairs: ...

    def count_pairs(self, pairs: Pairs) -> int:
        """The number of (input row, output row) pairs, for reports."""

    def synchronize(self) -> None:
        """Wait for the work that has been started."""

    def convolve(
        self, features: Features, pairs: Pairs, kernel: Loaded, epilogue: Epilogue
    ) -> Stages: ...

    def apply(self, features: Features, epilogue: Epilogue) -> Features: ...

    def softmax(self, features: Features) -> Features: ...

    def layer_norm(
        self, features: Features, weight: Features, bias: Features, eps: float
    ) -> Features: ...

    def multiply(self, a: Features, b: Features) -> Features:
        """The product row by row. Either factor may have one channel."""

    def concatenate(self, parts: Sequence[Features]) -> Features: ...

    def slice_channels(self, features: Features, start: int, stop: int) -> Features: ...

    def sum_channels(self, features: Features, group: int) -> Features: ...

    def scatter(self, features: Features, places: Array, shape: Shape) -> Features:
        """Zeros of this shape, with each value written at its flat index in `places`."""

    def pool(self, features: Features, pairs: Pairs, reduce: str) -> Features:
        """Reduce the inputs that are present in each window. An empty window gives zero."""

    def pool_samples(self, sites: Sites, features: Features, reduce: str) -> Held:
        """One site at the origin for each sample."""

    def spread_samples(self, pooled_sites: Sites, pooled: Features, sites: Sites) -> Features:
        """For each of `sites`, its sample's row of `pooled`, or zeros if that has none."""

    def pool_columns(self, sites: Sites, features: Features, reduce: str) -> Held:
        """One 2-D site for each (batch, x, y)."""

    def stack_columns(self, sites: Sites, features: Features, depth: int) -> Held:
        """As `pool_columns`, with channel c of height z in channel c * depth + z."""


class Device(Backend, Voxelizer, Protocol):
    """A backend that users run on, which also voxelizes."""

    @property
    def threads(self) -> int: ...

    def limit_memory(self, size: int) -> None:
        """Keep no freed memory of the host for reuse, beyond this many bytes in all."""

    def export(self, sites: Sites, features: Features) -> tuple[Any, Any]:
        """A tensor's coordinates and features as arrays in the device's own memory."""
