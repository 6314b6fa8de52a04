"""What formats share: text headers, binary and text records, and splitting a file into parts."""

import mmap
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.cloud import EXACT_PREFIX
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, warn
from spcli.io.clouds.columns import Losses, converted, rounding_error, with_exact_restored
from spcli.io.clouds.contents import Columns

MAX_HEADER_BYTES = 1 << 20
MAX_VALUES_PER_POINT = 1 << 16
LINE = re.compile(rb"[^\r\n]*(?:\r{0,2}\n|\r|$)")
_TAIL_BYTES, _TAIL_ROWS = 1 << 14, 50
_BYTES_WORTH_PYARROW = 1 << 20  # Importing it takes as long as parsing less.

FileBytes = bytes | mmap.mmap


@dataclass(frozen=True)
class Field:
    """One field of a record, with `count` values for each point."""

    name: str | None  # Padding has none.
    dtype: np.dtype[Any]
    count: int = 1

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.count


class Casts:
    """Changes of type in the parts of one output, and the most by which each moved a field."""

    def __init__(self) -> None:
        self.errors: dict[str, float] = {}
        self._types: dict[str, str] = {}

    def __call__(self, name: str, values: Array, kind: Any) -> Array:
        cast = converted(values, kind)
        if error := rounding_error(values, cast):
            self.errors[name] = max(error, self.errors.get(name, 0))
            self._types[name] = cast.dtype.name
        return cast

    @property
    def losses(self) -> Losses:
        return [
            f"'{name}' is rounded to {self._types[name]}, by up to {error:.3g}"
            for name, error in self.errors.items()
        ]


