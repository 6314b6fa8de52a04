"""Coordinate reference systems (CRSs), stated as WKT or as GeoTIFF keys."""

import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from spcli.data.units import LENGTHS, LONG_NAMES, Units
from spcli.errors import SpcliError, listing, option, warn

GeoKeys = dict[int, int | tuple[float, ...] | str]

# The GeoTIFF keys that are applied.
_MODEL_TYPE, _GEODETIC_CRS, _ANGULAR_UNITS = 1024, 2048, 2054
_PROJECTED_CRS, _PROJECTION_METHOD, _LINEAR_UNITS, _UNIT_SIZE = 3072, 3075, 3076, 3077
_VERTICAL_CRS, VERTICAL_CITATION, _VERTICAL_DATUM, _VERTICAL_UNITS = 4096, 4097, 4098, 4099
# The raster type, the citations and a marker of GDAL's cannot change a coordinate.
_HARMLESS_KEYS = {1025, 1026, 2049, 3059, 3073, VERTICAL_CITATION}
# The others here spell out a datum and a projection, which an EPSG code already gives.
_KNOWN_KEYS = {*range(1024, 1027), *range(2048, 2063), 3059, *range(3072, 3097), *range(4096, 4100)}

_PROJECTED_MODEL, _GEOGRAPHIC_MODEL, _GEOCENTRIC_MODEL = 1, 2, 3
_UNIT_CODES = {9001: "m", 9002: "ft", 9003: "us-ft", 9036: "km"}
_DEGREES = (9102, 9122)
_USER_DEFINED = 32767
_EPSG_CODES = range(1024, _USER_DEFINED)
_ELLIPSOID_CODES = range(5001, 5034)  # GeoTIFF 1.0's vertical codes for heights above an ellipsoid.
_OGC_WKT = re.compile(r'(?!.*(DATUM\["D_|VERTCS))(PROJCS|GEO[GC]CS|COMPD_CS|LOCAL_CS)\[', re.DOTALL)

_Unit = tuple[str, float]  # Its name, and its length in metres.


