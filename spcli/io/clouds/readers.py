"""Reading a cloud from a file of any format, whole or in parts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from spcli.data.cloud import CloudDetails, PointCloud, canonical_name
from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES
from spcli.data.units import parse_units
from spcli.errors import SpcliError, listing, located, option, suggest, warn
from spcli.io.clouds import stamps
from spcli.io.clouds.contents import ReadOptions
from spcli.io.clouds.formats import BAG, detect_format, prj_beside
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

    Args:
        path: A file in any format that spcli reads, or a bundled `sample:NAME`.
        fields: The names of the columns of a file without a header, with `_` for one to leave out.
        dtype: The type of a `.bin` file's values.
        units: The units of the coordinates, such as "ft". They override the file's.
        decimal: The decimal mark of a text file, where it is ambiguous.
        topic: The topic to read from a bag.
        frame: The number of the bag's frame to read, from 0.
    """
    (cloud,) = read_cloud_parts(
        path, None, fields, dtype, units=units, decimal=decimal, topic=topic, frame=frame
    )
    return cloud


def read_cloud_parts(
    path: PathLike,
    at_once: int | None,
    fields: Sequence[str] | str | None = None,
    dtype: DTypeLike | None = None,
    *,
    units: str | None = None,
    decimal: str | None = None,
    topic: str | None = None,
    frame: int | None = None,
    exactly: bool = False,
) -> Iterator[PointCloud]:
    """Yield a cloud in consecutive parts of `at_once` points, with `read_cloud`'s arguments.

    Unless `exactly`, wide points come in shorter parts. There is at least one part, and only the
    last may be shorter than the rest. A file that cannot be split is one part. All parts have the
    same fields and types, but a colour scale that the file does not state is inferred from each
    part alone.
    """
    names, stated = _checked_names(fields), None if units is None else parse_units(units)
    kind = _checked_dtype(dtype)
    options = ReadOptions(names, kind, decimal, topic, frame, at_once, bool(units), exactly)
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
        for index, contents in enumerate(found.read(file, options)):
            cloud = contents.cloud(name)
            cloud.details.units = stated or cloud.details.units
            if found is not BAG and not file.is_dir():
                _add_prj_and_stamp(cloud.details, file)
            if index == 0:
                _check_unused_names(cloud, names or ())
            yield cloud


def is_read_in_parts(path: PathLike, fields: Sequence[str] | str | None = None) -> bool:
    """Whether `read_cloud_parts` can split this file, and so reads it in bounded memory."""
    with located(path):
        file = locate(path)
        return detect_format(file, stated_raw=fields is not None).splits(file)


def _check_unused_names(cloud: PointCloud, names: Sequence[str]) -> None:
    """A file's header overrules `fields`, which may be meant for other files of the same batch."""
    fields = [name.lower() for name in cloud.fields]
    stated = [canonical_name(name) for name in names]
    axes = [[name for name in order if name in tuple(AXIS_NAMES)] for order in (fields, stated)]
    if len(stated) == len(fields) and len(axes[1]) == 3 and axes[0] != axes[1]:
        raise SpcliError(
            f"{option('fields', ','.join(names))} contradicts its header: {listing(cloud.fields)}",
            f"{option('fields')} is for files without a header. Leave it out, and swap axes with "
            f"{option('transform')} if the header is wrong.",
        )
    if any(name != "_" and cloud.field_name(name) is None for name in names):
        warn(
            f"{cloud.source}: {option('fields')} names fields that the file's header does not. "
            f"It is read by its header: {listing(cloud.fields)}"
        )


def _add_prj_and_stamp(details: CloudDetails, file: Path) -> None:
    if details.crs is None and (prj := prj_beside(file)):
        with located(prj):
            details.crs = Crs(str(prj), read_small_text(prj, _MAX_PRJ_BYTES).strip())
    if details.stamp is None:
        stamps.restore_stamp(details, read_head(file, stamps.HEAD_BYTES))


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
