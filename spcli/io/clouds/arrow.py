"""Feather and Parquet."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from spcli.data.cloud import CloudDetails
from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing
from spcli.io.clouds import stamps
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.contents import Columns, Contents, ReadOptions, points_that_fit
from spcli.io.clouds.numpy_files import TABLE_NAMES, from_arrays
from spcli.io.clouds.parts import Parts
from spcli.io.clouds.records import mapped, regrouped
from spcli.io.files import read_head

_GROUP_ROWS = 1 << 18  # Fixed, so that the bytes do not depend on how the cloud was split.
_LARGEST_BATCH = 64 << 20  # In bytes on disk, on average.


def needs_whole(path: Path) -> bool:
    """Whether a file has lists, which are a field only if all have the same length.

    A Feather file of version 1, or with very large batches, is read whole too.
    """
    import pyarrow.parquet

    if (head := read_head(path)).startswith(b"PAR1"):
        with _opened(path, "Parquet") as file:
            types = pyarrow.parquet.read_schema(file).types
    elif head.startswith(b"ARROW1"):
        with _opened(path, "Feather") as file:
            reader = pa.ipc.open_file(file)
            if file.size() > _LARGEST_BATCH * reader.num_record_batches:
                return True
            types = reader.schema.types
    else:
        return True
    return any(pa.types.is_list(kind) or pa.types.is_large_list(kind) for kind in types)


def read_parquet(path: Path, options: ReadOptions) -> Iterator[Contents]:
    import pyarrow.parquet

    with _opened(path, "Parquet") as file:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
        at_once = options.part_length(_row_bytes(parquet.schema_arrow))

        def tables() -> Iterator[Any]:
            if at_once is None or parquet.metadata.num_rows <= at_once:
                yield parquet.read()
            else:
                batches = parquet.iter_batches(at_once)
                yield from (pa.Table.from_batches([batch]) for batch in batches)

        yield from _parts(path, parquet.schema_arrow, tables, at_once)


def read_feather(path: Path, options: ReadOptions) -> Iterator[Contents]:
    import pyarrow.feather

    with _opened(path, "Feather") as file:
        if options.at_once is None:
            table = pyarrow.feather.read_table(file, memory_map=False)
            yield from _parts(path, table.schema, lambda: iter([table]), None)
            return
        reader = pa.ipc.open_file(file)

        def tables() -> Iterator[Any]:
            batches = map(reader.get_batch, range(reader.num_record_batches))
            return (pa.Table.from_batches([batch]) for batch in batches)

        yield from _parts(
            path, reader.schema, tables, options.part_length(_row_bytes(reader.schema))
        )


def write(file: BinaryIO, parts: Parts, path: Path) -> Losses:
    import pyarrow.parquet

    schema = pa.schema((n, _column(values[:0]).type) for n, values in parts.first.fields.items())
    if stamp := stamps.stamp_line(parts.first.details):
        schema = schema.with_metadata({stamps.KEY: stamp})
    if path.suffix.lower() == ".parquet":
        writer = pyarrow.parquet.ParquetWriter(file, schema)
    else:
        writer = pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))
    rows = points_that_fit(_GROUP_ROWS, _row_bytes(schema))
    with writer:
        for group in regrouped(lambda: (dict(part.fields) for part in parts), rows):
            writer.write_table(pa.table([*map(_column, group.values())], schema=schema))
    return []


def _row_bytes(schema: Any) -> int:
    """As if every value had 64 bits."""
    return 8 * sum(getattr(kind, "list_size", 1) for kind in schema.types)


def _column(values: Array) -> Any:
    flat = pa.array(np.ascontiguousarray(values).ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    with pa.OSFile(os.fsencode(path)) as file:  # As bytes, the name need not be UTF-8.
        try:
            yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            data = mapped(path)
            for mark in (b"PAR1", b"ARROW1", b"FEA1"):  # A whole file ends as it starts.
                if data[: len(mark)] == mark != data[-len(mark) :]:
                    raise SpcliError(
                        f"the {kind} file is cut short: its {len(data):,} bytes have no footer"
                    ) from None
            raise SpcliError(f"pyarrow cannot read it as {kind}: {str(error)[:200]}") from None


def _parts(
    path: Path, schema: Any, tables: Callable[[], Iterator[Any]], at_once: int | None
) -> Iterator[Contents]:
    if len(set(schema.names)) < len(schema.names):
        raise SpcliError(f"two columns have one name: {listing(schema.names)}")
    metadata = schema.metadata or {}
    stamp = metadata.pop(stamps.KEY, b"")
    for fields in regrouped(lambda: map(_numeric_columns, tables()), at_once):
        unread = [f"the column '{name}'" for name in schema.names if name not in fields]
        unread += [f"the table's {key.decode(errors='replace')!r} metadata" for key in metadata]
        details, lower = CloudDetails(unread=tuple(unread)), {name.lower() for name in fields}
        stamps.restore_stamp(details, stamp)
        if not lower >= set(AXIS_NAMES) and lower & set(TABLE_NAMES):  # As in PDAL's column `xyz`.
            fields, details.crs = dict(from_arrays(fields, None).fields), _crs(path, metadata)
        yield Contents(fields, details)


def _numeric_columns(table: Any) -> Columns:
    table.validate(full=True)
    columns = {name: _numbers(table[name].combine_chunks(), name) for name in table.column_names}
    return {name: values for name, values in columns.items() if values is not None}


def _crs(path: Path, metadata: dict[bytes, bytes]) -> Crs | None:
    """GeoParquet's CRS. Writers state WGS 84 for a cloud without one, so degrees count as none."""
    with suppress(KeyError, TypeError, ValueError):
        geo = json.loads(metadata[b"geo"])
        system = geo["columns"][geo["primary_column"]]["crs"]
        if system["type"] != "GeographicCRS":
            return Crs(str(path), json.dumps(system))
    return None


