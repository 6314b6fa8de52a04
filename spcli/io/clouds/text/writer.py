"""Writing rows of text under a header."""

import re
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.csv

from spcli.data.cloud import PointCloud
from spcli.io.clouds.columns import Losses, columns_of, flattened, widened
from spcli.io.clouds.contents import Columns


def write(file: BinaryIO, cloud: PointCloud, path: Path) -> Losses:
    columns = flattened(columns_of(cloud))
    mark, separator = ("", ",") if path.suffix.lower() == ".csv" else ("# ", " ")
    file.write(f"{mark}{separator.join(map(_header_cell, columns))}\n".encode())
    write_rows(file, columns, separator)
    return []


def _header_cell(name: str) -> str:
    # A spreadsheet would run a name that starts like a formula.
    name = re.sub(r"^(?=\s*[-=+@])", "'", re.sub(r"[\r\n\t]", " ", name))
    return name if re.fullmatch(r"\w+", name) else '"' + name.replace('"', '""') + '"'


def write_rows(file: BinaryIO, columns: Columns, separator: str) -> None:
    # A float32's shortest digits would read back as another float64.
    table = pa.table(
        {n: v.astype("f8") if v.dtype.kind == "f" else widened(v) for n, v in columns.items()}
    )
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    pyarrow.csv.write_csv(table, file, options)
