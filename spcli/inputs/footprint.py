"""How a cloud's points spread over the ground: their density, and the kind of scan."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array
from spcli.errors import option, warn

ScanKind = Literal["sweep", "survey"]

_MOST_SAMPLES, _FEWEST_TO_JUDGE = 15_000, 1000
_THINNING = 3  # A power of two would meet only a few of a spinning lidar's beams.
_POINTS_IN_A_CELL = 25
# Of the points, the share that lies in the fullest tenth of the occupied cells.
_SWEEP_CROWDING, _SURVEY_CROWDING = 0.47, 0.42
# In metres, around the middle, for nine tenths of the points.
_WIDEST_SWEEP, _NARROWEST_SURVEY = 150, 15
_SPARSEST_SURVEY, _DENSEST_SURVEY = 0.01, 20_000  # Points in a square metre.
_NEARLY_ALL_ISOLATED, _FEWEST_VOXELS_TO_JUDGE = 0.9, 50
_KINDS = {"sweep": "a spinning lidar's sweep", "survey": "an airborne survey"}
_PRESETS = {"sweep": "street", "survey": "airborne"}


@dataclass
class Footprint:
    """An even sample of x and y in metres. It is the same however the cloud is cut into parts."""

    points: int = 0
    _step: int = 1
    _xy: Array = field(default_factory=lambda: np.empty((0, 2)))

    def add(self, part: PointCloud) -> "Footprint":
        while (self.points + len(part)) / self._step > _MOST_SAMPLES:
            self._xy, self._step = self._xy[::_THINNING], self._step * _THINNING
        rows = slice(-self.points % self._step, None, self._step)
        xy = np.stack([part["x"][rows], part["y"][rows]], axis=1, dtype=np.float64)
        metres = part.units.metres[0] if part.units and part.units.metres else 1
        self._xy, self.points = np.concatenate([self._xy, xy * metres]), self.points + len(part)
        return self

    def _finite(self) -> Array:
        x, y = self._xy.T
        finite = np.isfinite(x) & np.isfinite(y)
        return np.stack([x[finite], y[finite]]).T  # NumPy is slow along rows of two.

    @property
    def density(self) -> float | None:
        sampled = density(self._finite())
        return sampled and sampled * self._step

    @property
    def kind(self) -> ScanKind | None:
        """A sweep crowds around its sensor, and a survey covers its ground evenly."""
        if len(xy := self._finite()) < _FEWEST_TO_JUDGE:
            return None
        xy = xy - np.sort(xy, axis=0)[len(xy) // 2]
        if (reach := np.sort(np.hypot(*xy.T))[len(xy) * 9 // 10]) == 0:
            return None
        counts = np.sort(_cell_counts(xy / (reach / 6)))
        crowding = counts[len(counts) * 9 // 10 :].sum() / len(xy)
        if crowding > _SWEEP_CROWDING and reach < _WIDEST_SWEEP:
            return "sweep"
        return "survey" if crowding < _SURVEY_CROWDING and reach > _NARROWEST_SURVEY else None


def warn_of_misfit(
    source: str, expects: ScanKind | None, footprint: Footprint, voxels: int, isolated: float
) -> None:
    """Point out wrong units, or the wrong kind of scan. `isolated` is a share of the voxels."""
    units = (
        f"Are the units wrong? State them with {option('units')}, or scale them with "
        f"{option('transform')}. `spcli info` suggests a voxel size."
    )
    are_isolated = voxels >= _FEWEST_VOXELS_TO_JUDGE and isolated >= _NEARLY_ALL_ISOLATED
    # The voxels of a sparse survey are isolated in any units, so there its density decides.
    kind = footprint.kind
    per_metre = (footprint.density or 0) if "survey" in (expects, kind) else 0
    if are_isolated and per_metre < _SPARSEST_SURVEY:
        warn(
            f"{source}: about {isolated:.0%} of the voxels are isolated, with no neighbour. {units}"
        )
    elif per_metre > _DENSEST_SURVEY:
        warn(f"{source}: {per_metre:,.0f} points in a square metre are no airborne survey. {units}")
    elif expects and kind and kind != expects:
        warn(
            f"{source}: it looks like {_KINDS[kind]}, and the model expects {_KINDS[expects]}. "
            f"The preset '{_PRESETS[kind]}' is made for such clouds"
        )


def density(xy: Array) -> float | None:
    """Points for each unit of the area that they cover, so gaps and stray points do not count."""
    if len(xy) < 2:
        return None
    xy = xy.astype(np.float64) - xy.min(axis=0)
    extent = xy.max(axis=0) * (1 + 1e-9)
    if not 0 < (area := float(extent.prod())) < np.inf:
        return None
    for _ in range(8):
        cells = np.maximum(np.round(extent / np.sqrt(area / len(xy) * _POINTS_IN_A_CELL)), 1)
        before, area = area, len(_cell_counts(xy / extent * cells)) * (extent / cells).prod()
        if area > 0.8 * before:
            break
    return float(len(xy) / area)


def _cell_counts(xy: Array) -> Array:
    """The points in each occupied cell of size 1."""
    x, y = np.floor(xy).clip(-(2**30), 2**30).astype(np.int64).T
    return np.asarray(np.unique((x << 32) + y, return_counts=True)[1])
