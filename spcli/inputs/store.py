"""Arrays in scratch files. Only the parts that are read take memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.tensor import Array
from spcli.io.files import writing


@dataclass(frozen=True)
class DiskArray:
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def open(self) -> Array:
        """The memory goes back with the last view of it."""
        if 0 in self.shape:
            return np.zeros(self.shape, self.dtype)
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))


def save_arrays(folder: Path, *arrays: Array) -> list[DiskArray]:
    """They go in a new file, so that a task which runs twice disturbs nothing."""
    path, saved = folder / os.urandom(8).hex(), []
    with writing(folder), path.open("xb") as file:
        for array in arrays:
            file.write(bytes(-file.tell() % 16))
            saved.append(DiskArray(path, array.dtype, array.shape, file.tell()))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return saved


def median(parts: Sequence[DiskArray]) -> float:
    """The median of all the values in sorted, finite parts, as NumPy gives it."""
    arrays = [part.open() for part in parts if len(part)]
    count = sum(map(len, arrays))

    def at_rank(rank: int) -> float:
        low = np.nextafter(min(array[0] for array in arrays), -np.inf)
        high = max(array[-1] for array in arrays)
        while low < (middle := low / 2 + high / 2) < high:
            enough = sum(int(array.searchsorted(middle, "right")) for array in arrays) > rank
            low, high = (low, middle) if enough else (middle, high)
        return float(high) + 0.0

    return (at_rank((count - 1) // 2) + at_rank(count // 2)) / 2 if count else 0.0
