"""Bringing a cloud into a model's frame, and giving it the fields that the model needs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from spcli.data import affine
from spcli.data.cloud import (
    COLORS,
    NORMALS,
    Adjustments,
    PointCloud,
    canonical_name,
    infer_color_scale,
    normal_names,
)
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located, warn
from spcli.inputs import surfaces
from spcli.inputs.expression import Expression


def adjust_cloud(
    cloud: PointCloud,
    *,
    fields: Mapping[str, str] | None = None,
    transform: ArrayLike | None = None,
    recenter: bool | Sequence[float] = False,
    crop: ArrayLike | None = None,
    remove_outliers: bool = False,
    normals: bool = False,
) -> PointCloud:
    """Return the cloud with these steps applied in this order, in float64 and in its units.

    Args:
        cloud: A cloud that is not adjusted yet.
        fields: Fields to supply or replace, each an expression of the cloud's fields.
        transform: A 4x4 matrix that multiplies column vectors.
        recenter: True moves the median point to the origin. Three numbers move that point there.
        crop: (xmin, ymin, zmin, xmax, ymax, zmax), or the same without z. Points outside it stay
            in the cloud, and are not voxelized.
        remove_outliers: Leave stray points out likewise. It needs Open3D.
        normals: Estimate `nx`, `ny` and `nz`. It needs Open3D.
    """
    recentres = np.ndim(recenter) > 0 or bool(recenter)
    if not (fields or recentres or remove_outliers or normals) and transform is crop is None:
        return cloud
    if cloud.details.adjustments != Adjustments():
        raise SpcliError(f"{cloud.source}: the cloud is adjusted already; do it all in one call")
    matrix = None if transform is None else checked_transform(transform)
    box = None if crop is None else checked_box(crop)
    columns = cloud.fields
    supplied = {}
    for name, text in (fields or {}).items():
        key = cloud.field_name(name) or canonical_name(name)
        with located(cloud.source):
            columns |= {key: _supply(cloud, Expression(str(text)))}
        supplied[key] = str(text)
    if matrix is not None:
        columns |= transformed_columns(columns, matrix)
    centre = None
    if recentres:
        centre = _checked_centre(recenter) if np.ndim(recenter) else _median_point(columns)
        for axis, middle in zip(AXIS_NAMES, centre, strict=True):
            columns |= {axis: columns[axis].astype(np.float64) - middle}

    selected, outliers = None if box is None else inside_box(columns, box), None
    if remove_outliers or normals:
        xyz = np.stack([columns[axis] for axis in AXIS_NAMES], axis=1, dtype=np.float64)
        usable = _finite(columns) if selected is None else _finite(columns) & selected
        if remove_outliers:
            stray = np.flatnonzero(usable)[~surfaces.inliers(xyz[usable])]
            selected = np.ones(len(xyz), bool) if selected is None else selected
            selected[stray], usable[stray], outliers = False, False, len(stray)
        if normals:
            found = np.zeros(xyz.shape, np.float32)
            found[usable] = surfaces.normals(xyz[usable])
            columns |= dict(zip(NORMALS, found.T, strict=True))

    adjusted = cloud.with_fields(columns)
    adjusted.details.selected = selected
    if cloud.details.viewpoint is not None:
        adjusted.details.viewpoint = _moved_pose(cloud.details.viewpoint, matrix, centre)
    adjusted.details.adjustments = Adjustments(
        supplied,
        None if matrix is None else matrix.tolist(),
        centre,
        None if box is None else box.tolist(),
        outliers,
        normals,
    )
    return adjusted


def selected_parts(parts: Iterable[PointCloud]) -> Iterator[PointCloud]:
    """Adjusted parts without the points that were dropped, as they are to be shown or written."""
    kept, corners = 0, []
    for part in parts:
        details = part.details
        selected = part if details.selected is None else part.take(details.selected)
        kept += len(selected)
        if details.adjustments.crop and not kept and (finite := part.finite).any():
            xyz = part.xyz[finite]
            corners += [xyz.min(axis=0), xyz.max(axis=0)]
        if details.adjustments.fields.keys() & set(COLORS):
            selected = selected.with_fields(selected.fields)
            selected.color_scale, inferred = infer_color_scale(selected.fields)
            selected.details.color_scale_inferred = inferred
        yield selected
    if corners and not kept:
        bounds = ",".join(f"{end:.10g}" for end in (*np.min(corners, 0), *np.max(corners, 0)))
        warn(f"{part.source}: the crop holds none of its points. The cloud spans {bounds}")


def _moved_pose(
    pose: tuple[float, ...], matrix: Array | None, centre: list[float] | None
) -> tuple[float, ...]:
    """Move a sensor's pose: a position, and then a quaternion with w first."""
    position, (w, x, y, z) = np.array(pose[:3]), pose[3:]
    if matrix is not None:
        position = matrix[:3, :3] @ position + matrix[:3, 3]
        a, b, c, d = _nearest_quaternion(matrix[:3, :3])
        w, x, y, z = (
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        )
    # Rounding hides the last bits, which differ between linear algebra libraries.
    return tuple(
        round(float(value), 9) + 0.0 for value in (*(position - (centre or 0)), w, x, y, z)
    )


