"""How much rotated rectangles overlap, seen from above, and non-maximum suppression."""

import numpy as np

from spcli.data.boxes import Boxes
from spcli.data.elementary import sin_cos
from spcli.data.tensor import Array

_ROUNDING = 1e-12  # An IoU below this is what rounding leaves of rectangles that are apart.
_BLOCK = 96  # NMS compares this many candidates with each other at once.
_PAIRS_AT_ONCE = 2048
_ALONG, _ACROSS = np.array([[1, -1, -1, 1, 1], [1, 1, -1, -1, 1]], np.float64)[:, :, None]


class Footprints:
    """The rectangles under some boxes."""

    def __init__(self, boxes: Boxes) -> None:
        self.x, self.y = boxes.centers[:, :2].T
        self.half_length, self.half_width = boxes.sizes[:, :2].T / 2
        self.sin, self.cos = sin_cos(boxes.headings)
        self.area = 4 * self.half_length * self.half_width
        sin, cos = np.abs(self.sin), np.abs(self.cos)
        self.reach_x = cos * self.half_length + sin * self.half_width
        self.reach_y = sin * self.half_length + cos * self.half_width

    def iou_table(self, rows: Array, columns: Array, wanted: Array | bool = True) -> Array:
        """The IoU of each of `rows` with each of `columns`, and zero where it is not wanted."""
        for position, reach in ((self.x, self.reach_x), (self.y, self.reach_y)):
            apart = np.abs(position[rows, None] - position[columns])
            wanted = wanted & (apart < reach[rows, None] + reach[columns])
        table, pairs = np.zeros((len(rows), len(columns))), np.argwhere(wanted)
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            i, j = pairs[start : start + _PAIRS_AT_ONCE].T
            table[i, j] = self._iou(rows[i], columns[j])
        return table

    def _iou(self, a: Array, b: Array) -> Array:
        shared = _area_inside(*self._outline(b, a), self.half_length[a], self.half_width[a])
        with np.errstate(invalid="ignore", divide="ignore"):
            iou = shared / (self.area[a] + self.area[b] - shared)
        return np.where(iou > _ROUNDING, np.minimum(iou, 1), 0)

    def _outline(self, rows: Array, frames: Array) -> tuple[Array, Array]:
        """Closed outlines [5, N], each in the frame of another rectangle."""
        along, across = _ALONG * self.half_length[rows], _ACROSS * self.half_width[rows]
        x = self.x[rows] - self.x[frames] + along * self.cos[rows] - across * self.sin[rows]
        y = self.y[rows] - self.y[frames] + along * self.sin[rows] + across * self.cos[rows]
        sin, cos = self.sin[frames], self.cos[frames]
        return x * cos + y * sin, y * cos - x * sin


def _area_inside(x: Array, y: Array, limit_x: Array, limit_y: Array) -> Array:
    """The area of each outline within |x| <= limit_x and |y| <= limit_y.

    Clamping an outline to the limits leaves exactly that area inside it, which is the integral of
    x dy. Shared edges and corners need no special case, as they would with clipping.
    """
    x0, y0, dx = x[:-1], y[:-1], x[1:] - x[:-1]
    bottom, top = np.clip(y0, -limit_y, limit_y), np.clip(y[1:], -limit_y, limit_y)
    # Only the stretch of an edge between the limits of y counts. It runs from `start` to `end`.
    dy = np.where(top == bottom, 1, y[1:] - y0)
    start, end = x0 + dx * ((bottom - y0) / dy), x0 + dx * ((top - y0) / dy)
    low, high = np.minimum(start, end), np.maximum(start, end)
    first, last = np.clip(low, -limit_x, limit_x), np.clip(high, -limit_x, limit_x)
    before, after = np.clip(first, low, high) - low, high - np.clip(last, low, high)
    integral = before * first + (last - first) * (first + last) / 2 + after * last
    extent = before + (last - first) + after
    mean_x = np.where(extent > 0, integral / np.where(extent > 0, extent, 1), first)
    return np.asarray(sum((top - bottom) * mean_x))


def suppress(boxes: Boxes, max_iou: float, max_boxes: int) -> Array:
    """The rows that are kept. The boxes come best first, and a kept box drops later ones."""
    footprints, kept = Footprints(boxes), np.zeros(0, np.intp)
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        block = block[~(footprints.iou_table(kept, block) > max_iou).any(axis=0)]
        drops = footprints.iou_table(block, block, block[:, None] < block) > max_iou
        survives = np.ones(len(block), bool)
        for row in np.flatnonzero(drops.any(axis=1)):
            if survives[row]:
                survives &= ~drops[row]
        kept = np.concatenate([kept, block[survives]])
        if len(kept) >= max_boxes:
            break
    return kept[:max_boxes]
