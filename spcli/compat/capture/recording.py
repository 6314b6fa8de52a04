"""What a trace has seen so far: the draft's layers and weights, and the model's own tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from typing_extensions import Self

from spcli.backends.devices import open_device
from spcli.compat.capture.arrays import AxisOrder
from spcli.config.config import ALL
from spcli.data.geometry import TensorSpec
from spcli.data.settings import MAX_CHANNELS
from spcli.data.tensor import Array, Shape, SparseTensor, site_order
from spcli.engine.binding import Graph
from spcli.engine.executor import Program
from spcli.errors import SpcliError
from spcli.ops import LAYERS
from spcli.ops.layer import INPUT, Node

Settings = dict[str, Any]

_PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding", "factor")
_DEFAULTS = {"stride": 1, "dilation": 1, "output_padding": 0}


@dataclass(frozen=True)
class Proposal:
    """A layer that may go into the draft. Proposals come in chains, which end in one result."""

    settings: Settings
    # Names in the draft, or positions in the chain. The default is the proposal before.
    sources: Sequence[str | int] = ()
    weights: dict[str, Array] = field(default_factory=dict)
    parameter: object = None  # One of the model's own, which tells whose weights these are.
    is_module: bool = False  # It takes the module's name, with no `op` after it.

    def in_xyz(self, axes: AxisOrder) -> Self:
        """From settings and kernels in the model's order of axes."""
        settings = dict(self.settings)
        for key in settings.keys() & _PER_AXIS:
            sizes = axes.sizes(settings[key])
            settings[key] = sizes[0] if len(set(sizes)) == 1 else list(sizes)
            if settings[key] == _DEFAULTS.get(key):
                del settings[key]
        weights = {key: axes.grid(values).copy() for key, values in self.weights.items()}
        return replace(self, settings=settings, weights=weights)


@dataclass(frozen=True)
class DraftLayer:
    node: Node
    proposal: Proposal


class Recording:
    def __init__(self, axes: AxisOrder) -> None:
        self.axes = axes
        self.specs: dict[str, TensorSpec] = {}
        self.layers: dict[str, DraftLayer] = {}
        # The coordinates and features that the model computed, which not every layer shows.
        self.tensors: dict[str, tuple[Array, Array]] = {}

    def add_input(self, coords: Array, features: Array, shape: Shape | None) -> None:
        self.specs[INPUT] = TensorSpec.of_input(features.shape[1], coords.shape[1] - 1, shape)
        self._keep(INPUT, coords, features)

    def bind(self, chain: Sequence[Proposal], module: str) -> list[DraftLayer] | None:
        """The chain as named layers, or None if a config could not hold it."""
        specs, bound = dict(self.specs), list[DraftLayer]()
        nodes = {name: layer.node for name, layer in self.layers.items()}
        for proposal in chain:
            settings = dict(proposal.settings)
            op = settings.pop("op")
            wanted = module if proposal.is_module else f"{module}.{op}"
            name = _free_name(wanted.lstrip(".") or op, specs)
            sources = [
                bound[source].node.name if isinstance(source, int) else source
                for source in proposal.sources or [-1]
            ]
            try:
                layer = msgspec.convert({"name": name, "from": sources, **settings}, LAYERS[op])
                node = layer.bind(tuple(specs[source] for source in sources), nodes)
            except (SpcliError, msgspec.ValidationError, KeyError):
                return None
            shapes = {key: values.shape for key, values in proposal.weights.items()}
            if shapes != node.parameters or node.output.channels > MAX_CHANNELS:
                return None
            specs[name], nodes[name] = node.output, node
            bound.append(DraftLayer(node, proposal))
        return bound

    def append(self, layers: Sequence[DraftLayer], result: tuple[Array, Array] | None) -> str:
        """Add the layers, with what the model computed for the last. Returns that one's name."""
        for layer in layers:
            self.layers[layer.node.name], self.specs[layer.node.name] = layer, layer.node.output
        if result is not None:
            self._keep(layers[-1].node.name, *result)
        return layers[-1].node.name

    def _keep(self, name: str, coords: Array, features: Array) -> None:
        rows = site_order(coords)
        self.tensors[name] = coords[rows], features[rows]

    def compute(self, layers: Sequence[DraftLayer]) -> SparseTensor | None:
        """What spcli makes of these layers from the model's own tensors, if it takes those."""
        nodes = {layer.node.name: layer.node for layer in layers}
        graph = Graph(self.specs | {name: node.output for name, node in nodes.items()}, nodes)
        read = {name for node in nodes.values() for name in node.reads} - nodes.keys()
        try:
            inputs = {
                name: SparseTensor(*self.tensors[name], graph.specs[name].shape) for name in read
            }
            return Program(graph, weights_of(layers), open_device()).rerun(list(nodes), inputs)
        except SpcliError:
            return None


def weights_of(layers: Sequence[DraftLayer]) -> dict[str, Array]:
    return {
        f"{layer.node.name}.{key}": values
        for layer in layers
        for key, values in layer.proposal.weights.items()
    }


def _free_name(wanted: str, taken: dict[str, TensorSpec]) -> str:
    name = stem = re.sub(r"[^\w.-]|(?<=\.)(?=input$)", "_", wanted)[-180:]
    count = 1
    while name in taken or name == ALL:
        count += 1
        name = f"{stem}_{count}"
    return name
