"""Heights above the local floor, which show a network what lies far below or beside a site."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.data.geometry import Box, TensorSpec
from spcli.data.precision import Precision
from spcli.data.raster import sliding, windows
from spcli.data.settings import Length
from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.ops.background import Background
from spcli.ops.bounds import Curved
from spcli.ops.layer import Node, SiteWise

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

Width = Annotated[int, Meta(ge=1, le=255)]
_RASTER_BYTES = 64  # For each site.


class HeightAboveFloor(SiteWise, frozen=True, kw_only=True, tag="height_above_floor"):
    """For each width, h / (|h| + scale), where h is a site's height above the floor, in cells.

    The floor is the morphological opening of each column's lowest site, by a square of that width:
    what is left once all narrower things are cut away. The input's values are not read.
    """

    widths: Annotated[tuple[Width, ...], Meta(min_length=1)]
    fill: Width = 1  # Pits narrower than this, such as low noise, are first filled by a closing.
    scale: Length = 4.0

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (given,) = inputs
        if given.axes != 3 or given.dense or given.pooled:
            raise SpcliError("height_above_floor needs a sparse tensor with the axes x, y and z")
        if any(width % 2 == 0 for width in (*self.widths, self.fill)):
            raise SpcliError("'widths' and 'fill' must be odd, so that a square has a middle")
        return Node(self, inputs, replace(given, channels=len(self.widths)))

    @property
    def _margin(self) -> int:
        return max(self.widths) - 1 + self.fill - 1

    def reach(self, node: Node, box: Box) -> Sequence[Box]:
        return [tuple((low - self._margin, high + self._margin) for low, high in box)]

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return sites * (_RASTER_BYTES + 8 * len(self.widths))

    def background(self, node: Node, inputs: Sequence[Background | None]) -> None:
        return None

    def error_bound(self, node: Node) -> Curved:
        return Curved(
            lambda point, _, unit: np.abs(point.result) * (Precision.FP32.unit + unit),
            lambda point, *_: np.zeros_like(point.given),
            0,
        )

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, _),) = inputs
        coords = backend.coords(sites)
        values = np.empty((len(coords), len(self.widths)), np.float32)
        starts = np.flatnonzero(np.diff(coords[:, 0], prepend=-1, append=-1))
        for first, end in pairwise(starts):
            self._fill_in_sample(values[first:end], *coords[first:end, 1:].T)
        return sites, backend.load_features(values)

    def _fill_in_sample(self, values: Array, x: Array, y: Array, z: Array) -> None:
        for window in windows(x, y, self._margin):
            heights, cells = z[window.rows].astype(np.float64), window.cells[window.owned]
            lowest = window.lowest(heights, np.inf)
            is_empty = lowest == np.inf
            filled = -_opened(-lowest, is_empty, self.fill)
            for channel, width in enumerate(self.widths):
                above = heights[window.owned] - _opened(filled, is_empty, width).take(cells)
                values[window.owned_rows, channel] = above / (np.abs(above) + self.scale)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        import torch

        (given,) = inputs
        batch, *plan, z = given.coords.astype(np.int64).T
        cell = [np.unique(batch, return_inverse=True)[1]]
        for axis in plan:  # Gaps that no square spans are narrowed, to keep the grid small.
            places, index = np.unique(axis, return_inverse=True)
            gaps = np.diff(places, prepend=places[:1]).clip(max=max(*self.widths, self.fill))
            cell.append(np.cumsum(gaps)[index])
        lowest = np.full([axis.max(initial=0) + 1 for axis in cell], np.inf)
        np.minimum.at(lowest, tuple(cell), z)
        floor = torch.from_numpy(lowest)
        is_empty = floor.isinf()

        def highest(grid: torch.Tensor, width: int) -> torch.Tensor:
            grid = grid.masked_fill(is_empty, -np.inf)
            for kernel, padding in (((width, 1), (width // 2, 0)), ((1, width), (0, width // 2))):
                grid = torch.nn.functional.max_pool2d(grid, kernel, 1, padding)
            return grid

        floor = -highest(-highest(floor, self.fill), self.fill)
        floors = [highest(-highest(-floor, width), width).numpy() for width in self.widths]
        above = np.stack([z - each[tuple(cell)] for each in floors], axis=1)
        return given.with_values(given.values.new_tensor(above / (np.abs(above) + self.scale)))


def _opened(raster: Array, is_empty: Array, width: int) -> Array:
    """The opening by squares around the occupied cells. Empty cells' values are never read."""
    if width == 1:
        return raster
    eroded = sliding(np.minimum, np.where(is_empty, np.inf, raster), width)
    return sliding(np.maximum, np.where(is_empty, -np.inf, eroded), width)
