"""Decoding in two stages: from scores to candidates, then from their cells' values to boxes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from spcli.config.boxes import AnchorHead, CenterHead, Group, Head
from spcli.data.boxes import Boxes
from spcli.data.elementary import atan2, exp, sigmoid
from spcli.data.tensor import Array, SparseTensor
from spcli.inputs.grid import Grid

_LOGIT_SPREAD = 4  # Rounding moves a raw value up to this many times as far as a sigmoid of it.


@dataclass(frozen=True)
class Candidates:
    """The best scores, in order. Equal ones go by the cell's x, then its y, then the channel."""

    rows: Array  # In the tensor of scores.
    channels: Array
    scores: Array
    competes: Array  # False for an anchor's other classes, where they nearly tie with its best.


class Decoder(Protocol):
    """Decodes one group of classes, whose boxes NMS compares with each other."""

    classes: tuple[str, ...]
    scores: str  # The name of the tensor that is needed at every cell.
    branches: list[str]  # The tensors that are needed only at the candidates' cells.

    def choose(self, logits: SparseTensor, near_tie: float) -> Candidates: ...

    def decode(self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array]) -> Boxes:
        """`values` holds each branch's float64 row for each candidate."""

    def near_turns(self, chosen: Candidates, values: Sequence[Array], near_tie: float) -> Array:
        """How far each box would turn if its direction fell the other way in a near tie, or 0."""


def decoders_of(head: Head, grid: Grid) -> list[Decoder]:
    """One decoder for an anchor head, or one for each group of a centre head."""
    if isinstance(head, AnchorHead):
        return [AnchorDecoder(head, grid)]
    return [CenterDecoder(head, group, grid) for group in head.groups]


def _best(logits: Array, count: int) -> Array:
    """The indices of the largest values, and the lower index first among equal ones."""
    ranks = np.where(np.isnan(logits), np.inf, -logits)
    cut = np.partition(ranks, count - 1)[count - 1] if len(ranks) > count else np.inf
    near = np.flatnonzero(ranks <= cut)
    return near[np.argsort(ranks[near], kind="stable")[:count]]


