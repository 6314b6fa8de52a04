"""Feather and Parquet."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing, warn


def read(path: Path, is_parquet: bool) -> dict[str, Array]:
    try:
        with pa.OSFile(str(path)) as file:
            if is_parquet:
                import pyarrow.parquet

                table = pyarrow.parquet.ParquetFile(file).read()
            else:
                import pyarrow.feather

                table = pyarrow.feather.read_table(file, memory_map=False)
        table.validate(full=True)
        names = table.column_names
        columns = [_numbers(column.combine_chunks()) for column in table.columns]
    except (pa.ArrowException, OSError, UnicodeError) as error:
        kind = "Parquet" if is_parquet else "Feather"
        raise SpcliError(
            f"the {kind} file of {path.stat().st_size:,} bytes is damaged or cut short "
            f"({str(error)[:200]})"
        ) from None
    if len(set(names)) < len(names):
        raise SpcliError(f"two columns have one name: {listing(names)}")
    named = dict(zip(names, columns, strict=True))
    if skipped := [name for name, values in named.items() if values is None]:
        warn(f"{path}: left out the columns that are not numbers: {listing(skipped)}")
    return {name: values for name, values in named.items() if values is not None}


def _numbers(column: Any) -> Array | None:
    """A null becomes NaN. Lists of one length become a field with several values."""
    kinds = pa.types
    if kinds.is_dictionary(column.type):
        return _numbers(column.dictionary_decode())
    if kinds.is_list(column.type) or kinds.is_fixed_size_list(column.type):
        flat, lengths = _numbers(column.flatten()), column.value_lengths().unique().to_pylist()
        regular = flat is not None and flat.ndim == 1 and len(lengths) == 1 and lengths[0]
        return flat.reshape(len(column), -1) if regular and flat is not None else None
    if kinds.is_timestamp(column.type) or kinds.is_duration(column.type):
        column = column.cast(pa.int64())
    elif kinds.is_decimal(column.type) or (kinds.is_boolean(column.type) and column.null_count):
        column = column.cast(pa.float64())
    numeric = kinds.is_integer, kinds.is_floating, kinds.is_boolean
    return (
        column.to_numpy(zero_copy_only=False)
        if any(test(column.type) for test in numeric)
        else None
    )
