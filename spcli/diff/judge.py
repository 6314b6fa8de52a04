"""The verdict on one tensor: first its sites, then its values."""

from dataclasses import dataclass, field, replace

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array, repeated_rows
from spcli.diff.causes import FP32_NOISE, Causes, Evidence, explain_values
from spcli.diff.layout import Layout, detect_layout, layout_causes
from spcli.diff.rows import Rows, common_rows, is_increasing
from spcli.diff.segments import Lab
from spcli.diff.values import Difference, Tolerance

VERDICTS = ("identical", "rounding", "precision", "mismatch")
_WORST_SITES = 5


@dataclass(frozen=True)
class WorstSite:
    site: list[int]
    channel: int | None = None
    a: float | None = None
    b: float | None = None
    tolerance: float | None = None
    only: str | None = None  # The side that has the site, if the other lacks it.


@dataclass(frozen=True)
class Places:
    """Where a tensor differs."""

    common: Array
    ratios: Array  # For each common site, its worst error over the tolerance.
    only_a: Array
    only_b: Array


@dataclass
class Finding:
    name: str
    verdict: str = "mismatch"
    sites_a: int | None = None  # None where that side lacks the tensor.
    sites_b: int | None = None
    only_a: int = 0
    only_b: int = 0
    max_abs: float | None = None
    relative_l2: float | None = None
    ratio: float | None = None  # The worst error over its tolerance.
    drift: float | None = None  # End to end: the worst error over the largest value.
    bounded: bool = False  # Whether the tolerance is the arithmetic's bound.
    after: list[str] = field(default_factory=list)  # Where an unbounded stretch starts.
    causes: Causes = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    worst: list[WorstSite] = field(default_factory=list)
    places: Places | None = None

    @property
    def rank(self) -> int:
        return VERDICTS.index(self.verdict)

    @property
    def differs(self) -> bool:
        return self.verdict in ("precision", "mismatch")


@dataclass(frozen=True)
class Reconciled:
    """Another program's rows, brought into our layout, sorted and unique."""

    rows: Rows
    causes: Causes
    layout: Layout
    as_given: Rows


def reconcile(ours: Rows, theirs: Rows, likely: Layout) -> Reconciled:
    if np.array_equal(ours.coords, theirs.coords) and np.array_equal(ours.values, theirs.values):
        return Reconciled(theirs, {}, likely, theirs)
    layout = detect_layout(ours, theirs, likely)
    if (coords := layout.convert(theirs.coords)) is None:
        layout, coords = Layout(), theirs.coords
    causes = layout_causes(layout, theirs.coords) if len(coords) else {}
    rows = Rows(coords, theirs.values, theirs.stride)
    if theirs.grid is not None:
        grid = tuple(layout.columns(np.array([theirs.grid]))[0])
        rows = with_zeros(replace(rows, grid=grid), ours.coords)
        return Reconciled(rows, causes, layout, theirs if causes else rows)
    rows, disorder = in_order(rows, ours)
    if causes:  # Other columns sort otherwise.
        disorder.pop("row_order", None)
    return Reconciled(rows, causes | disorder, layout, theirs)


def with_zeros(rows: Rows, coords: Array) -> Rows:
    """A dense array has every site of its grid, though only those that are not zero are listed."""
    absent = coords[(rows.find(coords) < 0) & ((coords >= 0) & (coords < rows.grid)).all(axis=1)]
    values = np.pad(rows.values, ((0, len(absent)), (0, 0)))
    return Rows(np.concatenate([rows.coords, absent]), values).sorted()


def in_order(rows: Rows, like: Rows | None = None) -> tuple[Rows, Causes]:
    """Sorted, with one row for each site: of several, the one nearest to that of `like`."""
    if is_increasing(rows.coords):
        return rows, {}
    rows = rows.sorted()
    repeats = repeated_rows(rows.coords)
    if not repeats.any():
        return rows, {"row_order": "The rows come in another order, which is harmless."}
    starts, group = np.flatnonzero(~repeats), np.cumsum(~repeats) - 1
    merged = rows.take(starts)
    if like is not None and len(like) and like.channels == rows.channels:
        wanted = like.values[like.find(merged.coords)]
        sums = np.add.reduceat(rows.values.astype(np.float64), starts)
        options = np.concatenate([rows.values, sums])
        group = np.concatenate([group, np.arange(len(starts))])
        order = np.lexsort([Difference(wanted[group], options).error.max(axis=1), group])
        merged = replace(
            merged, values=options[order[np.searchsorted(group[order], group[-len(starts) :])]]
        )
    mend = f"{repeats.sum():,} rows repeat another's site: merge them before the first layer."
    return merged, {"duplicate_sites": mend}


@dataclass(frozen=True)
class Standard:
    """What a difference is held against."""

    precision: Precision = Precision.FP32
    lab: Lab | None = None  # Can run the layers again.
    whole_run: Rows | None = None
    suspect_either: bool = False  # Else `a` is known to be what the lab would give.


