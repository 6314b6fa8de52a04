"""What every layer type must declare, and a layer bound to its inputs."""

import math
from abc import ABCMeta, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.geometry import Box, Geometry, TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import Settings
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.ops.background import Background, joined
from spcli.ops.bounds import ErrorBound

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

INPUT = "input"  # The name under which layers read the network's input.


@dataclass(frozen=True)
class Node:
    """A layer whose inputs are known, and so its output and the shapes of its parameters."""

    layer: "Layer"
    inputs: tuple[TensorSpec, ...]
    output: TensorSpec
    parameters: Mapping[str, Shape] = field(default_factory=dict)
    seeded_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    geometry: Geometry | None = None  # Which input sites reach which output sites.
    site_rule: Geometry | None = None  # The window that makes new output sites, if any.
    sites_of: str | None = None  # A tensor that is read for its sites alone.
    fills_grid: bool = False  # Whether the layer fills the empty cells with equal values.
    site_limit: int | None = None  # More output sites than this get a warning.

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def sources(self) -> tuple[str, ...]:
        return self.layer.sources

    @property
    def reads(self) -> tuple[str, ...]:
        """The names of the tensors that the layer's methods receive, in order."""
        return self.sources if self.sites_of is None else (*self.sources, self.sites_of)

    @property
    def is_weighted(self) -> bool:
        """Whether the layer multiplies by matrices."""
        return len(self.parameters.get("weight", ())) > 1

    @property
    def groups(self) -> int:
        return self.inputs[0].channels // self.parameters["weight"][1] if self.is_weighted else 1

    @property
    def takes_precision(self) -> bool:
        """Whether the layer can run in fp16, bf16 or int8. A grouped convolution is always fp32."""
        return self.is_weighted and self.groups == 1

    @property
    def parameter_count(self) -> int:
        """The number of parameters as torch counts them, without a norm's running statistics."""
        learnt = (shape for key, shape in self.parameters.items() if key in ("weight", "bias"))
        return sum(math.prod(shape) for shape in learnt)


@dataclass(frozen=True, eq=False)
class SiteBound:
    """An upper limit on a tensor's sites. Tensors known to have the same sites share one."""

    count: int
    samples: int


@dataclass(frozen=True)
class Fitted:
    """Stands in a variant for a number that `diff` fits to the other side's values."""

    start: float
    of_peak: bool = False  # Whether `start` is a share of the layer's largest input.


Variant = Mapping[str, object]  # Changed settings as a config writes them, `op` and `from` too.


class _AbstractStruct(msgspec.StructMeta, ABCMeta):
    pass


class Layer(Settings, frozen=True, kw_only=True, tag_field="op", metaclass=_AbstractStruct):
    """A subclass's fields are its settings in a config, and its tag is its `op`."""

    name: str
    sources: tuple[str, ...] = msgspec.field(name="from")

    input_counts: ClassVar[tuple[int, float]] = 1, 1  # The fewest and the most.
    layer_settings: ClassVar[tuple[str, ...]] = ()  # The settings that name another layer.
    gives_probabilities: ClassVar[bool] = False  # If not, a class's confidence needs a softmax.
    only_moves_values: ClassVar[bool] = False  # If so, the layer can run on int8 codes.

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def stated_channels(self) -> int | None:
        """The output's channels, where the settings alone decide them."""
        return None

    @abstractmethod
    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        """Check the inputs, and derive the output and the parameters."""

    @abstractmethod
    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        """The output's sites, without computing its values."""

    @abstractmethod
    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        """A limit on what `find_sites` can give."""

    @abstractmethod
    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        """The memory needed beside the inputs and the output, from their counts of sites."""

    @abstractmethod
    def reach(self, node: Node, box: Box) -> Sequence[Box] | None:
        """The box of each input that this output box depends on, or None for the whole cloud."""

    @abstractmethod
    def error_bound(self, node: Node) -> ErrorBound: ...

    @abstractmethod
    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        """Compute the layer. On a differentiable backend, this also records its gradients."""

    @abstractmethod
    def reference(
        self, oracle: "Oracle", inputs: Sequence["Exact"], weights: "ExactWeights"
    ) -> "Exact":
        """The layer in plain torch, for the oracle. It must use nothing that `bind` derives."""

    def load(
        self, node: Node, backend: Backend, weights: Mapping[str, Any], precision: Precision
    ) -> Loaded:
        """Prepare the parameters for `run`, once for all runs. By default each is one row."""
        return {key: backend.load_row(values) for key, values in weights.items()}

    def background(self, node: Node, inputs: Sequence[Background | None]) -> Background | None:
        """Which cells of a dense output are equal. With None, every cell is computed."""
        return None

    def check_weights(self, weights: Mapping[str, Array]) -> None:
        """Refuse stored values that are finite but unusable, such as a negative variance."""

    def variants(self, node: Node) -> Iterable[Variant]:
        """How another engine might have read this layer. `diff` tries each that can be bound."""
        return ()

    def batch_statistics(self, features: Array) -> dict[str, Array]:
        """The parameters that training mode takes from the input, in place of the stored ones."""
        return {}

    def check_input_count(self) -> None:
        fewest, most = self.input_counts
        if len(self.sources) < fewest:
            raise SpcliError(f"{self.op} needs two or more inputs", "Write from: [first, second].")
        if len(self.sources) > most:
            count = "one input" if most == 1 else f"{most} inputs"
            raise SpcliError(f"{self.op} takes {count}", "Join them with add or concat first.")


class SiteWise(Layer, frozen=True, kw_only=True):
    """A layer that keeps its input's sites, and computes each row from that row alone."""

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        return inputs[0]

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        return inputs[0]

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return 0

    def reach(self, node: Node, box: Box) -> Sequence[Box] | None:
        return [box] * len(self.sources)

    def background(self, node: Node, inputs: Sequence[Background | None]) -> Background | None:
        return joined(inputs)