@dataclass(frozen=True)
class Crs:
    """A CRS as a file states it. It is interpreted on first use, since pyproj is slow to load."""

    source: str
    wkt: str
    keys: GeoKeys = field(default_factory=dict)
    wkt_decides: bool = True  # Where the WKT and the keys contradict each other.

    @property
    def is_empty(self) -> bool:
        says_nothing = self.keys.keys() <= {_MODEL_TYPE, *_HARMLESS_KEYS}
        return not self.wkt and says_nothing and self._model in (0, _PROJECTED_MODEL)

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
        system = self.settled.system
        return [] if system is None else [part.to_epsg() for part in _parts(system)]

    @property
    def has_vertical_datum(self) -> bool:
        system = self.settled.system
        return system is not None and _vertical_datum(system) is not None

    def states(self, other: "Crs") -> bool:
        """Whether both have the same WKT and keys. It does not load pyproj."""
        return (self.wkt, self.keys) == (other.wkt, other.keys)

    def same_as(self, other: "Crs") -> bool:
        """Whether both give a place the same coordinates, however they are named or written."""
        if self.states(other):
            return True
        ours, theirs = self.settled.system, other.settled.system
        if ours is None or theirs is None:
            changed = {key for key, _ in self.keys.items() ^ other.keys.items()}
            return self.wkt == other.wkt and changed <= _HARMLESS_KEYS
        # A system without a vertical datum says nothing against one that has it.
        datums = {_vertical_datum(ours), _vertical_datum(theirs)} - {None}
        a, b = _parts(ours), _parts(theirs)
        if len(datums) > 1 and not _same_system(a[-1], b[-1]):
            return False
        return _same_system(a[0].to_2d(), b[0].to_2d()) and _same_scale(self.units, other.units)

    def as_keys(self) -> GeoKeys | None:
        """GeoTIFF keys, as LAS has them before 1.4. None unless EPSG codes describe the CRS."""
        if not self.settled.wkt:
            return self.keys
        codes, units = self.epsg[: 1 + self.has_vertical_datum], self.units
        if not codes or units is None or not all(code in _EPSG_CODES for code in codes):
            return None
        keys = {_MODEL_TYPE: _PROJECTED_MODEL, _PROJECTED_CRS: codes[0]}
        if not (system := self.settled.system).is_projected:
            model = _GEOCENTRIC_MODEL if system.is_geocentric else _GEOGRAPHIC_MODEL
            keys = {_MODEL_TYPE: model, _GEODETIC_CRS: codes[0]}
        keys[_VERTICAL_CRS] = codes[1] if len(codes) > 1 else None
        for code, unit in _UNIT_CODES.items():
            for key, axis in (_LINEAR_UNITS, 0), (_VERTICAL_UNITS, 2):
                if units.metres and math.isclose(LENGTHS[unit], units.metres[axis], rel_tol=1e-7):
                    keys[key] = code
        return {key: code for key, code in keys.items() if code}

    def as_wkt(self) -> str:
        """OGC's WKT 1, as LAS 1.4 demands it. A CRS that it cannot express is refused."""
        settled = self.settled
        system, unit = settled.system, self._unit(_LINEAR_UNITS)
        if _OGC_WKT.match(settled.wkt) and replace(settled, keys={}).system == system:
            return settled.wkt
        if not settled.wkt and (unknown := self.keys.keys() - _KNOWN_KEYS):
            reason = f"spcli does not know the GeoTIFF keys {listing(sorted(unknown))}"
        elif system is not None:
            if (wkt := _wkt1(system)) and Crs(self.source, wkt).same_as(self):
                return wkt
            reason = f"that form cannot express {system.name}"
        elif unit and not any(map(self._code, (_PROJECTED_CRS, _GEODETIC_CRS, _PROJECTION_METHOD))):
            flat = f'LOCAL_CS["unknown",UNIT["{unit[0]}",{unit[1]!r}]]'  # The keys give only units.
            up = self._vertical(unit)
            return flat if up is None else f'COMPD_CS["unknown",{flat},{_wkt1(up)}]'
        else:
            reason = "it is user-defined or cannot be interpreted"
        raise SpcliError(
            f"LAS 1.4 needs the CRS of {self.source} as OGC WKT 1, but {reason}",
            f"State an equivalent with {option('crs')}, "
            f"or write GeoTIFF keys with {option('las_version', '1.2')}.",
        )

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

    @cached_property
    def system(self) -> Any:
        """The pyproj.CRS, or None. The WKT comes first, and the keys may add a vertical part."""
        flat = self._interpret(self.wkt) if self.wkt else self._horizontal()
        if flat is None or len(flat.axis_info) > 2:
            return flat
        up = self._vertical(("metre", 1) if flat.is_geographic else _axis_units(flat)[0])
        if up is None:
            return flat
        name, parts = f"{flat.name} + {up.name}", [flat.to_json_dict(), up.to_json_dict()]
        return _parse({"type": "CompoundCRS", "name": name, "components": parts})

    @property
    def stated_units(self) -> Units | None:
        """By the WKT and the keys together, as if they agreed."""
        system = self.system
        name = system.name if system else None
        if system.is_geographic if system else self._model == _GEOGRAPHIC_MODEL:
            return Units("degree", "degree", None, name)
        if system:
            flat, up = _axis_units(system)[0], _axis_units(system)[-1]
        elif unit := self._unit(_LINEAR_UNITS):
            vertical = self._vertical(unit)
            flat, up = unit, _axis_units(vertical)[0] if vertical else unit
        else:
            return None
        return Units(flat[0], up[0], (flat[1], flat[1], up[1]), name)

    @property
    def _model(self) -> int:
        return self._code(_MODEL_TYPE)

    def _code(self, key: int) -> int:
        value = self.keys.get(key, 0)
        return value if isinstance(value, int) else 0

    def _horizontal(self) -> Any:
        if self._model == _GEOGRAPHIC_MODEL:
            is_degrees = self._code(_ANGULAR_UNITS) in (0, *_DEGREES)
            return self._interpret(self._code(_GEODETIC_CRS)) if is_degrees else None
        if self._model == _GEOCENTRIC_MODEL:  # GeoTIFF 1.0 has no codes for such systems.
            system = self._interpret(self._code(_GEODETIC_CRS))
            return system if system and system.is_geocentric else _parse("+proj=geocent")
        system = self._interpret(self._code(_PROJECTED_CRS))
        # The keys may put a system that EPSG defines in metres into feet.
        is_projected = system is not None and system.is_projected and not system.is_compound
        return _in_unit(system, self._unit(_LINEAR_UNITS)) if is_projected else system

    def _vertical(self, flat: _Unit) -> Any:
        """None if the keys say nothing of z but that it has the unit `flat`."""
        code, unit = self._code(_VERTICAL_CRS), self._unit(_VERTICAL_UNITS)
        system = _parse(code) if code in _EPSG_CODES else None
        if system is None or not system.is_vertical:
            datum = "Ellipsoid" if system and system.is_geographic else self._datum_of_keys(code)
            if datum is None and (unit is None or math.isclose(unit[1], flat[1], rel_tol=1e-7)):
                return None
            system, unit = _parse(_height_wkt(datum or "unknown", 2005)), unit or flat
        return _in_unit(system, unit)

    def _datum_of_keys(self, code: int) -> str | None:
        """Its name, where `code` is no vertical CRS. GeoTIFF 1.0 has a datum's code there."""
        for each in (self._code(_VERTICAL_DATUM), code):
            if each in _EPSG_CODES:
                return "Ellipsoid" if code in _ELLIPSOID_CODES else _datum_name(each)
        citation = self.keys.get(VERTICAL_CITATION) if code == _USER_DEFINED else None
        return citation.replace('"', "'") if isinstance(citation, str) and citation else None

    def _interpret(self, description: str | int) -> Any:
        if isinstance(description, int) and description not in _EPSG_CODES:
            return None
        if (system := _parse(description)) is None:
            hint = f"If need be, pass {option('units')}"
            warn(f"{self.source}: its CRS cannot be interpreted. {hint}")
        return system

    def _unit(self, key: int) -> _Unit | None:
        code, size = self._code(key), self.keys.get(_UNIT_SIZE)
        if unit := _UNIT_CODES.get(code):
            return LONG_NAMES.get(unit, unit), LENGTHS[unit]
        if key == _LINEAR_UNITS and isinstance(size, tuple) and size and 0 < size[0] < math.inf:
            return f"units of {size[0]:g} m", size[0]
        return _epsg_units().get(code) if code in _EPSG_CODES else None


