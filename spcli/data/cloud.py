"""A point cloud: named fields for each point, and what its file says about them."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from spcli.data.crs import Crs
from spcli.data.tensor import AXIS_NAMES, Array, read_only
from spcli.data.units import Units
from spcli.errors import SpcliError, listing, option

COLORS, NORMALS = ("r", "g", "b"), ("nx", "ny", "nz")
EXACT_PREFIX = "exact_"
_ALIASES = {"red": "r", "green": "g", "blue": "b"}
# CloudCompare's and PDAL's names for LAS's fields, where they are more than another spelling.
_SYNONYMS = {
    "infrared": "nir",
    "nearinfrared": "nir",
    "scanchannel": "scannerchannel",
    "scandirection": "scandirectionflag",
    "flightlineedge": "edgeofflightline",
    **{f"{name}flag": name for name in ("synthetic", "keypoint", "withheld", "overlap")},
}


@dataclass(frozen=True)
class Adjustments:
    """The steps that were applied to a cloud after reading it, in this order."""

    fields: dict[str, str] = field(default_factory=dict)
    transform: list[list[float]] | None = None
    recenter: list[float] | None = None  # The point that was subtracted.
    crop: list[float] | None = None
    outliers: int | None = None  # How many were removed.
    normals: bool = False

    @property
    def moves_points(self) -> bool:
        return self.transform is not None or self.recenter is not None


class LasSource(Protocol):
    """The header and point records of the LAS file that a cloud was read from."""

    header: Any
    records: Array
    decoded: dict[str, Array]  # The fields that have been asked for so far.

    def field(self, name: str) -> Array: ...

    def take(self, points: Array | slice) -> "LasSource": ...


class Fields(Mapping[str, Array]):
    """A cloud's read-only fields. Those of a LAS file stay in its records until they are used.

    `fields | {"name": values}` adds or replaces fields, and decodes none of the others.
    """

    def __init__(self, columns: Mapping[str, Array | None], las: LasSource | None = None) -> None:
        """A column of None is the field of that name in `las`."""
        decoded = {} if las is None else las.decoded
        self.las = las
        self.columns = {
            name: None if values is None or values is decoded.get(name) else read_only(values)
            for name, values in columns.items()
        }

    @property
    def replaced(self) -> list[str]:
        """The fields whose values are not those of the LAS records."""
        return [name for name, values in self.columns.items() if values is not None]

    def __getitem__(self, name: str) -> Array:
        if (values := self.columns[name]) is not None:
            return values
        assert self.las is not None
        return self.las.field(name)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def __or__(self, other: Mapping[str, Array]) -> "Fields":
        return Fields({**self.columns, **other}, self.las)

    def __ror__(self, other: Mapping[str, Array]) -> dict[str, Array]:
        return {**other, **self}


@dataclass(frozen=True)
class LasLayout:
    """The options for writing a LAS file. Where one is None, the cloud decides."""

    version: str | None = None
    scales: tuple[float, ...] | None = None
    has_extra_bytes: bool = True


@dataclass(frozen=True)
class Labelling:
    """What `run` wrote into a cloud, so that a model is never scored on classes that it copied."""

    field: str  # The field with the model's classes. Empty if `run --channels` wrote none.
    codes: tuple[int, ...] = ()  # The ASPRS code of each of the model's classes, if it has them.
    kept: tuple[int, ...] = ()  # The codes of `--keep-classes`.
    box: tuple[float, ...] | None = None  # Of `--relabel-box`.


@dataclass
class CloudDetails:
    """A cloud's metadata. It is not part of the public interface."""

    color_scale_inferred: bool = False
    adjustments: Adjustments = field(default_factory=Adjustments)
    selected: Array | None = None  # The points inside a crop.
    kept_classes: tuple[int, ...] | None = ()  # They stay, as noise does. With None, none does.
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
    labelling: Labelling | None = None


