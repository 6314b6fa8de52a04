from typing import TYPE_CHECKING

from spcli.cli import output
from spcli.cli.options import CloudArguments, CloudOptions, Json
from spcli.errors import listing, sizes

if TYPE_CHECKING:
    from spcli.jobs.info import ClassCount, FieldInfo, FileInfo, Totals


def info(inputs: CloudArguments, *, clouds: CloudOptions, as_json: Json = False) -> int:
    """Show a cloud's fields, ranges, classes and density, or what a results or label file holds.

    Several clouds also get totals.

    \b
    Examples:
      spcli info sample:street
      spcli info tiles/ --json
      spcli info sweep.bin --dtype float16 --fields x,y,z,intensity,time
    """
    from spcli.cli import reports
    from spcli.jobs.info import describe_files, totals

    reader = clouds.reader()
    sources = reader.sources(inputs)

    def show(file: "FileInfo") -> None:
        if "tensors" in file:
            _print_tensors(file)
        elif "labels" in file:
            _print_labels(file)
        else:
            _print_cloud(file)
        if sources.is_batch:
            output.say()

    files = describe_files(reader, sources, output.file_printer(None if as_json else show))
    if as_json:
        output.print_json({"files": files, "totals": totals(files)})
    elif sources.is_batch:
        _print_totals(totals(files))
    return reports.exit_code(files)


def _print_cloud(file: "FileInfo") -> None:
    from spcli.cli.reports import print_adjustments
    from spcli.jobs.loop import label

    output.say(f"{label(file)}: {file['points']:,} points, {file['finite']:,} with finite x, y, z")
    print_adjustments(file["adjustments"])
    if file["las_scales"]:
        scales = ", ".join(f"{scale:g}" for scale in file["las_scales"])
        output.say(
            f"LAS {file['las_version']}, point format {file['point_format']}, scales {scales}."
        )
    if file["units"]:
        codes = "+".join(str(code) for code in (file["epsg"], file["vertical_epsg"]) if code)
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
    _print_classes(file["classes"], file["points"])
    if file["unread"]:
        output.say(f"Not read: {listing(file['unread'])}.")
    if file["sampled"]:
        output.say("The percentiles, density and spacing are estimated from a sample.")
    if file["density"]:
        output.say(
            f"Density is {output.number(file['density'])} points per m², where there are points."
        )
    if file["color_scale"]:
        inferred = ", judging by their values" if file["color_scale_inferred"] else ""
        output.say(f"Colours have the full scale {file['color_scale']}{inferred}.")
    if (size := file["suggested_voxel_size"]) is not None:
        units, metres = (" in those units", " m") if file["units"] else ("", "")
        output.say(
            f"Point spacing is {file['spacing']:.3g}{units} (median, to the nearest point). "
            f"A voxel size of {size:g}{metres} would suit."
        )


def _print_classes(classes: list["ClassCount"], points: int) -> None:
    rows = [
        (c["field"], str(c["code"]), c["name"], c["points"], f"{c['points'] / points:.1%}")
        for c in classes
    ]
    if rows:
        output.print_table(("field", "code>", "class", "points>", "share>"), rows)
        output.say()


def _print_totals(totals: "Totals") -> None:
    if not totals["files"]:
        return
    clouds, points = output.counted(totals["files"], "cloud"), totals["points"]
    output.say(f"Total of {clouds}: {points:,} points, {totals['finite']:,} with finite x, y, z")
    if totals["min"] and totals["max"]:
        ends = zip(
            "xyz", map(output.number, totals["min"]), map(output.number, totals["max"]), strict=True
        )
        output.say(f"Bounds: {', '.join(f'{axis} {low} to {high}' for axis, low, high in ends)}.")
    elif totals["finite"]:
        output.say("The clouds differ in their CRS or units, so they have no common bounds.")
    output.say()
    _print_classes(totals["classes"], points)


def _print_labels(file: "FileInfo") -> None:
    output.say(f"{file['path']}: labels for {file['points']:,} points, without coordinates", "")
    rows = [(each["label"], each["points"], each["instances"]) for each in file["labels"]]
    output.print_table(("label>", "points>", "instances>"), rows)


def _spread(field: "FieldInfo") -> list[float | None]:
    marks = list(field["percentiles"].values())
    if isinstance(field["min"], int):
        marks = [None if mark is None else round(mark) for mark in marks]
    return [field["min"], *marks, field["max"]]


def _print_tensors(file: "FileInfo") -> None:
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
