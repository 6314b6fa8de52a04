"""What the reports of `run`, `voxelize` and `bench` hold, as JSON values."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypedDict, cast

from spcli.data.boxes import BoxRecord
from spcli.data.precision import Precision
from spcli.engine.executor import StepReport
from spcli.inputs.features import rescaled_colors
from spcli.inputs.grid import Grid
from spcli.inputs.reader import FrameFacts, Input, frame_facts
from spcli.jobs.loop import FileReport
from spcli.model import CompiledModel
from spcli.outputs.kind import ClassTally, RunResult

_MOST_TO_REVIEW = 5


class ModelFacts(TypedDict):
    device: str
    precision: Precision
    weights: dict[str, Any]  # Their path or seed, and how a checkpoint was read.


class LayerReport(TypedDict):
    """A fused layer's time and arithmetic are in those of the convolution before it."""

    name: str
    op: str
    input_sites: Sequence[int]
    sites: int
    channels: int
    seconds: float
    flops: int
    fused_into: str | None


class ColorReport(TypedDict):
    file_scale: int | None
    inferred: bool
    config_scale: float


class ClassCount(TypedDict):
    name: str
    points: int


class RunReport(FileReport, FrameFacts, total=False):
    """One file's report. A tensor file has none of the keys about points."""

    voxels: int
    channels: int
    points: int
    point_counts: dict[str, int]
    voxel_size: Sequence[float]
    grid_origin: Sequence[float]
    adjustments: dict[str, Any]
    units: str | None
    colors: ColorReport
    tiles: int
    tiled_voxels: int  # Over all tiles, with their halos.
    tensors: Sequence[str]
    layers: Sequence[LayerReport]
    seconds: float  # In the network.
    classes: Sequence[ClassCount]  # Without the points that keep their own class in the output.
    mean_confidence: float  # Over the points that `classes` counts.
    boxes: int
    detections: Sequence[BoxRecord]
    losses: Sequence[str]  # What the output's format cannot hold.


def model_facts(model: CompiledModel) -> ModelFacts:
    path = model.network.weights_path
    return {
        "device": model.device.name,
        "precision": model.precision,
        "weights": {
            "path": path and str(path),
            "seed": model.network.seed if model.network.seeded else None,
            **(model.reading.facts() if model.reading else {}),
        },
    }


def input_report(read: Input, grid: Grid | None) -> RunReport:
    """Where an input's points went."""
    report: RunReport = {
        "status": "ok" if len(read.tensor) else "empty",
        "voxels": len(read.tensor),
        "channels": read.tensor.channels,
    }
    cloud, voxels = read.cloud, read.voxels
    if cloud is None or voxels is None or grid is None:
        return report
    report |= {
        "points": voxels.counts.total,
        "point_counts": voxels.counts.as_json(),
        "voxel_size": voxels.size,
        "grid_origin": voxels.origin,
        "adjustments": asdict(cloud.details.adjustments),
        "units": str(cloud.units) if cloud.units else None,
    }
    report.update(cast(RunReport, frame_facts(cloud)))
    if rescaled_colors(cloud, grid):
        report["colors"] = {
            "file_scale": cloud.color_scale,
            "inferred": cloud.details.color_scale_inferred,
            "config_scale": grid.settings.color_scale,
        }
    return report


def layer_reports(steps: Sequence[StepReport]) -> list[LayerReport]:
    return [
        {
            "name": node.name,
            "op": node.layer.op,
            "input_sites": [step.sites] * len(node.sources) if index else step.input_sites,
            "sites": step.sites,
            "channels": node.output.channels,
            "seconds": 0.0 if index else step.seconds,
            "flops": 0 if index else step.flops,
            "fused_into": step.nodes[0].name if index else None,
        }
        for step in steps
        for index, node in enumerate(step.nodes)
    ]


def box_report(result: RunResult, lists_them: bool) -> RunReport:
    from spcli.outputs.boxes import detections_of  # Other runs start faster without detectors.

    boxes = detections_of(result).boxes
    report: RunReport = {"boxes": len(boxes)}
    return report | {"detections": boxes.records()} if lists_them else report


def result_report(tally: ClassTally, losses: Sequence[str] | None = None) -> RunReport:
    """The points' classes, and what the output's format could not hold."""
    report: RunReport = {"losses": losses} if losses else {}
    if tally.points:
        report["classes"] = [{"name": name, "points": n} for name, n in tally.points.items()]
    if classified := tally.points.total():
        report["mean_confidence"] = round(tally.millionths / classified / 1e6, 4)
    return report


def to_review(files: Sequence[RunReport]) -> list[RunReport]:
    """The files of a job in whose classes the model has the least confidence, the lowest first."""
    rated = [file for file in files if isinstance(file.get("mean_confidence"), float)]
    rated.sort(key=lambda file: file["mean_confidence"])
    return rated[: min(_MOST_TO_REVIEW, len(rated) // 2)]
