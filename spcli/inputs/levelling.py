"""Bringing coordinates into true metres with z up, which is what a network sees.

A geocentric survey, or one in a projection that stretches the ground, goes into its UTM zone on
its own ellipsoid. No datum changes, so PROJ needs no grids. Outputs keep the file's coordinates.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.data.units import parse_units
from spcli.errors import SpcliError, option, warn
from spcli.inputs.adjust import turned_normals

# National grids, UTM and state planes stay well below this scale error, and are used as they are.
_MOST_SCALE_ERROR = 0.02
_ANCHOR_POINTS = 101  # Their median chooses the zone, so that one stray point cannot.
_DEGREES_BEYOND_AREA = 3
_DECIMALS = 4  # Rounding hides the last bits of PROJ's trigonometry, which vary by machine.
_METRES = parse_units("m")


@dataclass(frozen=True)
class Levelling:
    """What a cloud needs beside a change of units. All parts of a cloud or a mosaic share one."""

    utm_zone: int | None = None  # Negative in the south. None leaves x and y in their projection.
    z_is_depth: bool = False


def levelling_of(cloud: PointCloud) -> Levelling | None:
    """Decide by the CRS and the first points. None means that there is no finite point to go by."""
    if (system := _system(cloud)) is None:
        return Levelling()
    if (anchor := _anchor(cloud)) is None:
        return None
    z_is_depth = any(axis.direction == "down" for axis in system.axis_info)
    return Levelling(_utm_zone(cloud, _horizontal(system), anchor), z_is_depth)


def in_metres(cloud: PointCloud, levelling: Levelling | None = None) -> PointCloud:
    """The cloud as a network sees it. A second call changes nothing.

    Pass the `levelling` of the first part where `cloud` is only a part of the whole.
    """
    if cloud.units is None or cloud.units is _METRES:
        return cloud
    levelling = levelling or levelling_of(cloud) or Levelling()
    columns, xyz = cloud.fields, [cloud[axis] for axis in AXIS_NAMES]
    if levelling != Levelling():
        columns |= turned_normals(columns, metres_per_unit(cloud, levelling))
    if (levelled := _levelled(cloud, levelling, xyz)) is not xyz:
        columns |= dict(zip(AXIS_NAMES, levelled, strict=True))
    metric = cloud.with_fields(columns)
    metric.details.crs, metric.details.units = None, _METRES
    return metric


def metres_per_unit(cloud: PointCloud, levelling: Levelling | None = None) -> Array:
    """The 3x3 matrix that `in_metres` amounts to around the centre of a recentred cloud."""
    levelling = levelling or levelling_of(cloud) or Levelling()
    anchor = _anchor(cloud) if levelling.utm_zone else None
    if anchor is None:
        return np.diag(_unit_lengths(cloud, levelling.z_is_depth))
    step, start = 100, anchor - (cloud.details.adjustments.recenter or 0)
    ends = start[:, None] + step * np.hstack([np.eye(3), -np.eye(3)])
    levelled = np.array(_levelled(cloud, levelling, list(ends)))
    return np.asarray((levelled[:, :3] - levelled[:, 3:]) / (2 * step))


def _unit_lengths(cloud: PointCloud, z_is_depth: bool = False) -> Array:
    units = cloud.units or _METRES
    if units.metres is None:
        raise SpcliError(
            f"its coordinates are in degrees ({units.crs or 'by its CRS'}), not lengths",
            "Reproject it first, for example to its UTM zone: pdal translate in.laz out.laz "
            "reprojection --filters.reprojection.out_srs=EPSG:326NN\n"
            f"If the CRS is wrong, pass {option('units')}.",
        )
    return np.array(units.metres, np.float64) * [1, 1, -1 if z_is_depth else 1]


def _levelled(cloud: PointCloud, levelling: Levelling, xyz: list[Array]) -> list[Array]:
    scales = _unit_lengths(cloud, levelling.z_is_depth)
    if levelling.utm_zone is None or (system := _system(cloud)) is None:
        return xyz if (scales == 1).all() else [v * s for v, s in zip(xyz, scales, strict=True)]
    source, zone = _horizontal(system), levelling.utm_zone
    # PROJ refuses UTM on a sphere, so the false easting and northing are added here.
    utm = _projection(f"+proj=tmerc +lon_0={6 * abs(zone) - 183} +k=0.9996 {_ellipsoid(source)}")
    centre = np.array(cloud.details.adjustments.recenter or (0, 0, 0), np.float64)

    def projected(points: Any) -> list[Array]:
        longitude, latitude, height = _geodetic(source, points, scales)
        east, north = utm(longitude, latitude)
        placed = east + 500_000, north + (10_000_000 if zone < 0 else 0), height
        return [np.round(values, _DECIMALS) for values in placed]

    placed = projected([v.astype(np.float64) + c for v, c in zip(xyz, centre, strict=True)])
    if cloud.details.adjustments.recenter is None:
        return placed
    return [values - middle for values, middle in zip(placed, projected(centre), strict=True)]


@lru_cache(maxsize=8)
def _projection(definition: str) -> Any:
    import pyproj

    return pyproj.Proj(definition)


def _geodetic(source: Any, xyz: Any, scales: Array) -> Any:
    """Longitude and latitude in degrees, and height in metres."""
    import pyproj

    if source.is_geocentric:
        inverse = pyproj.Transformer.from_pipeline(f"+inv +proj=cart {_ellipsoid(source)}")
        return inverse.transform(*(v * s for v, s in zip(xyz, scales, strict=True)))
    return *_projection(source.srs)(xyz[0], xyz[1], inverse=True), xyz[2] * scales[2]


def _utm_zone(cloud: PointCloud, source: Any, anchor: Array) -> int | None:
    import pyproj

    if not (source.is_projected or source.is_geocentric):
        return None
    scales, by_crs = _unit_lengths(cloud), cloud.details.crs and cloud.details.crs.units
    if not (by_crs and by_crs.metres and math.isclose(by_crs.metres[0], scales[0], rel_tol=1e-5)):
        return None  # The user has stated other units, so the CRS is wrong.
    try:
        longitude, latitude, height = _geodetic(source, anchor, scales)
        if source.is_projected:
            scale = _projection(source.srs).get_factors(longitude, latitude)
            errors = abs(scale.tissot_semimajor - 1), abs(scale.tissot_semiminor - 1)
            if max(errors) <= _MOST_SCALE_ERROR:
                return None
    except pyproj.exceptions.ProjError:  # PROJ does not implement every projection.
        return None
    is_on_the_ground = source.is_projected or abs(height) < source.ellipsoid.semi_major_metre / 50
    if not (is_on_the_ground and _is_in_area(source, longitude, latitude)):
        warn(
            f"{cloud.source}: its points lie outside the area of its CRS, {source.name}, so they "
            f"are taken as level and true to scale. If the CRS is wrong, pass {option('crs')}"
        )
        return None
    zone = int((longitude + 180) // 6) % 60 + 1
    return zone if latitude >= 0 else -zone


def _is_in_area(source: Any, longitude: float, latitude: float) -> bool:
    """Files in local coordinates often carry a CRS all the same, which must not rescale them."""
    import pyproj

    if not math.isfinite(longitude + latitude):
        return False
    area = source.area_of_use
    if area is None and (code := source.to_epsg()):  # WKT 1 states no area.
        area = pyproj.CRS.from_epsg(code).area_of_use
    if area is None:
        return True
    margin, width = _DEGREES_BEYOND_AREA, (area.east - area.west) % 360 or 360
    fits_across = (longitude - area.west + margin) % 360 <= width + 2 * margin
    return bool(fits_across and area.south - margin <= latitude <= area.north + margin)


def _system(cloud: PointCloud) -> Any:
    """pyproj's CRS. After a transform the points are in the user's frame, and it does not apply."""
    crs = cloud.details.crs
    if crs is None or cloud.details.adjustments.transform is not None:
        return None
    return crs.settled.system


def _horizontal(system: Any) -> Any:
    while system.is_bound or system.is_compound:
        system = system.source_crs if system.is_bound else system.sub_crs_list[0]
    return system


def _ellipsoid(source: Any) -> str:
    return f"+a={source.ellipsoid.semi_major_metre} +b={source.ellipsoid.semi_minor_metre}"


def _anchor(cloud: PointCloud) -> Array | None:
    """A typical point, in the file's coordinates."""
    if (centre := cloud.details.adjustments.recenter) is not None:
        return np.array(centre)
    is_placed = (cloud["x"] != 0) | (cloud["y"] != 0)  # Exporters write zeros for a missing point.
    rows = np.flatnonzero(cloud.finite & is_placed)[:_ANCHOR_POINTS]
    head = np.sort([cloud[axis][rows] for axis in AXIS_NAMES]).astype(np.float64)
    return head[:, len(rows) // 2] if len(rows) else None
