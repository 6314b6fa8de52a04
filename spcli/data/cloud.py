"""Points as a file holds them."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array, read_only
from spcli.data.units import Units
from spcli.errors import SpcliError, listing, option

COLORS = ("r", "g", "b")
EXACT_PREFIX = "exact_"
_ALIASES = {"red": "r", "green": "g", "blue": "b"}


@dataclass(frozen=True)
class Adjustments:
    """What was done to a cloud after reading it, in this order."""

    fields: dict[str, str] = field(default_factory=dict)
    transform: list[list[float]] | None = None
    recenter: list[float] | None = None  # What was subtracted.
    crop: list[float] | None = None
    outliers: int | None = None  # How many were removed.
    normals: bool = False

    @property
    def moves_points(self) -> bool:
        return self.transform is not None or self.recenter is not None


@dataclass(frozen=True)
class LasSource:
    """What it takes to write a LAS file's points again as they were."""

    header: Any
    records: Array


@dataclass(frozen=True)
class LasLayout:
    """What is demanded of a LAS file that is written. None leaves it to the cloud."""

    version: str | None = None
    scales: tuple[float, ...] | None = None
    has_extra_bytes: bool = True


@dataclass
class CloudDetails:
    """What spcli knows of a cloud beside its fields. It is not part of the public interface."""

    color_scale_inferred: bool = False
    adjustments: Adjustments = field(default_factory=Adjustments)
    selected: Array | None = None  # The points inside a crop.
    kept_classes: tuple[int, ...] | None = ()  # Held back, beside noise. None holds back nothing.
    units: Units | None = None
    crs: Crs | None = None
    crs_is_stated: bool = False  # By the user, so that it holds for moved points too.
    las: LasSource | None = None
    las_layout: LasLayout = LasLayout()
    organized: tuple[int, int] | None = None  # The width and height, if the points form an image.
    viewpoint: tuple[float, ...] | None = None  # PCD's sensor pose: x, y, z, then qw, qx, qy, qz.
    unread: tuple[str, ...] = ()  # What else the file holds, such as "the faces".
    own_sweep: "PointCloud | None" = None  # Of joined sweeps: the one whose points come first.
    stamp: int | None = None  # Of a bag's frame: its header's time, in nanoseconds.
    frame_id: str | None = None  # Of a bag's frame: the name of its coordinate frame.


