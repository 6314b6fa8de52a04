"""What formats share: text headers, binary records, and splitting a file into parts."""

import mmap
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.cloud import EXACT_PREFIX
from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.clouds.columns import Losses, converted, rounding_error, with_exact_restored
from spcli.io.clouds.contents import Columns

MAX_HEADER_BYTES = 1 << 20
MAX_VALUES_PER_POINT = 1 << 16
LINE = re.compile(rb"[^\r\n]*(?:\r{0,2}\n|\r|$)")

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
    """Binary records in parts."""

    def parts() -> Iterator[Columns]:
        for table in read_rows(path, start, packed_type(record), points, at_once):
            yield unpack({name: table[name] for name in without_padding(record)})

    return with_exact_fields(parts, record)


def with_exact_fields(parts: Callable[[], Iterator[Columns]], record: Record) -> Iterator[Columns]:
    """The parts, in which an `exact_NAME` replaces NAME if it matches it in all of them."""
    exact = {name for name in record if name.startswith(EXACT_PREFIX)}
    for columns in parts() if exact else ():
        exact -= with_exact_restored(columns).keys()
    for columns in parts():
        for name in exact & columns.keys():
            columns[name.removeprefix(EXACT_PREFIX)] = columns.pop(name)
        yield columns


def regrouped(
    blocks: Callable[[], Iterator[Columns]], at_once: int | None, has_fixed_types: bool = False
) -> Iterator[Columns]:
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
                may_widen = not has_fixed_types and any(t.kind != "f" for t in types.values())
                for other in blocks() if may_widen else ():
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
