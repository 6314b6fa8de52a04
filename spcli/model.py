"""A config with its weights (`Network`), and that network on a device (`CompiledModel`)."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from typing_extensions import Self

from spcli.backends.devices import open_device
from spcli.backends.protocol import Device
from spcli.config.config import ALL, Config
from spcli.data.cloud import PointCloud
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import SparseTensor, checked_shape, trusted_tensor
from spcli.engine.binding import Graph, build_graph, stated_input
from spcli.engine.deferred import DeferredTensors
from spcli.engine.executor import Outcome, Program, upload
from spcli.engine.ranges import is_range, require_ranges
from spcli.engine.weights import Weights, seeded_weights
from spcli.errors import SpcliError, located, option, sizes, warn
from spcli.inputs.intake import Intake
from spcli.inputs.voxelize import Voxels
from spcli.interop.configs import load_config
from spcli.io.files import PathLike, guard_writes
from spcli.io.weights.files import WeightsFile, read_weights, write_weights
from spcli.ops.layer import INPUT
from spcli.ops.untraced import refuse_untraced

if TYPE_CHECKING:
    from spcli.interop.checkpoint import Reading


@dataclass(frozen=True)
class BoundNetwork:
    """A network bound to an input's channels and axes, which fix the shapes of its weights."""

    graph: Graph
    weights: Weights
    reading: "Reading | None"  # How the weights were found in a checkpoint.


@dataclass(frozen=True)
class Network:
    """A config, and the source of its weights."""

    config: Config
    stored: WeightsFile | None = None  # Without a file, the weights are random.
    stated_seed: int | None = None

    @classmethod
    def load(
        cls,
        config: PathLike | Config,
        weights: PathLike | None = None,
        seed: int | None = None,
        overrides: Sequence[str] = (),
        allow_untraced: bool = False,
    ) -> Self:
        """`allow_untraced` accepts a captured draft with untraced steps, to read its weights."""
        stored = None if weights is None else read_weights(Path(weights))
        loaded = config if isinstance(config, Config) else load_config(config, overrides, stored)
        if not allow_untraced:
            with located(loaded.source):
                refuse_untraced(loaded.layers)
        if stored is None and loaded.weights is not None:
            stored = read_weights(loaded.weights)
        return cls(loaded, stored or loaded.own_weights, seed)

    @property
    def seeded(self) -> bool:
        return self.stored is None

    @property
    def seed(self) -> int:
        """The seed of random weights."""
        return self.stated_seed or 0

    @property
    def is_meaningless(self) -> bool:
        """Whether the weights are random, and the user has not asked for that with a seed."""
        if not self.seeded or self.stated_seed is not None:
            return False
        spec = stated_input(self.config)
        return spec is None or bool(build_graph(self.config, spec).parameters)

    def require_weights(self, results: str) -> None:
        """Refuse to make `results`, such as "classes", from random weights without a seed."""
        if self.is_meaningless:
            raise SpcliError(
                f"{self.config.source} has no trained weights, so its {results} would be random",
                f"Load a checkpoint with {option('weights', 'FILE')}, or ask for random weights "
                f"with {option('seed', 0)}.",
            )

    @property
    def has_ranges(self) -> bool:
        stored = self.stored
        return stored is not None and not stored.is_torch and any(map(is_range, stored.arrays))

    @property
    def own_precision(self) -> Precision:
        """The default precision: int8 for a libspconv graph with ranges, and else fp32."""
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


class Conversion(TypedDict):
    config: str
    keys: int
    path: str
    seed: None
    layout: str
    axes: str
    prefix: str
    output: str | None


def convert_weights(
    file: Path, config: str, overrides: Sequence[str], target: Path | None
) -> Conversion:
    """Load a checkpoint for a config, and write it as native weights if there is a target."""
    network = Network.load(config, file, overrides=overrides, allow_untraced=True)
    guard_writes([target])
    bound = network.bind(network.stated_input())
    assert bound.reading is not None
    if target is not None:
        write_weights(target, bound.weights)
    return Conversion(
        config=config,
        keys=len(bound.weights),
        path=str(file),
        seed=None,
        layout=bound.reading.convention.name,
        axes=bound.reading.axes,
        prefix=bound.reading.prefix,
        output=None if target is None else str(target),
    )


def fit_spec(config: Config, actual: TensorSpec) -> TensorSpec:
    """Check an input against the config. An input without a shape gets the config's."""
    stated = stated_input(config) or config.input
    for what, found in (("channels", actual.channels), ("axes", actual.axes)):
        if (needed := getattr(stated, what)) not in (None, found):
            raise SpcliError(
                f"the input has {found} {what}, but {config.source} takes {needed}",
                "The first column of coords is the batch." if what == "axes" else "",
            )
    if actual.shape is None:
        return replace(actual, shape=stated.shape)
    if stated.shape not in (None, actual.shape):
        warn(
            f"the input's shape {sizes(actual.shape)} is used, "
            f"not the {sizes(stated.shape or ())} of {config.source}"
        )
    return actual


