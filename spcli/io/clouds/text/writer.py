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
    suffix, names = path.suffix.lower(), [_inert(name) for name in columns]
    if not all(re.fullmatch(r"\w+", name) for name in names):  # PDAL wants all in quotes, or none.
        names = ['"' + name.replace('"', '""') + '"' for name in names]
    separator = "," if suffix == ".csv" else " "
    # Readers of .xyz expect only numbers and comments. PDAL reads .txt, and knows no comments.
    mark = "# " if suffix == ".xyz" else ""
    file.write(f"{mark}{separator.join(names)}\n".encode())
    write_rows(file, columns, separator)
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
