"""Files of poses and of times, and interpolating between poses."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from spcli.data import affine
from spcli.data.elementary import atan2, sin_cos
from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing, located, option
from spcli.io.files import read_small_text
from spcli.io.kitti import lidar_to_camera
from spcli.io.matrix import parse_numbers, read_matrix

MAX_BYTES = 1 << 28
SECOND = 10**9  # Stamps are in nanoseconds.
MAX_FRAME = 10**8  # A larger whole number is a time.

_SLACK = 0.01  # Files round their rotations, some to three digits.
_LATEST = 10**11 * SECOND  # The year 5138. Milliseconds since 1970, read as seconds, are past it.
_MOST_EXTRAPOLATED = SECOND // 4  # A recording starts and ends its topics at different times.
_SPIKE_METRES, _SPIKE_SPEED = 0.5, 50  # No vehicle goes so far and back at so many m/s.
_POSES_PER_STAMP = 1.5  # With more, the stamps no longer identify the poses.

_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_MATRIX_SIZES = (12, 16)
_TIME_UNITS = {"s": SECOND, "sec": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_LENGTH_UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_UNIT = re.compile(r"(.+?)(?:\[(.*)\]|\((.*)\)|_(s|sec|[mun]s|[cm]?m))?")
_QUATERNION = "(q|quat|quaternion|o|ori|orientation|r|rot|rotation)"
# How headers name the columns. The first pattern that fits a lowercase name counts.
_COLUMN_NAMES = {
    "nanoseconds": r"(.*\.)?(nsecs?|nanosec)",
    "time": r"ts?|secs?|seconds|(.*[._])?(time|(time_?)?stamp)(\.secs?)?",
    "frame": r"(frame|scan)(_?(id|index|idx|number))?",
    "index": r"index|idx|id",
    **{
        f"q{a}": rf"(.*\.)?{_QUATERNION}([._](\w+_)?)?[{a}{unit}]|{a}[._]?{_QUATERNION}"
        for a, unit in zip("xyzw", "ijkr", strict=True)
    },
    **{a: rf"(.*\.)?((t|p|pos|position|trans|translation)([._](\w+_)?)?)?{a}" for a in "xyz"},
}
_ROTATION_WORDS = re.compile(
    r"\b(q_?[w0]|q?wxyz|w\W+x|z\W+w)\b(?![./]\w)|(quat|ori)\w*[._]?w\b|_w *\["  # A quaternion's w.
    r"|\b(w|scalar|real)\W(part )?first\b"
    r"|\byaw\W+(pitch|roll)\b|\b(pitch|roll)\W+yaw\b"
)
_W_LAST = re.compile(r"x\W*q?y\W*q?z\W*q?w\W*$")

_T = TypeVar("_T")
_Lines = dict[int, list[str]]  # The words of each line, by its number.


class MissingPoseError(SpcliError):
    """The poses do not cover one sweep's time or number. Other sweeps may be sound."""


@dataclass(frozen=True)
class PoseFile:
    """The rows of a file of poses."""

    poses: list[Array]  # 4x4, from the vehicle's frame to the world's.
    stamps: list[int] | None
    frames: list[int] | None
    has_one_key: bool = False  # Both come from one unnamed column, such as 1.0, 2.0, 3.0.


class _Column(NamedTuple):
    place: int
    unit: str | None = None


