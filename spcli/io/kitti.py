"""KITTI's calibration files, and where they lie beside a scan."""

import re
import struct
from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located
from spcli.io.files import read_head, read_small_text
from spcli.io.matrix import parse_numbers

_MAX_BYTES = 1 << 16
_USUAL_IMAGE_SIZE = (1242, 375)
# Each benchmark has its own names: odometry, objects and tracking.
_LIDAR_KEYS = ("Tr", "Tr_velo_to_cam", "Tr_velo_cam")
_RECTIFYING_KEYS = ("R0_rect", "R_rect")


def lidar_to_camera(path: Path) -> Array | None:
    """The lidar's pose in the rectified camera frame, or None if the file does not state it."""
    rectifying, lidar = _matrix(path, _RECTIFYING_KEYS, 3), _matrix(path, _LIDAR_KEYS, 4)
    return lidar if lidar is None or rectifying is None else affine.compose(rectifying, lidar)


def in_camera_view(scan: Path, xyz: Array) -> Array | None:
    """Which points fall in the left colour camera's image, or None without a calibration.

    For `velodyne/NAME.bin` this reads `calib/NAME.txt` or `calib.txt`, and `image_2/NAME.png`.
    """
    root = scan.absolute().parent.parent
    for path in filter(Path.is_file, [root / "calib" / f"{scan.stem}.txt", root / "calib.txt"]):
        from_lidar, projection = lidar_to_camera(path), _matrix(path, ("P2",), 4)
        if from_lidar is not None and projection is not None:
            image = root / "image_2" / f"{scan.stem}.png"
            size = _png_size(image) if image.is_file() else _USUAL_IMAGE_SIZE
            rectified = affine.moved(from_lidar, xyz)
            depth = rectified[:, 2:]
            with np.errstate(all="ignore"):
                pixels = affine.moved(projection, rectified)[:, :2] / depth
            return np.asarray(((depth >= 0) & (pixels >= 0) & (pixels < size)).all(axis=1))
    return None


def _matrix(path: Path, keys: tuple[str, ...], columns: int) -> Array | None:
    """The three rows on the line of one of the keys, as a 4x4 matrix."""
    with located(path):
        line = re.search(rf"(?m)^({'|'.join(keys)})[: ](.*)", read_small_text(path, _MAX_BYTES))
        if line is None:
            return None
        numbers = parse_numbers(line[2])
        if len(numbers) != 3 * columns or not np.isfinite(numbers).all():
            raise SpcliError(f"the line {line[1]} does not hold {3 * columns} finite numbers")
    matrix = np.eye(4)
    matrix[:3, :columns] = np.reshape(numbers, (3, columns))
    return matrix


def _png_size(path: Path) -> tuple[int, int]:
    with located(path):
        if len(head := read_head(path, 24)) < 24 or not head.startswith(b"\x89PNG"):
            raise SpcliError("this is not a PNG image")
    width, height = struct.unpack(">II", head[16:])
    return width, height
