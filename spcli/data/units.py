"""What a cloud's coordinates count."""

from dataclasses import dataclass
from functools import cached_property

from spcli.errors import SpcliError, suggest, warn

_US_FOOT = 1200 / 3937
LENGTHS = {
    "m": 1.0,
    "cm": 0.01,
    "mm": 0.001,
    "km": 1000.0,
    "in": 0.0254,
    "ft": 0.3048,
    "us-ft": _US_FOOT,
}
_WORDS = {
    "metre": "m",
    "metres": "m",
    "meter": "m",
    "meters": "m",
    "foot": "ft",
    "feet": "ft",
    "ftus": "us-ft",
}
_NAMES = {"m": "metre", "ft": "foot", "us-ft": "US survey foot"}

# GeoTIFF's keys, and EPSG's codes for units.
_MODEL_TYPE, _GEOGRAPHIC_CRS, _PROJECTED_CRS, _LINEAR_UNITS = 1024, 2048, 3072, 3076
_VERTICAL_CRS, _VERTICAL_UNITS = 4096, 4099
_GEOGRAPHIC_MODEL = 2
_UNIT_CODES = {9001: "m", 9002: "ft", 9003: "us-ft", 9036: "km"}
_EPSG_CODES = range(1024, 32767)


@dataclass(frozen=True)
class Units:
    horizontal: str
    vertical: str
    metres: tuple[float, float, float] | None  # In one unit of each axis. None for degrees.
    crs: str | None = None

    def __str__(self) -> str:
        same = self.horizontal == self.vertical
        return self.horizontal if same else f"{self.horizontal}, with z in {self.vertical}"


def short_name(word: str) -> str | None:
    key = _WORDS.get(word.strip().lower(), word.strip().lower())
    return key if key in LENGTHS else None


def parse_units(text: str) -> Units:
    """One unit, or the horizontal one and then the vertical one."""
    keys = [short_name(word) for word in text.split(",")]
    if len(keys) > 2 or keys[0] is None or keys[-1] is None:
        raise SpcliError(f"--units {text} is not a unit", suggest(text, LENGTHS, "units"))
    flat, up = keys[0], keys[-1]
    return Units(
        _NAMES.get(flat, flat), _NAMES.get(up, up), (LENGTHS[flat], LENGTHS[flat], LENGTHS[up])
    )


@dataclass(frozen=True)
class Crs:
    """As a LAS file states it. It is interpreted only when asked, since pyproj is slow to load."""

    source: str
    wkt: str
    keys: dict[int, int]

    @cached_property
    def units(self) -> Units | None:
        import pyproj

        def known(description: str | int | None) -> "pyproj.CRS | None":
            if not description or (isinstance(description, int) and description not in _EPSG_CODES):
                return None
            try:
                return pyproj.CRS.from_user_input(description)
            except pyproj.exceptions.CRSError:
                warn(f"{self.source}: its CRS cannot be interpreted. If need be, pass --units")
                return None

        def by_key(key: int) -> tuple[str, float] | None:
            unit = _UNIT_CODES.get(self.keys.get(key, 0))
            return None if unit is None else (_NAMES.get(unit, unit), LENGTHS[unit])

        keys, stated = self.keys, known(self.wkt)
        geographic = keys.get(_MODEL_TYPE) == _GEOGRAPHIC_MODEL
        crs = stated or known(keys.get(_GEOGRAPHIC_CRS if geographic else _PROJECTED_CRS))
        name = crs.name if crs else None
        if crs.is_geographic if crs else geographic:
            return Units("degree", "degree", None, name)
        axes = [
            (axis.unit_name, axis.unit_conversion_factor) for axis in (crs.axis_info if crs else ())
        ]
        # The keys may put a CRS that EPSG defines in metres into feet.
        flat = (
            (None if stated else by_key(_LINEAR_UNITS))
            or next(iter(axes), None)
            or by_key(_LINEAR_UNITS)
        )
        if flat is None:
            return None
        up = next(iter(axes[2:]), None) or by_key(_VERTICAL_UNITS)
        if up is None and (vertical := known(keys.get(_VERTICAL_CRS))) and vertical.is_vertical:
            up = vertical.axis_info[0].unit_name, vertical.axis_info[0].unit_conversion_factor
        up = up or flat
        return Units(flat[0], up[0], (flat[1], flat[1], up[1]), name)
