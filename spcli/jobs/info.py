"""What `spcli info` reports of clouds, label files and results.

A cloud is summarized part by part. Counts and extremes are exact at any size. Percentiles, density
and spacing use every point of a small cloud, and a seeded sample of a large one.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, TypedDict

import numpy as np

from spcli.data.asprs import ASPRS_NAMES
from spcli.data.cloud import PointCloud, plain_name
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import located
from spcli.inputs.adjust import selected_parts
from spcli.inputs.footprint import PointSample, Spacing, density, suitable_voxel_size
from spcli.inputs.reader import CloudReader, is_tensor_file
from spcli.inputs.sources import Source, Sources
from spcli.io.arrays import Archive
from spcli.io.clouds.raw import read_labels
from spcli.io.tensors.results import list_tensors, read_meta
from spcli.jobs.loop import FileReport, run_files

MOST_EXACT_POINTS = 1_000_000
_SAMPLED_POINTS = 100_000
_PERCENTILES = (1, 50, 99)
_CLASS_FIELDS = ("classification", "label", "class")
_MOST_CLASSES = 256


class FieldInfo(TypedDict):
    name: str
    dtype: str
    count: int  # Of values for each point.
    non_finite: int
    min: float | None
    max: float | None
    percentiles: dict[str, float | None]


class ClassCount(TypedDict):
    field: str
    code: int
    name: str | None
    points: int


class LabelCount(TypedDict):
    label: int
    points: int
    instances: int


class FileInfo(FileReport, total=False):
    """A results file has `tensors` and `meta`, a label file `points` and `labels`."""

    tensors: Sequence[Any]
    meta: dict[str, Any]
    labels: list[LabelCount]
    points: int
    finite: int  # The points with finite x, y and z, which `min` and `max` bound.
    min: list[float] | None
    max: list[float] | None
    fields: list[str]
    field_details: list[FieldInfo]
    unread: list[str]  # What else the file holds, such as columns of text.
    classes: list[ClassCount]
    sampled: bool  # Whether the percentiles, density and spacing are estimates.
    density: float | None  # Points in a square metre.
    spacing: float | None  # In the file's units.
    suggested_voxel_size: float | None  # In metres.
    color_scale: int | None
    color_scale_inferred: bool
    units: str | None
    crs: str | None
    epsg: int | None
    vertical_epsg: int | None
    las_version: str | None
    point_format: int | None
    las_scales: list[float] | None
    adjustments: dict[str, Any]


class Totals(TypedDict):
    """Over the clouds of a batch that could be read."""

    files: int
    points: int
    finite: int
    min: list[float] | None  # None where the clouds differ in their CRS or units.
    max: list[float] | None
    classes: list[ClassCount]


def describe_files(
    reader: CloudReader, sources: Sources, on_file: Callable[[FileInfo], None]
) -> list[FileInfo]:
    """Describe each source, and call `on_file` with each report as soon as it is made."""
    return run_files(sources, lambda task: _describe(reader, task.source), on_file)


def totals(files: Iterable[FileInfo]) -> Totals:
    clouds = [file for file in files if "finite" in file]
    placed = [file for file in clouds if file["finite"]]
    corners = np.array([file[end] for file in placed for end in ("min", "max")])
    has_one_frame = len({(file["crs"], file["units"]) for file in placed}) == 1
    counts: Counter[tuple[str, int]] = Counter()
    for each in (each for file in clouds for each in file["classes"]):
        counts[each["field"], each["code"]] += each["points"]
    return {
        "files": len(clouds),
        "points": sum(file["points"] for file in clouds),
        "finite": sum(file["finite"] for file in clouds),
        "min": corners.min(axis=0).tolist() if has_one_frame else None,
        "max": corners.max(axis=0).tolist() if has_one_frame else None,
        "classes": [_class_count(*key, points) for key, points in sorted(counts.items())],
    }


def _describe(reader: CloudReader, source: Source) -> FileInfo:
    if source.path and source.path.suffix.lower() == ".label":
        with located(source.name):
            return _describe_labels(**read_labels(source.path))
    if source.path and is_tensor_file(source):
        with located(source.path), Archive(source.path) as archive:
            return {"tensors": list_tensors(archive), "meta": read_meta(archive)}
    return _describe_cloud(selected_parts(reader.parts(source, uses_colors=False)))


def _describe_labels(label: Array, instance: Array) -> FileInfo:
    """Instance 0 marks a point that belongs to no object."""
    objects = np.unique((label.astype(np.int64) << 16 | instance)[instance > 0])
    objects_of = np.bincount(objects >> 16, minlength=1 << 16)
    labels: list[LabelCount] = [
        {"label": code, "points": points, "instances": int(objects_of[code])}
        for code, points in (_count_codes(label) or {}).items()
    ]
    return {"points": len(label), "labels": labels}


def _describe_cloud(parts: Iterable[PointCloud]) -> FileInfo:
    fields = defaultdict[str, _Extremes](_Extremes)
    bounds = [_Extremes() for _ in AXIS_NAMES]  # Of the finite points only.
    classes = defaultdict[str, Counter[int]](Counter)
    not_classes = set()
    sample = PointSample(MOST_EXACT_POINTS, _SAMPLED_POINTS)
    neighbours = Spacing(MOST_EXACT_POINTS, _SAMPLED_POINTS)
    points = finite = color_scale = 0
    for part in parts:
        for name, values in part.fields.items():
            fields[name].add(values)
        for name in (n for kind in _CLASS_FIELDS for n in part.fields if plain_name(n) == kind):
            if name not in not_classes:
                classes[name].update(codes := _count_codes(part.fields[name]))
                if codes is None or len(classes[name]) > _MOST_CLASSES:
                    not_classes.add(name)
        rows = part.finite if any(fields[axis].non_finite for axis in AXIS_NAMES) else slice(None)
        axes = [part[axis][rows] for axis in AXIS_NAMES]
        for extremes, values in zip(bounds, axes, strict=True):
            extremes.add(values)
        sample.add(part.fields)
        neighbours.add(*axes)
        points, finite = points + len(part), finite + len(axes[0])
        color_scale = max(color_scale, part.color_scale or 0)

    columns, spacing = sample.columns(), neighbours.median()
    xyz = np.stack([columns[axis] for axis in AXIS_NAMES], axis=1)
    xy = xyz[np.isfinite(xyz).all(axis=1), :2]
    per_unit = density(xy)
    metres = 1 if part.units is None else part.units.metres and part.units.metres[0]
    return _describe_header(part) | {
        "points": points,
        "finite": finite,
        "min": [float(min(axis.ends)) for axis in bounds] if finite else None,
        "max": [float(max(axis.ends)) for axis in bounds] if finite else None,
        "field_details": [_describe_field(name, fields[name], columns[name]) for name in fields],
        "classes": [
            _class_count(name, code, count)
            for name, counts in classes.items()
            for code, count in sorted(counts.items())
            if name not in not_classes
        ],
        "sampled": points > MOST_EXACT_POINTS,
        "density": per_unit * (finite / len(xy)) / metres**2 if per_unit and metres else None,
        "spacing": spacing,
        "suggested_voxel_size": suitable_voxel_size(spacing * metres)
        if spacing and metres
        else None,
        "color_scale": color_scale or None,
    }


def _describe_header(cloud: PointCloud) -> FileInfo:
    """The keys that every part of a cloud shares."""
    details, units, las = cloud.details, cloud.units, cloud.details.las
    horizontal, vertical, *_ = [*(details.crs.epsg if details.crs else []), None, None]
    return {
        "fields": list(cloud.fields),
        "unread": list(details.unread),
        "color_scale_inferred": details.color_scale_inferred,
        "units": None if units is None else str(units),
        "crs": None if units is None else units.crs,
        "epsg": horizontal,
        "vertical_epsg": vertical,
        "las_version": None if las is None else str(las.header.fixed.version),
        "point_format": None if las is None else las.header.point_format.id,
        "las_scales": None if las is None else las.header.scales.tolist(),
        "adjustments": asdict(details.adjustments),
    }


class _Extremes:
    """The least and the greatest finite value of each part, and the count of the other values."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.non_finite = 0

    def add(self, values: Array) -> None:
        values = np.ascontiguousarray(values)  # A field of interleaved records is slow to reduce.
        ends = [values.min().item(), values.max().item()] if values.size else []
        if all(map(math.isfinite, ends)):
            self.ends += ends
        else:
            finite = values[np.isfinite(values)]
            self.non_finite += values.size - finite.size
            self.add(finite)


