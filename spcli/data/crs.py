"""Coordinate reference systems, as WKT or as GeoTIFF's keys."""

import math
import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from spcli.data.units import LENGTHS, LONG_NAMES, Units
from spcli.errors import SpcliError, option, warn

# GeoTIFF's keys, and EPSG's codes for units.
_MODEL_TYPE, _GEOGRAPHIC_CRS, _PROJECTED_CRS, _LINEAR_UNITS = 1024, 2048, 3072, 3076
_VERTICAL_CRS, _VERTICAL_UNITS = 4096, 4099
_PROJECTED_MODEL, _GEOGRAPHIC_MODEL = 1, 2
_UNIT_CODES = {9001: "m", 9002: "ft", 9003: "us-ft", 9036: "km"}
_EPSG_CODES = range(1024, 32767)

_Unit = tuple[str, float]  # Its name, and its length in metres.


@dataclass(frozen=True)
class Crs:
    """As a file states it. It is interpreted only when asked, since pyproj is slow to load."""

    source: str
    wkt: str
    keys: dict[int, int] = field(default_factory=dict)
    wkt_decides: bool = True  # Where the WKT and the keys contradict each other.

    @property
    def name(self) -> str | None:
        system = self.settled.system
        return None if system is None else str(system.name)

    @cached_property
    def units(self) -> Units | None:
        return self.settled.stated_units

    @property
    def epsg(self) -> list[int | None]:
        """The code of the horizontal system, and then that of any vertical one."""
        settled = self.settled
        codes = [] if settled.system is None else [p.to_epsg() for p in _parts(settled.system)]
        if len(codes) == 1 and settled.keys.get(_VERTICAL_CRS, 0) in _EPSG_CODES:
            codes.append(settled.keys[_VERTICAL_CRS])
        return codes

    def as_keys(self) -> dict[int, int] | None:
        """GeoTIFF's keys, as LAS has them before 1.4. None unless EPSG's codes say it all."""
        codes, units = [code for code in self.epsg if code and code in _EPSG_CODES], self.units
        if not codes or codes != self.epsg or units is None:
            return None
        if units.metres is None:
            keys = {_MODEL_TYPE: _GEOGRAPHIC_MODEL, _GEOGRAPHIC_CRS: codes[0]}
        else:
            keys = {_MODEL_TYPE: _PROJECTED_MODEL, _PROJECTED_CRS: codes[0]}
            for key, length in (
                (_LINEAR_UNITS, units.metres[0]),
                (_VERTICAL_UNITS, units.metres[2]),
            ):
                for code, unit in _UNIT_CODES.items():
                    if math.isclose(LENGTHS[unit], length, rel_tol=1e-7):
                        keys[key] = code
        return keys | ({_VERTICAL_CRS: codes[1]} if len(codes) > 1 else {})

    def same_as(self, other: "Crs") -> bool:
        """Whether both give a place the same coordinates, however they are named or written."""
        ours, theirs = self.settled.system, other.settled.system
        if ours is None or theirs is None:
            return (self.wkt, self.keys) == (other.wkt, other.keys)
        # A system without a vertical part says nothing against one that has it.
        pairs = zip(_parts(ours), _parts(theirs), strict=False)
        return all(_same_system(a, b) for a, b in pairs) and _same_scale(self.units, other.units)

    def as_wkt(self) -> str | None:
        """None where the keys say something that no system from EPSG's tables does."""
        settled = self.settled
        if settled.system is None:
            return None
        wkt = settled.wkt
        if not re.match(r"\w+\s*\[", wkt):  # The text may be an EPSG code, or PROJJSON.
            is_plain = len(settled.system.axis_info) == 2 or settled.system.is_compound
            wkt = settled.system.to_wkt("WKT1_GDAL" if is_plain else "WKT2_2019")
        restated = Crs(self.source, wkt).units
        return wkt if restated and self.units and restated.metres == self.units.metres else None

    @cached_property
    def settled(self) -> "Crs":
        """Without the stale one, where a program changed the WKT or the keys and left the other."""
        if not (self.wkt and self.keys):
            return self
        by_wkt, by_keys = replace(self, keys={}), replace(self, wkt="")
        if by_wkt.system is None:
            return by_keys
        if by_keys.system is not None:
            agree = by_wkt.same_as(by_keys)
        else:
            agree = by_keys.units is None or _same_scale(by_wkt.units, by_keys.units)
        if agree:
            return self
        return by_wkt if self.wkt_decides else by_keys

    @property
    def _keys_are_geographic(self) -> bool:
        return self.keys.get(_MODEL_TYPE) == _GEOGRAPHIC_MODEL

    @cached_property
    def system(self) -> Any:
        """pyproj's, by the WKT if there is one."""
        code = self.keys.get(_GEOGRAPHIC_CRS if self._keys_are_geographic else _PROJECTED_CRS)
        return self._interpret(self.wkt or code)

    def _interpret(self, description: str | int | None) -> Any:
        import pyproj

        if not description or (isinstance(description, int) and description not in _EPSG_CODES):
            return None
        try:
            return pyproj.CRS.from_user_input(description)
        except pyproj.exceptions.CRSError:
            hint = f"If need be, pass {option('units')}"
            warn(f"{self.source}: its CRS cannot be interpreted. {hint}")
            return None

    def _unit_by_key(self, key: int) -> _Unit | None:
        unit = _UNIT_CODES.get(self.keys.get(key, 0))
        return None if unit is None else (LONG_NAMES.get(unit, unit), LENGTHS[unit])

    @property
    def stated_units(self) -> Units | None:
        """By the WKT and the keys together, as if they agreed."""
        system = self.system
        name = system.name if system else None
        if system.is_geographic if system else self._keys_are_geographic:
            return Units("degree", "degree", None, name)
        axes = _axis_units(system) if system else []
        flat = self._unit_by_key(_LINEAR_UNITS)
        # The keys may put a system that EPSG defines in metres into feet.
        if axes and (self.wkt or flat is None):
            flat = axes[0]
        if flat is None:
            return None
        up = axes[2] if len(axes) > 2 else self._unit_by_key(_VERTICAL_UNITS)
        if up is None and (vertical := self._interpret(self.keys.get(_VERTICAL_CRS))):
            up = _axis_units(vertical)[0] if vertical.is_vertical else None
        up = up or flat
        return Units(flat[0], up[0], (flat[1], flat[1], up[1]), name)


