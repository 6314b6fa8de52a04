"""What a capture has seen so far: the draft's layers, and the origin of the model's tensors."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from typing_extensions import Self

from spcli.backends.devices import open_device
from spcli.config.config import ALL
from spcli.data.geometry import TensorSpec
from spcli.data.rows import Rows
from spcli.data.settings import MAX_CHANNELS
from spcli.data.tensor import GRID_AXES, Array, Shape, SparseTensor, site_order
from spcli.engine.binding import Graph
from spcli.engine.executor import Program
from spcli.errors import SpcliError, listing
from spcli.ops import make_layer
from spcli.ops.layer import INPUT, Node


def is_image(tensor: Any) -> bool:
    """Whether the tensor is [batch, channels, *grid], rather than a table of rows."""
    return tensor.ndim in (4, 5)


@dataclass(frozen=True)
class AxisOrder:
    """Converts from the model's order of axes to x, y, z."""

    letters: str  # Such as zyx. A 2-D tensor has that order without z. By default t is last.

    def positions(self, count: int) -> list[int]:
        """The positions of x, y and z among the model's axes."""
        theirs = [axis for axis in self.letters + "t" if axis in GRID_AXES[:count]]
        return [theirs.index(axis) for axis in GRID_AXES[:count]]

    def sizes(self, values: Sequence[float]) -> Shape:
        return tuple(int(values[axis]) for axis in self.positions(len(values)))

    def rows(self, rows: Rows) -> Rows:
        columns = [0, *(1 + axis for axis in self.positions(rows.coords.shape[1] - 1))]
        coords = np.ascontiguousarray(rows.coords[:, columns], np.int32)
        stride = rows.stride and tuple(rows.stride[column - 1] for column in columns[1:])
        return Rows(coords, rows.values, stride, rows.shape and self.sizes(rows.shape))

    def grid(self, array: Array) -> Array:
        """An image or a kernel, whose axes follow its first two dimensions."""
        if array.ndim <= 2:
            return array
        return array.transpose(0, 1, *(2 + axis for axis in self.positions(array.ndim - 2)))

    def cells(self, image: Array) -> Array:
        """An image as [batch, x, y[, z], channels]."""
        return np.moveaxis(self.grid(image), 1, -1)


Settings = dict[str, Any]

_PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding", "factor")
_DEFAULTS = {"stride": 1, "dilation": 1, "output_padding": 0}