def judge(name: str, a: Rows, b: Reconciled, standard: Standard) -> Finding:
    """`a` is sorted and unique."""
    finding = Finding(name, sites_a=len(a), sites_b=len(b.as_given), causes=dict(b.causes))
    in_a, in_b = common_rows(a, b.rows) if a.coords.shape[1] == b.rows.coords.shape[1] else _NONE
    coords = a.coords[in_a]
    only_a, only_b = np.delete(a.coords, in_a, axis=0), np.delete(b.rows.coords, in_b, axis=0)
    finding.only_a, finding.only_b = len(only_a), len(only_b)
    if b.causes.keys() - {"row_order", "duplicate_sites"}:
        finding.only_a = int((b.as_given.find(a.coords) < 0).sum())
        finding.only_b = int((a.find(b.as_given.coords) < 0).sum())
    for side, sites in (("a", only_a), ("b", only_b)):
        finding.worst += [WorstSite(site, only=side) for site in sites[:2].tolist()]

    verdict, explained, ratios = "mismatch", True, np.zeros(len(coords))
    if a.channels != b.rows.channels:
        finding.remarks.append(f"The sides have {a.channels} and {b.rows.channels} channels.")
    elif len(coords):
        values = a.values[in_a], b.rows.values[in_b]
        verdict, explained, ratios = _judge_values(finding, coords, *values, standard)
    else:
        verdict, finding.max_abs, finding.relative_l2 = "identical", 0.0, 0.0

    if len(only_a) or len(only_b):
        subset = len(coords) and not (len(only_a) and len(only_b))
        mostly = explained and len(coords) >= len(only_a) + len(only_b)
        if subset or mostly or not len(a) or not len(b.rows):
            finding.causes["missing_sites"] = (
                f"{len(only_a) + len(only_b):,} sites are on one side only: compare the ranges, "
                "voxel caps, shapes and paddings."
            )
        else:
            finding.remarks.append("The sites differ, and no usual layout makes them agree.")
    if not explained:
        beyond = "Beyond that, the" if finding.causes.keys() - {"row_order"} else "The"
        finding.remarks.append(
            f"{beyond} values differ at {(ratios > 1).sum():,} of {len(coords):,} sites, "
            "for none of the known causes."
            if (ratios > 1).any()
            else f"{beyond} error stands out at a few sites, as rounding would not."
        )
    sites_agree = not (len(only_a) or len(only_b) or b.causes.keys() - {"row_order"})
    finding.verdict = verdict if sites_agree else "mismatch"
    finding.places = Places(coords, ratios, only_a, only_b)
    return finding


_NONE = np.zeros(0, np.intp), np.zeros(0, np.intp)


def _judge_values(
    finding: Finding, coords: Array, a: Array, b: Array, standard: Standard
) -> tuple[str, bool, Array]:
    difference, lab = Difference(a, b), standard.lab
    finding.bounded = lab is not None and lab.segment.is_one_chain
    if difference.is_identical:
        finding.max_abs = finding.relative_l2 = finding.ratio = 0.0
        return "identical", True, np.zeros(len(coords))
    evidence = Evidence(coords, a, b, 0.0, standard.precision, lab, standard.whole_run)
    tolerance: Tolerance = difference.end_to_end_tolerance(standard.precision)
    if lab is not None and finding.bounded:
        bound = Rows.of(lab.bound(standard.precision))
        same_sites = np.array_equal(bound.coords, coords)
        tolerance = bound.values if same_sites else evidence.at_sites(bound) + 2.0**-126
    evidence = replace(evidence, tolerance=tolerance)
    notable = difference.relative_l2 > FP32_NOISE or not difference.within(tolerance)
    if lab is not None and standard.suspect_either and notable:
        trusted = evidence.at_sites(Rows.of(lab.run()))
        if Difference(trusted, a).error.sum() > Difference(trusted, b).error.sum():
            evidence = replace(evidence, expected=b, found=a)
    oriented = difference if evidence.expected is a else Difference(b, a)
    verdict, causes, explained = explain_values(evidence, oriented)

    ratios = difference.error / tolerance
    by_row = ratios.max(axis=1)
    finding.max_abs, finding.relative_l2 = difference.max_abs, difference.relative_l2
    finding.ratio = float(by_row.max())
    finding.causes |= causes
    for row in np.argsort(-by_row, kind="stable")[:_WORST_SITES]:
        at = row, int(ratios[row].argmax())
        if ratios[at] > (1 if finding.ratio > 1 else 0):
            allowed = float(np.broadcast_to(tolerance, a.shape)[at])
            finding.worst.append(
                WorstSite(coords[row].tolist(), at[1], float(a[at]), float(b[at]), allowed)
            )
    return verdict, explained, by_row


def drift(a: Rows, b: Rows) -> float | None:
    """The worst error at the sites that both have, over the largest value."""
    if a.channels != b.channels or a.coords.shape[1] != b.coords.shape[1]:
        return None
    in_a, in_b = common_rows(a, b)
    difference = Difference(a.values[in_a], b.values[in_b])
    if difference.is_identical:
        return 0.0 if difference.expected.size or len(a) == len(b) else None
    return difference.max_abs / difference.largest if difference.largest else None
