"""The two sides' values, and hypotheses about what one side did wrong."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.diff.align.rows import Rows
from spcli.diff.difference import INT8_LAYER, INT8_NETWORK, Difference, Tolerance
from spcli.diff.findings import Causes
from spcli.diff.replay import Replay


@dataclass(frozen=True)
class Evidence:
    """The values at the sites that both sides have. `found` is the side under suspicion."""

    coords: Array
    expected: Array
    found: Array
    precision: Precision  # The coarsest that was declared.
    replay: Replay | None = None  # It gives `expected`.
    whole_run: Rows | None = None  # The tensor as our own run gave it, from our own inputs.
    side: str = "B"  # The one that gave `found`.
    stored_as: Precision = Precision.FP32  # The smallest type that holds all that this side gave.
    slack: Tolerance = 0.0  # The rounding that a correction brings in.

    @cached_property
    def difference(self) -> Difference:
        return Difference(self.expected, self.found)

    @property
    def is_bounded(self) -> bool:
        """int8 has no bound, since values beyond a range are clipped."""
        return self.is_one_chain and self.precision is not Precision.INT8

    @property
    def is_one_chain(self) -> bool:
        return self.replay is not None and self.replay.segment.is_one_chain

    @cached_property
    def tolerance(self) -> Tolerance:
        if self.replay is None or not self.is_bounded:
            return self.difference.end_to_end_tolerance(self.precision) + self.slack
        bound = self.at_sites(self.replay.bound(self.precision))
        return np.maximum(bound, 2.0**-126) + self.slack

    @cached_property
    def agrees(self) -> bool:
        if not self.difference.within(self.tolerance):
            return False
        if self.precision is Precision.INT8 and not self._has_size_of_int8():
            return False
        # A low precision's bound is wide enough to hide a lost update.
        return self.precision == Precision.FP32 or not self.difference.has_outliers(self.precision)

    def _has_size_of_int8(self) -> bool:
        error = self.difference.relative_l2
        if self.replay is None or not self.is_one_chain or not INT8_LAYER < error <= INT8_NETWORK:
            return error <= INT8_NETWORK
        # Where a few values dwarf the rest, int8 costs a layer more than it usually does.
        runs = self.replay.run(), self.replay.run_rounded(Precision.INT8, stored=True)
        return error <= 1.5 * Difference(*map(self.at_sites, runs)).relative_l2

    @cached_property
    def finite_values(self) -> tuple[Array, Array]:
        """`expected` and `found` in float64, with zeros wherever either is not finite."""
        both = np.isfinite(self.expected) & np.isfinite(self.found)
        a, b = (np.where(both, side, 0).astype(np.float64) for side in (self.expected, self.found))
        return a, b

    def at_sites(self, tensor: SparseTensor | Rows) -> Array:
        """The tensor's values in the order of `coords`, with zeros where it has no site."""
        rows = Rows.of(tensor) if isinstance(tensor, SparseTensor) else tensor
        if len(rows) == 0 or rows.channels != self.found.shape[1]:
            return np.zeros_like(self.expected)
        if np.array_equal(rows.coords, self.coords):
            return rows.values
        at = rows.find(self.coords)
        return np.where(at[:, None] >= 0, rows.values[at], 0)

    def swapped(self) -> Self:
        """With the other side under suspicion."""
        side = "A" if self.side == "B" else "B"
        return replace(self, expected=self.found, found=self.expected, side=side)

    def replayed(self, replay: Replay) -> Self:
        """With what these changed layers give as the expected values."""
        return replace(self, expected=self.at_sites(replay.run()), replay=replay, whole_run=None)


class Hypothesis(NamedTuple):
    causes: Causes
    corrected: Evidence  # The two sides once the causes are corrected for.
