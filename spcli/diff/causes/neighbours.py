"""The search among the configs next to ours, and among the usual ways to misread weights."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from spcli.data.rows import Rows
from spcli.diff.causes.evidence import Candidate, Evidence, Hypothesis, screened
from spcli.diff.causes.values import channel_faults
from spcli.diff.difference import dot, norm
from spcli.diff.replay import Replay, layer_groups
from spcli.diff.trials import Trials
from spcli.diff.variants import (
    Edit,
    grouped_variants,
    other_layouts,
    place_of,
    rewirings,
    usual_misreadings,
    with_settings,
)
from spcli.errors import SpcliError
from spcli.ops.layer import Fitted, Node, Variant

_SECANT_STEPS = 12


def _candidate(replay: Replay, edit: Edit, side: str) -> Candidate:
    return Candidate(
        edit.causes(side), replay.with_layers(edit.chains), [*edit.chains], edit.overrides
    )


def config_faults(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    fixed = _other_configs(replay, evidence.side)
    return screened(
        evidence, itertools.chain(fixed, _other_numbers(evidence.trials, evidence.side))
    )


def _other_configs(replay: Replay, side: str) -> Iterator[Candidate]:
    for nodes, variant in grouped_variants(replay.segment):
        if not any(isinstance(value, Fitted) for value in variant.values()):
            with suppress(SpcliError):
                yield _candidate(replay, with_settings(nodes, variant), side)
    for edit in rewirings(replay.segment):
        with suppress(SpcliError):
            yield _candidate(replay, edit, side)


def _other_numbers(trials: Trials, side: str) -> Iterator[Candidate]:
    """The variants with a number to fit, such as an eps, a slope or an upper limit."""
    for nodes, variant in grouped_variants(trials.replay.segment):
        for key, setting in variant.items():
            if isinstance(setting, Fitted):
                start = setting.start * (
                    max(map(trials.largest_input, nodes)) if setting.of_peak else 1
                )
                with suppress(SpcliError):
                    yield from _fitted(trials, nodes, variant, key, start, side)


def _fitted(
    trials: Trials, nodes: list[Node], variant: Variant, key: str, start: float, side: str
) -> Iterator[Candidate]:
    """Fit by the secant method, and then round as far as the fit allows, as people do."""

    def with_value(value: float) -> Candidate:
        return _candidate(trials.replay, with_settings(nodes, {**variant, key: value}), side)

    value, rest, error = start, trials.error_left(with_value(start).replay), trials.error
    if abs(dot(error, error - rest)) <= 0.2 * norm(error) * norm(error - rest):
        return
    step = max(start / 2, 1e-3)
    for count in range(_SECANT_STEPS):
        step = max(step, -value)
        before, value = rest, value + step
        rest = trials.error_left(with_value(value).replay)
        if norm(before - rest) <= 1e-3 * norm(rest) or (count > 2 and norm(rest) > norm(error) / 2):
            break
        step *= dot(rest, before - rest) / dot(before - rest, before - rest)
    if norm(rest) < norm(error) / 4:
        allowed = 1.5 * norm(rest) + 2.0**-24 * norm(trials.found)
        rounded = (with_value(v) for v in [0.0, *(float(f"{value:.{n}g}") for n in range(1, 8))])
        yield from itertools.islice(
            (c for c in rounded if norm(trials.error_left(c.replay)) <= allowed), 1
        )


def other_sites(replay: Replay, theirs: list[Rows]) -> Iterator[tuple[Candidate, Rows]]:
    """The configs that give exactly the sites and channels of one of these readings of a dump."""
    for candidate in _other_configs(replay, "B"):
        if (segment := candidate.replay.segment).site_rules != replay.segment.site_rules:
            with suppress(SpcliError):
                sites, channels = candidate.replay.sites(), segment.last.output.channels
                for rows in theirs:
                    if rows.channels == channels and np.array_equal(rows.coords, sites):
                        yield candidate, rows


def misread_weights(
    replay: Replay, side: str, singly: bool = True, usual: bool = True
) -> Iterator[Candidate]:
    weighted, misreadings = replay.segment.weighted, usual_misreadings if usual else other_layouts
    for group in layer_groups(weighted, len(weighted) if singly else 0):
        names = [node.name for node in group]
        for causes, change in misreadings(max(len(n.parameters["weight"]) for n in group) - 2):
            changed, keys = replay.with_matrices(group, change), [f"{n}.weight" for n in names]
            if not all(np.array_equal(changed.weights[k], replay.weights[k]) for k in keys):
                fixes = {
                    cause: f"{side} {fix.format(place_of(names))}" for cause, fix in causes.items()
                }
                yield Candidate(fixes, changed, names)


def misread_weights_and_channels(evidence: Evidence, replay: Replay) -> Iterator[Hypothesis]:
    """The one pair of faults that is searched for, since a wrong layout often brings both."""
    trials = evidence.trials
    for causes, changed, names, _ in misread_weights(replay, evidence.side, singly=False):
        expected = trials.found - trials.error_left(changed)
        on_patch = channel_faults(replace(evidence, expected=expected, found=trials.found))
        if any(each.corrected.difference.l2 < norm(trials.error) / 10 for each in on_patch):
            for more in channel_faults(evidence.replayed(changed)):
                yield Hypothesis(causes | more.causes, more.corrected, names)