def _describe_field(name: str, extremes: _Extremes, sample: Array) -> FieldInfo:
    finite = sample[np.isfinite(sample)].astype(np.float64)
    with np.errstate(all="ignore"):
        marks = np.percentile(finite, _PERCENTILES).tolist() if finite.size else [None] * 3
    return {
        "name": name,
        "dtype": sample.dtype.name,
        "count": math.prod(sample.shape[1:]),
        "non_finite": extremes.non_finite,
        "min": min(extremes.ends, default=None),
        "max": max(extremes.ends, default=None),
        "percentiles": dict(zip(map(str, _PERCENTILES), marks, strict=True)),
    }


def _count_codes(values: Array) -> dict[int, int] | None:
    """The points of each code. None unless the field is one column of whole numbers."""
    if values.ndim != 1:
        return None
    if values.dtype in (np.uint8, np.uint16):
        counts = np.bincount(values)
        return {code: int(counts[code]) for code in np.flatnonzero(counts).tolist()}
    codes, counts = np.unique(values, return_counts=True)
    if not (np.isfinite(codes).all() and (codes == np.rint(codes)).all()):
        return None
    return dict(zip(map(int, codes.tolist()), counts.tolist(), strict=True))


def _class_count(field: str, code: int, points: int) -> ClassCount:
    name = ASPRS_NAMES.get(code) if plain_name(field) == "classification" else None
    return {"field": field, "code": code, "name": name, "points": points}
