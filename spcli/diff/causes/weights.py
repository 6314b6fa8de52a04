"""How the weights that the other side computed with differ from ours."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from spcli.data.rows import Rows
from spcli.data.tensor import Array
from spcli.diff import fit
from spcli.diff.causes.evidence import Candidate, Evidence
from spcli.diff.fit import INPUTS, OFFSETS, OUTPUTS, Axis
from spcli.diff.replay import Replay
from spcli.diff.variants import place_of
from spcli.errors import listing

_SLICES = ("output channel", "input channel", "kernel offset")
_MOST_MIXED, _MOST_LEFT_OUT, _LIKELIEST, _FEW_UNKNOWNS = 16, 27, 8, 400
_UNRELATED = 0.998  # The share of an error that a rough fit leaves if it has found nothing.
_VALUES_PER_NUMBER = 3  # With fewer wrong values than this, any error could be fitted.


def fitted(evidence: Evidence, replay: Replay) -> Iterator[Candidate]:
    """Fit a factor for a parameter, then one for each offset or channel, then their order."""
    trials, (wholes, *by_kind) = evidence.trials, fit.axes_of(replay.segment.nodes)
    for axis in wholes:
        yield from _candidates(evidence, axis, *fit.fit_factor(trials, axis), wholes)
    for axes in by_kind:
        rough = [(fit.rough_error(trials, axis), axis) for axis in axes]
        ranked = [
            axis for left, axis in sorted(rough, key=lambda pair: pair[0]) if left < _UNRELATED
        ]
        for rank, axis in enumerate(ranked[:_LIKELIEST]):
            (left, mix), others = fit.fit_factors(trials, axis), [*by_kind[0], *by_kind[1]]
            yield from _candidates(evidence, axis, left, mix, others)
            if rank < 3 and len(mix) <= _MOST_LEFT_OUT:
                yield from _candidates(evidence, axis, *fit.fit_missing(trials, axis), others)
            for pair in itertools.combinations(np.argsort(mix.diagonal())[:4], 2):
                exchange = np.eye(len(mix))
                exchange[[*pair]] = exchange[[*pair[::-1]]]
                yield from itertools.islice(_candidates(evidence, axis, 0, exchange), 1)
            if rank < 3 and len(mix) <= _MOST_MIXED:
                yield from _candidates(evidence, axis, *fit.fit_mixing(trials, axis))


def solved(evidence: Evidence, replay: Replay) -> Iterator[Candidate]:
    """Solve for the whole weight of a last convolution, and match its slices with ours."""
    for node in fit.solvable(replay.segment):
        ours = replay.weights[key := f"{node.name}.weight"]
        evidence.trials.allow_a_few_more()
        is_slow = ours[0].size > _FEW_UNKNOWNS and evidence.difference.is_noise()
        if is_slow and fit.rough_error(evidence.trials, Axis([node], INPUTS)) >= _UNRELATED:
            continue
        for channels, theirs in fit.solved_weights(
            replay, node, Rows(evidence.coords, evidence.found)
        ):
            is_whole = len(channels) == len(ours)
            for axis in (
                Axis([node], index) for index in (OFFSETS, INPUTS, OUTPUTS)[: 2 + is_whole]
            ):
                yield from _candidates(
                    evidence, axis, 0, axis.matching(ours[channels], theirs[channels])
                )
            differs = np.abs(theirs - ours) > 1e-3 * np.abs(theirs - ours).max()
            if is_whole and _can_tell(evidence, int(differs.sum())):
                first = np.argwhere(differs)[0].tolist()
                count = f"{differs.sum():,} of the {ours.size:,} weights in '{node.name}'"
                fix = f"{evidence.side} has other values for {count}, first at {first}."
                yield Candidate(
                    {"other_weights": fix}, replay.with_weights({key: theirs}), [node.name]
                )


def _can_tell(evidence: Evidence, numbers: int) -> bool:
    errors = evidence.difference.finite_error
    return bool(0 < _VALUES_PER_NUMBER * numbers <= (errors > errors.max() / 1e3).sum())


def _candidates(
    evidence: Evidence, axis: Axis, error_left: float, mix: Array, others: Sequence[Axis] = ()
) -> Iterator[Candidate]:
    """The mix with ever more digits. Those of the `others` that it fits too are named as well."""
    trials = evidence.trials
    for rounded in (np.round(mix, digits) + 0.0 for digits in range(7 if error_left < 0.25 else 0)):
        is_simple = (np.count_nonzero(rounded, axis=1) <= 1).all()  # Each slice comes from one.
        if is_simple and _can_tell(evidence, int((rounded != np.eye(len(mix))).sum())):
            axes = [axis, *fit.equivalents(trials, axis, rounded, others)]
            causes, actions = zip(*(_described(each, rounded) for each in axes), strict=True)
            places = (place_of([node.name for node in each.nodes]) for each in axes)
            fix = ", or equally it ".join(map("{} {}".format, actions, places))
            names = [*dict.fromkeys(node.name for each in axes for node in each.nodes)]
            cause = causes[0] if "weight" in axis.keys else "channel_offset"
            yield Candidate(
                {cause: f"{evidence.side} {fix}."}, axis.mixed(trials.replay, rounded), names
            )


def _described(axis: Axis, mix: Array) -> tuple[str, str]:
    """The cause, and what the other side does."""
    changed = np.flatnonzero((mix != np.eye(len(mix))).any(axis=1))
    factors, sources = mix.sum(axis=1)[changed], np.abs(mix).argmax(axis=1)[changed]
    kernel, what = axis.nodes[0].parameters[axis.keys[0]][2:], " and ".join(axis.keys)
    labels = [*map(list, np.ndindex(kernel))] if axis.index == OFFSETS else range(len(mix))
    if len(mix) > 1:
        plural = "s" * (len(changed) > 1)
        what += f" of the {_SLICES[axis.index]}{plural} {listing([labels[i] for i in changed], 8)}"
    times = listing([f"{factor:g}" for factor in (factors if np.ptp(factors) else factors[:1])], 8)
    if not factors.any():
        return (
            "missing_tap" if axis.index == OFFSETS else "missing_channels",
            f"leaves out the {what}",
        )
    if (sources == changed)[factors != 0].all():
        return "scale" if len(
            mix
        ) == 1 else "weight_scale", f"has the {what} {times} times as large"
    action = f"takes the {what} from {listing([labels[i] for i in sources], 8)}"
    return "weight_order", action + f", times {times}," * bool((factors != 1).any())