class PointCloud:
    """Named fields with one value, or one row of values, for each point.

    Fields keep their types. Colours are `r`, `g` and `b`, and run up to `color_scale`.

    Args:
        fields: An array for each name, with x, y and z among them. Or a structured array, or a
            table of [points, 3 or more] whose columns become x, y, z, column3 and so on.
        source: What error messages call the cloud.
    """

    def __init__(
        self, fields: Mapping[str, ArrayLike] | ArrayLike, source: str = "the cloud"
    ) -> None:
        self._fields = fields if isinstance(fields, Fields) else Fields(_checked(_named(fields)))
        self.source = source
        self.color_scale, inferred = infer_color_scale(self._fields)
        self.details = CloudDetails(inferred, las=self._fields.las)

    @property
    def units(self) -> Units | None:
        """The units of x, y and z, if they are stated. Voxelizing converts them to metres."""
        return self.details.units or (self.details.crs.units if self.details.crs else None)

    @property
    def fields(self) -> Fields:
        """A read-only mapping from each field's name to its values."""
        return self._fields

    @property
    def xyz(self) -> Array:
        """[N, 3]: float32 where that holds the file's values, else float64."""
        columns = [self._fields[axis] for axis in AXIS_NAMES]
        return np.stack(columns, axis=1, dtype=np.result_type(np.float32, *columns))

    @property
    def finite(self) -> Array:
        """For each point, whether all its coordinates are finite."""
        if set(AXIS_NAMES).isdisjoint(self._fields.replaced):  # LAS stores them as integers.
            return np.ones(len(self), bool)
        x, y, z = (np.isfinite(self._fields[axis]) for axis in AXIS_NAMES)
        return x & y & z

    def __len__(self) -> int:
        las = self._fields.las
        return len(self._fields["x"] if las is None else las.records)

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
        """The points that a mask, indices or a slice selects."""
        las, columns = self._fields.las, self._fields.columns
        columns = {name: None if v is None else v[points] for name, v in columns.items()}
        taken = self.with_fields(Fields(columns, None if las is None else las.take(points)))
        details = taken.details
        if details.selected is not None:
            details.selected = details.selected[points]
        if details.organized:
            order = np.arange(len(self))
            details.organized = details.organized if np.array_equal(order[points], order) else None
        return taken

    def with_fields(self, fields: Mapping[str, Array]) -> "PointCloud":
        """A cloud with the same metadata, and these fields for the same points."""
        changed = copy.copy(self)
        changed._fields = fields if isinstance(fields, Fields) else Fields(fields, self.fields.las)
        changed.details = copy.copy(self.details)
        changed.details.las = changed.fields.las
        if not set(COLORS) <= changed.fields.keys():
            changed.color_scale = None
        return changed

    def field_name(self, name: str) -> str | None:
        """The field that a name stands for, in any letter case."""
        if name in self._fields:
            return name
        wanted = _ALIASES.get(name.lower(), name.lower())
        matches = [key for key in self._fields if key.lower() == wanted]
        return matches[0] if len(matches) == 1 else None

    def field_like(self, name: str) -> str | None:
        """As `field_name`, but also in another program's spelling, such as `ReturnNumber`."""
        if (key := self.field_name(name)) is not None:
            return key
        matches = [key for key in self._fields if plain_name(key) == plain_name(name)]
        if len(matches) > 1:
            raise SpcliError(
                f"several fields could be '{name}': {listing(matches)}",
                f"Choose one, as with {option('fields', {name: matches[0]})}.",
            )
        return matches[0] if matches else None

    def _find(self, name: str) -> Array | None:
        # Readers put the values of a file's `exact_NAME` back under NAME.
        key = self.field_like(name) or self.field_name(name.removeprefix(EXACT_PREFIX))
        return None if key is None else self._fields[key]

    def __repr__(self) -> str:
        return f"PointCloud({len(self)} points; {listing(self._fields)})"


def canonical_name(name: str) -> str:
    """The name that a cloud gives a file's field: `r` for `Red`, and `x` for `X`."""
    lower = name.lower()
    return _ALIASES.get(lower, lower if lower in (*AXIS_NAMES, *COLORS, "intensity") else name)


def plain_name(name: str) -> str:
    """Without letter case, separators and CloudCompare's prefix, in which programs differ."""
    plain = re.sub(r"[\s_]", "", name.lower().removeprefix("scalar_"))
    return _SYNONYMS.get(plain, plain)


def normal_names(names: Collection[str]) -> list[tuple[str, str, str]]:
    """The fields that hold a normal's x, y and z, such as `nx`, `Nx`, `NormalX` or `normal_0`."""
    firsts = (name for name in names if re.fullmatch(r"nx|normals?:?[x0]", plain_name(name)))
    triples = ((n, n[:-1] + chr(ord(n[-1]) + 1), n[:-1] + chr(ord(n[-1]) + 2)) for n in firsts)
    return [triple for triple in triples if all(name in names for name in triple)]


def _named(table: Mapping[str, ArrayLike] | ArrayLike) -> Mapping[str, ArrayLike]:
    if hasattr(table, "keys"):  # A data frame and an opened .npz are no Mapping to `isinstance`.
        return dict(table)  # type: ignore[arg-type]
    array = _array("the cloud", table)
    if array.dtype.names:
        return {name: array.reshape(-1)[name] for name in array.dtype.names}
    if array.ndim != 2 or array.shape[1] < 3:
        raise SpcliError(f"the array has shape {list(array.shape)}, not [points, 3 or more]")
    names = [*AXIS_NAMES, *(f"column{index}" for index in range(3, array.shape[1]))]
    return dict(zip(names, array.T, strict=True))


def _array(what: str, values: Any) -> Array:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:  # Ragged rows, or a tensor on a GPU.
        raise SpcliError(f"{what} is not an array of numbers: {error}") from None


def _checked(fields: Mapping[str, ArrayLike]) -> dict[str, Array]:
    checked: dict[str, Array] = {}
    for name, values in fields.items():
        if not isinstance(name, str):
            raise SpcliError(f"the field name {name!r} is not text")
        array = _array(f"the field '{name}'", values)
        if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
            raise SpcliError(f"the field '{name}' is not a column of real numbers")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        # A field that has the short name already keeps it.
        key = name if canonical_name(name) in fields else canonical_name(name)
        if key in checked:
            raise SpcliError(f"two fields stand for '{key}': {listing(fields)}")
        checked[key] = array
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
    """The colours' full scale, and whether it was inferred from their values."""
    if not all(name in fields for name in COLORS):
        return None, False
    colors = [fields[name] for name in COLORS]
    # Wider types settle nothing: many LAS files keep 8-bit colours in their 16 bits.
    if all(color.dtype == np.uint8 for color in colors):
        return 255, False
    top: Any = max(
        np.max(c, where=c.dtype.kind != "f" or np.isfinite(c), initial=0) for c in colors
    )
    return next((scale for scale in (1, 255) if float(top) <= scale), 65535), True
