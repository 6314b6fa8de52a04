"""Inferring a text file's separator, header and decimal mark from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from spcli.data.tensor import AXIS_NAMES
from spcli.data.units import Units, parse_units, short_name
from spcli.errors import SpcliError, listing, option, warn

SPACE = " "
# A spreadsheet's #REF! or ##### starts a bad row, and not a comment.
COMMENT = re.compile(r"\s*[\"']?(?!#N/A|#[A-Z/0]+[!?]|###+[,;\t][-+.0-9])(#+|//+|%+|!)\s*")
COUNT = re.compile(r"[\s\"']*([0-9]{1,18})[\s\"',;|]*")

_SEPARATORS = (";", "\t", "|", ",", SPACE)
_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?(([0-9][0-9.,'\N{NBSP}\N{NNBSP}]*(?<=[0-9.])|[.,][0-9]+)([eE][-+]?[0-9]+)?"
    r"|nan|inf|infinity)",
    re.IGNORECASE,
)
_REMARK = re.compile(r"(?<=\s)(#(?!N/A)|//).*")
MISSING = ("", "na", "n/a", "null", "none", "#n/a")
_ALIASES = {"easting": "x", "east": "x", "northing": "y", "north": "y", "elevation": "z"}
_ALIASES |= {"elev": "z", "height": "z", "points:0": "x", "points:1": "y", "points:2": "z"}
_ANGLES = {"lat", "latitude", "lon", "long", "lng", "longitude"}
_FIELD_WORDS = {*AXIS_NAMES, *_ANGLES, "id", "intensity", "red", "time", "label", "n", "e"}
_PTS_FIELDS = {4: ["intensity"], 6: ["r", "g", "b"], 7: ["intensity", "r", "g", "b"]}  # By width.
_UNIT_SUFFIX = re.compile(r"(.+?)\s*(?:[(\[]\s*([\w-]+)\s*[)\]]|_(m|cm|mm|ft))")


@dataclass(frozen=True)
class TextLayout:
    separator: str
    numeric: tuple[bool, ...]  # Whether each column holds numbers.
    above: Sequence[str]  # The lines before the first point.
    header: list[str] | None = None
    units: dict[str, str] = field(default_factory=dict)  # What the header says of x, y and z.
    decimal: str = "."
    empty: frozenset[int] = frozenset()  # The columns in which no value was seen.

    @property
    def counts(self) -> list[int]:
        """The numbers of points that are stated above the first."""
        return [int(count[1]) for count in map(COUNT.fullmatch, self.above) if count]


def split_cells(line: str, separator: str) -> list[str]:
    if separator == SPACE:
        line = line.replace("\t", SPACE).strip()
    if '"' in line:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = re.split(" +", line) if separator == SPACE else line.split(separator)
    return [cell.strip().strip("'") for cell in cells]


def row_cells(line: str, separator: str, width: int) -> list[str]:
    """A row's cells, without a remark after them or empty ones beyond `width`."""
    cells = split_cells(_REMARK.sub("", line) if "#" in line or "/" in line else line, separator)
    if len(cells) < width:  # The mark may be in a cell of text.
        cells = split_cells(line, separator)
    while len(cells) > width and not cells[-1]:
        cells.pop()
    return cells


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_blank(line: str) -> bool:
    return not line.strip(' \t\r\n,;|"\0\x1a')


def find_layout(lines: Sequence[str], decimal: str | None) -> TextLayout:
    """Infer the layout from the first lines. `with_later_values` completes it."""
    rows = {i: line for i, line in enumerate(lines) if not (is_blank(line) or COMMENT.match(line))}
    fits = {separator: _fit(rows.values(), separator) for separator in _SEPARATORS}
    separator = max(fits, key=lambda each: fits[each][0])
    numeric = fits[separator][1]
    table = {i: split_cells(line, separator) for i, line in rows.items() if numeric}
    first = next((i for i, cells in table.items() if _is_point(cells, numeric)), None)
    if first is None:
        return _without_points(lines)
    sample = [cells for i, cells in table.items() if i >= first and len(cells) == len(numeric)]
    header, units = _find_header(lines[:first], separator, numeric)
    if header is None:
        _refuse_ambiguous_columns(sample, separator, first)
    elif units and not any(units.values()):  # They may have a row below the header.
        below = split_cells(lines[first - 1], separator)
        units = {
            n: cell.strip("()[]") for n, cell in zip(header, below, strict=False) if n in units
        }
    decimal = decimal or _decimal_mark(sample)
    has_numbers = [any(map(is_number, column)) for column in zip(*sample, strict=True)]
    empty = frozenset(i for i, found in enumerate(has_numbers) if numeric[i] and not found)
    return TextLayout(separator, numeric, lines[:first], header, units, decimal, empty)


