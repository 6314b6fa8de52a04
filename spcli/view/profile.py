"""A vertical cut through a scene, along a line."""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from spcli.data.tensor import Array
from spcli.errors import SpcliError, option

_USUAL_WIDTH = 0.02  # Of the line's length.


@dataclass(frozen=True)
class Profile:
    ends: Array  # [2, 2]: x and y of its start, and of its end.
    width: float

    @classmethod
    def along(cls, line: Array, width: float | None) -> Self:
        if line.shape != (4,) or not np.isfinite(line).all() or (line[:2] == line[2:]).all():
            raise SpcliError(f"{option('profile')} takes two different points: x1,y1,x2,y2")
        if width is not None and not 0 < width < np.inf:
            raise SpcliError(f"{option('width', width)} is not a length above zero")
        return cls(line.reshape(2, 2), width or _USUAL_WIDTH * np.hypot(*(line[2:] - line[:2])))

    @property
    def length(self) -> float:
        return float(np.hypot(*(self.ends[1] - self.ends[0])))

    def place(self, xyz: Array) -> tuple[Array, Array]:
        """Each point's distance along the line, and to the left of it."""
        (east, north), offset = (
            (self.ends[1] - self.ends[0]) / self.length,
            xyz[:, :2] - self.ends[0],
        )
        return offset @ [east, north], offset @ [-north, east]

    def holds(self, xyz: Array) -> Array:
        along, left = self.place(xyz)
        return (along >= 0) & (along <= self.length) & (np.abs(left) <= self.width / 2)
