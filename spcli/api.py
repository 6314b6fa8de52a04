"""The model: a config, its weights and a device."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from spcli.backends.devices import open_device
from spcli.backends.protocol import PRECISIONS, Device
from spcli.cloud import PointCloud
from spcli.engine import Outcome, Program
from spcli.errors import SpcliError, located, sizes, suggest, warn
from spcli.formats.files import PathLike
from spcli.formats.weights import read_weights, write_weights
from spcli.model.checkpoint import Reading
from spcli.model.config import Config, load_config
from spcli.model.fitting import import_weights
from spcli.model.geometry import TensorSpec
from spcli.model.graph import build_graph, stated_input
from spcli.model.weights import seeded_weights
from spcli.tensor import SparseTensor, checked_shape
from spcli.voxelize import Voxels, voxelize


class Model:
    """Make one with `Model.load`. Several threads may use it, and on a CPU it survives a fork."""

    def __init__(
        self, config: Config, weights: Path | None, device: Device, precision: str, seed: int
    ) -> None:
        if precision not in PRECISIONS:
            raise SpcliError(
                f"there is no precision '{precision}'", suggest(precision, PRECISIONS, "precisions")
            )
        self._config = config
        self._stored = config.own_weights if weights is None else read_weights(weights)
        self._weights_path = None if self._stored is None else Path(self._stored.source)
        self._reading: Reading | None = None
        self._device = device
        self._precision = precision
        self._seed = seed
        self._program: Program | None = None
        if (spec := stated_input(config)) is not None:
            self._program_for(spec)

    @classmethod
    def load(
        cls,
        config: PathLike,
        weights: PathLike | None = None,
        device: str = "cpu",
        precision: str = "fp32",
        threads: int | None = None,
        *,
        seed: int = 0,
        overrides: Sequence[str] = (),
    ) -> Self:
        """Load a YAML config, a preset by name, or an ONNX graph in libspconv's dialect.

        Weights come from `weights` (native, or a torch checkpoint), else from the config's
        `weights:`, else from `seed`. `overrides` are "key.path=value", as for `--set`.
        """
        loaded = load_config(config, overrides)
        path = loaded.weights if weights is None else Path(weights)
        return cls(loaded, path, open_device(device, threads), precision, seed)

    @property
    def device(self) -> str:
        """The device with its instruction set, such as `cpu:avx2`."""
        return self._device.name

    @property
    def seeded(self) -> bool:
        """Whether the weights are random, rather than from a file."""
        return self._stored is None

    def voxelize(self, cloud: PointCloud) -> Voxels:
        return voxelize(cloud, self._config.grid_for(cloud.source), self._device)

    def run(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, SparseTensor]:
        """Return the config's outputs, and the layers or blocks named in `taps` (or "all")."""
        return self._execute(tensor, taps, measured=False).tensors

    def save_weights(self, path: PathLike) -> None:
        """Write the weights in use as native `.safetensors` or `.npz`."""
        write_weights(Path(path), self._stated_program().weights)

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the weights, and takes the best instructions of the CPU that loads it."""
        stored = self._stored and self._stored.in_memory()
        device = "cpu" if self.device.startswith("cpu") else self.device
        return self.__dict__ | {"_stored": stored, "_device": device, "_program": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._device = open_device(state["_device"])

    def _move_to(self, device: Device) -> None:
        old, self._device = self._program, device
        self._program = old and Program(old.graph, old.weights, device, self._precision)

    def _stated_program(self) -> Program:
        if (spec := stated_input(self._config)) is not None:
            return self._program_for(spec)
        if self._program is None:
            raise SpcliError(
                f"{self._config.source}: the weights' shapes depend on the input",
                "State it in the config, or with --set input.channels=N --set input.axes=3.",
            )
        return self._program

    def _execute(
        self, tensor: SparseTensor, taps: Iterable[str] = (), measured: bool = True
    ) -> Outcome:
        names, results = self._config.select(taps), self._config.results
        tensor, program = self._prepare(tensor)
        outcome = program.run(tensor, {results[name] for name in names}, measured)
        return Outcome({name: outcome.tensors[results[name]] for name in names}, outcome.steps)

    def _prepare(self, tensor: SparseTensor) -> tuple[SparseTensor, Program]:
        tensor = fit_input(self._config, tensor)
        return tensor, self._program_for(TensorSpec.of(tensor))

    def _program_for(self, spec: TensorSpec) -> Program:
        program = self._program
        if program is None or program.graph.specs["input"] != spec:
            graph = build_graph(self._config, spec)
            with located(self._weights_path or self._config.source):
                if self._stored is None:
                    weights = seeded_weights(graph, self._seed)
                else:
                    weights, self._reading = import_weights(self._config, graph, self._stored)
                self._program = program = Program(graph, weights, self._device, self._precision)
        return program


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
    return SparseTensor._trusted(
        tensor.coords, tensor.features, shape, tensor.stride, tensor.offset
    )
