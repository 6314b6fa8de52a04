"""A network on a device. The commands use this, and `spcli.Model` is its public face."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from spcli.backends.devices import open_device
from spcli.backends.protocol import Device
from spcli.config.config import ALL, Config
from spcli.data.cloud import PointCloud
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.tensor import SparseTensor
from spcli.errors import located
from spcli.graph.binding import stated_input
from spcli.graph.deferred import DeferredTensors
from spcli.graph.engine import Outcome, Program, upload
from spcli.graph.ranges import require_ranges
from spcli.model.network import BoundNetwork, Network, fit_input
from spcli.ops.layer import INPUT
from spcli.preprocess.sweeps import check_sweeps
from spcli.preprocess.voxelize import Voxels, voxelize

if TYPE_CHECKING:
    from spcli.interop.checkpoint import Reading


class CompiledModel:
    """Keeps the program for the latest kind of input, so that weights are packed only once."""

    def __init__(
        self, network: Network, device: Device, precision: Precision | None = None
    ) -> None:
        self.network, self.device = network, device
        self.precision = precision or network.own_precision
        self.reading: Reading | None = None
        self._program: Program | None = None
        if (spec := stated_input(network.config)) is not None:
            self._program_for(spec)

    @property
    def config(self) -> Config:
        return self.network.config

    def voxelize(self, cloud: PointCloud) -> Voxels:
        grid = self.config.grid_for(cloud.source)
        check_sweeps(cloud, self.config.sweeps, grid)
        return voxelize(cloud, grid, self.device, self.config.expects)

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
        """As `run`, but each result is its coordinates and features, where the device has them."""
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
        tensor = fit_input(self.config, tensor)
        return tensor, self._program_for(TensorSpec.of(tensor))

    def stated_program(self) -> Program:
        """For the input that the config states, or else for the latest one that was run."""
        if self._program is not None and stated_input(self.config) is None:
            return self._program
        return self._program_for(self.network.stated_input())

    def move_to(self, device: Device) -> None:
        self.device = device
        if (old := self._program) is not None:
            self._compile(BoundNetwork(old.graph, dict(old.weights), self.reading))

    def _program_for(self, spec: TensorSpec) -> Program:
        program = self._program
        if program is not None and program.graph.specs[INPUT] == spec:
            return program
        return self._compile(self.network.bind(spec))

    def _compile(self, bound: BoundNetwork) -> Program:
        with located(self.network.weights_path or self.config.source):
            if self.precision is Precision.INT8:
                require_ranges(bound.weights)
            program = Program(bound.graph, bound.weights, self.device, self.precision)
        self._program, self.reading = program, bound.reading
        return program

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the weights, and takes the best instructions of the CPU that loads it."""
        device = "cpu" if self.device.name.startswith("cpu") else self.device.name
        return vars(self) | {
            "network": self.network.in_memory(),
            "device": device,
            "_program": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=open_device(state["device"]))
