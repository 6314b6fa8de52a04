"""What a cloud's coordinates count."""

from dataclasses import dataclass

from spcli.errors import SpcliError, option, suggest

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
LONG_NAMES = {"m": "metre", "ft": "foot", "us-ft": "US survey foot"}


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
        raise SpcliError(f"{option('units', text)} is not a unit", suggest(text, LENGTHS, "units"))
    flat, up = keys[0], keys[-1]
    return Units(
        LONG_NAMES.get(flat, flat),
        LONG_NAMES.get(up, up),
        (LENGTHS[flat], LENGTHS[flat], LENGTHS[up]),
    )
