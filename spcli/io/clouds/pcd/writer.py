"""Writing PCD in the types that PCL's point types have, since PCL ignores a field of another."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import option, warn
from spcli.io.clouds import stamps
from spcli.io.clouds.columns import (
    Losses,
    as_records,
    columns_of,
    converted,
    flattened,
    keep_exact,
    rounding_error,
    use_byte_colors,
    with_single_words,
)
from spcli.io.clouds.contents import Columns
from spcli.io.clouds.pcd.reader import NO_VIEWPOINT

_NORMALS = {"nx": "normal_x", "ny": "normal_y", "nz": "normal_z"}
_FLOAT_FIELDS = ("intensity", "curvature", *_NORMALS.values())
_FINEST_DECIMALS = 9


def write(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    losses = Losses()
    columns = with_single_words(columns_of(cloud), _NORMALS, losses)
    # Open3D reads binary float64 as zeros, so coordinates that need float64 are written as text.
    as_text = not _use_float32_coordinates(columns, cloud, path)
    for name in _FLOAT_FIELDS:
        if name in columns and columns[name].ndim == 1:
            keep_exact(columns, name, converted(columns[name], "f4"))
    if "label" in columns and not rounding_error(
        columns["label"], converted(columns["label"], "u4")
    ):
        keep_exact(columns, "label", converted(columns["label"], "u4"))
    if cloud.color_scale and not {"rgb", "rgba"} & columns.keys():
        use_byte_colors(columns, COLORS, cloud)
        _pack_colors(columns, as_text)
    width, height = cloud.details.organized or (len(cloud), 1)
    lines = {
        "VERSION": ["0.7"],
        "FIELDS": columns,
        "SIZE": [values.itemsize for values in columns.values()],
        "TYPE": [values.dtype.kind.upper() for values in columns.values()],
        "COUNT": [values.shape[1] if values.ndim == 2 else 1 for values in columns.values()],
        "WIDTH": [width],
        "HEIGHT": [height],
        "VIEWPOINT": [str(n).removesuffix(".0") for n in cloud.details.viewpoint or NO_VIEWPOINT],
        "POINTS": [len(cloud)],
        "DATA": ["ascii" if as_text else "binary"],
    }
    header = "".join(f"{key} {' '.join(map(str, words))}\n" for key, words in lines.items())
    comment = f"# .PCD v0.7 {stamps.stamp_line(cloud.details)}".rstrip()
    file.write(f"{comment}\n{header}".encode())
    if as_text:
        from spcli.io.clouds.text.writer import write_rows

        write_rows(file, flattened(columns), " ")
    else:
        file.write(as_records(columns))
    return losses


def _use_float32_coordinates(columns: Columns, cloud: PointCloud, path: Path) -> bool:
    """They stay as they are, with a warning, where only their distance from the origin needs it."""
    single = {axis: converted(columns[axis], "f4") for axis in AXIS_NAMES}
    errors = np.array([rounding_error(columns[axis], single[axis]) for axis in AXIS_NAMES])
    if not errors.any():
        columns |= single
        return True
    las, xyz = cloud.details.las, cloud.xyz[cloud.finite]
    steps = np.abs(las.header.scales) if las else _decimal_step(xyz)
    holds_precision = (errors < steps / 2).all()
    is_far = len(xyz) > 0 and np.abs(xyz).max() > 4 * np.ptp(xyz, axis=0).max()
    if is_far and not holds_precision:
        warn(
            f"{path}: float32 would move points by up to {errors.max():.3g}, so the coordinates "
            "are float64, which PCL's point types cannot load. For PCL, convert the cloud with "
            f"{option('recenter', True)}"
        )
        columns |= {axis: converted(columns[axis], "f8") for axis in AXIS_NAMES}
        return False
    if las and holds_precision:
        columns |= single
        return True
    if not holds_precision:
        warn(
            f"{path}: other programs will read float32 coordinates, which are off by up to "
            f"{errors.max():.3g}. A .ply or .laz gives them every digit"
        )
    for axis in AXIS_NAMES:
        keep_exact(columns, axis, single[axis])
    return True


def _decimal_step(xyz: Array) -> Array:
    """The coarsest power of ten that all coordinates are multiples of, or 0."""
    sample = xyz[:: 1 + len(xyz) // 1000]
    for decimals in range(_FINEST_DECIMALS + 1):
        if np.abs(np.round(sample, decimals) - sample).max(initial=0) < 1e-3 * 10.0**-decimals:
            return np.full(3, 10.0**-decimals)
    return np.zeros(3)


def _pack_colors(columns: Columns, as_text: bool) -> None:
    red, green, blue = (columns.pop(name).astype(np.uint32) for name in COLORS)
    packed = red << 16 | green << 8 | blue
    alpha = columns.get("alpha")
    if alpha is not None and alpha.dtype == np.uint8 and alpha.ndim == 1:
        columns["rgba"] = columns.pop("alpha").astype(np.uint32) << 24 | packed
    else:
        columns["rgb"] = packed if as_text else packed.view("f4")
