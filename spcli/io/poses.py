"""Poses in KITTI's form and in TUM's, and KITTI's files of times."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from spcli.data import affine
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located
from spcli.io.files import read_small_text
from spcli.io.matrix import parse_numbers

MAX_BYTES = 1 << 28
SECOND = 10**9

_TUM_NUMBERS = 8
_SLACK = 0.01  # Files round their rotations, some to three digits.
_LATEST = 1e11  # In seconds, the year 5138. Milliseconds since 1970 are past it.


@dataclass(frozen=True)
class Poses:
    matrices: list[Array]  # From the vehicle's frame to the world's.
    stamps: list[int] | None  # In nanoseconds.


def read_poses(path: Path) -> Poses:
    matrices, stamps, first = [], [], None
    with located(path):
        for number, values in _rows(path):
            with located(f"line {number}"):
                first = first or len(values)
                if len(values) not in (_TUM_NUMBERS, 12, 16) or len(values) != first:
                    raise SpcliError(
                        f"it has {len(values)} numbers"
                        + ("" if len(values) == first else f", and the first pose has {first}"),
                        "A pose is 12 numbers, row by row (KITTI's form), or "
                        "time x y z qx qy qz qw (TUM's).",
                    )
                if first == _TUM_NUMBERS:
                    stamps.append(_nanoseconds(values.pop(0)))
                matrices.append(rigid_pose(np.array(values)))
    return Poses(matrices, stamps or None)


def read_times(path: Path) -> list[int]:
    """One time in seconds on each line."""
    stamps = []
    with located(path):
        for number, values in _rows(path):
            with located(f"line {number}"):
                if len(values) != 1:
                    raise SpcliError(f"it has {len(values)} numbers, not one time in seconds")
                stamps.append(_nanoseconds(values[0]))
    return stamps


def _rows(path: Path) -> Iterator[tuple[int, list[float]]]:
    for number, line in enumerate(read_small_text(path, MAX_BYTES).splitlines(), 1):
        with located(f"line {number}"):
            values = parse_numbers(line)
        if values:
            yield number, values


def _nanoseconds(seconds: float) -> int:
    if not abs(seconds) < _LATEST:
        raise SpcliError(f"{seconds:g} is not a time in seconds", "Convert the times to seconds.")
    return round(Decimal(repr(seconds)) * SECOND)  # The digits as written, without binary noise.


def rigid_pose(numbers: Array) -> Array:
    """A 4x4 matrix from 12 or 16 numbers, or from x y z qx qy qz qw."""
    numbers = np.asarray(numbers, np.float64).ravel()
    if len(numbers) not in (7, 12, 16) or not np.isfinite(numbers).all():
        raise SpcliError(
            "a pose is 12 or 16 finite numbers, row by row, or the 7 of x y z qx qy qz qw"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        if len(numbers) == 7:
            if abs((length := affine.lengths(numbers[3:])) - 1) > _SLACK:
                raise SpcliError(f"the quaternion qx qy qz qw has length {length:.4g}, not 1")
            return affine.from_quaternion(numbers[:3], numbers[3:])
        matrix = np.eye(4)
        matrix[: len(numbers) // 4] = numbers.reshape(-1, 4)
        rotation = matrix[:3, :3]
        is_rigid = np.abs(rotation.T @ rotation - np.eye(3)).max() <= _SLACK
        if not (is_rigid and affine.determinant(matrix) > 0 and (matrix[3] == [0, 0, 0, 1]).all()):
            raise SpcliError(
                "the matrix is not a rotation and a translation",
                "Give it row by row, with the translation in the last column.",
            )
    return matrix
