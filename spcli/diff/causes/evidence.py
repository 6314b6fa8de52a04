"""The two sides' values, hypotheses about a fault, and the search for a fault's setting."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor
from spcli.diff.difference import INT8_NETWORK, ONE_LAYER, Difference, dot, finite_part, norm
from spcli.diff.replay import Replay
from spcli.diff.report import Causes
from spcli.ops.layer import Node

_FEW_LAYERS, _MOST_LAYERS = 4, 16
_AFFORDABLE_WORK = 4e9  # Layers times sites times parameters. This takes a few seconds.
_HALVINGS = 24
_SMALLEST_SHARE = 1e-9  # Of the way from our value of a setting to the end of its range.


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
        runs = self.replay.run(), self.replay.run_rounded(self.precision, stored=True)
        return error > (1.5 if is_int8 else 4) * Difference(*map(self.at_sites, runs)).relative_l2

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
        """The same evidence, with the other side under suspicion."""
        side = "A" if self.side == "B" else "B"
        return replace(self, expected=self.found, found=self.expected, side=side)

    def replayed(self, replay: Replay) -> Self:
        """The same evidence, with the result of these changed layers as `expected`."""
        return replace(self, expected=self.at_sites(replay.run()), replay=replay, whole_run=None)


class Hypothesis(NamedTuple):
    causes: Causes
    corrected: Evidence  # The two sides once the causes are corrected for.


def layer_groups(nodes: Sequence[Node], most_singly: int = _MOST_LAYERS) -> Iterator[list[Node]]:
    """All the layers at once, and then, unless they are too many, each by itself."""
    if nodes:
        yield list(nodes)
    if 1 < len(nodes) <= most_singly:
        yield from ([node] for node in nodes)


def affordable_layers(replay: Replay) -> int:
    """How many layers can be tried singly for a fault that takes dozens of runs for each."""
    sites = max(len(tensor) for tensor in replay.inputs.values())
    work = sites * sum(values.size for values in replay.weights.values())
    return int(np.clip(_AFFORDABLE_WORK // max(work, 1), _FEW_LAYERS, _MOST_LAYERS))


def place_of(group: Sequence[Node], side: str) -> str:
    """The subject of a sentence on what one side does in these layers."""
    if len(group) == 1:
        return f"In '{group[0].name}', {side}"
    return f"From '{group[0].name}' to '{group[-1].name}', {side}"


def change_under(evidence: Evidence, replay: Replay) -> Array:
    """How these changed layers move the expected values."""
    with np.errstate(all="ignore"):
        return finite_part(evidence.at_sites(replay.run()) - evidence.finite_values[0])


def likeness(evidence: Evidence, change: Array) -> float:
    """The cosine between a change and the error that is to be explained."""
    a, b = evidence.finite_values
    return dot(b - a, change) / (norm(b - a) * norm(change) or 1.0)


@dataclass(frozen=True)
class Setting:
    """A numeric setting of some layers, in which the other side may differ."""

    nodes: list[Node]
    replay_with: Callable[[float], Replay]
    ours: float
    probe: float  # Another value, to see what the setting does.
    largest: float  # The smallest is zero.


def fitted_values(
    evidence: Evidence, replay: Replay, settings: Sequence[Setting]
) -> Iterator[tuple[Setting, float]]:
    """The best value of each setting that moves the result along the error, the closest first."""
    a, b = evidence.finite_values
    probed = []
    for setting in settings:
        change = change_under(evidence, setting.replay_with(setting.probe))
        if norm(b - a - change) < 0.003 * norm(change):
            yield setting, setting.probe
        if abs(cosine := likeness(evidence, change)) > 0.2:
            probed.append((cosine, setting))
    probed.sort(key=lambda pair: -abs(pair[0]))
    for cosine, setting in probed[: affordable_layers(replay)]:
        upwards = (cosine > 0) == (setting.probe > setting.ours)
        value = _bisect(evidence, setting, setting.largest if upwards else 0.0)
        if value is not None:
            yield setting, _shortest(evidence, setting, value)


def _error_left(evidence: Evidence, setting: Setting, value: float) -> Array:
    a, b = evidence.finite_values
    return np.asarray(b - a - change_under(evidence, setting.replay_with(value)))


def _bisect(evidence: Evidence, setting: Setting, end: float) -> float | None:
    """The value that leaves nothing along the error's direction. None if it leaves much else."""
    a, b = evidence.finite_values
    error, near, far = b - a, _SMALLEST_SHARE, 1.0
    for halving in range(_HALVINGS):
        share = (near * far) ** 0.5  # The distance may be of any order of magnitude.
        rest = _error_left(evidence, setting, setting.ours + share * (end - setting.ours))
        if halving == _HALVINGS // 2 and norm(rest) > norm(error) / 2:
            return None
        near, far = (share, far) if dot(rest, error) > 0 else (near, share)
    return float(setting.ours + far * (end - setting.ours))


def _shortest(evidence: Evidence, setting: Setting, value: float) -> float:
    """The value with the fewest digits that fits about as well, since people choose round ones."""
    allowed = 1.5 * norm(_error_left(evidence, setting, value))
    allowed += Precision.FP32.unit * norm(evidence.finite_values[0])
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, 7)]
    candidates = dict.fromkeys([0.0, *rounded] if value < setting.ours / 100 else rounded)
    fitting = (c for c in candidates if norm(_error_left(evidence, setting, c)) <= allowed)
    return next(fitting, value)
