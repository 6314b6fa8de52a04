"""The finding for a saved tensor whose coordinates and features have different lengths."""

from collections.abc import Iterable

import numpy as np

from spcli.data.precision import Precision
from spcli.data.rows import Rows, site_keys
from spcli.data.tensor import Array
from spcli.diff.difference import Difference, finite_part
from spcli.diff.layout import Layout
from spcli.diff.report import Finding
from spcli.io.tensors.dumps import RowCountError


def row_count_finding(
    name: str,
    side: str,
    error: RowCountError,
    layout: Layout,
    expected: Rows | None,
    others: Iterable[tuple[str, Array]],
    precision: Precision,
) -> Finding:
    """Say whose coordinates they are, and whether the features are right.

    Args:
        name: The tensor's name in the report.
        side: The side that saved it, "A" or "B".
        error: What reading it raised.
        layout: The declared layout of its coordinates.
        expected: The same tensor on the other side, if that can be read.
        others: The names and coordinates of the tensors that the coordinates may belong to.
        precision: The coarsest that either side is declared to compute in.
    """
    coords, values = error.coords, error.values
    fix = f"{side} has {len(coords):,} coordinates, but {len(values):,} rows of features."
    readings = [c for c in (layout.convert(coords), coords) if c is not None]
    own = [] if expected is None else [(name, expected.coords)]
    tensors = (tensor for group in (own, others) for tensor in group)
    owner = next((n for n, sites in tensors if any(_same_sites(c, sites) for c in readings)), None)
    if owner is not None:
        fix += " The coordinates are " + ("right." if owner == name else f"those of '{owner}'.")
    finding = Finding(
        name, sites_a=None if expected is None else len(expected), sites_b=len(coords)
    )
    if side == "A":
        finding.sites_a, finding.sites_b = finding.sites_b, finding.sites_a
    if expected is not None and expected.values.shape == values.shape:
        # Without coordinates the order of the rows is unknown, so each channel is sorted.
        difference = Difference(
            *(np.sort(finite_part(v), axis=0) for v in (expected.values, values))
        )
        if difference.within(difference.end_to_end_tolerance(precision)):
            fix += " The features have the right values."
        else:
            finding.remarks.append("The features have the right number of rows, but other values.")
    finding.fixes["row_count"] = f"{fix} Look for a buffer or a kernel map that is reused."
    return finding


def _same_sites(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.array_equal(np.sort(site_keys(a)), np.sort(site_keys(b)))