def with_later_values(layout: TextLayout, lines: Iterable[str]) -> TextLayout:
    """The first value in an `empty` column says whether it holds numbers or text."""
    numeric, empty = list(layout.numeric), layout.empty
    known = [holds and index not in empty for index, holds in enumerate(numeric)]
    for line in lines if empty else ():
        cells = row_cells(line, layout.separator, len(numeric))
        filled = {i for i in empty if len(cells) == len(numeric) and not is_missing(cells[i])}
        if filled and _is_point(cells, known) and not COMMENT.match(line):
            for index in filled:
                numeric[index] = is_number(cells[index])
            if not (empty := empty - filled):
                break
    return replace(layout, numeric=tuple(numeric), empty=empty)


def _fit(rows: Iterable[str], separator: str) -> tuple[int, tuple[bool, ...]]:
    """How many numbers this separator finds in rows of the commonest width, and where."""
    split = (split_cells(row, separator) for row in rows)
    table = [cells for cells in split if sum(map(is_number, cells)) >= 2]
    if not table:
        return 0, ()
    width = Counter(map(len, table)).most_common(1)[0][0]
    columns = list(zip(*(cells for cells in table if len(cells) == width), strict=True))
    numbers = [sum(map(is_number, column)) for column in columns]
    numeric = tuple(map(_holds_numbers, columns))
    if sum(count > 0 for count in numbers) < 3:
        return 0, ()
    # Decimal commas also split on commas, but leave pieces such as "5 2" between them.
    broken = any(re.fullmatch(r"[0-9]+[ \t;|]+-?[0-9]+.*", cell) for c in columns for cell in c[:5])
    # In "1 , 2 , 3" the spaces only pad the real separator.
    broken |= all(column[0] in _SEPARATORS for column in columns[1::2])
    return (0 if broken else sum(numbers)), numeric


def _holds_numbers(column: Sequence[str]) -> bool:
    """Whether a column is empty, or has numbers and at most some bad cells."""
    column = [_REMARK.sub("", f" {cell}").strip() for cell in column]
    numbers, gaps = sum(map(is_number, column)), sum(map(is_missing, column))
    return 2 * (numbers + gaps) > len(column) if numbers else gaps == len(column)


def _is_point(cells: Sequence[str], numeric: Sequence[bool]) -> bool:
    """Whether a row is a point and not a title. A point with a bad cell is refused later."""
    if (numbers := sum(map(is_number, cells))) < 2:
        return False
    if len(cells) != len(numeric):
        return numbers == sum(not is_missing(cell) for cell in cells)
    words = sum(not (is_number(cell) or is_missing(cell)) for cell in compress(cells, numeric))
    starts_as_title = numeric[0] and not (is_number(cells[0]) or is_missing(cells[0]))
    return words < numbers and (not starts_as_title or numbers + 1 >= sum(numeric))


def _without_points(lines: Sequence[str]) -> TextLayout:
    filled = [line for line in lines if not is_blank(line)]
    for separator in _SEPARATORS if filled else ():
        names, units = _names(_header_cells(filled[-1], separator))
        if set(AXIS_NAMES) <= set(names):
            return TextLayout(separator, (True,) * len(names), lines, names, units)
    if len(filled) == 1 and (count := COUNT.fullmatch(filled[0])) and not int(count[1]):
        return TextLayout(SPACE, (True,) * 3, lines)
    raise SpcliError("this text has no rows of three or more numbers")


def _header_cells(line: str, separator: str) -> list[str]:
    mark = COMMENT.match(line)
    line = line.replace(mark[1], "", 1) if mark else line
    line = re.sub(r"^\s*(fields|columns)\s*[:=]?\s+", "", line, flags=re.IGNORECASE)
    if separator == SPACE:  # A unit in brackets belongs to the name before it.
        line = re.sub(r"(?<=\w) +(?=[(\[])", "", line)
    return split_cells(line, separator)


