"""Records as lines of text, whose fields a header or a format fixes, as in PLY and OBJ."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, warn
from spcli.io.clouds.columns import converted
from spcli.io.clouds.contents import Columns
from spcli.io.clouds.records import (
    LINE,
    MAX_HEADER_BYTES,
    Record,
    count_mismatch,
    mapped,
    packed_type,
    regrouped,
    with_exact_fields,
    without_padding,
)
from spcli.io.files import read_head
from spcli.io.text import as_utf8

_BLOCK_BYTES, _BLOCK_LINES = 8 << 20, 200_000
_TAIL_BYTES, _TAIL_ROWS = 1 << 14, 50
_BYTES_WORTH_PYARROW = 1 << 20  # Importing it takes as long as parsing less.


def line_blocks(path: Path, start: int = 0) -> Iterator[bytes]:
    """A file's bytes from the offset `start`, in at least one block of whole lines."""
    with path.open("rb") as file:
        size = path.stat().st_size
        while True:
            file.seek(start + _BLOCK_BYTES)
            length = _BLOCK_BYTES + next(LINE.finditer(file.read(MAX_HEADER_BYTES))).end()
            file.seek(start)
            yield file.read(min(length, size - start))
            if (start := start + length) >= size:
                return


def needs_whole(path: Path) -> bool:
    """Whether a text is UTF-16, in which a byte 10 need not be the end of a line."""
    head = read_head(path)
    return b"\0" in head or head.startswith((b"\xff\xfe", b"\xfe\xff"))


def utf8_blocks(path: Path) -> Iterator[bytes]:
    """A text of any encoding, in blocks of whole lines."""
    return map(as_utf8, [path.read_bytes()] if needs_whole(path) else line_blocks(path))


def single_spaced(text: bytes | memoryview) -> bytes:
    """Lines whose words stand between any spaces and tabs, with one space between two words."""
    codes = np.frombuffer(b"\n" + text + b"\n", np.uint8)
    is_gap = (codes == ord(" ")) | (codes == ord("\t"))
    is_word = ~is_gap & (codes != ord("\n")) & (codes != ord("\r"))
    codes = codes[1:].compress(~is_gap[1:] | is_word[:-1])  # A gap's first byte, after a word.
    codes[codes == ord("\t")] = ord(" ")
    return codes[:-1].tobytes().replace(b" \n", b"\n").replace(b" \r", b"\r").removesuffix(b" ")


def text_lines(text: bytes) -> list[bytes]:
    return [line for line in text.rstrip(b"\0\x1a").splitlines() if line.strip()]


def lines_in(blocks: Iterable[bytes]) -> Iterator[bytes]:
    return chain.from_iterable(map(text_lines, blocks))


def take_lines(lines: Iterator[bytes], count: int, what: str = "points") -> Iterator[list[bytes]]:
    """The next `count` lines, each of which is one of `what`, in at least one list."""
    for first in range(0, max(count, 1), _BLOCK_LINES):
        taken = list(islice(lines, wanted := min(_BLOCK_LINES, count - first)))
        if len(taken) < wanted:
            raise count_mismatch(count, first + len(taken), what)
        yield taken


def refuse_more_lines(lines: Iterator[bytes], declared: int, what: str) -> None:
    if surplus := sum(1 for _ in lines):
        raise count_mismatch(declared, declared + surplus, what)


def parse_batches(
    batches: Iterable[Sequence[bytes]], record_for: Callable[[int], Record]
) -> Iterator[Columns]:
    """Parse consecutive lists of lines. The number of values in the first line gives the record."""
    before = 0
    for lines in batches:
        if before == 0:
            record = record_for(len(lines[0].split()) if lines else len(AXIS_NAMES))
        yield parse_lines(lines, record, before)
        before += len(lines)


def warn_of_cut_number(path: Path, record: Record | None = None) -> None:
    """Warn if the text may have been cut inside its last number, since it then still parses.

    `record` is what a header declares, by which a last float without a point is suspect too.
    """
    data = as_utf8(path.read_bytes()) if needs_whole(path) else mapped(path)
    if not re.fullmatch(rb"[.0-9]", data[-1:]):
        return
    *lines, last_line = data[-_TAIL_BYTES:].splitlines()[-_TAIL_ROWS:]
    last = _last_number(last_line)
    is_row = re.compile(rb"[0-9][ \t,;|]+[-+.0-9]").search
    earlier = [_last_number(line) for line in lines if is_row(line)]
    shorter_than = sum(_digits(last) < _digits(number) for number in earlier)
    is_coarser = bool(earlier) and shorter_than >= 0.9 * len(earlier)
    floats = [t.base.kind == "f" and n not in ("rgb", "rgba") for n, t in (record or {}).items()]
    if is_row(last_line) and (is_coarser or (any(floats[-1:]) and last.isdigit())):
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
    blocks: Callable[[], Iterable[bytes]],
    record: Record,
    points: int,
    at_once: int | None,
    unpack: Callable[[Columns], Columns] = dict,
) -> Iterator[Columns]:
    """As `read_records`, from blocks that must hold `points` lines in all.

    A file of several parts is parsed twice, first to find the types that hold all its values.
    """
    is_split = at_once is not None and points > at_once
    whole = [] if is_split else list(_parse_blocks(blocks(), record, points))

    def tables() -> Iterable[Columns]:
        return whole or _parse_blocks(blocks(), record, points)

    types = _types_that_hold(tables(), record)

    def typed() -> Iterator[Columns]:
        return (unpack(_in_types(table, types)) for table in tables())

    return with_exact_fields(lambda: regrouped(typed, at_once, has_fixed_types=True), record)


