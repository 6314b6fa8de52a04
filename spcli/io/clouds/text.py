"""Points as rows of text.

pyarrow parses each block of lines as it is if it can, and otherwise after the rows are tidied.
"""

import re
from collections.abc import Iterator
from itertools import compress, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv

from spcli.data.cloud import CloudDetails
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError, option
from spcli.io.clouds import text_records
from spcli.io.clouds.arrow import nulls_as_nan
from spcli.io.clouds.columns import Losses, columns_of, flattened, widened
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.formats import TEXT
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import LINE, MAX_HEADER_BYTES, count_mismatch, regrouped
from spcli.io.clouds.text_layout import (
    COMMENT,
    COUNT,
    MISSING,
    SPACE,
    TextLayout,
    column_names,
    find_layout,
    is_blank,
    is_missing,
    row_cells,
    stated_units,
    with_later_values,
)
from spcli.io.clouds.text_records import single_spaced, utf8_blocks, warn_of_cut_number

_SAMPLED_ROWS, _JUDGED_ROWS = 100, 100_000
_NUMBER_TYPES = {pa.float64(), pa.int64(), pa.null()}

needs_whole = text_records.needs_whole


def read(path: Path, options: ReadOptions) -> Iterator[Contents]:
    layout = find_layout(_head(next(utf8_blocks(path))), options.decimal)
    layout = with_later_values(layout, _lines_that_may_fill_gaps(path, layout))
    # A pipe has no extension, and there a line with the count marks Leica's PTS.
    suffix = path.suffix.lower()
    is_pts = suffix == ".pts" or (suffix not in TEXT.extensions and bool(layout.counts))
    names = column_names(layout, options.names, is_pts)
    units = None if options.are_units_stated else stated_units(layout, path)
    named = [(index, name) for index, name in enumerate(names) if name not in ("", "_")]
    unread = tuple(f"the column '{name}'" for index, name in named if not layout.numeric[index])
    numeric = {name: index for index, name in named if layout.numeric[index]}

    def columns() -> Iterator[Columns]:
        for index, table in enumerate(_tables(utf8_blocks(path), layout)):
            if index == 0 and layout.header is None and options.names is None:
                _refuse_numbered_rows(table.slice(0, _JUDGED_ROWS))
            # A batch's columns need no copy. A file without rows still has its fields.
            for rows in table.to_batches() if len(table) else [table] * (index == 0):
                yield {
                    name: np.asarray(rows[i], np.float64 if name in tuple(AXIS_NAMES) else None)
                    for name, i in numeric.items()
                }

    for part in regrouped(columns, options.part_length(8 * len(numeric))):
        yield Contents(part, CloudDetails(units=units, unread=unread))
    if layout.numeric[-1]:
        warn_of_cut_number(path)


def _head(block: bytes) -> list[str]:
    """The lines that the layout is inferred from."""
    lines, rows = [], 0
    for line in LINE.finditer(block, 0, MAX_HEADER_BYTES):
        if rows == _SAMPLED_ROWS or not line[0] or (line.end() == MAX_HEADER_BYTES < len(block)):
            break
        lines.append(line[0].decode().rstrip("\r\n"))
        rows += bool(re.match(rb"[\s\"]*[-+.0-9]", line[0]))
    return lines


def _lines_that_may_fill_gaps(path: Path, layout: TextLayout) -> Iterator[str]:
    """The lines of each block in which pyarrow does not find the `empty` columns empty too."""
    for block in _below_header(utf8_blocks(path), layout):
        table = _parse_if_clean(block, layout)
        if table is None or any(table[index].null_count < len(table) for index in layout.empty):
            yield from map(bytes.decode, bytes(block).splitlines())


def _below_header(blocks: Iterator[bytes], layout: TextLayout) -> Iterator[memoryview]:
    first = next(blocks)
    start = sum(len(line[0]) for line in islice(LINE.finditer(first), len(layout.above)))
    yield memoryview(first)[start:]
    yield from (memoryview(block) for block in blocks)


def _tables(blocks: Iterator[bytes], layout: TextLayout) -> Iterator[Any]:
    """A pyarrow table of the rows in each block."""
    counts, points, line = list(layout.counts), 0, len(layout.above)
    for block in _below_header(blocks, layout):
        table = _parse_if_clean(block, layout)
        if table is None:
            rows = _tidy_rows(str(block, "utf-8"), line, layout, counts)
            table = _parse(pa.py_buffer("\n".join(rows).encode()), layout, "\t", ".")
        for i, column in enumerate(table.columns):
            if column.null_count:
                table = table.set_column(i, str(i), nulls_as_nan(column, f"number {i + 1}"))
        body = np.frombuffer(block, np.uint8)  # NumPy counts eight times as fast as bytes.
        line += int(np.count_nonzero(body == ord("\n")) or np.count_nonzero(body == ord("\r")))
        points += len(table)
        yield table
    if counts and sum(counts) != points:
        raise count_mismatch(sum(counts), points)


def _parse(body: Any, layout: TextLayout, separator: str, decimal: str) -> Any:
    keys = [str(index) for index in range(len(layout.numeric))]
    if body.size == 0:
        return pa.table({key: pa.array([], pa.float64()) for key in keys})
    texts = {key: pa.binary() for key in keys if not layout.numeric[int(key)]}
    # Two spaces in a row are no empty cell.
    gaps = [case(gap) for gap in MISSING if gap or separator != SPACE for case in (str, str.upper)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=keys),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=texts, decimal_point=decimal, null_values=gaps),
    )