def _names(cells: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """A header's names, with aliases such as "easting" as x, y and z, and their units."""
    names, units = list(cells), {}
    for aliases in ({axis: axis for axis in AXIS_NAMES}, _ALIASES):
        for index, cell in enumerate(cells):
            found = _UNIT_SUFFIX.fullmatch(cell)
            word, unit = (found[1], found[2] or found[3]) if found else (cell, "")
            axis, others = aliases.get(word.lower()), names[:index] + names[index + 1 :]
            if axis and axis not in others:
                names[index], units[axis] = axis, unit
    return names, units


def _find_header(
    above: Sequence[str], separator: str, numeric: Sequence[bool]
) -> tuple[list[str] | None, dict[str, str]]:
    width, unnamed = len(numeric), None
    for line in reversed(above):
        for tried in dict.fromkeys((separator, *_SEPARATORS)):
            names, units = _names(_header_cells(line, tried))
            while len(names) > width and not names[-1]:
                names.pop()
            if set(AXIS_NAMES) <= set(names):
                if len(names) == width:
                    return names, units
                # Prose may mention x, y and z too.
                is_prose = COMMENT.match(line) or separator == SPACE
                if tried == separator and (names[0] in tuple(AXIS_NAMES) or not is_prose):
                    return names, units
            elif len(names) == width and tried == separator and not is_blank(line):
                known = _FIELD_WORDS & {name.lower() for name in names}
                plain = separator != SPACE and all(names[1:]) and not COMMENT.match(line)
                unnamed = unnamed or (names if known or plain else None)
    return unnamed, {}


def _refuse_ambiguous_columns(sample: Sequence[Sequence[str]], separator: str, first: int) -> None:
    is_whole = [all(re.fullmatch(r"-?[0-9]*", cell) for cell in cells) for cells in sample]
    top = [cell for cell in sample[0] if cell] if sample else []
    if separator != SPACE and top == list(map(str, range(len(top)))) and not all(is_whole[1:2]):
        raise SpcliError(
            f"line {first + 1} could be a point, or the column numbers that pandas writes",
            "Write x,y,z there if it is a header, or 0.0 for 0 if it is a point.",
        )
    has_leading_zeros = any(re.match("0[0-9]", cell) for cells in sample for cell in cells[1::2])
    if separator == "," and all(is_whole) and has_leading_zeros:
        raise SpcliError(
            "its commas could separate whole numbers, or be decimal commas as well",
            "Save it with semicolons between the values, or with decimal points.",
        )


def _decimal_mark(sample: Sequence[Sequence[str]]) -> str:
    numbers = [cell for cells in sample for cell in cells if is_number(cell)]
    with_comma = [cell for cell in numbers if "," in cell]
    if both := [cell for cell in with_comma if "." in cell]:
        return max(".,", key=both[0].rfind)
    if not with_comma:
        return "."
    if not all(re.fullmatch(r"\D?[1-9][0-9]{0,2}(,[0-9]{3})+", cell) for cell in with_comma):
        return ","
    if any("." in cell for cell in numbers) or any(cell.count(",") > 1 for cell in with_comma):
        return "."
    for column in zip(*sample, strict=True):
        if len({"," in cell for cell in column if is_number(cell)}) == 2:
            cell = with_comma[0]
            raise SpcliError(
                f"'{cell}' could be {cell.replace(',', '.')} or {cell.replace(',', '')}",
                f"Pass {option('decimal', ',')} for the first, "
                f"or {option('decimal', '.')} for the second.",
            )
    return ","


def stated_units(layout: TextLayout, path: Path) -> Units | None:
    """The units that the header gives, with a warning if they do not settle every axis."""
    words = [layout.units.get(axis, "") for axis in AXIS_NAMES]
    x, y, z = map(short_name, words)
    if words[0].lower() in ("deg", "degree", "degrees"):
        return Units("degree", words[2] or "metre", None)
    if x and y in (x, None):
        return parse_units(f"{x},{z or x}")
    if {x, y, z} - {"m", None}:
        stated = (f"{a} in {unit}" for a, unit in zip(AXIS_NAMES, (x, y, z), strict=True) if unit)
        warn(
            f"{path}: its header has {listing(stated)}, which gives x and y no common unit. "
            f"The header's units are not applied: pass {option('units')}"
        )
    return None


def column_names(layout: TextLayout, stated: Sequence[str] | None, is_pts: bool) -> list[str]:
    """The name of each column: from the header, `stated` or its position. "" or _ skips one."""
    header, width = layout.header, len(layout.numeric)
    filled = width  # A separator at the end of each row leaves a column that needs no name.
    while filled - 1 in layout.empty:
        filled -= 1
    has_axes = set(AXIS_NAMES) <= set(header or ())
    if stated is not None and not (has_axes and len(header or ()) >= width - 1):
        names = list(stated)
    elif header is None:
        labels = layout.numeric.index(True)  # Names of points may stand before their coordinates.
        names = [f"column{index}" for index in range(filled)]
        known = [*AXIS_NAMES, *_PTS_FIELDS.get(filled, ())] if is_pts else AXIS_NAMES
        names[labels : labels + len(known)] = known
    elif has_axes:
        names = header
    else:
        hint = f"Name the columns with {option('fields')}."
        if _ANGLES & {name.lower() for name in header}:
            hint = f"Reproject degrees to metres first. {hint}"
        raise SpcliError(
            f"the header does not say which columns are x, y and z: {listing(header)}", hint
        )
    if not filled <= len(names) <= width:
        hint = f"Name each with {option('fields')}, or correct the header."
        if layout.separator == "," and filled > len(names):
            hint += " Are its commas decimal commas too?"
        raise SpcliError(
            f"the rows have {filled} values, but {len(names)} are named: {listing(names)}", hint
        )
    counts = Counter(name for name in compress(names, layout.numeric) if name not in ("", "_"))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise SpcliError(f"two columns are named '{twice[0]}'")
    return names
