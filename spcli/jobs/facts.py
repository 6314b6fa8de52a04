"""What reports and results files say of a model, an input and a run, as JSON values."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from spcli.engine.executor import StepReport
from spcli.inputs.features import rescaled_colors
from spcli.inputs.grid import Grid
from spcli.inputs.reader import Input, frame_facts
from spcli.model import CompiledModel

Report = dict[str, Any]


def model_facts(model: CompiledModel) -> dict[str, Any]:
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


def input_report(given: Input, grid: Grid | None) -> Report:
    report: Report = {"voxels": len(given.tensor), "channels": given.tensor.channels}
    cloud, voxels = given.cloud, given.voxels
    if cloud is None or voxels is None or grid is None:
        return report
    report |= {
        "points": voxels.counts.total,
        "point_counts": voxels.counts.as_json(),
        "voxel_size": voxels.size,
        "grid_origin": voxels.origin,
        "adjustments": asdict(cloud.details.adjustments),
        "units": cloud.units and str(cloud.units),
        **frame_facts(cloud),
    }
    if rescaled_colors(cloud, grid):
        report["colors"] = {
            "file_scale": cloud.color_scale,
            "inferred": cloud.details.color_scale_inferred,
            "config_scale": grid.settings.color_scale,
        }
    return report


def layer_reports(steps: Sequence[StepReport]) -> list[Report]:
    """One for each layer. A fused layer's time is in that of the convolution before it."""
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
