"""Scratch folders, and the arrays in them. Only the parts that are read take memory."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError
from spcli.io.files import resolved, writing
from spcli.jobs.folders import LOCK_NAME, locked

_SCRATCH_NAME = re.compile(r"\.spcli-\w{8}\.tiles")


@contextmanager
def scratch_folder(home: Path | None) -> Iterator[Path]:
    """It lies beside any results, since the temporary folder is often in memory."""
    home = home or Path(tempfile.gettempdir())
    with writing(home):
        resolved(home).mkdir(parents=True, exist_ok=True)
        remove_abandoned_scratch(home)
        folder = resolved(home) / f".spcli-{os.urandom(4).hex()}.tiles"
        folder.mkdir()
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_scratch(home: Path) -> None:
    """Remove the scratch folders of jobs that were killed."""
    for path in home.glob(".spcli-*.tiles"):
        # One without a lock's file is being made, or being removed.
        is_scratch = _SCRATCH_NAME.fullmatch(path.name) and not path.is_symlink()
        if is_scratch and (path / LOCK_NAME).exists():
            with suppress(SpcliError, OSError), locked(path) as has_lock:
                if has_lock:
                    shutil.rmtree(path)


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


def median(parts: list[DiskArray]) -> float:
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
