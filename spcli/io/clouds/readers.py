"""Reading a cloud from a file of any format."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from spcli.data.cloud import PointCloud
from spcli.data.crs import Crs
from spcli.data.units import Units, parse_units
from spcli.errors import SpcliError, listing, located, option, suggest, warn
from spcli.io.clouds import stamps
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.formats import (
    BAG,
    LAS,
    RAW,
    detect_format,
    prj_beside,
)
from spcli.io.files import PathLike, read_head, read_small_text
from spcli.io.pipes import is_pipe, standard_input
from spcli.resources import bundled

SAMPLE_PREFIX = "sample:"
_MAX_PRJ_BYTES = 1 << 20


def locate(source: PathLike) -> Path:
    """The file that a path, a `sample:NAME` or a command's `-` stands for."""
    if is_pipe(source):
        return standard_input()
    if not (isinstance(source, str) and source.startswith(SAMPLE_PREFIX)):
        return Path(source)
    samples, name = bundled("samples", ".npz"), source.removeprefix(SAMPLE_PREFIX)
    if name not in samples:
        raise SpcliError("there is no such sample", suggest(name, samples, "samples"))
    return samples[name]


def read_cloud(
    path: PathLike,
    fields: Sequence[str] | str | None = None,
    dtype: DTypeLike | None = None,
    *,
    units: str | None = None,
    decimal: str | None = None,
    topic: str | None = None,
    frame: int | None = None,
) -> PointCloud:
    """Read a cloud with every field that it has, in the file's own values and types.

    `fields` names the columns of a file without a header, with `_` for one to leave out, and
    `dtype` is the type of a `.bin`'s values. `units`, such as "ft", overrides the file's own.
    `decimal` is a text's decimal mark, where that is ambiguous. `topic` and `frame` are for bags.
    """
    options = ReadOptions(_checked_names(fields), _checked_dtype(dtype), decimal, topic, frame)
    stated = None if units is None else parse_units(units)
    if decimal not in (None, ".", ","):
        raise SpcliError(f"{option('decimal', decimal)} is not a point or a comma")
    if frame is not None and frame < 0:
        raise SpcliError(f"{option('frame', frame)} is negative, and frames count from 0")
    name = str(path) if frame is None else f"{path}#{frame}"
    with located(name):
        file = locate(path)
        found = detect_format(file, stated_raw=fields is not None)
        if found is not BAG and (topic, frame) != (None, None):
            raise SpcliError(
                f"{option('topic')} and {option('frame')} are for bags, and this is not one"
            )
        contents = found.function(found.reader)(file, options)
        cloud = _cloud(contents, name, stated, None if found is BAG or file.is_dir() else file)
    if any(name != "_" and cloud.field_name(name) is None for name in options.names or ()):
        own = listing(cloud.fields)
        warn(f"{path} names its own fields ({own}), so {option('fields')} was not used")
    if options.dtype is not None and found is not RAW and cloud["x"].dtype != options.dtype:
        warn(f"{path} states its own types, so {option('dtype')} was not used")
    return cloud


def read_las_in_parts(path: str, at_once: int, units: str | None) -> Iterator[PointCloud]:
    stated = None if units is None else parse_units(units)
    with located(path):
        for contents in LAS.function("read_parts")(file := locate(path), at_once):
            yield _cloud(contents, path, stated, file)


def _cloud(contents: Contents, name: str, stated: Units | None, file: Path | None) -> PointCloud:
    cloud = contents.cloud(name)
    details = cloud.details
    if details.crs is None and file and (prj := prj_beside(file)):
        with located(prj):
            details.crs = Crs(str(prj), read_small_text(prj, _MAX_PRJ_BYTES).strip())
    if file and details.stamp is None:
        stamps.restore_stamp(details, read_head(file, stamps.HEAD_BYTES))
    details.units = stated or details.units
    return cloud


def _checked_names(fields: Sequence[str] | str | None) -> list[str] | None:
    if fields is None:
        return None
    names = [name.strip() for name in (fields.split(",") if isinstance(fields, str) else fields)]
    real = [name for name in names if name != "_"]
    if not real or "" in real or len(set(real)) < len(real):
        raise SpcliError(
            f"{option('fields', ','.join(names))} has an empty or repeated name",
            "Name each column once, such as x,y,z,intensity, with _ for one to leave out.",
        )
    return names


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        # To NumPy a bare "float" has 64 bits, and to C it has 32.
        checked = None if dtype in ("float", "int") else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        checked = None
    if checked is None or checked.kind not in "iuf" or checked.itemsize > 8:
        raise SpcliError(
            f"{option('dtype', str(dtype))} is not a type such as float16, float32 or float64"
        )
    return checked
