"""The units of a cloud's coordinates."""

import math
from dataclasses import dataclass

from spcli.errors import SpcliError, option, suggest

LENGTHS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0}
LENGTHS |= {"in": 0.0254, "ft": 0.3048, "us-ft": 1200 / 3937}
_WORDS = dict.fromkeys(("metre", "metres", "meter", "meters"), "m")
_WORDS |= {"foot": "ft", "feet": "ft", "ftus": "us-ft"}
LONG_NAMES = {"m": "metre", "ft": "foot", "us-ft": "US survey foot"}


@dataclass(frozen=True)
class Units:
    """The names and lengths of the coordinates' units, and the name of the CRS that states them."""

    horizontal: str
    vertical: str
    metres: tuple[float, float, float] | None  # The length of each axis's unit. None for degrees.
    crs: str | None = None

    def __str__(self) -> str:
        same = self.horizontal == self.vertical
        return self.horizontal if same else f"{self.horizontal}, with z in {self.vertical}"


def same_lengths(a: Units | None, b: Units | None) -> bool:
    """Whether both measure each axis alike. Units that are not stated count as metres."""
    ours, theirs = ((1, 1, 1) if units is None else units.metres or (0, 0, 0) for units in (a, b))
    # Files give a foot to more or fewer digits.
    return all(math.isclose(p, q, rel_tol=1e-7) for p, q in zip(ours, theirs, strict=True))


def short_name(word: str) -> str | None:
    """The key of LENGTHS that a word such as "feet" stands for."""
    key = _WORDS.get(word.strip().lower(), word.strip().lower())
    return key if key in LENGTHS else None


def parse_units(text: str) -> Units:
    """One unit, or the horizontal one and then the vertical one."""
    keys = [short_name(word) for word in text.split(",")]
    if len(keys) > 2 or keys[0] is None or keys[-1] is None:
        raise SpcliError(f"{option('units', text)} is not a unit", suggest(text, LENGTHS, "units"))
    flat, up = keys[0], keys[-1]
    metres = LENGTHS[flat], LENGTHS[flat], LENGTHS[up]
    return Units(LONG_NAMES.get(flat, flat), LONG_NAMES.get(up, up), metres)
