"""All that a job does to each of its files. On a cluster it travels once to each worker."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from spcli import __version__
from spcli.errors import SpcliError
from spcli.graph.engine import Program
from spcli.graph.weights import weights_hash
from spcli.io.files import file_hash
from spcli.io.sources import Source
from spcli.io.tensors.results import INPUT
from spcli.jobs.facts import model_facts
from spcli.jobs.inputs import CloudReader, Input
from spcli.jobs.memory import working_memory
from spcli.model.compiled import CompiledModel
from spcli.outputs.labels import Labelling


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
                f"fewer than --min-kept {self.min_kept:g} asks for"
            )


@dataclass
class Recipe:
    model: CompiledModel
    reader: CloudReader
    limits: Limits = field(default_factory=Limits)
    taps: Sequence[str] = ()
    labelling: Labelling | None = None  # Without one there is no network, and a cloud is thinned.
    reports_layers: bool = True  # Those of thousands of files add up.

    def tensors(self, target: Path | None, has_points: bool = True) -> list[str]:
        """The names of those that are written."""
        config = self.model.config
        if is_cloud(target):
            return self.labelling.tensors if self.labelling else [INPUT]
        # The point-to-voxel map refers to the rows of `input`, so the two are stored together.
        return config.select([*self.taps, *[INPUT] * has_points])

    @cached_property
    def memory(self) -> int:
        return working_memory(self.limits.max_memory)

    @cached_property
    def _hash_of(self) -> Callable[[Path], str]:
        return lru_cache(maxsize=16)(file_hash)  # A bag is hashed once, and not for each frame.

    @cached_property
    def _weights_hash(self) -> Callable[[Program], str]:
        return lru_cache(maxsize=2)(lambda program: weights_hash(program.weights))

    def digest(self, paths: Sequence[Path | None]) -> str | None:
        files = (
            file
            for path in filter(None, paths)
            for file in (sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path])
        )
        return ":".join(map(self._hash_of, files)) or None

    def meta(self, given: Input, program: Program) -> dict[str, Any]:
        config, source = self.model.config, given.source
        meta = given.meta(self.digest([source.path, source.partner]))
        if self.labelling is None:
            used = {key: config.resolved()[key] for key in ("version", "voxelize")}
            return meta | {"device": self.model.device.name, "config": used, "layers": []}
        meta |= model_facts(self.model)
        meta["weights"]["sha256"] = self._weights_hash(program)
        return meta | {"config": config.resolved(), "layers": [la.name for la in config.layers]}

    def settings_hash(self, device: str) -> str:
        """Of all that can change a result. Tiles and threads cannot, nor can devices in fp32."""
        model, stored = self.model, self.model.network.stored
        settings: Mapping[str, Any] = {
            "version": __version__,
            "config": model.config.resolved(),
            "checkpoint": repr(model.config.checkpoint),
            "weights": model.network.seed if stored is None else file_hash(Path(stored.source)),
            "precision": (model.precision, model.precision != "fp32" and device[:3]),
            "reader": asdict(self.reader) | {"files": None},
            "taps": self.tensors(None),
            "labelling": self.labelling and (self.labelling.channels, self.labelling.label_field),
        }
        text = json.dumps(settings, default=lambda array: np.asarray(array).tolist())
        return hashlib.sha256(text.encode()).hexdigest()


def is_cloud(target: Path | None) -> bool:
    return target is not None and target.suffix.lower() != ".npz"
