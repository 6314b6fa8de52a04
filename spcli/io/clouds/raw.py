"""Files with no header, as KITTI and nuScenes write them.

Nothing in such a file states its type or width, and a wrong guess still divides evenly now and
then. So the values themselves must make sense in the layout that is assumed.

SemanticKITTI's `.label` has a uint32 for each point, with the class low and the instance high.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, located, option, warn
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.formats import labels_beside
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import Casts, mapped, read_rows
from spcli.io.files import file_size, resolved

_KITTI = ("x", "y", "z", "intensity")
_NUSCENES = (*_KITTI, "ring")
_LABEL = np.dtype([("label", "<u2"), ("instance", "<u2")])
_WIDTHS = range(3, 13)
_MOST_ROUNDING_METRES, _MOST_ROUNDING_DEGREES = 1e-3, 1e-8
_JUDGED_BYTES = 1 << 20
_SAMPLE_VALUES = 12_000
_FEWEST_TO_JUDGE = 240
_SCATTERED_EXPONENTS = 24  # A sweep covers about 7 powers of two.


def scan_beside(labels: Path) -> Path | None:
    name = labels.with_suffix(".bin").name
    places = (labels.with_name(name), resolved(labels).parent.parent / "velodyne" / name)
    return next((place for place in places if place.is_file()), None)


def read_labels(path: Path) -> Columns:
    """The fields `label` and `instance` of a `.label` file."""
    table = np.fromfile(path, _LABEL, _count_labels(path))
    return {"label": table["label"], "instance": table["instance"]}


def _count_labels(path: Path) -> int:
    if (size := file_size(path)) % _LABEL.itemsize:
        raise SpcliError(f"its {size:,} bytes are not a whole number of 4-byte labels")
    return size // _LABEL.itemsize


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    if path.name.lower().endswith((".label", "_lidarseg.bin")):
        raise SpcliError(
            "this file holds labels, and no points",
            "Name the scan. A .label beside it is read with it, and `evaluate` takes any labels.",
        )
    names = options.names or _usual_names(path)
    dtype = np.dtype("<f4") if options.dtype is None else options.dtype
    points = _checked_count(path, names, dtype, bool(options.names) and options.dtype is not None)
    row = np.dtype((dtype, (len(names),)))
    labels, at_once = None, options.part_length(row.itemsize)
    if "label" not in names and (beside := labels_beside(path)):
        with located(beside):
            if (count := _count_labels(beside)) != points:
                raise SpcliError(f"it has {count:,} labels for {points:,} points")
        labels = read_rows(beside, 0, _LABEL, points, at_once)
    for table in read_rows(path, 0, row, points, at_once):
        columns = {name: table[:, index] for index, name in enumerate(names) if name != "_"}
        if labels:
            halves = next(labels)
            columns |= {"label": halves["label"], "instance": halves["instance"]}
        yield Contents(columns)


def write(file: BinaryIO, parts: Parts, path: Path) -> Losses:
    names, first = _usual_names(path), parts.first
    if path.suffix.lower() == ".label":
        if _write_table(file, parts, ("label", "instance"), "<u2").errors:
            raise SpcliError("labels and instances must be whole numbers from 0 to 65535")
        return []
    cast = _write_table(file, parts, names, "<f4")
    metres = (1, 1, 1) if first.units is None else first.units.metres
    allowed = _MOST_ROUNDING_METRES / max(metres) if metres else _MOST_ROUNDING_DEGREES
    if (error := max(cast.errors.get(axis, 0) for axis in AXIS_NAMES)) > allowed:
        raise SpcliError(
            f"a .bin holds float32, which would move points by up to {error:.3g}",
            f"Convert the cloud with {option('recenter', True)}, or write a .laz or .ply.",
        )
    written = {name: first.field_like(name) for name in names}
    missing = [name for name in names if not written[name]]
    losses = cast.losses + [f"'{n}' is written as zero, since the cloud has none" for n in missing]
    if others := [name for name in first.fields if name not in written.values()]:
        losses.append(f"it has no room for {listing(others)}")
    return losses


def _write_table(file: BinaryIO, parts: Parts, names: Sequence[str], kind: str) -> Casts:
    """Write a column for each name. The first must exist, and any other is zero if it does not."""
    cast = Casts()
    for part in parts:
        table = np.zeros((len(part), len(names)), kind)
        for index, name in enumerate(names):
            if index == 0 or part.field_like(name):
                table[:, index] = cast(name, part[name], kind)
        file.write(table.tobytes())
    return cast


def _usual_names(path: Path) -> tuple[str, ...]:
    return _NUSCENES if path.name.lower().endswith(".pcd.bin") else _KITTI


def _checked_count(path: Path, names: Sequence[str], dtype: np.dtype[Any], insisted: bool) -> int:
    """The number of points, once the start of the file has been found to fit the layout."""
    data = np.frombuffer(mapped(path), np.uint8)
    size, head = len(data), data[:_JUDGED_BYTES]
    if size % (record := dtype.itemsize * len(names)):
        count, stray = divmod(size, dtype.itemsize)
        held = f"{size:,} bytes" if stray else f"{count:,} {dtype.name} values"
        raise SpcliError(
            f"its {held} are not a whole number of {len(names)}-field points",
            _advice(head, size, dtype),
        )
    if doubt := _doubt(head[: len(head) // record * record].view(dtype), names):
        advice = _advice(head, size, dtype, len(names))
        if not insisted:
            insist = f"To read it as it is, pass both {option('fields')} and {option('dtype')}."
            raise SpcliError(doubt, f"{advice}\n{insist}")
        warn(f"{path}: {doubt}. {advice}")
    return size // record


def _doubt(values: Array, names: Sequence[str]) -> str | None:
    """Why the values make no sense in this layout, if they do not."""
    if len(values) < _FEWEST_TO_JUDGE:
        return None
    width = len(names)
    position = [index for index, name in enumerate(names) if name.lower() in tuple(AXIS_NAMES)]
    table = values.reshape(-1, width)
    if position and (share := _absurd_share(table, position)) > 0.05:
        return f"read as {values.dtype.name}, {share:.0%} of its coordinates make no sense"
    if position and _suits_another_type(values, table[:_SAMPLE_VALUES, position]):
        return f"read as {values.dtype.name}, its coordinates span too many orders of magnitude"
    periodicity = _Periodicity(values)
    better = [other for other in _WIDTHS if other % width and periodicity.prefers(other, width)]
    if better:
        return f"its values repeat in groups of {periodicity.best(better)}, not of {width}"
    return None


def _absurd_share(table: Array, columns: Sequence[int]) -> float:
    """The share of values that no survey has: the mark of bytes read in the wrong type."""
    with np.errstate(all="ignore"):
        size = np.abs(table[:: 1 + len(table) // _SAMPLE_VALUES, columns].astype(np.float64))
    return float((((size > 1e8) & (size < np.inf)) | ((size > 0) & (size < 1e-25))).mean())


def _suits_another_type(values: Array, position: Array) -> bool:
    """Whether the bytes look like floats of another width, which scatters the exponents."""
    if (spread := _exponent_spread(position[: _SAMPLE_VALUES // 4])) < _SCATTERED_EXPONENTS:
        return False
    head = values[: min(len(values), _SAMPLE_VALUES) // 8 * 8]
    others = (head.view(dtype) for dtype in ("<f2", "<f4", "<f8") if dtype != values.dtype)
    return any(
        np.isfinite(other).all() and _exponent_spread(other) < spread / 2 for other in others
    )


def _exponent_spread(values: Array) -> float:
    """How many powers of two the middle nine tenths of the values cover."""
    exponents = np.sort(np.frexp(values[np.isfinite(values) & (values != 0)])[1])
    edge = len(exponents) // 20
    return float(exponents[-1 - edge] - exponents[edge]) if len(exponents) else 0.0


class _Periodicity:
    """How well each width explains a flat list of values, whatever their scales."""

    def __init__(self, values: Array) -> None:
        with np.errstate(all="ignore"):
            sample = np.nan_to_num(values[:_SAMPLE_VALUES].astype(np.float64))
        self._ranks = [_ranks(part) for part in (sample, np.abs(sample))]
        self._explained: dict[int, float] = {}

    def explained(self, width: int) -> float:
        """The share of the variance that lies between columns."""
        if width not in self._explained:
            self._explained[width] = max(_between_columns(rank, width) for rank in self._ranks)
        return self._explained[width]

    def roughness(self, width: int) -> float:
        """How much a value differs from the one a record later."""
        return sum(float(np.abs(rank[width:] - rank[:-width]).mean()) for rank in self._ranks)

    def prefers(self, width: int, over: int) -> bool:
        needed = 1.3 * self.explained(over) + 0.15
        if needed >= 1 or self.explained(width) <= needed:
            return False
        return self.roughness(width) < 0.9 * self.roughness(over)

    def best(self, widths: Sequence[int]) -> int:
        """The narrowest of the widths that explain most, since its multiples do as well."""
        top = max(self.explained(width) for width in widths)
        return next(width for width in widths if self.explained(width) >= 0.9 * top)


def _ranks(values: Array) -> Array:
    """The share of the values below each."""
    order, ranks = np.argsort(values), np.empty(len(values))
    ordered, below = values[order], np.arange(len(values))
    below[1:][ordered[1:] == ordered[:-1]] = 0  # Equal values take the rank of the first of them.
    ranks[order] = np.maximum.accumulate(below) / len(values)
    return ranks


def _between_columns(values: Array, width: int) -> float:
    table = values[: len(values) // width * width].reshape(-1, width)
    return float((np.einsum("ij->j", table) / len(table)).var() / (table.var() + 1e-12))


def _advice(head: Array, size: int, assumed: np.dtype[Any], refused_width: int = 0) -> str:
    """The options that would fit a file of `size` bytes that starts with `head`."""
    for dtype in dict.fromkeys([assumed, *map(np.dtype, ("<f4", "<f8", "<f2", ">f4"))]):
        values = head[: len(head) // dtype.itemsize * dtype.itemsize].view(dtype)
        if dtype != assumed and not np.isfinite(values[:_SAMPLE_VALUES]).all():
            continue
        widths = [width for width in _WIDTHS if _has_sensible_coordinates(values, width)]
        if not widths or _suits_another_type(values, values):
            continue
        if len(values) >= _FEWEST_TO_JUDGE:
            periodicity = _Periodicity(values)
            likely = periodicity.best(_WIDTHS)
            if periodicity.explained(likely) > 0.15:
                widths = [likely] if likely in widths else []
                if widths and dtype == assumed and size % (likely * dtype.itemsize):
                    return f"Its values repeat in groups of {likely}, and the last is cut short."
        widths = [
            width
            for width in widths
            if size % (width * dtype.itemsize) == 0 and (dtype, width) != (assumed, refused_width)
        ]
        if widths:
            names = [*_KITTI, *(f"column{index}" for index in range(4, widths[0]))][: widths[0]]
            options = option("fields", ",".join(names))
            if dtype != assumed:
                options += " " + option("dtype", dtype.name if dtype.isnative else dtype.str)
            return f"{' or '.join(map(str, widths[:4]))} fields would fit: pass {options}"
        if dtype == assumed:
            break
    return f"No usual layout fits. State the layout with {option('fields')} and {option('dtype')}."


def _has_sensible_coordinates(values: Array, width: int) -> bool:
    """Only the first three columns are judged: others, such as times, may hold any value."""
    table = values[: len(values) // width * width].reshape(-1, width)
    return table.size > 0 and _absurd_share(table, [0, 1, 2]) <= 0.05
