"""All that a job does to each of its files. On a cluster it travels once to each worker."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from spcli.engine.binding import stated_input
from spcli.engine.executor import Program
from spcli.engine.weights import weights_hash
from spcli.errors import SpcliError, option
from spcli.inputs.reader import CloudReader, Input
from spcli.inputs.sources import Source
from spcli.io.files import file_hash
from spcli.jobs.facts import model_facts
from spcli.jobs.memory import working_memory
from spcli.model import CompiledModel
from spcli.outputs.kind import OutputKind


@dataclass(frozen=True)
class Limits:
    tile: float | None = None  # In metres.
    max_memory: int | None = None
    mosaic: bool = False
    min_kept: float = 0.0

    def check_kept(self, source: Source, kept: int, points: int) -> None:
        if kept < self.min_kept * max(points, 1):
            raise SpcliError(
                f"{source.name}: {kept:,} of {points:,} points are kept, "
                f"fewer than {option('min_kept', f'{self.min_kept:g}')} asks for"
            )


@dataclass
class Recipe:
    model: CompiledModel
    reader: CloudReader
    output: OutputKind
    limits: Limits = field(default_factory=Limits)
    runs_network: bool = True  # `voxelize` has a model without layers.
    reports_layers: bool = True  # Long batches drop per-layer reports, to keep memory flat.

    @cached_property
    def memory(self) -> int:
        """The bytes that points and tensors may take."""
        return working_memory(self.limits.max_memory)

    @cached_property
    def _weights_hash(self) -> Callable[[Program], str]:
        return lru_cache(maxsize=2)(lambda program: weights_hash(program.weights))

    def meta(self, given: Input, input_hash: str | None, program: Program) -> dict[str, Any]:
        """What a results file says of how it was made."""
        config, meta = self.model.config, given.meta(input_hash)
        if not self.runs_network:
            used = {key: config.resolved()[key] for key in ("version", "voxelize")}
            return meta | {"device": self.model.device.name, "config": used, "layers": []}
        meta |= model_facts(self.model)
        meta["weights"]["sha256"] = self._weights_hash(program)
        layers = [layer.name for layer in config.layers]
        return meta | {"config": config.resolved(), "layers": layers}

    def settings(self, device: str) -> object:
        """All that can change a result. Tiles and threads cannot, nor mostly can devices."""
        model = self.model
        device_matters = not model.precision.is_reproducible
        return {
            "config": model.config.resolved(),
            "checkpoint": repr(model.config.checkpoint),
            "weights": self._weights_identity(),
            "precision": (model.precision, device.partition(":")[0] if device_matters else None),
            "reader": asdict(
                replace(self.reader, files=())
            ),  # Their values count, not their names.
            "output": (type(self.output).__name__, self.output.settings()),
        }

    def _weights_identity(self) -> int | str:
        """The values that were loaded count, since their file may have been replaced since."""
        network = self.model.network
        if network.stored is None:
            return network.seed
        if stated_input(network.config) is None:  # They are loaded only once an input is known.
            return file_hash(Path(network.stored.source))
        return self._weights_hash(self.model.stated_program())

    def __getstate__(self) -> dict[str, Any]:
        """A worker finds its own memory, and keeps its own cache."""
        return {k: v for k, v in vars(self).items() if k not in ("memory", "_weights_hash")}