def _nearest_quaternion(m: Array) -> Array:
    """Bar-Itzhack's method, which ignores any scaling."""
    twist = np.array([m[2, 1] - m[1, 2], m[0, 2] - m[2, 0], m[1, 0] - m[0, 1]])
    form = np.block([[m.trace(), twist], [twist[:, None], m + m.T - m.trace() * np.eye(3)]])
    quaternion: Array = np.linalg.eigh(form)[1][:, -1]
    return -quaternion if quaternion[np.abs(quaternion).argmax()] < 0 else quaternion


def _floats(values: ArrayLike, name: str) -> Array:
    try:
        return np.array(values, np.float64)
    except (ValueError, TypeError):
        raise SpcliError(f"the {name} is not a list of numbers") from None


def _checked_centre(point: ArrayLike) -> list[float]:
    numbers = _floats(point, "centre")
    if numbers.shape != (3,) or not np.isfinite(numbers).all():
        raise SpcliError(f"the centre {numbers.tolist()} is not three finite numbers")
    return [float(number) for number in numbers]


def checked_transform(transform: ArrayLike) -> Array:
    numbers = _floats(transform, "transform")
    if numbers.shape not in ((4, 4), (3, 4), (16,), (12,)) or not np.isfinite(numbers).all():
        raise SpcliError(
            f"the transform has {numbers.size} numbers",
            "Give a 4x4 matrix of finite numbers, row by row. The last row may be left out.",
        )
    matrix = np.eye(4)
    matrix[: numbers.size // 4] = numbers.reshape(-1, 4)
    if np.abs(matrix[3] - [0, 0, 0, 1]).max() > 1e-9:
        raise SpcliError(
            f"the transform's last row is {matrix[3].tolist()}, not 0, 0, 0, 1",
            "The translation goes in the last column. Is the matrix transposed?",
        )
    return matrix


def checked_box(numbers: ArrayLike, name: str = "crop") -> Array:
    box = _floats(numbers, name)
    if box.shape not in ((4,), (6,)) or not np.less(*box.reshape(2, -1)).all():
        raise SpcliError(
            f"the {name} {box.tolist()} is not a box",
            "Give xmin,ymin,xmax,ymax or xmin,ymin,zmin,xmax,ymax,zmax, with each minimum below "
            "its maximum.",
        )
    return box


def _supply(cloud: PointCloud, expression: Expression) -> Array:
    if expression.is_name:
        return cloud[expression.names[0]]
    values = expression.evaluate(lambda name: cloud[name].astype(np.float64))
    return np.broadcast_to(np.asarray(values, np.float64), len(cloud))


def transformed_columns(columns: Mapping[str, Array], matrix: Array) -> dict[str, Array]:
    """The coordinates, and any normals, after a 4x4 transform."""
    turned = affine.turned_columns(matrix, [columns[axis] for axis in AXIS_NAMES])
    moved = {axis: turned[i] + matrix[i, 3] for i, axis in enumerate(AXIS_NAMES)}
    return moved | turned_normals(columns, matrix[:3, :3])


def turned_normals(columns: Mapping[str, Array], linear: Array) -> dict[str, Array]:
    """The matrix's cofactors keep normals perpendicular to their surface under any scaling."""
    cofactors = affine.cofactors(linear) * np.sign(affine.determinant(linear))

    def turn(vectors: Iterable[Array]) -> Array:
        result = affine.turned_columns(cofactors, vectors)
        length = affine.lengths(result.T)
        return np.asarray(result / np.where(length == 0, 1, length))

    turned: dict[str, Array] = {}
    for names in normal_names(columns):
        if all(columns[name].ndim == 1 for name in names):
            turned |= dict(zip(names, turn(columns[name] for name in names), strict=True))
    for name in columns:
        if name.lower() in ("normal", "normals") and columns[name].shape[1:] == (3,):
            turned[name] = turn(columns[name].T).T
    return turned


def _finite(columns: Mapping[str, Array]) -> Array:
    return np.asarray(np.logical_and.reduce([np.isfinite(columns[axis]) for axis in AXIS_NAMES]))


def _median_point(columns: Mapping[str, Array]) -> list[float]:
    if not (finite := _finite(columns)).any():
        return [0.0, 0.0, 0.0]
    return [float(np.median(columns[axis][finite].astype(np.float64))) + 0.0 for axis in AXIS_NAMES]


def inside_box(columns: Mapping[str, Array], box: Array) -> Array:
    inside = np.ones(len(columns["x"]), bool)
    for axis, low, high in zip(AXIS_NAMES, *box.reshape(2, -1), strict=False):
        position = columns[axis].astype(np.float64)
        inside &= (position >= low) & (position < high)
    return inside
