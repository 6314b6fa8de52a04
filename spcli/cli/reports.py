"""Printing the parts of a report that several commands share."""

from collections.abc import Mapping, Sequence
from typing import Any

from spcli.backends.cpu import CpuBackend
from spcli.cli import output
from spcli.errors import sizes
from spcli.inputs.voxelize import FATES
from spcli.jobs.facts import LayerReport, ModelFacts, RunReport, model_facts
from spcli.jobs.loop import FileReport
from spcli.model import CompiledModel

_WASTEFUL_HALO = 4  # Times the voxels.


class ModelReport(ModelFacts):
    config: str
    threads: int


def exit_code(files: Sequence[FileReport]) -> int:
    return 3 if any(file["status"] == "failed" for file in files) else 0


def model_report(model: CompiledModel, notes_ranges: bool = True) -> ModelReport:
    """Also prints notes on random weights, and on a precision that may not be the one meant."""
    if model.network.seeded:
        output.print_labelled(
            "note",
            f"the weights are seeded (--seed {model.network.seed}), not trained. "
            "-w FILE loads real ones.",
        )
    precision, device = model.precision, model.device
    if notes_ranges and model.network.has_ranges and precision != "int8":
        output.print_labelled(
            "note",
            f"this runs in {precision}. --precision int8 would use the weights' int8 ranges.",
        )
    on_cpu = precision in ("fp16", "bf16") and isinstance(device, CpuBackend)
    if on_cpu and not (precision == "bf16" and getattr(device, "bf16_unit", None)):
        output.print_labelled(
            "note",
            f"{device.name} has no {precision} products here. The operands are rounded, which "
            "shows what that does to the results but gains no speed.",
        )
    return {"config": model.config.source, "threads": model.device.threads, **model_facts(model)}


def model_line(report: ModelReport) -> str:
    weights = report["weights"]
    origin = f"weights from {weights['path']}" if weights["path"] else "seeded weights"
    if weights.get("layout", "native") != "native":
        origin += f" ({weights['layout']}, axes {weights['axes']})"
    threads = output.counted(report["threads"], "thread")
    return f"{report['config']} on {report['device']}, {threads}, {report['precision']}, {origin}"


def print_input(file: RunReport) -> None:
    if "points" not in file:
        output.say(f"{file['path']}: {file['voxels']:,} sites, {file['channels']} channels")
        return
    size = sizes(f"{edge:g}" for edge in file["voxel_size"])
    output.say(f"{file['path']}: {file['points']:,} points in {file['voxels']:,} voxels of {size}")
    print_adjustments(file["adjustments"])
    if file["units"] not in (None, "metre"):
        output.say(f"Its units are {file['units']}. They were converted, so voxels are in metres.")
    if colors := file.get("colors"):
        inferred = " (inferred from their values)" if colors["inferred"] else ""
        output.say(
            f"Colours have the full scale {colors['file_scale']}{inferred}, "
            f"and the config sees them from 0 to {colors['config_scale']:g}."
        )
    rows = [
        (FATES[fate], count, f"{count / max(file['points'], 1):.1%}")
        for fate, count in file["point_counts"].items()
        if count or fate != "cropped"
    ]
    output.say()
    output.print_table(("points", "count>", "share>"), rows)
    if "tiles" in file and file["voxels"]:
        times, count = file["tiled_voxels"] / file["voxels"], output.counted(file["tiles"], "tile")
        advice = " Larger ones would be faster." if times > _WASTEFUL_HALO else ""
        output.say(
            "", f"In {count}, which with their halos hold {times:.1f} times the voxels.{advice}"
        )


def print_adjustments(done: Mapping[str, Any]) -> None:
    steps = [f"{name} = {text}" for name, text in done["fields"].items()]
    if done["transform"]:
        steps.append("transformed")
    if done["recenter"]:
        steps.append(f"recentred on ({', '.join(str(output.number(v)) for v in done['recenter'])})")
    if done["crop"]:
        steps.append(f"cropped to [{', '.join(f'{end:.10g}' for end in done['crop'])}]")
    if done["outliers"] is not None:
        steps.append(f"{done['outliers']:,} stray points removed")
    if done["normals"]:
        steps.append("normals estimated")
    if steps:
        output.say(f"Adjusted: {'; '.join(steps)}.")


def print_layers(layers: Sequence[LayerReport], with_rate: bool = False) -> None:
    steps: dict[str, list[LayerReport]] = {}
    for layer in layers:
        steps.setdefault(layer["fused_into"] or layer["name"], []).append(layer)

    def timing(group: Sequence[LayerReport]) -> list[str]:
        seconds, flops = (sum(layer[key] for layer in group) for key in ("seconds", "flops"))
        rate = f"{flops / seconds / 1e9:.0f}" if flops else ""
        return [output.milliseconds(seconds), rate] if with_rate else [output.milliseconds(seconds)]

    rows = [
        (
            _joined_names([layer["name"] for layer in step]),
            "+".join(layer["op"] for layer in step).replace("+batch_norm", "+norm"),
            step[0]["sites"],
            step[0]["channels"],
            *timing(step),
        )
        for step in steps.values()
    ]
    headers = ["layers", "op", "sites>", "channels>", "time, ms>"]
    if with_rate:
        headers.append("GFLOP/s>")
    output.print_table(headers, rows, total=("total", "", "", "", *timing(layers)))


def print_unions(layers: Sequence[LayerReport]) -> None:
    """Point out each add of tensors on different sites, which other libraries get wrong."""
    for layer in layers:
        if layer["op"] == "add" and set(layer["input_sites"]) != {layer["sites"]}:
            counts = " and ".join(f"{count:,}" for count in layer["input_sites"])
            output.say(
                f"'{layer['name']}' adds tensors on different sites: {counts}, "
                f"with {layer['sites']:,} in their union."
            )


def _joined_names(names: list[str]) -> str:
    """conv2.0.{0,1,2} for conv2.0.0, conv2.0.1 and conv2.0.2."""
    shared = names[0][: names[0].rfind(".") + 1] if len(names) > 1 else ""
    while not all(name.startswith(shared) for name in names):
        shared = shared[: shared.rfind(".", 0, -1) + 1]
    if not shared:
        return ", ".join(names)
    return f"{shared}{{{','.join(name.removeprefix(shared) for name in names)}}}"
