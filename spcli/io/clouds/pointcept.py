"""Pointcept's scenes: a folder with a `.npy` for each field, or a `.pth` with a dict of them."""

from pathlib import Path

from spcli.errors import SpcliError, listing, located
from spcli.io.arrays import read_npy
from spcli.io.clouds.contents import Contents, ReadOptions
from spcli.io.clouds.formats import files_read
from spcli.io.clouds.numpy_files import TABLE_NAMES, from_arrays
from spcli.io.weights.torch_files import read_torch_file


def read(path: Path, options: ReadOptions) -> Contents:
    if not path.is_dir():
        stored = read_torch_file(path)
        if not {name.lower() for name in stored} & {"x", *TABLE_NAMES}:
            raise SpcliError(
                f"this torch file has no array 'coord' of points. It has: {listing(stored, 5)}"
            )
        return from_arrays(
            {name: lazy.read().copy() for name, lazy in stored.items()}, options.names
        )
    arrays = {}
    for file in files_read(path):
        with located(file.name):
            arrays[file.stem] = read_npy(file)
    return from_arrays(arrays, options.names)
