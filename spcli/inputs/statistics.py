"""What `spcli info` tells of a cloud."""

import math
from typing import Any

import numpy as np

from spcli.data.asprs import ASPRS_NAMES
from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array
from spcli.inputs.footprint import density

PERCENTILES = (1, 50, 99)
_SPACING_SAMPLES = 301
_CLASS_FIELDS = ("classification", "label", "class")
_MOST_CLASSES = 256


def describe_cloud(cloud: PointCloud) -> dict[str, Any]:
    xyz = cloud.xyz
    xyz = xyz[np.isfinite(xyz).all(axis=1)]
    spacing = point_spacing(xyz)
    units = cloud.units
    metres = 1 if units is None else units.metres and units.metres[0]
    per_unit, las = density(xyz[:, :2]), cloud.details.las
    codes = cloud.details.crs.epsg if cloud.details.crs else []
    horizontal, vertical, *_ = [*codes, None, None]
    return {
        "units": units and str(units),
        "crs": units and units.crs,
        "epsg": horizontal,
        "vertical_epsg": vertical,
        "las_version": las and str(las.header.fixed.version),
        "point_format": las and las.header.point_format.id,
        "las_scales": las and las.header.scales.tolist(),
        "density": per_unit / metres**2 if per_unit and metres else None,
        "classes": _class_counts(cloud),
        "points": len(cloud),
        "finite": len(xyz),
        "fields": list(cloud.fields),
        "min": xyz.min(axis=0).tolist() if len(xyz) else None,
        "max": xyz.max(axis=0).tolist() if len(xyz) else None,
        "spacing": spacing,
        "suggested_voxel_size": suitable_voxel_size(spacing * metres)
        if spacing and metres
        else None,
        "color_scale": cloud.color_scale,
        "color_scale_inferred": cloud.details.color_scale_inferred,
        "field_details": [describe_field(name, values) for name, values in cloud.fields.items()],
    }


def _class_counts(cloud: PointCloud) -> list[dict[str, Any]]:
    found = []
    for field in filter(None, map(cloud.field_name, _CLASS_FIELDS)):
        codes, counts = np.unique(cloud.fields[field], return_counts=True)
        are_whole = np.isfinite(codes).all() and (codes == np.rint(codes)).all()
        if cloud.fields[field].ndim == 1 and are_whole and len(codes) <= _MOST_CLASSES:
            names = ASPRS_NAMES if field.lower() == "classification" else {}
            found += [
                {"field": field, "code": code, "name": names.get(code), "points": count}
                for code, count in zip(map(int, codes), counts.tolist(), strict=True)
            ]
    return found


def describe_labels(fields: dict[str, Array]) -> dict[str, Any]:
    """Instance 0 means none."""
    labels, instances = fields["label"], fields["instance"]
    codes, counts = np.unique(labels, return_counts=True)
    objects = np.unique((labels.astype(np.int64) << 16 | instances)[instances > 0])
    objects_by_code = np.bincount(objects >> 16, minlength=1 << 16)
    classes = [
        {"label": int(code), "points": int(count), "instances": int(objects_by_code[code])}
        for code, count in zip(codes, counts, strict=True)
    ]
    return {"points": len(labels), "labels": classes}


def describe_field(name: str, values: Array) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    marks = [None] * len(PERCENTILES)
    if finite.size:
        with np.errstate(all="ignore"):
            marks = np.percentile(finite.astype(np.float64), PERCENTILES).tolist()
    return {
        "name": name,
        "dtype": values.dtype.name,
        "count": math.prod(values.shape[1:]),
        "non_finite": values.size - finite.size,
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "percentiles": dict(zip(map(str, PERCENTILES), marks, strict=True)),
    }


def point_spacing(xyz: Array) -> float | None:
    """The median distance from a point to the nearest other, over an even sample of points."""
    if len(xyz) < 2:
        return None
    with np.errstate(all="ignore"):
        sample = xyz[:: 1 + len(xyz) // 10_000].astype(np.float64)
        axis = int(np.subtract(*np.percentile(sample, [90, 10], axis=0)).argmax())
        ordered = xyz[np.argsort(xyz[:, axis])]
        keys = ordered[:, axis].astype(np.float64)
        rows = np.unique(np.linspace(0, len(xyz) - 1, _SPACING_SAMPLES).astype(np.int64))
        distances = []
        for row in rows:
            # Any neighbour bounds the slab in which the nearest must lie.
            bound = _nearest(ordered[max(0, row - 2000) : row + 2000], ordered[row])
            if bound < math.inf:
                start, stop = np.searchsorted(keys, [keys[row] - bound, keys[row] + bound])
                distances.append(min(bound, _nearest(ordered[start:stop], ordered[row])))
    return float(np.median(distances)) if distances else None


def _nearest(points: Array, point: Array) -> float:
    squares = np.square(points - point.astype(np.float64)).sum(axis=1)
    return math.sqrt(squares.min(where=squares > 0, initial=np.inf))


def suitable_voxel_size(spacing: float) -> float:
    """A round size at which most voxels touch another, and few hold many points."""
    exponent = math.floor(math.log10(1.4 * spacing))
    sizes = (float(f"{digit}e{exponent}") for digit in (1, 2, 5, 10))
    return next(size for size in sizes if size >= 1.399 * spacing)
