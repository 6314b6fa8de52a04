"""Reading text. pyarrow parses the rows: as they are if it can, and else once they are tidied."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from spcli.data.cloud import CloudDetails
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.data.units import parse_units
from spcli.errors import SpcliError, listing, option, warn
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.records import MAX_HEADER_BYTES, count_mismatch, warn_of_cut_number
from spcli.io.clouds.text.layout import (
    COMMENT,
    COUNT,
    TextLayout,
    column_names,
    find_layout,
    is_blank,
    is_missing,
    split_cells,
)
from spcli.io.text import as_utf8

_SAMPLED_ROWS = 100
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")


def read(path: Path, options: ReadOptions) -> Contents:
    data = as_utf8(path.read_bytes())
    head = _head(data)
    lines = [line.decode().rstrip("\r\n") for line in head]
    layout = find_layout(lines, options.decimal)
    names = column_names(layout, options.names, path.suffix.lower() == ".pts")
    start = sum(map(len, head[: layout.first_row]))
    counts = [
        int(found[1]) for line in lines[: layout.first_row] if (found := COUNT.fullmatch(line))
    ]
    try:
        table = _parse(pa.py_buffer(data)[start:], layout, layout.separator, layout.decimal)
    except pa.ArrowInvalid:
        table = None
    if table is None or not _is_clean(table, layout):
        tidy = "\n".join(_tidy_rows(data[start:].decode(), layout, counts)).encode()
        table = _parse(pa.py_buffer(tidy), layout, "\t", ".")
    if counts and sum(counts) != len(table):
        raise count_mismatch(sum(counts), len(table))
    if layout.header is None and options.names is None:
        _refuse_numbered_rows(table)
    fields, skipped = _fields(table, names, layout)
    if skipped:
        warn(f"{path}: left out the columns that are not numbers: {listing(skipped)}")
    if layout.numeric[-1]:
        warn_of_cut_number(path, data)
    units = parse_units(layout.units) if layout.units else None
    unread = tuple(f"the column '{name}'" for name in skipped)
    return Contents(fields, CloudDetails(units=units, unread=unread))


def _head(data: bytes) -> list[bytes]:
    lines, rows = [], 0
    for match in _LINE.finditer(data, 0, MAX_HEADER_BYTES):
        if rows == _SAMPLED_ROWS or not match[0] or (match.end() == MAX_HEADER_BYTES < len(data)):
            break
        lines.append(match[0])
        rows += bool(re.match(rb"[\s\"]*[-+.0-9]", match[0]))
    return lines


def _parse(body: Any, layout: TextLayout, separator: str, decimal: str) -> Any:
    keys = [str(index) for index in range(len(layout.numeric))]
    if body.size == 0:
        return pa.table({key: pa.array([], pa.float64()) for key in keys})
    texts = {
        key: pa.binary() for key, numeric in zip(keys, layout.numeric, strict=True) if not numeric
    }
    return pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=keys),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=texts, decimal_point=decimal, null_values=[""]),
    )


def _is_clean(table: Any, layout: TextLayout) -> bool:
    """An empty cell may be of a blank row or a doubled space, and a leading text a comment."""
    columns = (
        column for column, numeric in zip(table.columns, layout.numeric, strict=True) if numeric
    )
    return layout.numeric[0] and all(
        column.type in (pa.float64(), pa.int64()) and not column.null_count for column in columns
    )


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


def _tidy_rows(text: str, layout: TextLayout, counts: list[int]) -> Iterator[str]:
    width, header = len(layout.numeric), [name.lower() for name in layout.header or ()]
    grouping = "," if layout.decimal == "." else "."
    marks = dict.fromkeys(f"{grouping}'\N{NBSP}\N{NNBSP}+", "")
    plain = str.maketrans(marks | {layout.decimal: ".", "\N{MINUS SIGN}": "-"})
    grouped = re.compile(rf"\D?[0-9]{{1,3}}(\{grouping}[0-9]{{3}})+(\{layout.decimal}[0-9]*)?")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), layout.first_row + 1):
        if is_blank(line) or COMMENT.match(line):
            continue
        if counts and (count := COUNT.fullmatch(line)):  # A PTS file counts each of its scans.
            counts.append(int(count[1]))
            continue
        cells = split_cells(re.sub(r"\s+(#(?!N/A)|//).*", "", line), layout.separator)
        if header and [cell.lower() for cell in cells] == header:
            continue  # Files that were joined repeat their header.
        while len(cells) > width and not cells[-1]:
            cells.pop()
        if len(cells) != width:
            raise _wrong_width(number, len(cells), width)
        for index, (cell, numeric) in enumerate(zip(cells, layout.numeric, strict=True)):
            if not numeric or is_missing(cell):
                cells[index] = "nan"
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


def _fields(table: Any, names: list[str], layout: TextLayout) -> tuple[dict[str, Array], list[str]]:
    """The columns of numbers, and the names of the others."""
    arrays = [
        column.to_numpy() if numeric else None
        for column, numeric in zip(table.columns, layout.numeric, strict=True)
    ]
    # A separator at the end of each row leaves a column of nothing.
    while len(table) and arrays[-1] is not None and np.isnan(arrays[-1]).all() and len(arrays) > 3:
        if layout.header is not None and len(names) >= len(arrays):
            break
        arrays.pop()
        names = (
            names[: len(arrays)] if layout.header is None and len(names) > len(arrays) else names
        )
    if len(names) != len(arrays):
        hint = f"Name each with {option('fields')}, or correct the header."
        if layout.separator == "," and len(arrays) > len(names):
            hint += " Are its commas decimal commas too?"
        raise SpcliError(
            f"the rows have {len(arrays)} values, but {len(names)} are named: {listing(names)}",
            hint,
        )
    fields, skipped = {}, []
    for name, array in zip(names, arrays, strict=True):
        if name in ("", "_"):
            continue
        if name in fields:
            raise SpcliError(f"two columns are named '{name}'")
        if array is None:
            skipped.append(name)
        else:
            fields[name] = (
                array.astype(np.float64, copy=False) if name in tuple(AXIS_NAMES) else array
            )
    return fields, skipped
