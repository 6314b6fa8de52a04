"""A config bound to one kind of input: every layer's geometry, output and parameters."""

from dataclasses import dataclass

from spcli.config.boxes import check_graph
from spcli.config.config import Config
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.settings import MAX_CHANNELS
from spcli.data.tensor import Shape
from spcli.errors import SpcliError, located
from spcli.ops.layer import INPUT, Node

MAX_PARAMETERS = 2**30


@dataclass(frozen=True)
class Graph:
    """The layers in the order in which they run."""

    specs: dict[str, TensorSpec]  # Of the input and of every layer.
    nodes: dict[str, Node]

    @property
    def parameters(self) -> dict[str, Shape]:
        return {
            f"{node.name}.{key}": shape
            for node in self.nodes.values()
            for key, shape in node.parameters.items()
        }

    def precisions(self, asked: Precision) -> dict[str, Precision]:
        """Each layer's precision. Layers that read raw features, often metres, stay in fp32."""
        raw, chosen = {INPUT}, {}
        for name, node in self.nodes.items():
            reads_raw = not raw.isdisjoint(node.sources)
            chosen[name] = asked if node.takes_precision and not reads_raw else Precision.FP32
            if reads_raw and not node.is_weighted:
                raw.add(name)
        return chosen


def stated_input(config: Config) -> TensorSpec | None:
    """The input as far as the config settles it without data."""
    if config.grid is not None:
        return TensorSpec.of_input(len(config.grid.features), config.grid.axes, config.grid.shape)
    stated = config.input
    axes = len(stated.shape) if stated.shape else stated.axes
    if stated.channels is None or axes is None:
        return None
    return TensorSpec.of_input(stated.channels, axes, stated.shape)


def build_graph(config: Config, input_spec: TensorSpec) -> Graph:
    """Bind each layer to its inputs, within the limits on channels and parameters."""
    graph = Graph({INPUT: input_spec}, {})
    parameters = 0
    for layer in config.layers:
        with located(f"{config.source}: {config.places[layer.name]}: layer '{layer.name}'"):
            node = layer.bind(tuple(graph.specs[name] for name in layer.sources), graph.nodes)
            if node.output.channels > MAX_CHANNELS:
                raise SpcliError(
                    f"{node.output.channels:,} channels are over the limit of {MAX_CHANNELS:,}"
                )
            if (parameters := parameters + node.parameter_count) > MAX_PARAMETERS:
                raise SpcliError(f"the network grows past {MAX_PARAMETERS:,} parameters, the limit")
        graph.nodes[layer.name] = node
        graph.specs[layer.name] = node.output
    if (head := config.boxes) is not None and input_spec.shape is not None:
        with located(config.source):
            maps = {name: graph.specs[config.results[name]] for name in head.tensors}
            check_graph(head, graph.nodes, maps)
    return graph
