"""Why values differ. A cause is given only where correcting for it leaves no difference."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.diff.faults import leaked_results, weight_faults
from spcli.diff.rows import Rows
from spcli.diff.segments import Lab
from spcli.diff.values import Difference, Tolerance, finite_part, norm
from spcli.errors import SpcliError

Causes = dict[str, str]  # Each with its mend.

# Below this relative error no narrower type is at work, and above that even bf16 is no excuse.
FP32_NOISE = 1e-6
_NARROW_NOISE = 8 * Precision.BF16.unit
_MOST_CHANNELS_MATCHED = 4096
_SAMPLED_ROWS = 512


@dataclass(frozen=True)
class Evidence:
    """Two sides' values at the sites that both have. `found` is the side under suspicion."""

    coords: Array
    expected: Array
    found: Array
    tolerance: Tolerance
    precision: Precision  # The coarsest that was declared.
    lab: Lab | None = None
    whole_run: Rows | None = None  # The tensor as our own run gave it, from our own inputs.

    def at_sites(self, rows: Rows) -> Array:
        at = rows.find(self.coords)
        if len(rows) == 0 or rows.channels != self.found.shape[1]:
            return np.zeros_like(self.expected)
        return np.where(at[:, None] >= 0, rows.values[at], 0)

    def agrees(self, difference: Difference, slack: Tolerance = 0.0) -> bool:
        if not difference.within(self.tolerance + slack):
            return False
        # A narrow type's bound is wide enough for a lost update.
        return self.precision == Precision.FP32 or not difference.has_outliers(self.precision)


def explain_values(evidence: Evidence, difference: Difference) -> tuple[str, Causes, bool]:
    """The verdict, its causes, and whether they account for all of the difference."""
    if difference.is_identical:
        return "identical", {}, True
    agrees = evidence.agrees(difference)
    if agrees and evidence.precision != Precision.FP32:
        return "rounding", {}, True
    if narrow := _narrow_type(evidence, difference):
        mend = (
            f"One side rounds to {narrow}: {_UNDO[narrow]}, or declare it with "
            f"--their-precision {narrow}."
        )
        return "precision", {narrow: mend}, True
    if agrees:
        return "rounding", {}, True

    causes: Causes = {}
    found = evidence.found
    if (odd := np.isinf(difference.error)).any():
        causes["non_finite"] = (
            f"{odd.sum():,} values are NaN or infinite on one side only: look for an overflow, "
            "a variance of zero or memory that is never written."
        )
    attempts = _attempts(evidence) if not odd.any() or _differs_elsewhere(evidence, odd) else ()
    for fault, expected in attempts:
        for more, corrected, slack in _corrections(expected, found):
            rest = Difference(expected, np.where(odd, expected, corrected))
            if evidence.agrees(rest, slack) or (rest.l2 < difference.l2 / 10 and _is_narrow(rest)):
                return "mismatch", causes | fault | more, True
    if _is_narrow(difference):
        return "precision", {}, True
    return "mismatch", causes, attempts == ()


_UNDO = {
    Precision.TF32: "turn it off there (in torch, allow_tf32 = False)",
    Precision.FP16: "run and save it in float32",
    Precision.BF16: "run and save it in float32",
}


def _differs_elsewhere(evidence: Evidence, odd: Array) -> bool:
    masked = np.where(odd, evidence.expected, evidence.found)
    return not evidence.agrees(Difference(evidence.expected, masked))


def _is_narrow(difference: Difference) -> bool:
    return difference.relative_l2 <= _NARROW_NOISE and difference.is_noise()


def _narrow_type(evidence: Evidence, difference: Difference) -> Precision | None:
    """The type whose rounding shrinks the error tenfold, and leaves no row standing out."""
    if not FP32_NOISE < difference.relative_l2 < 0.5 or np.isinf(difference.error).any():
        return None
    found, best, least = finite_part(evidence.found), None, difference.l2 / 10
    holding = [
        t
        for t in (Precision.BF16, Precision.FP16, Precision.TF32)
        if np.array_equal(t.round(found), found)
    ]
    for kind in (
        *holding[:1],
        *(t for t in (Precision.TF32, Precision.FP16, Precision.BF16) if t not in holding[:1]),
    ):
        slack = kind.half_spacing(found) if kind in holding else np.zeros(1)
        for make in _rounded_runs(evidence, kind, stored=kind in holding):
            with suppress(SpcliError):  # The weights may be too large for fp16.
                rerun = make()
                excess = np.maximum(Difference(rerun, evidence.found).error - slack, 0)
                usual = Difference(rerun, evidence.expected).max_abs + slack.max()
                # TF32 and fp16 differ only in tiny values, so a later type must do clearly better.
                if norm(excess) < least and (excess <= evidence.tolerance + usual).all():
                    best, least = kind, norm(excess) * 0.7
        if best in holding[:1]:
            break
    return best


