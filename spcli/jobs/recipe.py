"""What a job does to each of its files. On a cluster the recipe is sent once to each worker."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from spcli.backends.protocol import Device
from spcli.config.config import config_from_text
from spcli.data.tensor import SparseTensor
from spcli.engine.binding import stated_input
from spcli.engine.executor import Program
from spcli.engine.halo import Halo, Stage
from spcli.engine.weights import weights_hash
from spcli.errors import SpcliError, located, option
from spcli.inputs.reader import CloudReader, Input, holds_points
from spcli.inputs.sources import Source
from spcli.inputs.voxelize import PointCounts, Voxels
from spcli.interop.configs import load_config
from spcli.io.files import file_hash
from spcli.io.matrix import parse_numbers
from spcli.jobs.facts import LayerReport, RunReport, model_facts
from spcli.jobs.memory import working_memory
from spcli.model import CompiledModel, Network
from spcli.ops.layer import INPUT
from spcli.outputs.kind import ClassTally, OutputKind, PointOutput
from spcli.outputs.labels import LabelledCloud
from spcli.outputs.tensors import Tensors


@dataclass(frozen=True)
class Limits:
    """How a job may cut its files, and when it fails one."""

    tile: float | None = None  # In metres.
    max_memory: int | None = None
    mosaic: bool = False
    min_kept: float = 0.0  # A share of a file's points.

    def keeps_enough(self, kept: int, points: int) -> bool:
        return kept >= self.min_kept * max(points, 1)

    def check_kept(self, source: Source, counts: PointCounts) -> None:
        if not self.keeps_enough(counts.kept, counts.total):
            raise SpcliError(
                f"{source.name}: {counts.kept:,} of {counts.total:,} points are kept, "
                f"fewer than {option('min_kept', f'{self.min_kept:g}')} asks for"
            )


@dataclass
class Recipe:
    model: CompiledModel
    reader: CloudReader
    output: OutputKind
    limits: Limits = field(default_factory=Limits)
    runs_network: bool = True  # `voxelize` has a model without layers.
    times_layers: bool = False  # Whether reports list the layers. A GPU then waits after each.
    summarizes: bool = False  # Whether reports have the details that are shown for one input.

    @cached_property
    def memory(self) -> int:
        """The bytes that points and tensors may take."""
        return working_memory(self.limits.max_memory)

    @cached_property
    def _weights_hash(self) -> Callable[[Program], str]:
        return lru_cache(maxsize=2)(lambda program: weights_hash(program.weights))

    def layers(self, has_points: bool = True) -> dict[str, str]:
        """The layer behind each tensor that the output needs."""
        return {name: self.model.config.results[name] for name in self.output.tensors(has_points)}

    def halo(self) -> Halo:
        """The halo of the whole network."""
        stage = Stage((INPUT,), tuple(self.layers().values()))
        return Halo(self.model.stated_program().graph, stage)

    def why_not_tileable(self, source: Source | None) -> SpcliError | None:
        """The error to raise if tiles are needed, or None if tiles would give the same bits."""
        config, hint = self.model.config, ""
        if source is not None and not holds_points(source):
            cause = "it is a tensor and not a cloud of points"
        elif source is not None and source.earlier is not None:
            cause = "sweeps are joined only as whole clouds"
        elif not isinstance(self.output, PointOutput | Tensors):
            cause = "only tensors and clouds are merged from tiles"
        elif config.grid is None:
            cause = f"{config.source} has no 'voxelize' section"
        else:
            try:
                self.halo()
            except SpcliError as error:
                return error
            if config.grid.settings.shape == "occupied":
                cause = "'shape: occupied' depends on the whole cloud"
            elif config.grid.settings.max_voxels:
                cause = "max_voxels counts the voxels of the whole cloud"
                hint = f"Lift the cap with {option('overrides', ['voxelize.max_voxels=null'])}."
            else:
                return None
        return SpcliError(f"it cannot be tiled, since {cause}", hint)

    def class_tallies(
        self, voxels: Voxels | None, tensors: Mapping[str, SparseTensor], counts: Sequence[int]
    ) -> list[ClassTally]:
        """The classes of each run of so many points, unless the output holds and counts them."""
        classes, nothing = self.model.config.classes, [ClassTally() for _ in counts]
        if self.output.holds_classes or not (voxels and classes):
            return nothing
        scores, is_random = tensors.get(classes.source), self.model.network.is_meaningless
        if is_random or scores is None or scores.channels != len(classes.names):
            return nothing
        labelled = LabelledCloud(self.model.config)
        values = labelled.point_values(voxels, tensors, Path())
        runs = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(counts, initial=0)))
        return [labelled.tally({name: values[name][run] for name in values}) for run in runs]

    def run_report(self, tensors: Sequence[str], layers: Sequence[LayerReport]) -> RunReport:
        """The network's part of a file's report."""
        if not self.runs_network:
            return {}
        report: RunReport = {"tensors": tensors}
        if layers or self.times_layers:
            report |= {"layers": layers, "seconds": sum(layer["seconds"] for layer in layers)}
        return report

    def meta(self, read: Input, input_hash: str | None, program: Program) -> dict[str, Any]:
        """What a results file says of how it was made."""
        config, meta = self.model.config, read.meta(input_hash)
        if not self.runs_network:
            used = {key: config.resolved()[key] for key in ("version", "voxelize")}
            return meta | {"device": self.model.device.name, "config": used, "layers": []}
        meta |= model_facts(self.model)
        meta["weights"]["sha256"] = self._weights_hash(program)
        layers = [layer.name for layer in config.layers]
        return meta | {"config": config.resolved(), "layers": layers}

    def settings(self, device: str) -> object:
        """All that can change a result. The device counts only for some precisions."""
        model = self.model
        device_matters = not model.precision.is_reproducible
        return {
            "config": model.config.resolved(),
            "checkpoint": repr(model.config.checkpoint),
            "weights": self._weights_identity(),
            "precision": (model.precision, device.partition(":")[0] if device_matters else None),
            "reader": asdict(self.reader),
            "output": (type(self.output).__name__, self.output.settings()),
        }

    def _weights_identity(self) -> int | str:
        """The values that were loaded count, since their file may have been replaced since."""
        network = self.model.network
        if network.stored is None:
            return network.seed
        if stated_input(network.config) is None:  # Weights are loaded only once an input is known.
            return file_hash(Path(network.stored.source))
        return self._weights_hash(self.model.stated_program())

    def __getstate__(self) -> dict[str, Any]:
        """A worker finds its own memory, and keeps its own cache."""
        return {k: v for k, v in vars(self).items() if k not in ("memory", "_weights_hash")}


def voxelizing_model(
    size: str | None, config: str | None, overrides: Sequence[str], device: Device
) -> CompiledModel:
    """A model without layers, which voxelizes as a config does, or else by the edges in `size`."""
    if (size is None) == (config is None):
        raise SpcliError("give either --size or -c", "`spcli info` suggests a size for a cloud.")
    if config is not None:
        settings = load_config(config, overrides)
    else:
        with located(option("size")):
            edges = parse_numbers(str(size))
            if len(edges) not in (1, 2, 3) or not all(1e-30 <= edge <= 1e30 for edge in edges):
                raise SpcliError(f"'{size}' is not a positive number, or one for each axis")
        text = f"voxelize: {{size: {edges[0] if len(edges) == 1 else edges}}}"
        settings = config_from_text(text, option("size"), overrides)
    if settings.grid is None:
        raise SpcliError(f"{config} has no 'voxelize' section")
    return CompiledModel(Network(settings.without_layers()), device)
