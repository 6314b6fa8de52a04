"""A detector's boxes, in the input's own frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spcli.config.config import Config
from spcli.data.boxes import Detections
from spcli.data.cloud import Adjustments
from spcli.data.units import Units
from spcli.detection.detector import DetectorOutcome, head_of, in_cloud_frame, in_input_frame
from spcli.io.box_labels import LABEL_SUFFIX, write_kitti_labels
from spcli.io.boxes import write_boxes
from spcli.io.kitti import camera_for_labels
from spcli.outputs.kind import OutputKind, RunResult


@dataclass(frozen=True)
class BoxFile(OutputKind):
    """One frame's boxes as JSON, as CSV, or as KITTI's labels in a .txt file."""

    config: Config

    needs_points = False
    needs_boxes = True

    def __post_init__(self) -> None:
        head_of(self.config)

    def tensors(self, has_points: bool = True) -> list[str]:
        return list(head_of(self.config).tensors)

    def settings(self) -> object:
        return None

    def contents(self, report: Mapping[str, Any]) -> str:
        return "1 box" if report["boxes"] == 1 else f"{report['boxes']:,} boxes"

    def write(self, target: Path, result: RunResult) -> None:
        found = detections_of(result)
        if target.suffix.lower() == LABEL_SUFFIX:
            scan = result.source.path or Path(result.source.name)
            write_kitti_labels(target, camera_for_labels(scan), found.boxes)
        else:
            write_boxes(target, found)


def detections_of(result: RunResult) -> Detections:
    """A run's boxes, in the frame and the units of its input."""
    assert isinstance(result.outcome, DetectorOutcome)
    found = result.outcome.detections
    if result.cloud is not None:
        return in_cloud_frame(found, result.cloud)
    meta = result.meta()  # A file of voxels says how its cloud was moved.
    moves, units = meta["adjustments"] or {}, meta["units"]
    adjustments = Adjustments(transform=moves.get("transform"), recenter=moves.get("recenter"))
    metres = (units and Units(**units).metres) or (1.0, 1.0, 1.0)
    return in_input_frame(found, adjustments, np.diag(metres))