def read_poses(path: Path) -> PoseFile:
    """Read KITTI's form, TUM's, or a table whose header names its columns."""
    with located(path):
        header, lines = _split_header(path)
        if not lines:
            raise SpcliError("the file holds no poses")
        width = len(next(iter(lines.values())))
        columns = _named_columns(header, width)
        poses = _parse_lines(lines, lambda words: _pose(words, width, columns))
        key = columns.get("frame") or columns.get("index")
        if "time" in columns:  # Beside it, an index counts rows, and a frame_id may be a name.
            words = [line[key.place] for line in lines.values() if key and "frame" in columns]
            frames = list(map(_frame, words)) if "".join(words).isdecimal() else None
            return PoseFile(poses, _parse_lines(lines, lambda line: _stamp(line, columns)), frames)
        if key:
            return PoseFile(poses, None, _parse_lines(lines, lambda line: _frame(line[key.place])))
        if columns or width in _MATRIX_SIZES:
            return PoseFile(poses, None, None)
        stamps = _parse_lines(lines, lambda words: parse_stamp(words[0]))
    if any(stamp % SECOND or stamp >= MAX_FRAME * SECOND for stamp in stamps):
        return PoseFile(poses, stamps, None)
    are_frames = all(words[0].isdecimal() for words in lines.values())
    frames = [stamp // SECOND for stamp in stamps]
    return PoseFile(poses, None if are_frames else stamps, frames, has_one_key=True)


def _words(line: str) -> list[str]:
    return re.findall(r"[^\s,;\[\]()\"']+", line.partition("#")[0])


def _parse_lines(lines: _Lines, parse: Callable[[list[str]], _T]) -> list[_T]:
    values = []
    for number, words in lines.items():
        with located(f"line {number}"):
            values.append(parse(words))
    return values


def _split_header(path: Path) -> tuple[list[str], _Lines]:
    """The lines before the first number, in lower case, and the lines from there on."""
    header, lines = [], _Lines()
    for number, line in enumerate(read_small_text(path, MAX_BYTES).splitlines(), 1):
        words = _words(line)
        if words and (lines or any(re.match(r"[-+]?\.?[0-9]", word) for word in words[:2])):
            lines[number] = words
        elif not lines and line.strip():
            header.append(line.strip().lower())
    return header, lines


def _names_another_rotation(line: str) -> bool:
    """Whether a header speaks of a rotation that is not a quaternion with w last."""
    return bool(_ROTATION_WORDS.search(line)) and not _W_LAST.search(line)


def _named_columns(header: Sequence[str], width: int) -> dict[str, _Column]:
    """Empty if the header does not name the columns. Unknown columns are left out."""
    for line in reversed(header):
        text = re.sub(r"\s+(?=[\[(][^ ,]*( s\^-\d)?[\])])", "", line.rpartition(": ")[2])
        names = text.split(",") if text.count(",") == width - 1 else re.findall(r"[^\s,;#]+", text)
        found = [_column_name(name.strip("#% \t\"'")) for name in names]
        if len(found) != width:  # A sentence around the names.
            found = [each for each in map(_column_name, re.findall(r"\w+", line)) if each[0]]
        elif width == 8 and found[0][0] is None:
            found[0] = "time", found[0][1]
        columns = {name: _Column(i, unit) for i, (name, unit) in enumerate(found) if name}
        is_keyed = not columns.keys().isdisjoint(("time", "frame", "index"))
        lists_columns = len(found) == width and columns.keys() >= set("xyz")
        if lists_columns and columns.keys() >= set(_POSE) and (is_keyed or width == len(_POSE)):
            return columns
        is_unclear = lists_columns and width == 8 and not _W_LAST.search(line)
        if is_unclear or (_names_another_rotation(line) and width not in _MATRIX_SIZES):
            raise SpcliError(
                f"its header '{line[:100]}' does not name {width} columns that spcli knows",
                "Name them time, x, y, z, qx, qy, qz and qw, in any order. "
                "A rotation must be a quaternion or a matrix.",
            )
    if titles := [line for line in header if line[0] not in "#%"]:
        raise SpcliError(
            f"'{titles[0][:100]}' is neither a pose nor a header with {listing(_POSE)}",
            "Start a comment with #.",
        )
    return {}


def _column_name(word: str) -> tuple[str | None, str | None]:
    """What a header's word stands for, and its unit."""
    if (parts := _UNIT.fullmatch(word[:100])) is None:
        return None, None
    fitting = (name for name, form in _COLUMN_NAMES.items() if re.fullmatch(form, parts[1]))
    return next(fitting, None), parts[2] or parts[3] or parts[4]


def _pose(words: list[str], width: int, columns: dict[str, _Column]) -> Array:
    if len(words) != width:
        raise SpcliError(f"it has {len(words)} numbers, and the first pose has {width}")
    if columns:
        numbers = np.array(parse_numbers(" ".join(words[columns[name].place] for name in _POSE)))
        numbers[:3] *= [_unit(columns[axis].unit or "m", _LENGTH_UNITS) for axis in _POSE[:3]]
        return rigid_pose(numbers)
    if width not in _MATRIX_SIZES and width - 1 not in (len(_POSE), *_MATRIX_SIZES):
        raise SpcliError(
            f"it has {width} numbers",
            "A pose is 12 numbers, row by row (KITTI's form), or time x y z qx qy qz qw (TUM's).",
        )
    return rigid_pose(parse_numbers(" ".join(words if width in _MATRIX_SIZES else words[1:])))


def _stamp(words: list[str], columns: dict[str, _Column]) -> int:
    time, rest = columns["time"], columns.get("nanoseconds")
    stamp = parse_stamp(words[time.place], _unit(time.unit, _TIME_UNITS) if time.unit else None)
    return stamp + (parse_stamp(words[rest.place], 1) if rest else 0)


def _frame(word: str) -> int:
    if not word.isdecimal():
        raise SpcliError(f"'{word[:40]}' is not a frame's number")
    return int(word[:18])


def _unit(name: str, known: dict[str, _T]) -> _T:
    if name not in known:
        raise SpcliError(f"the header's unit '{name}' is not one of {listing(known)}")
    return known[name]


def read_sensor_pose(source: str | None) -> tuple[Array | None, bool]:
    """One pose from its numbers or from a file, and whether that file is KITTI's calibration."""
    if source is None:
        return None, False
    with located(option("sensor_pose")):
        if os.path.isfile(path := Path(source)) and path.suffix.lower() != ".npy":  # noqa: PTH113
            if (matrix := lidar_to_camera(path)) is not None:
                return rigid_pose(matrix), True
            if _names_another_rotation("\n".join(_split_header(path)[0])):
                return rigid_pose(np.array(read_poses(path).poses)), False
        return rigid_pose(read_matrix(source)), False


def read_times(path: Path) -> list[int]:
    """A stamp for each line, from seconds or from a date as in KITTI's `timestamps.txt`."""
    with located(path):
        lines = enumerate(map(_words, read_small_text(path, MAX_BYTES).splitlines()), 1)
        return _parse_lines({number: words for number, words in lines if words}, _time)


def _time(words: list[str]) -> int:
    if len(words) == 1:
        return parse_stamp(words[0])
    minute, _, seconds = " ".join(words).rpartition(":")
    try:
        start = datetime.fromisoformat(minute).replace(tzinfo=timezone.utc)
    except ValueError:
        raise SpcliError(f"it has {len(words)} numbers, not one time in seconds") from None
    return int(start.timestamp()) * SECOND + parse_stamp(seconds or "nan")


def unit_of_epoch(time: float) -> int | None:
    """For a time since 1970, its unit in nanoseconds, which its magnitude gives away.

    The finer units reach back to 1979, since Argoverse's stamps lie in 1980.
    """
    if 1e9 <= time < 3e9:
        return SECOND
    return next((unit for unit in (10**6, 10**3, 1) if 3e17 <= time * unit < 3e18), None)


def parse_stamp(word: str, unit: int | None = None) -> int:
    """In nanoseconds, from the digits as written. `unit` is that of the word, if it is stated."""
    (value,) = parse_numbers(word)
    unit = unit or unit_of_epoch(value) or SECOND
    if not abs(value) * unit < _LATEST:
        raise SpcliError(f"{value:g} is not a time in seconds", "Convert the times to seconds.")
    return round(Decimal(repr(value) if unit == SECOND else word) * unit)


def rigid_pose(numbers: Array | Sequence[float]) -> Array:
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


def has_distinct_stamps(stamps: Sequence[int], poses: Array) -> bool:
    """Whether different poses have different stamps, but for a few repeats."""
    different = set(zip(stamps, map(bytes, poses), strict=True))
    return len(different) <= _POSES_PER_STAMP * len(set(stamps))


class Trajectory:
    """Poses over time. Of several with one stamp the first counts, as in ROS's tf.

    `poses` has a row of x y z qx qy qz qw for each stamp. Nothing is interpolated across more
    than `max_gap` seconds.
    """

    def __init__(self, stamps: Sequence[int], poses: Array, max_gap: float) -> None:
        if not has_distinct_stamps(stamps, poses):
            raise SpcliError(
                f"{len(poses):,} poses share {len({*stamps}):,} stamps, so their times are lost",
                f"Name a topic or a file of poses that have stamps with {option('poses')}.",
            )
        self._stamps, rows = np.unique(stamps, return_index=True)
        self._poses, self._max_gap = poses[rows], max_gap
        if (spikes := _count_spikes(self._stamps, self._poses[:, :3])) > 2 + len(rows) // 100:
            raise SpcliError(
                f"the poses leap away and back {spikes:,} times, as if two sources were mixed",
                f"Name a topic or a file that has one source with {option('poses')}.",
            )

    def at(self, stamp: int) -> Array:
        """The 4x4 pose. Raises MissingPoseError where it is not known."""
        stamps, poses = self._stamps, self._poses
        first, last = int(stamps[0]), int(stamps[-1])
        if not first - _MOST_EXTRAPOLATED <= stamp <= last + _MOST_EXTRAPOLATED:
            raise MissingPoseError(
                f"the poses are known from {first / SECOND:.3f} s to {last / SECOND:.3f} s, "
                f"but a sweep is stamped {stamp / SECOND:.3f} s",
                "Use only the sweeps that have poses, or check that both have the same clock.",
            )
        after = min(int(np.searchsorted(stamps, stamp)), len(stamps) - 1)
        if stamps[after] == stamp:
            return rigid_pose(poses[after])
        if first == last:
            raise MissingPoseError(f"the only pose is stamped {first / SECOND:.3f} s")
        after = max(after, 1)
        start, gap = int(stamps[after - 1]), int(stamps[after] - stamps[after - 1])
        if gap > self._max_gap * SECOND and (poses[after - 1] != poses[after]).any():
            raise MissingPoseError(
                f"the poses have a gap of {gap / SECOND:.3g} s at a sweep's stamp, "
                f"{stamp / SECOND:.3f} s, and the limit is {self._max_gap:g} s",
                f"If the vehicle moved steadily, raise it with {option('max_pose_gap')}.",
            )
        return rigid_pose(_between(poses[after - 1], poses[after], (stamp - start) / gap))


def _count_spikes(stamps: Array, positions: Array) -> int:
    """How many positions lie far from both neighbours, which lie near each other."""
    with np.errstate(all="ignore"):
        steps = affine.lengths(np.diff(positions, axis=0))
        detours = np.minimum(steps[:-1], steps[1:])
        is_far = detours > _SPIKE_METRES + 4 * affine.lengths(positions[2:] - positions[:-2])
        is_fast = 2 * detours > _SPIKE_SPEED * (stamps[2:] - stamps[:-2]) / SECOND
    return int(np.count_nonzero(is_far & is_fast))


def _between(start: Array, end: Array, share: float) -> Array:
    """Along a line, and turning at a constant rate, as tf interpolates."""
    a, b = start[3:], end[3:]
    b = -b if affine.lengths(a - b) > affine.lengths(a + b) else b  # Both are the same rotation.
    angle = 2 * atan2(affine.lengths(a - b), affine.lengths(a + b))
    sines = sin_cos(np.array([1 - share, share, 1]) * angle)[0]
    quaternion = (a * sines[0] + b * sines[1]) / sines[2] if angle else a
    return np.concatenate([start[:3] + (end[:3] - start[:3]) * share, quaternion])
