"""A submanifold convolution of sites that repeat or lie outside the shape, as spconv computes it.

spconv finds each pair of neighbours once, through a tap before the centre, and uses it both ways.
The row that searches may be any. The one that it finds is the first with that row-major position
in the shape, so a site past the end of an axis is found at the start of the next line. Weights
that were trained on such inputs have learnt this. Only spconv's leak into the next sample is gone.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spcli.compat.rows import Rows
from spcli.data.geometry import Geometry
from spcli.data.tensor import unique_rows
from spcli.nn.functional import convolve


def irregular_subm_conv(
    features: Tensor,
    rows: Rows,
    shape: Sequence[int],
    geometry: Geometry,
    weight: Tensor,
    bias: Tensor | None,
) -> Tensor:
    shape = tuple(int(size) for size in shape)
    if shape not in rows.derived:
        rows.derived[shape] = _findable_rows(rows, shape)
    places, found = rows.derived[shape]
    centre = geometry.taps // 2
    tap = torch.arange(geometry.taps, device=weight.device).view(weight.shape[2:])
    before, after = weight * (tap < centre), weight * (tap > centre)
    values = features.float()
    to_found = convolve(rows.sort(values, "sum"), rows.sites, places.sites, geometry, before)
    to_searching = convolve(values[found], places.sites, rows.sites, geometry, after)
    own = rows.linear(values, weight.flatten(2)[:, :, centre], bias)
    return (own + rows.unsort(to_searching)).index_add(0, found, to_found).to(features.dtype)


def _findable_rows(rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Tensor]:
    """The sites at which a search finds a row, and the row that it finds at each."""
    coords, device = rows.host_coords, rows.coords.device
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    position = coords[:, 1:].astype(np.int64) @ np.array(steps)
    candidates = np.flatnonzero((position >= 0) & (position < math.prod(shape)))
    columns = coords[candidates, 0], *np.unravel_index(position[candidates], shape)
    places, place_of_row = unique_rows(np.stack(columns, axis=1).astype(np.int32))
    first = candidates[np.unique(place_of_row, return_index=True)[1]]
    return Rows(torch.from_numpy(places).to(device)), torch.from_numpy(first).to(device)