class PointCloud:
    """Named fields with one value, or one row of values, for each point. x, y and z are required.

    Fields keep their own types. Colours are `r`, `g` and `b`, and run up to `color_scale`.
    """

    def __init__(self, fields: Mapping[str, ArrayLike], source: str = "the cloud") -> None:
        self._fields = _checked(fields)
        self.source = source
        self.color_scale, inferred = infer_color_scale(self._fields)
        self.details = CloudDetails(inferred)

    @property
    def units(self) -> Units | None:
        """What x, y and z count, if the file or the caller says. Voxelizing converts to metres."""
        return self.details.units or (self.details.crs.units if self.details.crs else None)

    @property
    def fields(self) -> Mapping[str, Array]:
        return MappingProxyType(self._fields)

    @property
    def xyz(self) -> Array:
        """[N, 3]: float32 where that holds the file's values, else float64."""
        columns = [self._fields[axis] for axis in AXIS_NAMES]
        return np.stack(columns, axis=1, dtype=np.result_type(np.float32, *columns))

    @property
    def finite(self) -> Array:
        x, y, z = (np.isfinite(self._fields[axis]) for axis in AXIS_NAMES)
        return x & y & z

    def __len__(self) -> int:
        return len(self._fields["x"])

    def __getitem__(self, name: str) -> Array:
        """One value for each point. `name_2` is the third column of a field that has several."""
        found = self._find(name)
        if found is not None and found.ndim == 1:
            return found
        if found is not None:
            raise SpcliError(
                f"the field '{name}' has {found.shape[1]} values for each point",
                f"Name one of them: {name}_0 to {name}_{found.shape[1] - 1}.",
            )
        indexed = re.fullmatch(r"(.+)_([0-9]{1,9})", name)
        table = self._find(indexed[1]) if indexed else None
        if indexed and table is not None and table.ndim == 2 and int(indexed[2]) < table.shape[1]:
            return table[:, int(indexed[2])]
        others = [other for other in self._fields if other not in tuple(AXIS_NAMES)]
        like = next((other for other in others if name.lower() in other.lower()), "FIELD")
        raise SpcliError(
            f"there is no field '{name}'. The fields are: {listing(self._fields, 60)}",
            f"Supply it with {option('fields', {name: '0'})}, "
            f"or from another with {option('fields', {name: f'{like}/255'})}.",
        )

    def take(self, points: Array | slice) -> "PointCloud":
        taken = self.with_fields(self._fields)
        taken._fields = {name: read_only(values[points]) for name, values in self._fields.items()}
        details = taken.details
        if details.selected is not None:
            details.selected = details.selected[points]
        if details.las is not None:
            details.las = replace(details.las, records=details.las.records[points])
        if details.organized and not np.array_equal(
            np.arange(len(self))[points], np.arange(len(self))
        ):
            details.organized = None
        return taken

    def with_fields(self, fields: Mapping[str, Array]) -> "PointCloud":
        changed = copy.copy(self)
        changed.details = copy.copy(self.details)
        changed._fields = {name: read_only(values) for name, values in fields.items()}
        return changed

    def field_name(self, name: str) -> str | None:
        """The field that a name stands for, in any letter case."""
        if name in self._fields:
            return name
        wanted = _ALIASES.get(name.lower(), name.lower())
        matches = [key for key in self._fields if key.lower() == wanted]
        return matches[0] if len(matches) == 1 else None

    def _find(self, name: str) -> Array | None:
        # Readers put the values of a file's `exact_NAME` back under NAME.
        key = self.field_name(name) or self.field_name(name.removeprefix(EXACT_PREFIX))
        return None if key is None else self._fields[key]

    def __repr__(self) -> str:
        return f"PointCloud({len(self)} points; {listing(self._fields)})"


def canonical_name(name: str) -> str:
    lower = name.lower()
    return _ALIASES.get(lower, lower if lower in (*AXIS_NAMES, *COLORS, "intensity") else name)


def _checked(fields: Mapping[str, ArrayLike]) -> dict[str, Array]:
    checked: dict[str, Array] = {}
    for name, values in fields.items():
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
            raise SpcliError(f"the field '{name}' is not a column of real numbers")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        # A field that has the short name already keeps it.
        key = name if canonical_name(name) in fields else canonical_name(name)
        if key in checked:
            raise SpcliError(f"two fields stand for '{key}': {listing(fields)}")
        checked[key] = read_only(array)
    missing = [axis for axis in AXIS_NAMES if axis not in checked or checked[axis].ndim != 1]
    if missing:
        raise SpcliError(
            f"there are no coordinates {listing(missing)}. The fields are: {listing(checked)}"
        )
    for name, array in checked.items():
        if len(array) != len(checked["x"]):
            raise SpcliError(f"'{name}' has {len(array):,} values, but x has {len(checked['x']):,}")
    return checked


def infer_color_scale(fields: Mapping[str, Array]) -> tuple[int | None, bool]:
    """The colours' full scale, and whether it had to be told from their values."""
    if not all(name in fields for name in COLORS):
        return None, False
    colors = [fields[name] for name in COLORS]
    # Wider types settle nothing: many LAS files keep 8-bit colours in their 16 bits.
    if all(color.dtype == np.uint8 for color in colors):
        return 255, False
    top: Any = max(np.max(color, where=np.isfinite(color), initial=0) for color in colors)
    return next((scale for scale in (1, 255) if float(top) <= scale), 65535), True
