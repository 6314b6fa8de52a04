"""Feather and Parquet."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from spcli.data.cloud import CloudDetails, PointCloud
from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, warn
from spcli.io.clouds import stamps
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.numpy_files import TABLE_NAMES, from_arrays


def read_parquet(path: Path, _: ReadOptions) -> Contents:
    import pyarrow.parquet

    return _read(path, "Parquet", lambda file: pyarrow.parquet.ParquetFile(file).read())


def read_feather(path: Path, _: ReadOptions) -> Contents:
    import pyarrow.feather

    return _read(path, "Feather", lambda file: pyarrow.feather.read_table(file, memory_map=False))


def write(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    import pyarrow.feather
    import pyarrow.parquet

    table = pa.table({name: _column(values) for name, values in cloud.fields.items()})
    if stamp := stamps.stamp_line(cloud.details):
        table = table.replace_schema_metadata({stamps.KEY: stamp})
    if path.suffix.lower() == ".parquet":
        pyarrow.parquet.write_table(table, file)
    else:
        pyarrow.feather.write_feather(table, file)
    return []


def _column(values: Array) -> Any:
    flat = pa.array(np.ascontiguousarray(values).ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _read(path: Path, kind: str, read_table: Callable[[Any], Any]) -> Contents:
    data = path.read_bytes()  # pyarrow cannot open a name that is not UTF-8.
    try:
        table = read_table(pa.BufferReader(data))
        table.validate(full=True)
        names = table.column_names
        columns = [_numbers(column.combine_chunks()) for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        for mark in (b"PAR1", b"ARROW1", b"FEA1"):  # A whole file ends as it starts.
            if data.startswith(mark) and not data.endswith(mark):
                raise SpcliError(
                    f"the {kind} file is cut short: its {len(data):,} bytes end without a footer"
                ) from None
        raise SpcliError(f"pyarrow cannot read it as {kind}: {str(error)[:200]}") from None
    if len(set(names)) < len(names):
        raise SpcliError(f"two columns have one name: {listing(names)}")
    named = dict(zip(names, columns, strict=True))
    fields = {name: values for name, values in named.items() if values is not None}
    skipped = [name for name in names if name not in fields]
    if skipped:
        warn(f"{path}: left out the columns that are not numbers: {listing(skipped)}")
    lower = {name.lower() for name in fields}
    metadata, crs = table.schema.metadata or {}, None
    if not lower >= set(AXIS_NAMES) and lower & set(TABLE_NAMES):  # As in PDAL's column `xyz`.
        fields, crs = from_arrays(fields, None).fields, _crs(path, metadata)
    unread = [f"the column '{name}'" for name in skipped]
    stamp = metadata.pop(stamps.KEY, b"")
    unread += [f"the table's {key.decode(errors='replace')!r} metadata" for key in metadata]
    details = CloudDetails(crs=crs, unread=tuple(unread))
    stamps.restore_stamp(details, stamp)
    return Contents(fields, details)


def _crs(path: Path, metadata: dict[bytes, bytes]) -> Crs | None:
    """GeoParquet's. Writers put WGS 84 for a cloud without one, so degrees count as none."""
    with suppress(KeyError, TypeError, ValueError):
        geo = json.loads(metadata[b"geo"])
        system = geo["columns"][geo["primary_column"]]["crs"]
        if system["type"] != "GeographicCRS":
            return Crs(str(path), json.dumps(system))
    return None


def _numbers(column: Any) -> Array | None:
    """A null becomes NaN. Lists of one length become a field with several values."""
    kinds = pa.types
    if kinds.is_dictionary(column.type):
        return _numbers(column.dictionary_decode())
    lists = kinds.is_list, kinds.is_large_list, kinds.is_fixed_size_list
    if any(test(column.type) for test in lists):
        return _table(column)
    if kinds.is_timestamp(column.type) or kinds.is_duration(column.type):
        column = column.cast(pa.int64())
    elif kinds.is_decimal(column.type) or (kinds.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    numeric = kinds.is_integer, kinds.is_floating, kinds.is_boolean
    if not any(test(column.type) for test in numeric):
        return None
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _table(column: Any) -> Array | None:
    flat, lengths = _numbers(column.flatten()), column.value_lengths().unique().to_pylist()
    lengths = lengths or [getattr(column.type, "list_size", 0)]
    if flat is None or flat.ndim != 1 or len(lengths) != 1 or not lengths[0]:
        return None
    return flat.reshape(len(column), lengths[0])