class AnchorDecoder:
    """SECOND's coding: residuals to the anchors of each cell."""

    def __init__(self, head: AnchorHead, grid: Grid) -> None:
        self._head, self._range = head, np.reshape(grid.settings.range or (), (2, -1))[:, :2]
        self.classes, self.scores = head.classes, head.scores
        self.branches = [head.residuals, *([head.directions] if head.directions else [])]
        anchors = [anchor for anchor in head.anchors for _ in anchor.headings]
        self._headings = np.concatenate([anchor.headings for anchor in head.anchors])
        self._sizes = np.array([anchor.size for anchor in anchors])
        self._heights = np.array([anchor.bottom + anchor.size[2] / 2 for anchor in anchors])
        self._period = math.tau / head.direction_bins
        self._centered = np.array([anchor.centered for anchor in anchors])

    def choose(self, logits: SparseTensor, near_tie: float) -> Candidates:
        """An anchor is one candidate, of the class that it scores best."""
        classes = len(self._head.classes)
        by_anchor = logits.features.reshape(-1, classes)
        anchors = _best(np.maximum.reduce(by_anchor.T.copy()), self._head.max_candidates)
        scores, labels = sigmoid(by_anchor[anchors]), by_anchor[anchors].argmax(axis=1)
        best = scores.max(axis=1, keepdims=True)
        rank, label = np.nonzero((best >= self._head.min_score) & (scores >= best - near_tie))
        rows, channels = np.divmod(anchors[rank] * classes + label, logits.channels)
        return Candidates(rows, channels, scores[rank, label], label == labels[rank])

    def decode(self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array]) -> Boxes:
        head = self._head
        anchor, label = np.divmod(chosen.channels, len(head.classes))
        residuals = self._of_anchor(chosen, values[0])
        length, width, height = self._sizes[anchor].T
        diagonal = np.sqrt(length * length + width * width)
        xy = self._positions(logits, chosen.rows, anchor) + residuals[:, :2] * diagonal[:, None]
        z = self._heights[anchor] + residuals[:, 2] * height
        headings = self._headings[anchor] + residuals[:, 6]
        if head.directions:
            bins = self._of_anchor(chosen, values[1]).argmax(axis=1)
            headings = headings + (bins - np.floor(self._in_periods(headings))) * self._period
        sizes = self._sizes[anchor] * exp(residuals[:, 3:6])
        names = np.array(head.classes, object)[label]
        return Boxes(names, chosen.scores, np.column_stack([xy, z]), sizes, headings)

    def near_turns(self, chosen: Candidates, values: Sequence[Array], near_tie: float) -> Array:
        if len(values) < 2 or self._head.direction_bins < 2:
            return np.zeros(len(chosen.rows))
        anchor = chosen.channels // len(self.classes)
        periods = self._in_periods(
            self._headings[anchor] + self._of_anchor(chosen, values[0])[:, 6]
        )
        past_wrap = (periods - np.rint(periods)) * self._period
        turns = np.where(
            np.abs(past_wrap) <= _LOGIT_SPREAD * near_tie, np.copysign(1, past_wrap), 0
        )
        logits = self._of_anchor(chosen, values[1])
        ranked = np.argsort(-logits, axis=1, kind="stable")[:, :2]
        best, second = np.take_along_axis(logits, ranked, axis=1).T
        is_tied = best - second <= _LOGIT_SPREAD * near_tie
        return np.where(is_tied, ranked[:, 1] - ranked[:, 0], turns) * self._period

    def _of_anchor(self, chosen: Candidates, rows: Array) -> Array:
        """Of each candidate's row, the channels of its anchor."""
        count, anchor = len(self._headings), chosen.channels // len(self.classes)
        return np.asarray(
            rows.reshape(-1, count, rows.shape[1] // count)[np.arange(len(rows)), anchor]
        )

    def _in_periods(self, headings: Array) -> Array:
        head = self._head
        return (headings - head.direction_offset) / self._period + head.direction_limit_offset

    def _positions(self, logits: SparseTensor, rows: Array, anchor: Array) -> Array:
        (low, high), cells, shape = self._range, logits.coords[rows, 1:], np.array(logits.shape)
        end_to_end = cells / np.maximum(shape - 1, 1)
        share = np.where(self._centered[anchor, None], (cells + 0.5) / shape, end_to_end)
        return np.asarray(low + share * (high - low))


class CenterDecoder:
    """CenterPoint's coding: an offset from the cell, log sizes, and a cosine and a sine."""

    def __init__(self, head: CenterHead, group: Group, grid: Grid) -> None:
        self._head, self._grid = head, grid
        self.classes, self.scores = group.classes, group.heatmap
        self.branches = [f"{group.source}.{branch}" for branch in head.branches]

    def choose(self, logits: SparseTensor, near_tie: float) -> Candidates:
        """Every class of a cell is a candidate, and there is no search for local peaks."""
        flat = _best(logits.features.ravel(), self._head.max_candidates)
        scores = sigmoid(logits.features.ravel()[flat])
        flat, scores = (each[scores > self._head.min_score] for each in (flat, scores))
        rows, channels = np.divmod(flat, logits.channels)
        return Candidates(rows, channels, scores, np.ones(len(flat), bool))

    def decode(self, logits: SparseTensor, chosen: Candidates, values: Sequence[Array]) -> Boxes:
        offsets, z, log_sizes, rotations, *velocities = values
        cell_size = np.multiply(logits.stride, self._grid.size[:2])
        xy = (logits.coords[chosen.rows, 1:] + offsets) * cell_size + self._grid.low[:2]
        return Boxes(
            np.array(self.classes, object)[chosen.channels],
            chosen.scores,
            np.column_stack([xy, z]),
            exp(log_sizes),
            atan2(rotations[:, 1], rotations[:, 0]),
            *velocities,
        )

    def near_turns(self, chosen: Candidates, values: Sequence[Array], near_tie: float) -> Array:
        return np.zeros(len(chosen.rows))