def stated_crs(text: str) -> Crs:
    """From what a user wrote: an EPSG code, two such as EPSG:2154+5720, or WKT."""
    import pyproj

    try:
        system = pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        system = None
    if system is None or not (system.is_projected or system.is_geographic or system.is_engineering):
        raise SpcliError(
            f"{option('crs', text[:80])} is not a known CRS for x and y",
            "Give an EPSG code such as EPSG:2154, one with heights such as EPSG:2154+5720, or WKT.",
        )
    return Crs(option("crs"), text)


def _axis_units(system: Any) -> list[_Unit]:
    return [(axis.unit_name, axis.unit_conversion_factor) for axis in system.axis_info]


def _same_scale(a: Units | None, b: Units | None) -> bool:
    """Horizontally. Files give the length of a foot to more or fewer digits."""
    lengths = [units.metres[0] if units and units.metres else 0 for units in (a, b)]
    return math.isclose(*lengths, rel_tol=1e-7)


def _parts(system: Any) -> list[Any]:
    """The horizontal system, and then any vertical one, without their ties to WGS 84."""
    if system.is_bound:
        return _parts(system.source_crs)
    return [part for each in system.sub_crs_list for part in _parts(each)] or [system]


def _same_system(a: Any, b: Any) -> bool:
    if a.equals(b, ignore_axis_order=True):
        return True
    if (code := a.to_authority()) is not None and code == b.to_authority():
        return True
    if not (a.is_projected and b.is_projected and _same_system(a.geodetic_crs, b.geodetic_crs)):
        return False
    # Esri's files round the parameters, and list them in another order.
    import pyproj

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parameters = a.to_dict()
    origin = parameters.get("x_0", 5e5), parameters.get("y_0", 0)
    unit = a.axis_info[0].unit_conversion_factor
    places = [[(value + step) / unit for value in origin] for step in (1e4, 2e5)]
    try:
        moved = pyproj.Transformer.from_crs(a, b, always_xy=True).itransform(places)
        return all(math.dist(p, q) * unit < 0.01 for p, q in zip(places, moved, strict=True))
    except pyproj.exceptions.ProjError:
        return False