def _parse_if_clean(body: memoryview, layout: TextLayout) -> Any:
    """The table, or None if the rows need tidying, as where one may be blank or a remark."""
    table = _parse_as_it_is(body, layout)
    if table is None and layout.separator == SPACE:  # Columns are often aligned by padding.
        return _parse_as_it_is(single_spaced(body), layout)
    return table


def _parse_as_it_is(body: bytes | memoryview, layout: TextLayout) -> Any:
    try:
        table = _parse(pa.py_buffer(body), layout, layout.separator, layout.decimal)
    except pa.ArrowInvalid:
        return None
    numbers = list(compress(table.columns, layout.numeric))
    if numbers[0].null_count or {column.type for column in numbers} - _NUMBER_TYPES:
        return None
    for index, column in enumerate(table.columns if len(table) else ()):
        if not layout.numeric[index] and _has_doubtful_text(column, index, layout.separator):
            return None
    return table


def _has_doubtful_text(column: Any, index: int, separator: str) -> bool:
    """A first cell may start a comment. Between spaces, an empty cell means that a row is short."""
    patterns = [r"^[\s\"']*[#/%!]"] * (index == 0) + ["^$"] * (separator == SPACE)
    if not patterns:
        return False
    from pyarrow import compute

    return bool(compute.any(compute.match_substring_regex(column, "|".join(patterns))).as_py())


def _refuse_numbered_rows(table: Any) -> None:
    """Surveyors put each point's number first, and often its northing before its easting."""
    kinds = [column.type for column in table.columns]
    if kinds[:3] != [pa.int64(), pa.float64(), pa.float64()] or kinds[3:4] in ([], [pa.binary()]):
        return
    numbers, first, second, third = (column.to_numpy() for column in table.columns[:4])
    if np.isnan(third).all() or len(np.unique(numbers)) < 0.9 * len(numbers):
        return
    is_survey = kinds[-1] == pa.binary() or min(np.abs(first).min(), np.abs(second).min()) > 1000
    if is_survey or (len(table) > 4 and kinds[3] == pa.float64()):
        rest = ",_" * (len(kinds) - 4)
        raise SpcliError(
            "the first column could be x, or the points' numbers",
            f"Pass {option('fields', '_,y,x,z' + rest)} for number, northing, easting, z; "
            f"{option('fields', '_,x,y,z' + rest)} for number, easting, northing, z; "
            f"or {option('fields', 'x,y,z,_' + rest)} if it is x.",
        )


def _wrong_width(number: int, found: int, width: int) -> SpcliError:
    counts = f"line {number:,} has {found} values, but the other rows have {width}"
    if found < width:
        return SpcliError(counts, "Complete the row, or remove it.")
    extra = "an extra value" if found == width + 1 else f"{found - width} extra values"
    return SpcliError(counts, f"So line {number:,} has {extra}. A remark must start with #.")


def _tidy_rows(text: str, first: int, layout: TextLayout, counts: list[int]) -> Iterator[str]:
    """Each row as plain numbers between tabs. The counts of further scans join `counts`."""
    width, header = len(layout.numeric), [name.lower() for name in layout.header or ()]
    grouping = "," if layout.decimal == "." else "."
    marks = dict.fromkeys(f"{grouping}'\N{NBSP}\N{NNBSP}+", "")
    plain = str.maketrans(marks | {layout.decimal: ".", "\N{MINUS SIGN}": "-"})
    grouped = re.compile(rf"\D?[0-9]{{1,3}}(\{grouping}[0-9]{{3}})+(\{layout.decimal}[0-9]*)?")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), first + 1):
        if is_blank(line) or COMMENT.match(line):
            continue
        if counts and (count := COUNT.fullmatch(line)):  # A PTS file counts each of its scans.
            counts.append(int(count[1]))
            continue
        cells = row_cells(line, layout.separator, width)
        if header and [cell.lower() for cell in cells] == header:
            continue  # Files that were joined repeat their header.
        if len(cells) != width:
            raise _wrong_width(number, len(cells), width)
        for index, (cell, numeric) in enumerate(zip(cells, layout.numeric, strict=True)):
            if not numeric or is_missing(cell):
                cells[index] = "" if numeric else "-"
                continue
            cells[index] = cell.translate(plain)
            try:
                float(cells[index].replace("_", "?").encode("ascii", "replace"))
                sound = grouping not in cell or bool(grouped.fullmatch(cell))
            except ValueError:
                sound = False
            if not sound:
                raise SpcliError(f"line {number:,} has '{cell[:40]}', which is not a number")
        yield "\t".join(cells)


def write(file: BinaryIO, parts: Parts, path: Path) -> Losses:
    columns = flattened(columns_of(parts.first))
    suffix, names = path.suffix.lower(), [_inert(name) for name in columns]
    if not all(re.fullmatch(r"\w+", name) for name in names):  # PDAL wants all in quotes, or none.
        names = ['"' + name.replace('"', '""') + '"' for name in names]
    separator = "," if suffix == ".csv" else " "
    # Readers of .xyz expect only numbers and comments. PDAL reads .txt, and knows no comments.
    mark = "# " if suffix == ".xyz" else ""
    file.write(f"{mark}{separator.join(names)}\n".encode())
    for part in parts:
        write_rows(file, flattened(columns_of(part)), separator)
    return []


def _inert(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return re.sub(r"^(?=\s*[-=+@])", "'", re.sub(r"[\r\n\t]", " ", name))


def write_rows(file: BinaryIO, columns: Columns, separator: str) -> None:
    # A float32's shortest digits would read back as another float64.
    table = pa.table(
        {n: v.astype("f8") if v.dtype.kind == "f" else widened(v) for n, v in columns.items()}
    )
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    pyarrow.csv.write_csv(table, file, options)
