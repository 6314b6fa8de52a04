"""What the engine asks of a device or an oracle.

Sites, features, kernel maps and loaded layers are the backend's own objects. The engine only hands
them back, so on a GPU they never leave it. No method changes its arguments.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from spcli.config.schema import Activation
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape
from spcli.graph.binding import Node
from spcli.preprocess.voxelize import Voxelizer

Sites = Any  # Has a length.
Features = Any
KernelMap = Any
Loaded = Any


@dataclass(frozen=True)
class Epilogue:
    """What follows a sum and its bias, in this order. Any part may be left out."""

    norm: Loaded | None = None
    residual: Features | None = None
    activation: Activation | None = None
    # Whether to store, too, the values after the bias, after the norm and after the residual.
    keep: tuple[bool, bool, bool] = (False, False, False)


# The three values that `keep` may ask for, or None, and then the result.
Stages = Sequence[Features | None]


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def load_sites(self, coords: Array) -> Sites:
        """From sorted, unique int32 rows."""

    def load_features(self, features: Array) -> Features: ...

    def load_layer(self, node: Node, weights: Mapping[str, Array], precision: Precision) -> Loaded:
        """Ready a convolution's, a linear layer's or a norm's parameters, once for all runs."""

    def coords(self, sites: Sites) -> Array: ...

    def values(self, features: Features) -> Array: ...

    def output_sites(self, sites: Sites, geometry: Geometry, shape: Shape | None) -> Sites:
        """Every site inside `shape` that some tap joins to one of `sites`."""

    def same_sites(self, a: Sites, b: Sites) -> bool: ...

    def unite_sites(self, a: Sites, b: Sites) -> Sites: ...

    def kernel_map(self, source: Sites, target: Sites, geometry: Geometry) -> KernelMap: ...

    def count_pairs(self, pairs: KernelMap) -> int:
        """How many (input row, output row) pairs exist. Only reports ask."""

    def synchronize(self) -> None:
        """Wait for the work that has been started."""

    def convolve(
        self, features: Features, pairs: KernelMap, layer: Loaded, epilogue: Epilogue
    ) -> Stages: ...

    def apply(self, features: Features, epilogue: Epilogue) -> Features: ...

    def softmax(self, features: Features) -> Features: ...

    def concatenate(self, parts: Sequence[Features]) -> Features: ...

    def scatter(self, features: Features, places: Array, shape: Shape) -> Features:
        """Zeros of this shape, with each value at its place among the flattened ones."""

    def pool(self, features: Features, pairs: KernelMap, reduce: str) -> Features:
        """Over the inputs that are present. A window with none gives zero."""

    def pool_samples(self, sites: Sites, features: Features, reduce: str) -> tuple[Sites, Features]:
        """One site at the origin for each sample."""

    def pool_columns(self, sites: Sites, features: Features, reduce: str) -> tuple[Sites, Features]:
        """One 2-D site for each (batch, x, y)."""

    def stack_columns(self, sites: Sites, features: Features, depth: int) -> tuple[Sites, Features]:
        """As `pool_columns`, with channel c of height z in channel c * depth + z."""


class Differentiable(Backend, Protocol):
    """A backend whose features are torch tensors, through which gradients flow."""

    def bind_layer(self, node: Node, weights: Mapping[str, Features]) -> Loaded:
        """As `load_layer`, from tensors that may want gradients."""


class Device(Backend, Voxelizer, Protocol):
    """A backend that users run on, which also voxelizes."""

    @property
    def threads(self) -> int: ...

    def limit_memory(self, size: int) -> None:
        """Keep no freed memory of the host for reuse, beyond this many bytes in all."""
