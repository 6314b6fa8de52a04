"""KITTI's calibration files, and the camera that they describe."""

import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.boxes import Boxes
from spcli.data.elementary import atan2
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located
from spcli.io.files import read_head, read_small_text
from spcli.io.matrix import parse_numbers

# From the camera's axes to ahead, left and up.
UPRIGHT = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], np.float64)

_MAX_BYTES = 1 << 16
_NEAREST = 1e-3  # In metres. A corner behind the camera is projected from this depth.
_MOST_TILT = 0.985  # The cosine of about ten degrees.
# In radians. OpenPCDet takes KITTI's lidar and camera to face the same way, and so its models do.
_NEGLECTED_YAW = 0.05
_USUAL_IMAGE_SIZE = (1242, 375)
# Each benchmark has its own names: odometry, objects and tracking.
_LIDAR_KEYS = ("Tr", "Tr_velo_to_cam", "Tr_velo_cam")
_RECTIFYING_KEYS = ("R0_rect", "R_rect")


def lidar_to_camera(path: Path) -> Array | None:
    """The lidar's pose in the rectified camera frame, or None if the file does not state it."""
    rectifying, lidar = _matrix(path, _RECTIFYING_KEYS, 3), _matrix(path, _LIDAR_KEYS, 4)
    return lidar if lidar is None or rectifying is None else affine.compose(rectifying, lidar)


@dataclass(frozen=True)
class Camera:
    """The left colour camera of one frame.

    Labels are in its frame, whose x points right, y down and z ahead. As `Boxes` they have
    those axes renamed, so that x points ahead, y left and z up.
    """

    from_lidar: Array
    projection: Array
    image_size: tuple[int, int]

    def sees(self, xyz: Array) -> Array:
        """Which of the lidar's points fall in the image."""
        rectified = affine.moved(self.from_lidar, xyz)
        depth = rectified[:, 2:]
        with np.errstate(all="ignore"):
            pixels = affine.moved(self.projection, rectified)[:, :2] / depth
        return np.asarray(((depth >= 0) & (pixels >= 0) & (pixels < self.image_size)).all(axis=1))

    def boxes_from_lidar(self, boxes: Boxes) -> Boxes:
        return _placed(boxes, affine.compose(UPRIGHT, self.from_lidar), self._yaw())

    def boxes_to_lidar(self, boxes: Boxes) -> Boxes:
        turn = -self._yaw()
        return _placed(boxes, affine.invert(affine.compose(UPRIGHT, self.from_lidar)), turn)

    def _yaw(self) -> float:
        """The heading of the lidar's x axis, as the camera sees it."""
        ahead, left, up = affine.compose(UPRIGHT, self.from_lidar)[:3, :3]
        if up[2] < _MOST_TILT or affine.determinant(self.from_lidar) <= 0:
            raise SpcliError(
                "the calibration mirrors the lidar or tilts it by over ten degrees against the "
                "camera, and boxes have no roll or pitch"
            )
        yaw = float(atan2(left[:1], ahead[:1])[0])
        return 0 if abs(yaw) < _NEGLECTED_YAW else yaw

    def rectangles(self, boxes: Boxes) -> Array:
        """Left, top, right and bottom in pixels, of boxes in the camera's frame.

        They are clipped to the image, and are all zeros for a box outside it.
        """
        corners = affine.turned(UPRIGHT.T, boxes.corners().reshape(-1, 3))
        projected = affine.moved(self.projection, corners).reshape(-1, 8, 3)
        pixels = projected[..., :2] / np.maximum(projected[..., 2:], _NEAREST)
        pixels = pixels.clip(0, np.subtract(self.image_size, 1))
        low, high = pixels.min(axis=1), pixels.max(axis=1)
        is_seen = (high > low).all(axis=1) & (projected[..., 2] > _NEAREST).any(axis=1)
        return np.where(is_seen[:, None], np.hstack([low, high]), 0)


def _placed(boxes: Boxes, matrix: Array, turn: float) -> Boxes:
    """The middle of each box's bottom is moved, and the box stands upright on it."""
    lift = boxes.sizes * [0, 0, 0.5]
    centers = affine.moved(matrix, boxes.centers - lift) + lift
    return replace(boxes, centers=centers, headings=boxes.headings + turn, velocities=None)


def camera_files(file: Path) -> list[Path]:
    """For `FOLDER/NAME.EXT`, those of `calib/NAME.txt` and `calib.txt`, and `image_2/NAME.png`."""
    root = Path(os.path.abspath(file)).parent.parent  # noqa: PTH100 (Links must not be followed.)
    found = list(filter(os.path.isfile, [root / "calib" / f"{file.stem}.txt", root / "calib.txt"]))
    image = root / "image_2" / f"{file.stem}.png"
    return [*found, image] if found and image.is_file() else found


def find_camera(file: Path) -> Camera | None:
    """The camera of a scan or of its labels, or None without a calibration."""
    files = camera_files(file)
    for path in (path for path in files if path.suffix == ".txt"):
        from_lidar, projection = lidar_to_camera(path), _matrix(path, ("P2",), 4)
        if from_lidar is not None and projection is not None:
            size = _png_size(files[-1]) if files[-1].suffix == ".png" else _USUAL_IMAGE_SIZE
            return Camera(from_lidar, projection, size)
    return None


def camera_for_labels(*files: Path) -> Camera:
    """The camera of the first of the files that has one."""
    if camera := next(filter(None, map(find_camera, files)), None):
        return camera
    raise SpcliError(
        f"KITTI's labels are in the camera's frame, and {files[0]} has no calibration",
        f"Put calib/{files[0].stem}.txt beside its folder, with P2, R0_rect and Tr_velo_to_cam.",
    )


def in_camera_view(scan: Path, xyz: Array) -> Array | None:
    """Which points fall in the left colour camera's image, or None without a calibration."""
    return None if (camera := find_camera(scan)) is None else camera.sees(xyz)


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