def _rounded_runs(
    evidence: Evidence, kind: Precision, stored: bool
) -> Iterator[Callable[[], Array]]:
    lab, whole_run = evidence.lab, evidence.whole_run
    if stored:  # Perhaps only the result was rounded.
        yield lambda: evidence.expected
        if whole_run is not None:
            yield lambda: evidence.at_sites(whole_run)
        if lab is not None:  # Autocast keeps biases and norms in float32, and half() does not.
            yield lambda: evidence.at_sites(Rows.of(lab.run_storing(kind, Precision.FP32)))
            yield lambda: evidence.at_sites(Rows.of(lab.run_storing(kind, kind)))
    if lab is not None and lab.segment.weighted:
        for manner in (
            (Precision.TF32, Precision.TF32_AWAY, Precision.TF32_CUT)
            if kind == Precision.TF32
            else (kind,)
        ):
            yield lambda manner=manner: evidence.at_sites(Rows.of(lab.run(operands=manner)))  # type: ignore[misc]


def _attempts(evidence: Evidence) -> Iterator[tuple[Causes, Array]]:
    """What the values would be with no fault in the layers, and then with each known one."""
    yield {}, evidence.expected
    if (lab := evidence.lab) is None:
        return
    for fault in weight_faults(lab):
        yield fault.causes, evidence.at_sites(Rows.of(lab.run(fault.weights)))
    # Which sample wins a lookup may differ from row to row, so each row may match another way.
    closest = evidence.expected
    for leaked in map(evidence.at_sites, leaked_results(lab)):
        errors = [Difference(side, evidence.found).error.max(axis=1) for side in (closest, leaked)]
        closest = np.where((errors[1] < errors[0])[:, None], leaked, closest)
    if closest is not evidence.expected:
        mend = "One side reads voxels of other samples in the batch: run each sample alone there."
        yield {"batch_leak": mend}, closest


def _corrections(expected: Array, found: Array) -> Iterator[tuple[Causes, Array, Tolerance]]:
    """The values as they are, then with their channels put in order and their offsets removed."""
    yield {}, found, 0.0
    step = 1 + len(found) // _SAMPLED_ROWS
    a, b = (finite_part(side[::step]).astype(np.float64) for side in (expected, found))
    causes: Causes = {}
    if (order := _channel_order(a, b)) is not None:
        found, b = found[:, order], b[:, order]
        shown = ", ".join(map(str, order[:8])) + ", ..." * (len(order) > 8)
        causes = {"channel_order": f"One side has the channels at {shown}: reorder them there."}
        yield causes, found, 0.0
    offset = np.median(b - a, axis=0)
    spread = np.median(np.abs(b - a - offset), axis=0)
    if len(a) > 2 and np.abs(offset).max() > 10 * np.median(spread):  # Any one row has "offsets".
        mend = (
            f"Channels are off by constants of up to {np.abs(offset).max():.3g}: "
            "look for a bias that is lost or added twice."
        )
        slack = 4 * Precision.FP32.unit * np.abs(offset) + 4 * np.minimum(
            spread, 1e-5 * np.abs(a).max()
        )
        yield causes | {"channel_offset": mend}, found - offset, slack


def _channel_order(a: Array, b: Array) -> Array | None:
    """For each channel of `a`, the one of `b` that is most like it, unless that is itself."""
    channels = a.shape[1]
    if channels > _MOST_CHANNELS_MATCHED:
        return None
    apart = np.abs(a.mean(axis=0)[:, None] - b.mean(axis=0))
    if len(a) > 2:  # Offsets then only break ties.
        a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    distance = (a * a).sum(axis=0)[:, None] + (b * b).sum(axis=0) - 2 * a.T @ b + 1e-9 * apart**2
    order = np.zeros(channels, np.intp)
    for channel in np.argsort(distance.min(axis=1), kind="stable"):
        row = distance[channel]
        order[channel] = channel if row[channel] <= row.min() else row.argmin()
        distance[:, order[channel]] = np.inf
    return None if (order == np.arange(channels)).all() else order
