"""Joining clouds, or the parts of one, without losing a field, a digit or a reference system."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from spcli.data.cloud import COLORS, Fields, PointCloud
from spcli.data.tensor import Array
from spcli.data.units import same_lengths
from spcli.errors import SpcliError, listing, option
from spcli.io.clouds.columns import Losses, converted, differs

SECONDS_IN_A_WEEK = 604_800
# For a cloud that lacks the field. Other floats are NaN there, and other integers 0.
_FILLS = {"return_number": 1, "number_of_returns": 1, **dict.fromkeys(("gps_time", *COLORS), 0)}


def concatenate(clouds: Sequence[PointCloud]) -> PointCloud:
    """One cloud with all the points in order. `Join` says how their differences are settled."""
    return Join(clouds).whole()


def is_beyond_a_week(times: Array) -> bool:
    """Whether GPS times cannot be seconds of the week, and so are standard time."""
    return bool(((times < 0) | (times > SECONDS_IN_A_WEEK)).any())


@dataclass
class _Column:
    """What the clouds hold under one name."""

    shape: tuple[int, ...]
    source: str  # The first that has it.
    types: set[np.dtype[Any]] = field(default_factory=set)
    clouds: int = 0  # How many have it.
    is_used: bool = False  # Whether any value is not zero.


class Join:
    """The clouds, each with the same fields, types, colour scale, CRS and LAS header.

    A field that a cloud lacks is filled in. Clouds in different units, coordinate systems or kinds
    of GPS time are refused. It takes several passes over `clouds`, and holds one at a time.
    """

    def __init__(self, clouds: Iterable[PointCloud]) -> None:
        self.losses = Losses()
        self._clouds = clouds
        self._columns: dict[str, _Column] = {}
        self._color_scales: dict[str, int] = {}  # Of each source, whose parts may infer less.
        self._recoded: set[str] = set()  # The fields that cannot stay in LAS records.
        self._las: Any = None  # The header that several LAS files share, as LasPoints.
        self._unlike_in_las: set[str] = set()  # The fields that those files encode differently.
        self._compare_metadata()
        for cloud in map(self._under_shared_header, clouds):
            self._add_fields(cloud)
        self._types = {name: self._common_type(name) for name in self._columns}
        self._recoded |= {name for name, each in self._columns.items() if len(each.types) > 1}
        if len(set(self._color_scales.values())) > 1:
            self._recoded |= set(COLORS)
        total = self._columns["x"].clouds
        partial = [name for name, column in self._columns.items() if column.clouds < total]
        self._recoded |= set(partial)
        if used := [name for name in partial if self._columns[name].is_used]:
            self.losses.append(f"only some clouds have {listing(used)}, so the rest is filled in")

    def __iter__(self) -> Iterator[PointCloud]:
        return map(self._conform, self._clouds)

    def whole(self) -> PointCloud:
        parts = list(self)
        fields = parts[0].fields
        columns = {n: np.concatenate([part.fields[n] for part in parts]) for n in fields.replaced}
        las: Any = fields.las
        if las is not None:
            blocks = [part.fields.las.records.view(np.uint8) for part in parts if part.fields.las]
            las = replace(las, records=np.concatenate(blocks).view(las.records.dtype), decoded={})
        return parts[0].with_fields(Fields(fields.columns | columns, las))

    def _compare_metadata(self) -> None:
        files: dict[str, Any] = {}  # Each source's LAS header, if it has one.
        is_standard_time: dict[str, bool] = {}
        unread: dict[str, None] = {}
        labellings = set()
        for cloud in self._clouds:
            las: Any = cloud.details.las
            if not files:
                first = reference = cloud
            if cloud.source not in files:
                files[cloud.source] = las and replace(las, records=np.zeros(0), decoded={})
                unread |= dict.fromkeys(cloud.details.unread)
                labellings.add(cloud.details.labelling)
            reference = _better_referenced(reference, cloud)
            if "gps_time" in cloud.fields and (times := cloud.fields["gps_time"]).any():
                # Many headers say week time by default, whatever their points hold.
                is_stated = las is not None and las.header.fixed.global_encoding.gps_time_type
                if not is_standard_time.get(cloud.source):
                    is_standard_time[cloud.source] = bool(is_stated) or is_beyond_a_week(times)
        _check_same_times(is_standard_time)
        self._source, self._are_all_las = first.source, all(files.values())
        self._details = replace(first.details, las=None, selected=None, own_sweep=None)
        if len(files) > 1:
            self._details = replace(self._details, unread=tuple(unread), crs=reference.details.crs)
            self._details = replace(self._details, viewpoint=None, stamp=None, frame_id=None)
        if len(files) > 1 and (headers := list(filter(None, files.values()))):
            from spcli.io.clouds.las.versions import shared_header

            self._las, self._unlike_in_las = shared_header(headers, self.losses)
            if True not in is_standard_time.values():
                self._las.header.fixed.global_encoding.gps_time_type = 0
            if not self._are_all_las:
                self.losses.append("it does not hold the LAS headers, since not all inputs are LAS")
        if len(labellings) > 1:
            self._details.labelling = None
        if cloud is not first:
            self._details.organized = None

    def _under_shared_header(self, cloud: PointCloud) -> PointCloud:
        if self._las is None or cloud.details.las is None:
            return cloud
        from spcli.io.clouds.las.versions import under_header

        return under_header(cloud, self._las, self._unlike_in_las, self.losses)

    def _add_fields(self, cloud: PointCloud) -> None:
        self._recoded |= set(cloud.fields.replaced)
        for name, values in cloud.fields.items():
            column = self._columns.setdefault(name, _Column(values.shape[1:], cloud.source))
            if column.shape != values.shape[1:]:
                raise SpcliError(
                    f"'{name}' has another number of values for each point in {cloud.source} "
                    f"than in {column.source}"
                )
            column.types.add(values.dtype)
            column.clouds += 1
            column.is_used = column.is_used or bool(values.any())
        if cloud.color_scale and any(cloud[name].any() for name in COLORS):
            known = self._color_scales.get(cloud.source, 0)
            self._color_scales[cloud.source] = max(known, cloud.color_scale)

    def _common_type(self, name: str) -> np.dtype[Any]:
        types = self._columns[name].types
        if name in COLORS and len(set(self._color_scales.values())) > 1:
            return np.result_type(np.float64 if any(t.kind == "f" for t in types) else "u2", *types)
        common = np.result_type(*types)
        if common.kind != "f" or not any(t.kind in "iu" and t.itemsize == 8 for t in types):
            return common
        # NumPy joins 64-bit integers with other kinds as float64, which rounds nanoseconds.
        has_floats = any(each.kind == "f" for each in types)
        for kind in ("f8", "i8", "u8") if has_floats else ("i8", "u8", "f8"):
            columns = (cloud.fields[name] for cloud in self._clouds if name in cloud.fields)
            if not any(differs(values, converted(values, kind)) for values in columns):
                return np.dtype(kind)
        raise SpcliError(
            f"no type holds every value of '{name}', which is {listing(sorted(map(str, types)))}",
            "Convert the clouds to one type first.",
        )

    def _conform(self, cloud: PointCloud) -> PointCloud:
        scale = max(self._color_scales.values(), default=cloud.color_scale or 255)
        factor = scale // self._color_scales.get(cloud.source, scale)
        cloud, columns = self._under_shared_header(cloud), dict.fromkeys(self._columns)
        for name, kind in self._types.items():
            if name not in cloud.fields:
                missing = _FILLS.get(name, np.nan if kind.kind == "f" else 0)
                shape = len(cloud), *self._columns[name].shape
                columns[name] = np.full(shape, missing, kind)
            elif name in self._recoded or not self._are_all_las:
                values = cloud.fields[name].astype(kind, copy=False)
                # As a new view, so that it counts as replaced in every part.
                columns[name] = values * factor if name in COLORS and factor > 1 else values[:]
        las = cloud.details.las if self._are_all_las else None
        joined = cloud.with_fields(Fields(columns, las))
        joined.source, joined.details = self._source, replace(self._details, las=las)
        joined.color_scale = scale if set(COLORS) <= columns.keys() else None
        return joined


def _better_referenced(first: PointCloud, other: PointCloud) -> PointCloud:
    """Of two clouds in one frame, the one whose CRS says more. Two frames are refused."""
    a, b = first.details.crs, other.details.crs
    if a and b and a.states(b) and first.details.units == other.details.units:
        return first
    if not same_lengths(first.units, other.units):
        raise SpcliError(
            f"{first.source} is in {first.units or 'metres'}, but {other.source} is in "
            f"{other.units or 'metres'}",
            f"Convert one of them, or correct a header with {option('units')} or {option('crs')}.",
        )
    if a is None or b is None:
        return first if b is None else other
    if not a.same_as(b):
        raise SpcliError(
            f"{first.source} and {other.source} have different coordinate systems or vertical "
            f"datums: {a.name or 'a user-defined one'} and {b.name or 'a user-defined one'}",
            f"Reproject one of them first, or correct a header with {option('crs')}.",
        )
    return other if b.has_vertical_datum and not a.has_vertical_datum else first


def _check_same_times(is_standard: dict[str, bool]) -> None:
    sources = {kind: source for source, kind in is_standard.items()}
    if len(sources) > 1:
        formula = {"gps_time": f"gps_time+WEEK*{SECONDS_IN_A_WEEK}-1e9"}
        raise SpcliError(
            f"{sources[False]} has GPS week time, but {sources[True]} has standard GPS time",
            f"Convert the first with {option('fields', formula)}, where WEEK is its GPS week.",
        )
