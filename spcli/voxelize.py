"""From a cloud to a sparse tensor, accounting for every point."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np

from spcli.backends.protocol import Device, RawVoxels
from spcli.cloud import COLORS, PointCloud
from spcli.errors import DeviceError, SpcliError, located, warn
from spcli.expression import Expression
from spcli.model.grid import Grid
from spcli.model.schema import Feature
from spcli.tensor import AXIS_NAMES, Array, SparseTensor, read_only

# A range that looks only forwards drops half of a sweep by design.
_FEW_KEPT = 0.4
_NEARLY_ALL_ISOLATED = 0.9
_FEWEST_VOXELS_TO_JUDGE = 50
_FEATURE_SAMPLES = 2000


@dataclass(frozen=True)
class PointCounts:
    """Where the points went. Each is counted once, under the first cause that applies."""

    kept: int
    non_finite: int
    cropped: int
    out_of_range: int
    over_voxel_cap: int
    over_point_cap: int


FATES = {
    "kept": "kept",
    "non_finite": "non-finite",
    "cropped": "cropped or stray",
    "out_of_range": "out of range",
    "over_voxel_cap": "over the voxel cap",
    "over_point_cap": "over the point cap",
}


@dataclass(frozen=True)
class Voxels:
    """Voxel (i, j, k) has its low corner at origin + (i, j, k) * size."""

    tensor: SparseTensor
    point_voxel: Array  # Each point's row in `tensor`, or -1 where it was dropped.
    counts: PointCounts
    origin: tuple[float, ...]
    size: tuple[float, ...]


def voxelize(cloud: PointCloud, grid: Grid, device: Device) -> Voxels:
    with located(cloud.source):
        cloud = _in_metres(cloud)
        position = [_as_float(cloud[axis]) for axis in AXIS_NAMES[: grid.axes]]
        features = [
            _feature_column(cloud, grid, feature, expression)
            for feature, expression in zip(grid.features, grid.expressions, strict=True)
        ]
        try:
            raw = device.voxelize(position, features, cloud._selected, grid)
        except DeviceError:
            raise
        except SpcliError as error:
            hint = "Use --recenter for a distant cloud, --crop for stray points, or larger voxels."
            raise SpcliError(f"at this voxel size {error.message}", hint) from None
        half = 0.5 if grid.settings.rounding == "nearest" else 0.0
        origin = tuple(
            low + (shift - half) * size
            for low, shift, size in zip(grid.low, raw.shift, grid.size, strict=True)
        )
        tensor = SparseTensor._trusted(raw.coords, raw.features, grid.shape)
        counts = PointCounts(**raw.counts)
        voxels = Voxels(tensor, read_only(raw.point_voxel), counts, origin, grid.size)
        _check_resolution(cloud, grid, voxels)
    for doubt in _doubts(cloud, grid, raw, voxels):
        warn(f"{cloud.source}: {doubt}")
    return voxels


def _in_metres(cloud: PointCloud) -> PointCloud:
    if (units := cloud.units) is None or units.metres == (1, 1, 1):
        return cloud
    if units.metres is None:
        raise SpcliError(
            f"its coordinates are in degrees ({units.crs or 'by its CRS'}), not lengths",
            "Reproject it first, for example to its UTM zone: pdal translate in.laz out.laz "
            "reprojection --filters.reprojection.out_srs=EPSG:326NN\n"
            "If the CRS is wrong, pass --units.",
        )
    per_axis = zip(AXIS_NAMES, units.metres, strict=True)
    return cloud._with_fields(
        {**cloud.fields, **{a: cloud[a] * np.float64(m) for a, m in per_axis}}
    )


def _as_float(column: Array) -> Array:
    if column.dtype in (np.float32, np.float64):
        return column
    return column.astype(np.float32 if column.itemsize <= 2 else np.float64)


def rescaled_colors(cloud: PointCloud, grid: Grid) -> set[str]:
    """The fields in use that are the file's own colours, and so come in the config's scale."""
    used = {cloud._key(name) for expression in grid.expressions for name in expression.names}
    own = set(COLORS) - set(cloud._adjustments.fields) if cloud.color_scale else set()
    return {name for name in own if name in used}


def _feature_column(
    cloud: PointCloud, grid: Grid, feature: Feature, expression: Expression
) -> Array:
    colors = rescaled_colors(cloud, grid) if cloud.color_scale != grid.settings.color_scale else ()

    def lookup(name: str) -> Array:
        values: Array = cloud[name].astype(np.float64)
        if cloud.color_scale and cloud._key(name) in colors:
            return values * grid.settings.color_scale / cloud.color_scale
        return values

    untouched = expression.is_name and (feature.scale, feature.shift) == (1, 0)
    if untouched and cloud._key(expression.names[0]) not in colors:
        return _as_float(cloud[expression.names[0]])
    with np.errstate(all="ignore"):
        values = np.asarray(expression.evaluate(lookup), np.float64) * feature.scale + feature.shift
    return np.broadcast_to(values, len(cloud))


def _check_resolution(cloud: PointCloud, grid: Grid, voxels: Voxels) -> None:
    """Far from the origin, floats may lie further apart than voxels do."""
    coords = voxels.tensor.coords
    for axis, name in enumerate(AXIS_NAMES[: grid.axes] if len(coords) else ""):
        size, stored = grid.size[axis], cloud[name].dtype
        ends = np.array([coords[:, 1 + axis].min(), coords[:, 1 + axis].max() + 1.0])
        farthest = float(np.abs(voxels.origin[axis] + ends * size).max())
        if grid.settings.arithmetic == "float32" and (gap := _gap(farthest, 23)) > size:
            raise SpcliError(
                f"{name} reaches {farthest:,.0f}, where float32 values are {gap:g} apart: "
                f"coarser than a voxel of {size:g}",
                "Pass --recenter, or --set voxelize.arithmetic=float64.",
            )
        if stored.kind == "f" and (gap := _gap(farthest, np.finfo(stored).nmant)) > size:
            warn(
                f"{cloud.source}: {name} is stored as {stored} and reaches {farthest:,.0f}, where "
                f"its values are {gap:g} apart: coarser than a voxel of {size:g}"
            )


def _gap(magnitude: float, fraction_bits: int) -> float:
    return float(2.0 ** (np.frexp(magnitude)[1] - 1 - fraction_bits))


def _doubts(cloud: PointCloud, grid: Grid, raw: RawVoxels, voxels: Voxels) -> Iterator[str]:
    counts = voxels.counts
    if len(cloud) == 0:
        yield "the cloud has no points, so every tensor is empty"
    # What the user cropped away is no surprise, unless it is everything.
    elif counts.kept == 0 or counts.kept < _FEW_KEPT * (len(cloud) - counts.cropped):
        yield _dropped_points(cloud, grid, counts)
    if len(raw.coords) >= _FEWEST_VOXELS_TO_JUDGE and raw.isolated_share >= _NEARLY_ALL_ISOLATED:
        yield (
            f"about {raw.isolated_share:.0%} of the voxels are isolated, with no neighbour. Are "
            "the units wrong? Scale them with --transform; `spcli info` suggests a voxel size."
        )
    sample = raw.features[:: 1 + len(raw.features) // _FEATURE_SAMPLES]
    for feature, values in zip(grid.features, sample.T if len(sample) else (), strict=False):
        if feature.expect is None:
            continue
        low, high = feature.expect
        if ((values < 2 * low - high) | (values > 2 * high - low)).mean() > 0.01:
            name = next(iter(Expression(feature.field).names), "NAME")
            mend = "--recenter" if name in tuple(AXIS_NAMES) else f"--field '{name}={name}/255'"
            yield (
                f"the feature '{feature.field}' runs from about {values.min():.4g} to "
                f"{values.max():.4g}, far outside the range {low:g} to {high:g} that the config "
                f"expects. Bring it there, for example with {mend}"
            )


def _dropped_points(cloud: PointCloud, grid: Grid, counts: PointCounts) -> str:
    dropped = {fate: count for fate, count in asdict(counts).items() if fate != "kept" and count}
    causes = ", ".join(f"{count:,} {FATES[fate]}" for fate, count in dropped.items())
    amount = "most" if counts.kept else "all"
    text = (
        f"{amount} points were dropped, {len(cloud) - counts.kept:,} of {len(cloud):,}: {causes}."
    )
    if not counts.out_of_range and not counts.cropped:
        return text
    xyz = cloud.xyz
    xyz = xyz[np.isfinite(xyz).all(axis=1)]
    extent = ", ".join(f"{value:.6g}" for value in (*xyz.min(axis=0), *xyz.max(axis=0)))
    text += f" The cloud spans [{extent}]"
    if counts.out_of_range and grid.settings.range:
        text += f" and the range is [{', '.join(f'{end:g}' for end in grid.settings.range)}]"
    return f"{text}. --recenter or --transform moves it."
