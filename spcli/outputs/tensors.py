"""A results file: the config's outputs and the taps, as sparse tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spcli.config.config import Config
from spcli.errors import listing
from spcli.io.tensors.results import INPUT, Results, write_results
from spcli.outputs.kind import OutputKind, RunResult


@dataclass(frozen=True)
class Tensors(OutputKind):
    config: Config
    taps: Sequence[str] = ()

    needs_points = False

    def __post_init__(self) -> None:
        self.config.select(self.taps)

    def tensors(self, has_points: bool = True) -> list[str]:
        # The point-to-voxel map refers to the rows of `input`, so the two are stored together.
        return self.config.select([*self.taps, INPUT] if has_points else self.taps)

    def settings(self) -> object:
        return self.tensors()

    def contents(self, report: Mapping[str, Any]) -> str:
        return listing(report.get("tensors", [INPUT]), 8)

    def write(self, target: Path, result: RunResult) -> None:
        write_results(target, Results(result.outcome.tensors, result.point_voxel, result.meta()))