def _parse_blocks(blocks: Iterable[bytes], record: Record, points: int) -> Iterator[Columns]:
    """Blocks of whole lines in the `_parsed_types`. A wrong count outranks a cut last line."""
    found = 0
    for block, following in pairwise(chain(blocks, [None])):
        assert block is not None
        table = _parse_with_pyarrow(block, record)
        lines = [] if table else [x for x in text_lines(block) if not x.startswith(b"#")]
        first, found = found, found + (len(next(iter(table.values()))) if table else len(lines))
        if following is None and found != points:
            raise count_mismatch(points, found)
        yield table or _parse_with_numpy(lines, record, first)


def _parsed_types(record: Record) -> Record:
    """Text is parsed as float64, which holds all but the widest integers exactly."""
    return {n: t if t.base.itemsize == 8 else np.dtype(("f8", t.shape)) for n, t in record.items()}


def _parse_with_pyarrow(body: bytes, record: Record) -> Columns | None:
    """Parse a long text of plain numbers quickly. None if it needs `_parse_with_numpy`."""
    if len(body) < _BYTES_WORTH_PYARROW or any(dtype.shape for dtype in record.values()):
        return None
    import pyarrow as pa
    import pyarrow.csv

    types = {name: pa.from_numpy_dtype(dtype) for name, dtype in _parsed_types(record).items()}
    if re.match(rb"[ \t]|[^\r\n]*(\t|  | [\r\n])", body):  # The first line is padded.
        body = single_spaced(body)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=list(types)),
            pyarrow.csv.ParseOptions(delimiter=" ", quote_char=False),
            pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if any(table[name].null_count for name in record):
        return None
    return {name: np.ascontiguousarray(table[name]) for name in without_padding(record)}


def parse_lines(lines: Sequence[bytes], record: Record, points_before: int = 0) -> Columns:
    """Parse one record from each line."""
    table = _parse_with_pyarrow(b"\n".join(lines), record)
    table = table or _parse_with_numpy(lines, record, points_before)
    return _in_types(table, _types_that_hold([table], record))


def _parse_with_numpy(lines: Sequence[bytes], record: Record, points_before: int) -> Columns:
    width = sum(math.prod(dtype.shape) for dtype in record.values())
    if sum(map(len, lines)) < width * len(lines):  # NumPy would allocate the whole table first.
        raise _bad_line(lines, points_before, width, "the lines are too short")
    parsed = packed_type(_parsed_types(record))
    try:
        table = np.loadtxt(lines, parsed, comments=None, ndmin=1) if lines else np.zeros(0, parsed)
    except ValueError as error:
        raise _bad_line(lines, points_before, width, str(error)) from None
    return {name: np.ascontiguousarray(table[name]) for name in without_padding(record)}


def _bad_line(lines: Iterable[bytes], points_before: int, width: int, otherwise: str) -> SpcliError:
    for number, line in enumerate(lines, points_before + 1):
        words = line.decode(errors="replace").split()
        if len(words) != width:
            return SpcliError(f"point {number:,} has {len(words)} values, but needs {width}")
        for word in words:
            try:
                float(word)
            except ValueError:
                return SpcliError(f"point {number:,} has '{word[:40]}', which is not a number")
    return SpcliError(f"cannot read the points: {otherwise}")


def _types_that_hold(tables: Iterable[Columns], record: Record) -> Record:
    """The header's types, but for the columns in which they would lose what the text says."""
    types = {name: dtype.base for name, dtype in without_padding(record).items()}
    for table in tables:
        types = {name: dtype for name, dtype in types.items() if _holds(dtype, table[name], name)}
    return types


def _holds(dtype: np.dtype[Any], values: Array, name: str) -> bool:
    if (typed := converted(values, dtype)) is values:
        return True
    if dtype.kind != "f":
        return bool((typed == values).all())
    # Survey coordinates are often declared as float32 and printed with more digits.
    allowed = 1e-4 if name.lower() in tuple(AXIS_NAMES) else np.finfo("f8").max
    with np.errstate(all="ignore"):
        return not (np.abs(typed - values) > allowed).any()


def _in_types(table: Columns, types: Record) -> Columns:
    return {name: converted(v, types.get(name, v.dtype)) for name, v in table.items()}
