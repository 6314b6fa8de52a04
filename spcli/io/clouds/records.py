"""What formats share: text headers, binary and text records, and splitting a file into parts."""

import math
import mmap
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# The type of each field of a point, in the file's order. The names of padding start with a space.
Record = dict[str, np.dtype[Any]]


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


def record_of(fields: Sequence[tuple[str, np.dtype[Any], int]]) -> Record:
    """Check a header's fields, each a name, a type and a count of values. `_` names padding."""
    if not 0 < (width := sum(count for _, _, count in fields)) <= MAX_VALUES_PER_POINT:
        raise SpcliError(
            f"the header gives {width:,} values for each point; "
            f"the limit is 1 to {MAX_VALUES_PER_POINT:,}"
        )
    record: Record = {}
    for index, (name, dtype, count) in enumerate(fields):
        if name in record:
            raise SpcliError(f"the header has two fields named '{name}'")
        if count:
            kind = dtype if count == 1 else np.dtype((dtype, count))
            record[f" {index}" if name == "_" else name] = kind
    return record


def without_padding(record: Record) -> Record:
    return {name: dtype for name, dtype in record.items() if not name.startswith(" ")}


def packed_type(record: Record) -> np.dtype[Any]:
    return np.dtype(list(record.items()))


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


def read_rows(
    path: Path, start: int, row: np.dtype[Any], rows: int, at_once: int | None
) -> Iterator[Array]:
    """Yield `rows` items of the type `row` from the offset `start`, in at least one part."""
    step = at_once or max(rows, 1)
    with path.open("rb") as file:
        file.seek(start)
        for first in range(0, max(rows, 1), step):
            count = min(step, rows - first)
            if len(table := np.fromfile(file, row, count)) < count:
                raise SpcliError("the file became shorter while it was read")
            yield table


def read_records(
    path: Path,
    start: int,
    record: Record,
    points: int,
    at_once: int | None,
    unpack: Callable[[Columns], Columns] = dict,
) -> Iterator[Columns]:
    """Binary records in parts. An `exact_NAME` replaces NAME if it matches it in every part."""

    def parts() -> Iterator[Columns]:
        for table in read_rows(path, start, packed_type(record), points, at_once):
            yield unpack({name: table[name] for name in without_padding(record)})

    exact = {name for name in record if name.startswith(EXACT_PREFIX)}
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


def read_text_records(
    path: Path, data: FileBytes, start: int, record: Record, points: int
) -> Columns:
    """Parse the rest of a file from the offset `start`, which must be `points` lines."""
    columns = _parse_with_pyarrow(memoryview(data)[start:], record, points)
    if columns is None:
        lines = [line for line in text_lines(data, start) if not line.startswith(b"#")]
        if len(lines) != points:
            raise count_mismatch(points, len(lines))
        columns = parse_lines(lines, record)
    name, dtype = list(record.items())[-1]
    warn_of_cut_number(path, data, dtype.base.kind == "f" and name not in ("rgb", "rgba"))
    return columns


def _parsed_types(record: Record) -> Record:
    """Text is parsed as float64, which holds all but the widest integers exactly."""
    return {n: t if t.base.itemsize == 8 else np.dtype(("f8", t.shape)) for n, t in record.items()}


def _parse_with_pyarrow(body: memoryview, record: Record, points: int) -> Columns | None:
    """Parse a long text with single spaces quickly. None if it needs `parse_lines`."""
    if len(body) < _BYTES_WORTH_PYARROW or any(dtype.shape for dtype in record.values()):
        return None
    import pyarrow as pa
    import pyarrow.csv

    types = {name: pa.from_numpy_dtype(dtype) for name, dtype in _parsed_types(record).items()}
    if re.match(rb"[^\r\n]* [\r\n]", body):  # Some writers end each line with a space.
        types[""] = pa.null()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != points or any(table[name].null_count for name in record):
        return None
    return _as_declared(table, record)


def parse_lines(lines: Sequence[bytes], record: Record) -> Columns:
    """Parse one record from each line."""
    width = sum(math.prod(dtype.shape) for dtype in record.values())
    if sum(map(len, lines)) < width * len(lines):  # NumPy would allocate the whole table first.
        raise _bad_line(lines, width, "the lines are too short")
    parsed = packed_type(_parsed_types(record))
    try:
        table = np.loadtxt(lines, parsed, comments=None, ndmin=1) if lines else np.zeros(0, parsed)
    except ValueError as error:
        raise _bad_line(lines, width, str(error)) from None
    return _as_declared(table, record)


def _bad_line(lines: Iterable[bytes], width: int, otherwise: str) -> SpcliError:
    for number, line in enumerate(lines, 1):
        words = line.decode(errors="replace").split()
        if len(words) != width:
            return SpcliError(f"point {number:,} has {len(words)} values, but needs {width}")
        for word in words:
            try:
                float(word)
            except ValueError:
                return SpcliError(f"point {number:,} has '{word[:40]}', which is not a number")
    return SpcliError(f"cannot read the points: {otherwise}")


def _as_declared(table: Any, record: Record) -> Columns:
    """Each column in the header's type, unless that would lose what the text says."""
    columns = {}
    for name, dtype in without_padding(record).items():
        values = np.ascontiguousarray(table[name])
        typed = converted(values, dtype.base)
        columns[name] = typed if typed is values or _holds(typed, values, name) else values
    return columns


def _holds(typed: Array, values: Array, name: str) -> bool:
    if typed.dtype.kind != "f":
        return bool((typed == values).all())
    # Survey coordinates are often declared as float32 and printed with more digits.
    allowed = 1e-4 if name.lower() in tuple(AXIS_NAMES) else np.finfo("f8").max
    with np.errstate(all="ignore"):
        return not (np.abs(typed - values) > allowed).any()
