from dataclasses import asdict
from pathlib import Path
from typing import Any

from spcli.cli import output
from spcli.cli.options import CloudArguments, CloudOptions, Json
from spcli.errors import located, sizes


def info(inputs: CloudArguments, *, clouds: CloudOptions, as_json: Json = False) -> int:
    """Show a cloud's fields, ranges, classes and density, or what a results or label file holds.

    \b
    Examples:
      spcli info sample:street
      spcli info tiles/ --json
      spcli info sweep.bin --dtype float16 --fields x,y,z,intensity,time
    """
    from spcli.cli import reports
    from spcli.inputs.adjust import selected_points
    from spcli.inputs.reader import is_tensor_file
    from spcli.inputs.statistics import describe_cloud, describe_labels
    from spcli.io.clouds.labels import read_labels
    from spcli.jobs.loop import FileTask, run_files

    reader = clouds.reader()
    sources = reader.sources(inputs)

    def work(task: FileTask) -> Any:
        source = task.source
        if source.path and source.path.suffix.lower() == ".label":
            with located(source.name):
                return describe_labels(read_labels(source.path))
        if source.path and is_tensor_file(source):
            return _describe_tensors(source.path)
        cloud = reader.read(source)
        adjustments = {"adjustments": asdict(cloud.details.adjustments)}
        return describe_cloud(selected_points(cloud)) | adjustments

    def show(file: dict[str, Any]) -> None:
        if "tensors" in file:
            _print_tensors(file)
        elif "labels" in file:
            _print_labels(file)
        else:
            _print_cloud(file)
        if sources.is_batch:
            output.say()

    files = run_files(sources, work, output.file_printer(None if as_json else show))
    if as_json:
        output.print_json({"files": files})
    return reports.exit_code(files)


def _print_cloud(file: Any) -> None:
    from spcli.cli.reports import print_adjustments
    from spcli.jobs.loop import label

    output.say(f"{label(file)}: {file['points']:,} points, {file['finite']:,} with finite x, y, z")
    print_adjustments(file["adjustments"])
    if file["las_version"]:
        scales = ", ".join(f"{scale:g}" for scale in file["las_scales"])
        output.say(
            f"LAS {file['las_version']}, point format {file['point_format']}, scales {scales}."
        )
    if file["units"]:
        codes = "+".join(str(file[key]) for key in ("epsg", "vertical_epsg") if file[key])
        epsg = f" (EPSG:{codes})" if file["epsg"] else ""
        crs = f" CRS: {file['crs']}{epsg}." if file["crs"] else ""
        output.say(f"Units: {file['units']}.{crs}")
    details = file["field_details"]
    rows = [
        (
            field["name"],
            field["dtype"] + (f"[{field['count']}]" if field["count"] != 1 else ""),
            *map(output.number, _spread(field)),
            field["non_finite"],
        )
        for field in details
    ]
    marks = (f"{percentile}%>" for percentile in details[0]["percentiles"])
    output.say()
    output.print_table(("field", "type", "min>", *marks, "max>", "non-finite>"), rows)
    output.say()
    if file["classes"]:
        counts = [
            (
                c["field"],
                str(c["code"]),
                c["name"],
                c["points"],
                f"{c['points'] / file['points']:.1%}",
            )
            for c in file["classes"]
        ]
        output.print_table(("field", "code>", "class", "points>", "share>"), counts)
        output.say()
    if file["density"]:
        output.say(
            f"Density is {output.number(file['density'])} points per m², where there are points."
        )
    if file["color_scale"]:
        told = ", judging by their values" if file["color_scale_inferred"] else ""
        output.say(f"Colours have the full scale {file['color_scale']}{told}.")
    if (size := file["suggested_voxel_size"]) is not None:
        own, metres = (" in those units", " m") if file["units"] else ("", "")
        output.say(
            f"Point spacing is {file['spacing']:.3g}{own} (median, to the nearest point). "
            f"A voxel size of {size:g}{metres} would suit."
        )


def _print_labels(file: dict[str, Any]) -> None:
    output.say(f"{file['path']}: labels for {file['points']:,} points, without coordinates", "")
    rows = [(each["label"], each["points"], each["instances"]) for each in file["labels"]]
    output.print_table(("label>", "points>", "instances>"), rows)


def _spread(field: dict[str, Any]) -> list[float | None]:
    marks = field["percentiles"].values()
    if isinstance(field["min"], int):
        marks = [round(mark) for mark in marks]
    return [field["min"], *marks, field["max"]]


def _describe_tensors(path: Path) -> dict[str, Any]:
    from spcli.io.arrays import Archive
    from spcli.io.tensors.results import list_tensors, read_meta

    with located(path), Archive(path) as archive:
        return {"tensors": list_tensors(archive), "meta": read_meta(archive)}


def _print_tensors(file: dict[str, Any]) -> None:
    meta = file["meta"]
    made = f", made on {meta.get('device')} by spcli {meta.get('spcli_version')}" if meta else ""
    output.say(f"{file['path']}: {len(file['tensors'])} tensors{made}", "")
    rows = [
        (
            tensor["name"],
            tensor["sites"],
            tensor["channels"],
            tensor["stride"] and sizes(f"{step:g}" for step in tensor["stride"]),
            tensor["shape"] and sizes(tensor["shape"]),
        )
        for tensor in file["tensors"]
    ]
    output.print_table(("tensor", "sites>", "channels>", "stride", "shape"), rows)
