"""`spcli.compare`, and what `Model.diff` calls."""

from collections.abc import Iterable

from typing_extensions import Unpack

from spcli.data.tensor import SparseTensor
from spcli.diff.declared import TheirKeywords, declare
from spcli.diff.files import compare_sides
from spcli.diff.model import diff_model
from spcli.diff.report import DiffReport, report_of
from spcli.diff.sides import default_side
from spcli.io.tensors.saved import Saved
from spcli.model import CompiledModel


def compare(
    a: Saved, b: Saved, *, taps: Iterable[str] = (), **theirs: Unpack[TheirKeywords]
) -> DiffReport:
    """Compare two sets of tensors by coordinate, as `spcli compare` does.

    Each side is a file or folder, a mapping from names to tensors, or one tensor. A tensor is a
    SparseTensor, a pair (coords, features) or a dense array. `taps` limits it to some names.
    `their_precision`, `their_axes`, `their_batch`, `their_scale`, `their_channels` and
    `map={"theirs": "ours"}` describe `b`, as the flags of those names do. Both sides may instead
    be boxes: their files, or what `Model.detect` returns.
    """
    return report_of(compare_sides(a, b, declare(**theirs), _names(taps)))


def diff(
    model: CompiledModel,
    tensor: SparseTensor,
    against: Saved | None,
    taps: Iterable[str],
    grad: bool,
    theirs: TheirKeywords,
) -> DiffReport:
    other = default_side(model) if against is None else against
    diffed = diff_model(model, tensor, other, declare(**theirs), _names(taps), grad=grad)
    diffed.comparison.details["against"] = diffed.other
    return report_of(diffed.comparison)


def _names(taps: Iterable[str]) -> list[str]:
    return [taps] if isinstance(taps, str) else list(taps)