def nulls_as_nan(column: Any, name: str) -> Any:
    """The column as float64, which must hold its integers exactly."""
    try:
        return column.cast(pa.float64())
    except pa.ArrowInvalid:
        raise SpcliError(
            f"the column {name} has empty cells, and integers too large for a float",
            "Fill the empty cells, or remove the column.",
        ) from None


def _numbers(column: Any, name: str) -> Array | None:
    """A column's numbers, or None. A null is NaN, and lists of one length become a table."""
    kinds = pa.types
    if kinds.is_dictionary(column.type):
        return _numbers(column.dictionary_decode(), name)
    lists = kinds.is_list, kinds.is_large_list, kinds.is_fixed_size_list
    if any(test(column.type) for test in lists):
        return _table(column, name)
    if kinds.is_timestamp(column.type) or kinds.is_duration(column.type):
        column = column.cast(pa.int64())
    elif kinds.is_decimal(column.type) or (kinds.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    if kinds.is_integer(column.type) and column.null_count:
        column = nulls_as_nan(column, repr(name))
    numeric = kinds.is_integer, kinds.is_floating, kinds.is_boolean
    if not any(test(column.type) for test in numeric):
        return None
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _table(column: Any, name: str) -> Array | None:
    flat = _numbers(column.flatten(), name)
    lengths = column.drop_null().value_lengths().unique().to_pylist()
    lengths = lengths or [getattr(column.type, "list_size", 0)]
    if flat is None or flat.ndim != 1 or len(lengths) != 1 or not lengths[0]:
        return None
    if not column.null_count:
        return flat.reshape(-1, lengths[0])
    table = np.full(
        (len(column), lengths[0]), np.nan, flat.dtype if flat.dtype.kind == "f" else "f8"
    )
    table[np.asarray(column.is_valid())] = flat.reshape(-1, lengths[0])
    return table