@dataclass(frozen=True)
class Proposal:
    """A candidate layer for the draft. A list of proposals is a chain that gives one result."""

    settings: Settings
    # Names in the draft, or positions in the chain. The default is the proposal before.
    sources: Sequence[str | int] = ()
    weights: dict[str, Array] = field(default_factory=dict)
    parameter: object = None  # A parameter of the model, to find the module that owns the weights.
    is_module: bool = False  # Whether it takes the module's name, with no `op` appended.

    def in_xyz(self, axes: AxisOrder) -> Self:
        """This proposal with its settings and kernels converted from the model's order of axes."""
        settings = dict(self.settings)
        for key in settings.keys() & _PER_AXIS:
            if np.ndim(settings[key]) == 2:  # A list of offsets.
                settings[key] = [list(axes.sizes(offset)) for offset in settings[key]]
            elif np.ndim(settings[key]) == 1:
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
        # What the model computed, sorted by site. A chain's inner layers have no entry.
        self.tensors: dict[str, Rows] = {}

    def add_input(self, rows: Rows) -> None:
        self.specs[INPUT] = TensorSpec.of_input(rows.channels, rows.coords.shape[1] - 1, rows.shape)
        self._keep(INPUT, rows)

    def bind(self, chain: Sequence[Proposal], module: str = "") -> list[DraftLayer] | None:
        """The chain as named layers, or None if a config could not hold it."""
        specs, bound = dict(self.specs), list[DraftLayer]()
        nodes = {name: layer.node for name, layer in self.layers.items()}
        for proposal in chain:
            settings, op = proposal.settings, proposal.settings["op"]
            wanted = module if proposal.is_module else f"{module}.{op}"
            name = _free_name(wanted.lstrip(".") or op, specs)
            sources = [
                bound[source].node.name if isinstance(source, int) else source
                for source in proposal.sources or [-1]
            ]
            try:
                layer = make_layer(op, name, sources, **settings)
                node = layer.bind(tuple(specs[source] for source in sources), nodes)
            except (SpcliError, KeyError):
                return None
            shapes = {key: values.shape for key, values in proposal.weights.items()}
            if shapes != node.parameters or node.output.channels > MAX_CHANNELS:
                return None
            specs[name], nodes[name] = node.output, node
            bound.append(DraftLayer(node, proposal))
        return bound

    def append(self, layers: Sequence[DraftLayer], result: Rows | None) -> str:
        """Add the layers, with what the model computed for the last. Returns that one's name."""
        for layer in layers:
            self.layers[layer.node.name], self.specs[layer.node.name] = layer, layer.node.output
        if result is not None:
            self._keep(layers[-1].node.name, result)
        return layers[-1].node.name

    def _keep(self, name: str, rows: Rows) -> None:
        self.tensors[name] = rows.take(site_order(rows.coords))  # A copy: the model may overwrite.

    def layers_on(self, name: str) -> list[str]:
        """The layers with a window whose input has the same sites as this tensor."""
        sites = self.tensors[name].coords
        same = {key for key, rows in self.tensors.items() if np.array_equal(rows.coords, sites)}
        nodes = (layer.node for layer in self.layers.values())
        return [node.name for node in nodes if node.geometry and node.sources[0] in same]

    def compute(self, layers: Sequence[DraftLayer]) -> Rows | None:
        """Run these layers on the model's recorded tensors. None if spcli refuses those."""
        nodes = {layer.node.name: layer.node for layer in layers}
        graph = Graph(self.specs | {name: node.output for name, node in nodes.items()}, nodes)
        read = {name for node in nodes.values() for name in node.reads if name not in nodes}
        try:
            inputs = {name: self._as_tensor(name) for name in read}
            program = Program(graph, weights_of(layers), open_device())
            return Rows.of(program.rerun(list(nodes), inputs))
        except SpcliError:
            return None

    def _as_tensor(self, name: str) -> SparseTensor:
        rows = self.tensors[name]
        return SparseTensor(rows.coords, rows.values, self.specs[name].shape)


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


@dataclass(frozen=True, eq=False)
class Traced:
    """The origin of a tensor that is the result of a layer of the draft."""

    name: str
    coords: Array | None  # The site of each row, in the model's order. None for an image.
    checksum: int  # Detects a change that was made through a view.


@dataclass(frozen=True, eq=False)
class Pending:
    """The origin of a tensor that comes from torch calls that are not yet matched to a layer."""

    sources: tuple[Traced, ...]
    calls: tuple[tuple[str, str], ...]  # Each function, and the module that called it.
    only_moves: bool  # The calls only move, select or sum values, so together they may be a layer.

    @classmethod
    def joined(cls, origins: Iterable["Origin"]) -> "Pending":
        parts = [Pending((o,), (), True) if isinstance(o, Traced) else o for o in origins]
        sources = {source.name: source for part in parts for source in part.sources}
        calls = dict.fromkeys(call for part in parts for call in part.calls)
        return cls(tuple(sources.values()), tuple(calls), all(part.only_moves for part in parts))

    @classmethod
    def after(cls, origins: Iterable["Origin"], call: str, module: str, moves: bool) -> "Pending":
        return cls.joined([*origins, cls((), ((call, module),), moves)])

    @property
    def module(self) -> str:
        return self.calls[-1][1]

    def __str__(self) -> str:
        return listing((f"{call} in {module or 'the model'}" for call, module in self.calls), 8)


Origin = Traced | Pending
