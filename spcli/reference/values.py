"""The oracles' own tensor. It shares no code with the engine's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from spcli.data.tensor import Array, Shape
from spcli.reference.window import Window, distinct_rows

ExactWeights = Mapping[str, Any]  # A layer's parameters, as torch tensors.


@dataclass(frozen=True)
class Exact:
    coords: Array  # Sorted rows of (batch, x, y, ...).
    values: Tensor
    shape: Shape | None
    pooled: bool = False  # One row for each sample, as after a global pool.
    dense: bool = False  # Layers fill their whole output grid.

    @property
    def axes(self) -> int:
        return int(self.coords.shape[1]) - 1

    @property
    def channels(self) -> int:
        return self.values.shape[1]

    def with_values(self, values: Tensor) -> Self:
        return replace(self, values=values)

    def window(self, layer: Any, transposed: bool = False) -> Window:
        return Window.of(layer, self.axes, transposed)

    def cells(self, shape: Shape) -> Array:
        """Every cell of a grid, for each of its samples."""
        ranges = [np.unique(self.coords[:, 0]), *map(np.arange, shape)]
        return np.stack(np.meshgrid(*ranges, indexing="ij"), axis=-1).reshape(-1, len(ranges))

    def at(self, coords: Array) -> Tensor:
        """The rows at these sites, and zeros where there is none."""
        both, place = distinct_rows(np.concatenate([self.coords, coords]))
        stored, wanted = torch.from_numpy(place).split([len(self.coords), len(coords)])  # type: ignore[no-untyped-call]
        table: Tensor = self.values.new_zeros(len(both), self.channels)
        return table.index_put((stored,), self.values)[wanted]

    def merged(self, coords: Array, shape: Shape | None, reduce: str) -> "Exact":
        """Each row goes to its new coordinates, and rows that meet there are reduced."""
        sites, rows = distinct_rows(coords)
        index = torch.from_numpy(rows)[:, None].expand_as(self.values)
        # Torch shares a maximum's gradient with an equal starting value, even one that is left out.
        start = self.values.new_full((len(sites), self.channels), -np.inf if reduce == "max" else 0)
        how = "amax" if reduce == "max" else reduce
        values = start.scatter_reduce(0, index, self.values, how, include_self=False)
        return Exact(sites, values, shape, dense=self.dense)

    def moved(self, coords: Array, channels: Array, shape: Shape) -> "Exact":
        """Each value goes to a site and a channel of its own. `shape` starts with the channels."""
        sites, rows = distinct_rows(coords)
        index = torch.tensor(rows), torch.tensor(channels)
        values = self.values.new_zeros(len(sites), shape[0]).index_put(index, self.values.flatten())
        return Exact(sites, values, shape[1:], dense=self.dense)