def stated_crs(text: str) -> Crs:
    """The CRS that a user wrote: an EPSG code, two such as EPSG:2154+5720, or WKT."""
    system = _parse(text)
    if system is None or (system.is_vertical and not system.is_compound):
        raise SpcliError(
            f"{option('crs', text[:80])} is not a known CRS for x and y",
            "Give an EPSG code such as EPSG:2154, one with heights such as EPSG:2154+5720, or WKT.",
        )
    return Crs(option("crs"), text)


def _parse(description: Any) -> Any:
    import pyproj

    try:
        return pyproj.CRS.from_user_input(description)
    except (pyproj.exceptions.CRSError, UnicodeError):
        return None


@cache
def _epsg_units() -> dict[int, _Unit]:
    import pyproj

    units = pyproj.database.get_units_map("EPSG", "linear").values()
    return {int(unit.code): (unit.name, unit.conv_factor) for unit in units}


def _datum_name(code: int) -> str:
    import pyproj

    with suppress(pyproj.exceptions.CRSError):
        datum = pyproj.crs.Datum.from_epsg(code)  # type: ignore[attr-defined]
        if "Vertical" in datum.type_name:
            return str(datum.name)
    return f"GeoTIFF code {code}"


def _height_wkt(datum: str, kind: int) -> str:
    return f'VERT_CS["{datum} height",VERT_DATUM["{datum}",{kind}],UNIT["metre",1],AXIS["Up",UP]]'


def _in_unit(system: Any, unit: _Unit | None) -> Any:
    """The system with its axes in another unit, under EPSG's code for that if there is one."""
    if unit is None or math.isclose(unit[1], _axis_units(system)[0][1], rel_tol=1e-7):
        return system
    described = system.to_json_dict()
    described.pop("id", None)
    suffix = {"metre": "m", "foot": "ft", "US survey foot": "ftUS"}.get(unit[0], unit[0])
    described["name"] = re.sub(r" \((m|ft|ftUS)\)$", "", system.name) + f" ({suffix})"  # As EPSG's.
    for axis in described["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit[0], "conversion_factor": unit[1]}
    changed = _parse(described)
    listed = _parse(changed.to_epsg() or changed)
    return listed if listed.equals(changed) else changed


def _wkt1(system: Any) -> str:
    """It is empty for a system that WKT 1 cannot express."""
    import pyproj

    if len(system.axis_info) == 3 and not (system.is_compound or system.is_geocentric):
        # WKT 1 has ellipsoidal heights as a vertical datum of type 2002.
        flat = _wkt1(system.to_2d())
        return flat and f'COMPD_CS["{system.name}",{flat},{_height_wkt("Ellipsoid", 2002)}]'
    try:
        return system.to_wkt("WKT1_GDAL") or ""
    except pyproj.exceptions.CRSError:
        return ""


def _vertical_datum(system: Any) -> str | None:
    """Its name and direction in a form to compare, or None if the system does not state one."""
    part = _parts(system)[-1]
    if not part.is_vertical:
        return "ellipsoid up" if len(part.axis_info) == 3 else None
    name = re.sub(r"[\W_]", "", part.datum.name.lower()) if part.datum else part.name
    return None if name == "unknown" else f"{name} {part.axis_info[0].direction}"


def _axis_units(system: Any) -> list[_Unit]:
    return [(axis.unit_name, axis.unit_conversion_factor) for axis in system.axis_info]


def _same_scale(a: Units | None, b: Units | None) -> bool:
    """Whether the horizontal units are equal. Files give a foot to more or fewer digits."""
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