class CompiledModel:
    """A network on a device. The latest program is cached, so weights are packed only once."""

    def __init__(
        self,
        network: Network,
        device: Device,
        precision: Precision | None = None,
        trust_input: bool = True,
    ) -> None:
        self.network, self.device = network, device
        # Whether an input that the weights were not trained for is an error, or only a warning.
        self.strict = not (trust_input or network.seeded)
        self.precision = precision or network.own_precision
        self.reading: Reading | None = None
        self._program: Program | None = None
        if (spec := stated_input(network.config)) is not None:
            self._program_for(spec)

    @property
    def config(self) -> Config:
        return self.network.config

    def intake(self, source: str) -> Intake:
        """What voxelizes and checks one cloud for this model."""
        config, grid = self.config, self.config.grid_for(source)
        return Intake(grid, config.dataset, config.sweeps, config.expects, self.strict)

    def voxelize(self, cloud: PointCloud) -> Voxels:
        return self.intake(cloud.source).voxelize(cloud, self.device)

    def run(
        self, tensor: SparseTensor, taps: Iterable[str] = (), measured: bool = False
    ) -> Outcome:
        """The config's outputs and the taps, under the names that the config gives them."""
        layers = {name: self.config.results[name] for name in self.config.select(taps)}
        tensor, program = self.prepare(tensor)
        outcome = program.run(tensor, set(layers.values()), measured)
        tensors = {name: outcome.tensors[layer] for name, layer in layers.items()}
        return Outcome(tensors, outcome.steps)

    def run_on_device(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, Any]:
        """As `run`, but each result is a pair of coordinates and features, left on the device."""
        layers = {name: self.config.results[name] for name in self.config.select(taps)}
        tensor, program = self.prepare(tensor)
        held = program.run_on_device({INPUT: upload(self.device, tensor)}, set(layers.values()))
        return {name: self.device.export(*held[layer]) for name, layer in layers.items()}

    def run_deferring(
        self,
        tensor: SparseTensor,
        taps: Iterable[str],
        deferred: Collection[str],
        measured: bool = False,
    ) -> tuple[Outcome, DeferredTensors]:
        """As `run`, but the deferred outputs are left to be computed at chosen sites."""
        results, tapped = self.config.results, list(taps)
        names = [n for n in self.config.select(tapped) if n not in deferred or {n, ALL} & {*tapped}]
        tensor, program = self.prepare(tensor)
        outcome, later = program.run_deferring(
            tensor, {results[n] for n in names}, {n: results[n] for n in deferred}, measured
        )
        return Outcome({n: outcome.tensors[results[n]] for n in names}, outcome.steps), later

    def prepare(self, tensor: SparseTensor) -> tuple[SparseTensor, Program]:
        """The tensor on the config's grid, and the program that takes it."""
        spec = fit_spec(self.config, TensorSpec.of(tensor))
        if spec.shape is not None and tensor.shape is None:
            shape = checked_shape(spec.shape, tensor.coords)
            tensor = trusted_tensor(tensor.coords, tensor.features, shape, spec.stride, spec.offset)
        return tensor, self._program_for(spec)

    def stated_program(self) -> Program:
        """The program for the input that the config states, or else the latest one that ran."""
        if self._program is not None and stated_input(self.config) is None:
            return self._program
        return self._program_for(self.network.stated_input())

    def move_to(self, device: Device) -> None:
        self.device = device
        if (old := self._program) is not None:
            self._program = Program(old.graph, dict(old.weights), device, self.precision)

    def _program_for(self, spec: TensorSpec) -> Program:
        program = self._program  # Another thread may replace it meanwhile.
        if program is not None and program.graph.specs[INPUT] != spec:
            program = program.with_graph(build_graph(self.config, spec))
        if program is None:
            bound = self.network.bind(spec)
            with located(self.network.weights_path or self.config.source):
                if self.precision is Precision.INT8:
                    require_ranges(bound.weights)
                program = Program(bound.graph, bound.weights, self.device, self.precision)
            self.reading = bound.reading
        self._program = program
        return program

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weights, and picks the instruction set anew when it is loaded."""
        device = "cpu" if self.device.name.startswith("cpu") else self.device.name
        return vars(self) | {
            "network": self.network.in_memory(),
            "device": device,
            "_program": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=open_device(state["device"]))
