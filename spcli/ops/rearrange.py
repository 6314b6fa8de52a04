"""Transposing and reshaping a tensor as if it were a dense [batch, channels, x, y[, z]] array."""

import numpy as np

from spcli.data.tensor import Array, Shape, unique_rows


def placement(coords: Array, before: Shape, order: Shape, after: Shape) -> tuple[Array, Array]:
    """The new sites, and where each value goes among their flattened values.

    `before` and `after` start with the channels. A site exists where any stored value lands.
    """
    turned = [before[dimension] for dimension in order]
    steps = np.empty(len(before), np.int64)
    steps[list(order)] = np.cumprod([1, *turned[:0:-1]])[::-1]
    flat = (coords[:, 1:] @ steps[1:])[:, None] + np.arange(before[0]) * steps[0]
    channel, cell = np.divmod(flat.ravel(), np.prod(after[1:]))
    batch = np.repeat(coords[:, 0], before[0])
    sites, rows = unique_rows(np.stack([batch, *np.unravel_index(cell, after[1:])], axis=1))
    return sites.astype(np.int32), rows * after[0] + channel
