"""A config and its weights. It is immutable, and knows of no device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from spcli.config.config import Config
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import SparseTensor, checked_shape, trusted_tensor
from spcli.errors import SpcliError, located, sizes, warn
from spcli.graph.binding import Graph, build_graph, stated_input
from spcli.graph.ranges import is_range
from spcli.graph.weights import Weights, seeded_weights
from spcli.interop.configs import load_config
from spcli.io.files import PathLike
from spcli.io.weights.files import WeightsFile, read_weights
from spcli.ops.untraced import refuse_untraced

if TYPE_CHECKING:
    from spcli.interop.checkpoint import Reading


@dataclass(frozen=True)
class BoundNetwork:
    """A network for one kind of input, which settles the shapes of its weights."""

    graph: Graph
    weights: Weights
    reading: "Reading | None"  # How the weights were found in a checkpoint.


@dataclass(frozen=True)
class Network:
    config: Config
    stored: WeightsFile | None = None  # Without a file, weights are drawn from the seed.
    seed: int = 0

    @classmethod
    def load(
        cls,
        config: PathLike,
        weights: PathLike | None = None,
        seed: int = 0,
        overrides: Sequence[str] = (),
        allow_untraced: bool = False,
    ) -> Self:
        """A captured draft with untraced steps is refused, unless its values will not be used."""
        loaded = load_config(config, overrides)
        if not allow_untraced:
            with located(loaded.source):
                refuse_untraced(loaded.layers)
        path = loaded.weights if weights is None else Path(weights)
        return cls(loaded, loaded.own_weights if path is None else read_weights(path), seed)

    @property
    def seeded(self) -> bool:
        return self.stored is None

    @property
    def has_ranges(self) -> bool:
        stored = self.stored
        return stored is not None and not stored.is_torch and any(map(is_range, stored.arrays))

    @property
    def own_precision(self) -> Precision:
        """Only a libspconv graph states one."""
        is_graph = self.stored is not None and self.stored.source == self.config.source
        return Precision.INT8 if is_graph and self.has_ranges else Precision.FP32

    @property
    def weights_path(self) -> Path | None:
        return None if self.stored is None else Path(self.stored.source)

    def in_memory(self) -> Self:
        """A copy that no longer needs its weights file."""
        return replace(self, stored=self.stored and self.stored.in_memory())

    def stated_input(self) -> TensorSpec:
        if (spec := stated_input(self.config)) is None:
            raise SpcliError(
                f"{self.config.source}: the weights' shapes depend on the input",
                "State it in the config, such as input: {channels: 4, axes: 3}.",
            )
        return spec

    def bind(self, spec: TensorSpec) -> BoundNetwork:
        graph = build_graph(self.config, spec)
        if self.stored is None:
            return BoundNetwork(graph, seeded_weights(graph, self.seed), None)
        from spcli.interop.fitting import import_weights  # Seeded weights load faster without it.

        with located(self.weights_path):
            return BoundNetwork(graph, *import_weights(self.config, graph, self.stored))


def fit_spec(config: Config, given: TensorSpec) -> TensorSpec:
    """Check an input against what the config states. One without a shape takes the config's."""
    stated = stated_input(config) or config.input
    for what, found in (("channels", given.channels), ("axes", given.axes)):
        if (needed := getattr(stated, what)) not in (None, found):
            raise SpcliError(
                f"the input has {found} {what}, but {config.source} takes {needed}",
                "The first column of coords is the batch." if what == "axes" else "",
            )
    if given.shape is None:
        return replace(given, shape=stated.shape)
    if stated.shape not in (None, given.shape):
        warn(
            f"the input's own shape {sizes(given.shape)} is used, "
            f"not the {sizes(stated.shape or ())} of {config.source}"
        )
    return given


def fit_input(config: Config, tensor: SparseTensor) -> SparseTensor:
    shape = fit_spec(config, TensorSpec.of(tensor)).shape
    if shape is None or shape == tensor.shape:
        return tensor
    shape = checked_shape(shape, tensor.coords)
    return trusted_tensor(tensor.coords, tensor.features, shape, tensor.stride, tensor.offset)