def mapped(path: Path) -> FileBytes:
    """A file's bytes, of which only those that are used are read."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""


def header_lines(data: FileBytes) -> Iterator[tuple[list[str], int]]:
    """The words of each line that has any, and where the next line starts."""
    start = 3 if data[:3] == b"\xef\xbb\xbf" else 0
    for line in LINE.finditer(data, start, MAX_HEADER_BYTES):
        if words := line[0].decode(errors="replace").split():
            yield words, line.end()


def header_count(word: str, what: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,18}", word):
        raise SpcliError(f"the header gives {what} as '{word[:40]}', which is not a count")
    return int(word)


def check_fields(fields: Sequence[Field]) -> None:
    seen = set()
    for name in (field.name for field in fields if field.name):
        if name in seen:
            raise SpcliError(f"the header has two fields named '{name}'")
        seen.add(name)
    if not 0 < (width := sum(field.count for field in fields)) <= MAX_VALUES_PER_POINT:
        raise SpcliError(
            f"the header gives {width:,} values for each point; "
            f"the limit is 1 to {MAX_VALUES_PER_POINT:,}"
        )


def count_mismatch(declared: int, found: int, what: str = "points") -> SpcliError:
    return SpcliError(
        f"the header declares {declared:,} {what}, but the file holds {found:,}",
        "Either the file was cut short, or its header is wrong." if found < declared else "",
    )


def refuse_surplus(data: FileBytes, end: int) -> None:
    """Writers pad with zeros or a line end. Anything else means that the header is wrong."""
    if re.compile(rb"[^\0\r\n\t ]").search(data, end):
        raise SpcliError(
            f"{len(data) - end:,} bytes follow the data that the header describes",
            "The header's count or fields do not match the file.",
        )


def field_view(data: Any, field: Field, points: int, start: int, stride: int) -> Array:
    if points == 0:
        data, start = b"", 0
    view = np.ndarray(
        (points, field.count), field.dtype, data, start, (stride, field.dtype.itemsize)
    )
    return view[:, 0] if field.count == 1 else view


def record_size(fields: Sequence[Field]) -> int:
    return sum(field.size for field in fields)


def binary_records(data: bytes | Array, fields: Sequence[Field]) -> Columns:
    """A view of each field of interleaved records."""
    columns, offset, stride = {}, 0, record_size(fields)
    for field in fields:
        if field.name and field.count:
            columns[field.name] = field_view(data, field, len(data) // stride, offset, stride)
        offset += field.size
    return columns


def read_rows(
    path: Path, start: int, row_bytes: int, rows: int, at_once: int | None
) -> Iterator[Array]:
    """The bytes of `rows` rows from the offset `start`, in at least one part of `at_once` rows."""
    step = at_once or max(rows, 1)
    with path.open("rb") as file:
        file.seek(start)
        for first in range(0, max(rows, 1), step):
            size = min(step, rows - first) * row_bytes
            if len(data := np.fromfile(file, np.uint8, size)) < size:
                raise SpcliError("the file became shorter while it was read")
            yield data


def read_records(
    path: Path,
    start: int,
    fields: Sequence[Field],
    points: int,
    at_once: int | None,
    unpack: Callable[[Columns], Columns] = dict,
) -> Iterator[Columns]:
    """Binary records in parts. An `exact_NAME` replaces NAME if it matches it in every part."""

    def parts() -> Iterator[Columns]:
        rows = read_rows(path, start, record_size(fields), points, at_once)
        return (unpack(binary_records(data, fields)) for data in rows)

    exact = {field.name for field in fields if field.name and field.name.startswith(EXACT_PREFIX)}
    for columns in parts() if exact else ():
        exact -= with_exact_restored(columns).keys()
    for columns in parts():
        for name in exact & columns.keys():
            columns[name.removeprefix(EXACT_PREFIX)] = columns.pop(name)
        yield columns


def regrouped(blocks: Callable[[], Iterator[Columns]], at_once: int | None) -> Iterator[Columns]:
    """Join and cut blocks of any length into parts of `at_once` points, or into one part.

    A column of integers may need floats in a later block, for a fraction or an empty cell. So
    where the first part has such a column, a first pass finds the types that hold every value.
    """
    waiting: list[Columns] = []
    count, types = 0, None
    for block in blocks():
        waiting.append(block)
        count += len(next(iter(block.values()), ()))
        while at_once and count > at_once:
            if types is None:
                types = {name: values.dtype for name, values in block.items()}
                for other in blocks() if any(t.kind != "f" for t in types.values()) else ():
                    types = {name: np.result_type(t, other[name]) for name, t in types.items()}
            joined = _joined(waiting, types)
            yield {name: values[:at_once] for name, values in joined.items()}
            waiting, count = [{n: v[at_once:] for n, v in joined.items()}], count - at_once
    yield _joined(waiting, types or {})


def _joined(blocks: Sequence[Columns], types: dict[str, np.dtype[Any]]) -> Columns:
    joined = {}
    for name, values in blocks[0].items():
        values = np.concatenate([block[name] for block in blocks]) if blocks[1:] else values
        joined[name] = values.astype(types.get(name, values.dtype), copy=False)
    return joined


def text_lines(data: FileBytes, start: int) -> list[bytes]:
    return [line for line in data[start:].rstrip(b"\0\x1a").splitlines() if line.strip()]


def warn_of_cut_number(path: Path, data: FileBytes, is_float: bool = False) -> None:
    """Warn if the text may have been cut inside its last number, since it then still parses.

    `is_float` says that a header declares the last column to hold floats.
    """
    if not re.fullmatch(rb"[.0-9]", data[-1:]):
        return
    *lines, last_line = data[-_TAIL_BYTES:].splitlines()[-_TAIL_ROWS:]
    last = _last_number(last_line)
    is_row = re.compile(rb"[0-9][ \t,;|]+[-+.0-9]").search
    earlier = [_last_number(line) for line in lines if is_row(line)]
    shorter_than = sum(_digits(last) < _digits(number) for number in earlier)
    is_coarser = bool(earlier) and shorter_than >= 0.9 * len(earlier)
    if is_row(last_line) and (is_coarser or (is_float and last.isdigit())):
        warn(
            f"{path}: the text ends without a newline, on the short value '{last.decode()}'. "
            "Check that the file was copied whole"
        )


def _last_number(line: bytes) -> bytes:
    """The last number of a line, without its sign, and with a point for a decimal comma."""
    has_decimal_commas = b"." not in line and re.search(rb"[0-9][ \t;|]+[-+0-9]", line)
    line = line.replace(b",", b".") if has_decimal_commas else line
    return re.split(rb"[^-+.0-9eE]", line.rstrip())[-1].lstrip(b"+-")


def _digits(number: bytes) -> tuple[bool, int]:
    """How finely a number is written: by its decimals if it has a point, and else by its length."""
    whole, point, decimals = number.partition(b".")
    return bool(point), len(decimals if point else whole)


def plain_text_records(body: memoryview, fields: Sequence[Field], points: int) -> Columns | None:
    """Parse a long text with single spaces quickly. None if it needs `text_records`."""
    if len(body) < _BYTES_WORTH_PYARROW or any(field.count != 1 for field in fields):
        return None
    import pyarrow as pa
    import pyarrow.csv

    wide = (field.dtype if field.dtype.itemsize == 8 else np.float64 for field in fields)
    types = {str(index): pa.from_numpy_dtype(dtype) for index, dtype in enumerate(wide)}
    # Some writers end each line with a space.
    first_line = bytes(body[:4096]).partition(b"\n")[0].rstrip(b"\r")
    trailing = [""] if first_line.endswith(b" ") else []
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=[*types, *trailing]),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=types | {"": pa.null()}, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != points or any(table[key].null_count for key in types):
        return None
    named = ((field, table[key]) for field, key in zip(fields, types, strict=True))
    return {f.name: _as_declared(column.to_numpy(), f) for f, column in named if f.name}


def text_records(lines: Sequence[bytes], fields: Sequence[Field]) -> Columns:
    """Parse one record from each line."""
    fields = [field for field in fields if field.count]
    # Everything is read as float64, which holds all but the widest integers exactly.
    layout = np.dtype(
        [
            (str(i), field.dtype if field.dtype.itemsize == 8 else np.float64, (field.count,))
            for i, field in enumerate(fields)
        ]
    )
    width = sum(field.count for field in fields)
    if sum(map(len, lines)) < width * len(lines):
        raise _bad_line(lines, width, "the lines are too short")
    try:
        with warnings.catch_warnings():  # NumPy warns of a file with no rows.
            warnings.simplefilter("ignore")
            table = np.loadtxt(lines, layout, comments=None, ndmin=1)
    except ValueError as error:
        raise _bad_line(lines, width, str(error)) from None
    columns = {}
    for i, field in enumerate(fields):
        if field.name:
            values = table[str(i)]
            columns[field.name] = _as_declared(values[:, 0] if field.count == 1 else values, field)
    return columns


def _bad_line(lines: Iterable[bytes], width: int, otherwise: str) -> SpcliError:
    for number, line in enumerate(lines, 1):
        words = line.decode(errors="replace").split()
        if len(words) != width:
            return SpcliError(
                f"point {number:,} has {len(words)} values, but the header declares {width}"
            )
        for word in words:
            try:
                float(word)
            except ValueError:
                return SpcliError(f"point {number:,} has '{word[:40]}', which is not a number")
    return SpcliError(f"cannot read the points: {otherwise}")


def _as_declared(values: Array, field: Field) -> Array:
    """The values in the header's type, unless that would lose what the text says."""
    with np.errstate(all="ignore"):
        typed = values.astype(field.dtype)
        if field.dtype.kind != "f":
            return typed if (typed == values).all() else np.ascontiguousarray(values)
        # Survey coordinates are often declared as float32 and printed with more digits.
        allowed = 1e-4 if str(field.name).lower() in tuple(AXIS_NAMES) else np.finfo("f8").max
        return np.ascontiguousarray(values) if (np.abs(typed - values) > allowed).any() else typed
