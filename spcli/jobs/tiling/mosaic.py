"""Which files of a mosaic each output depends on, so that one change redoes few of them."""

import hashlib
from collections.abc import Mapping
from functools import reduce
from typing import Any

import msgspec
import numpy as np
from typing_extensions import Self

from spcli.data.geometry import Box, hull
from spcli.inputs.grid import Grid
from spcli.jobs.loop import FileTask
from spcli.jobs.tiling.halo import Halo
from spcli.jobs.tiling.ingest import StoredFile
from spcli.jobs.tiling.store import moved, shift_of


class Extent(msgspec.Struct, frozen=True):
    """Where a file's voxels lie. The manifest keeps it, so an unchanged file need not be read."""

    settings: str  # The hash of the settings under which that holds.
    box: tuple[tuple[int, int], tuple[int, int]] | None  # None if it has no voxels.
    corner: tuple[int, ...]

    @classmethod
    def of(cls, file: StoredFile, settings: str) -> Self:
        if not file.parts:
            return cls(settings, None, ())
        along_x, along_y = reduce(hull, [part.box for part in file.parts])
        corner = tuple(map(min, zip(*(part.corner for part in file.parts), strict=True)))
        return cls(settings, (along_x, along_y), corner)

    @classmethod
    def recorded(cls, task: FileTask, input_hash: str, settings: str) -> Self | None:
        earlier = task.earlier or {}
        try:
            extent = msgspec.convert(earlier.get("extent"), cls)
        except msgspec.ValidationError:
            return None
        was = extent.settings, earlier.get("input_sha256"), earlier.get("frame")
        return extent if was == (settings, input_hash, task.source.frame) else None

    def as_json(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


class Neighbourhoods:
    """Files go by their tasks' indices."""

    def __init__(self, grid: Grid, halo: Halo, extents: Mapping[int, Extent]) -> None:
        self._halo = halo
        self._boxes: dict[int, Box] = {i: e.box for i, e in sorted(extents.items()) if e.box}
        self._indices = np.array(list(self._boxes))
        self._ends = np.array(list(self._boxes.values())).reshape(-1, 2, 2)
        self.shift = shift_of(grid, [extents[index].corner for index in self._boxes])

    def of(self, index: int) -> list[int]:
        """The file itself and those whose bounds its halo touches, in the order of the inputs."""
        if index not in self._boxes:
            return [index]
        own = self._halo.rounded(moved(self._boxes[index], self.shift, -1))
        low, high = np.array(moved(self._halo.around(own), self.shift, 1)).T
        touches = ((self._ends[..., 0] < high) & (low < self._ends[..., 1])).all(axis=1)
        return sorted({index, *self._indices[touches].tolist()})
