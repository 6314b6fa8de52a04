"""The two sides' values, and hypotheses about a fault."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor
from spcli.diff.difference import INT8_NETWORK, ONE_LAYER, Difference, norm
from spcli.diff.replay import Replay
from spcli.diff.report import Causes
from spcli.diff.trials import OutOfWork, Trials
from spcli.errors import SpcliError

_MOST_CLOSE = 2


@dataclass(frozen=True)
class Evidence:
    """The values at the sites that both sides have. `found` is the side under suspicion."""

    coords: Array
    expected: Array
    found: Array
    precision: Precision  # The coarsest that was declared.
    replay: Replay | None = None  # The layers that give `expected`.
    whole_run: Rows | None = None  # The tensor as computed from the network's input.
    side: str = "B"  # The side that gave `found`.
    stored_as: Precision = Precision.FP32  # The coarsest type that holds `found` exactly.
    slack: Array | float = 0.0  # The rounding that a correction brings in.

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
    def tolerance(self) -> Array | float:
        if self.replay is None or not self.is_bounded:
            return self.difference.end_to_end_tolerance(self.precision) + self.slack
        bound = self.at_sites(self.replay.bound(self.precision))
        return np.maximum(bound, 2.0**-126) + self.slack

    @cached_property
    def agrees(self) -> bool:
        if not self.difference.within(self.tolerance):
            return False
        if self.lost_channels or self._is_larger_than_rounding():
            return False
        # A low precision's bound is wide enough to hide a lost update.
        return self.precision == Precision.FP32 or not self.difference.has_outliers(self.precision)

    @cached_property
    def lost_channels(self) -> list[int]:
        """A bound follows each value's own terms, and so needs no such test."""
        return [] if self.is_bounded else self.difference.lost_channels(self.precision)

    def _is_larger_than_rounding(self) -> bool:
        error, is_int8 = self.difference.relative_l2, self.precision is Precision.INT8
        if is_int8 and error > INT8_NETWORK:
            return True
        limit = ONE_LAYER.get(self.precision, np.inf)
        if self.replay is None or not self.is_one_chain or error <= limit:
            return False
        # Where terms cancel or a few values dwarf the rest, rounding costs more than usual.
        return error > (1.5 if is_int8 else 4) * Difference(self.exact, self.rounded).relative_l2

    @cached_property
    def exact(self) -> Array:
        """The replay's result in fp32. It is not `expected` if side A has a low precision."""
        assert self.replay is not None
        return self.at_sites(self.replay.run())

    @cached_property
    def rounded(self) -> Array:
        """The replay's result with its operands rounded to the declared precision."""
        assert self.replay is not None
        return self.at_sites(self.replay.run_rounded(self.precision, stored=True))

    @cached_property
    def finite_values(self) -> tuple[Array, Array]:
        """`expected` and `found` in float64, with zeros wherever either is not finite."""
        both = np.isfinite(self.expected) & np.isfinite(self.found)
        a, b = (np.where(both, side, 0).astype(np.float64) for side in (self.expected, self.found))
        return a, b

    def at_sites(self, tensor: SparseTensor | Rows) -> Array:
        """The tensor's values in the order of `coords`, with zeros where it has no site."""
        rows = Rows.of(tensor) if isinstance(tensor, SparseTensor) else tensor
        return rows.at(self.coords, self.found.shape[1])

    @cached_property
    def trials(self) -> Trials:
        assert self.replay is not None
        return Trials(self.replay, Rows(self.coords, self.expected), self.found)

    def swapped(self) -> Self:
        """The same evidence, with the other side under suspicion."""
        side = "A" if self.side == "B" else "B"
        return replace(self, expected=self.found, found=self.expected, side=side)

    def replayed(self, replay: Replay) -> Self:
        """The same evidence, with the result of these changed layers as `expected`."""
        return replace(self, expected=self.at_sites(replay.run()), replay=replay, whole_run=None)


class Hypothesis(NamedTuple):
    causes: Causes
    corrected: Evidence  # The two sides once the causes are corrected for.
    layers: Sequence[str] = ()  # The layers at fault, if they are known.
    overrides: Sequence[str] = ()  # What makes our config do the same, if anything does.


class Candidate(NamedTuple):
    """Changed layers that may give the other side's values."""

    causes: Causes
    replay: Replay
    layers: Sequence[str]
    overrides: Sequence[str] = ()


def screened(evidence: Evidence, candidates: Iterable[Candidate]) -> Iterator[Hypothesis]:
    """The candidates that are right on a patch, and then the few that come closest."""
    trials, close = evidence.trials, []

    def hypothesis(candidate: Candidate) -> Hypothesis:
        return Hypothesis(candidate.causes, evidence.replayed(candidate.replay), *candidate[2:])

    with suppress(OutOfWork):
        for candidate in candidates:
            with suppress(SpcliError):  # A concat may refuse the changed layers' sites.
                if trials.is_exact(rest := trials.error_left(candidate.replay), evidence.precision):
                    yield hypothesis(candidate)
                elif norm(rest) < norm(trials.error) / 4:
                    close.append((norm(rest), candidate))
    # A simpler candidate comes earlier, and wins unless a later one is clearly closer.
    least = min((left for left, _ in close), default=0)
    for candidate in [c for left, c in close if left <= 1.5 * least][:_MOST_CLOSE]:
        with suppress(SpcliError):
            yield hypothesis(candidate)
