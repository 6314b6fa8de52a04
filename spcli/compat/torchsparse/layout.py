"""Noticing code for TorchSparse 1.4, whose batch is the last column, when no version was stated."""

import numpy as np
from torch import Tensor

from spcli.compat.importing import stated_torchsparse
from spcli.compat.stand_ins import warn_once
from spcli.compat.torchsparse.settings import SETTINGS
from spcli.data.tensor import Array
from spcli.errors import SpcliError

_FIX = (
    "Run code for 1.4 or 2.0 with `spcli exec --torchsparse 1.4`, and state `--torchsparse 2.1` if "
    "the batch is the first column. install() takes the same as torchsparse=."
)


def check_batch_is_first(coords: Tensor) -> None:
    """Refuse coordinates that show the batch last, and warn of those that may have it there."""
    if SETTINGS.has_shown_batch_first or stated_torchsparse() or len(coords) == 0:
        return
    first, *middle, last = coords.numpy(force=True).T
    if not _numbers_samples(last):
        SETTINGS.has_shown_batch_first = True
        return
    samples, samples_if_last = int(first.max()) + 1, int(last.max()) + 1
    grouped_by_last = samples_if_last > 1 and _is_sorted(last) and not _is_sorted(first)
    if first.min() >= 0 and samples <= samples_if_last and not grouped_by_last:
        return
    # What is left may still be a batch of flat clouds, if the first column is short for an axis.
    is_axis = samples >= max(4 * samples_if_last, min(map(np.ptp, middle)) / 2)
    message = (
        f"the first column of coords runs from {first.min()} to {first.max()} and the last from 0 "
        f"to {last.max()}, as if the batch were last, but TorchSparse 2.1 is the default"
    )
    if is_axis or grouped_by_last or not _numbers_samples(first):
        raise SpcliError(message, _FIX)
    warn_once("layout", f"{message}. {_FIX}")


def _numbers_samples(column: Array) -> bool:
    """Whether its values count up from zero without a gap."""
    return bool(column.min() == 0 and column.max() < len(column) and np.bincount(column).all())


def _is_sorted(column: Array) -> bool:
    return bool((np.diff(column) >= 0).all())
