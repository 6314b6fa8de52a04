"""How much memory a job may take, and how much reading a file or running a network will."""

import math
import re

from spcli.data.cloud import PointCloud
from spcli.data.tensor import SparseTensor
from spcli.engine.memory import TOO_MUCH, network_bytes
from spcli.errors import SpcliError, located, option
from spcli.inputs.reader import CloudReader, Input, read_input
from spcli.inputs.sources import Source
from spcli.io.clouds.formats import LAS, detect_format, files_read
from spcli.machine import available_memory, resident_memory
from spcli.model import CompiledModel
from spcli.ops.layer import INPUT

# For one point beside its fields: features, the voxelizer's lists, and the results put on it.
WORKING_BYTES = 200
_DECODED_LAS_BYTES = 32  # The coordinates as float64, and a few flags.
_RESERVE = 110 << 20  # For libraries that are loaded later, and for the allocator's slack.
_UNITS = {"K": 10, "M": 20, "G": 30, "T": 40}
_CUT_IT = "Pass a smaller input. `spcli convert --crop` cuts a part out of a cloud of any size."


class TooLargeError(SpcliError):
    """The work does not fit in memory in one piece."""


def require(what: str, needed: int, room: int, hint: str = "") -> None:
    if needed >= TOO_MUCH:
        raise TooLargeError(f"{what} needs more memory than the {amount(room)} available", hint)
    if needed > room:
        raise TooLargeError(
            f"{what} needs about {amount(needed)} of memory, and there is room for {amount(room)}",
            hint,
        )


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if found is None:
        raise SpcliError(f"{option('max_memory', text)} is not a size such as 800M or 2G")
    return int(float(found[1]) * 2 ** _UNITS[found[2]])


def amount(size: float) -> str:
    return f"{size / 2**30:.1f}G" if size >= 2**30 else f"{math.ceil(size / 2**20)}M"


def working_memory(limit: int | None) -> int:
    """The bytes for points and tensors, within the free memory and any limit on the process."""
    free = int(0.8 * available_memory())
    if limit is None:
        return max(free - _RESERVE, 1 << 24)
    least = (resident_memory() + _RESERVE + (32 << 20)) / 0.92
    if limit < least:
        raise SpcliError(
            f"{option('max_memory', amount(limit))} is less than the {amount(least)} "
            "that this model needs"
        )
    return min(free, int(0.92 * limit) - resident_memory() - _RESERVE)


def read_whole(source: Source, reader: CloudReader, model: CompiledModel) -> Input:
    """Read and voxelize an input for a command that cannot cut it into tiles."""
    with located(source.name):
        require("reading it", reading_bytes(source), working_memory(None), _CUT_IT)
    return read_input(source, reader, model.voxelize)


def require_runs(
    model: CompiledModel, tensor: SparseTensor, runs: int = 1, keeps_every_layer: bool = False
) -> None:
    """Refuse a tensor on which so many runs do not fit in memory together."""
    (tensor, program), room = model.prepare(tensor), working_memory(None)
    outputs = [model.config.results[name] for name in model.config.outputs]
    kept = program.graph.specs if keeps_every_layer else outputs
    needed = runs * network_bytes(program, INPUT, tensor, kept, room // runs)
    require(f"running its {len(tensor):,} voxels in one piece", needed, room, _CUT_IT)


def is_las(source: Source) -> bool:
    if source.path is None or source.partner is not None:
        return False
    return detect_format(source.path, stated_raw=True) is LAS


def reading_bytes(source: Source) -> int:
    """The most that reading a source whole takes. A bag's frames are small, and count as zero."""
    earlier = sum(_file_bytes(sweep.source) for sweep in source.earlier or ())
    return _file_bytes(source) + earlier


def cloud_bytes(cloud: PointCloud, is_written: bool) -> int:
    """A cloud's fields, their copies while it is written, and the work on each point."""
    if (las := cloud.details.las) is not None:  # Its fields are decoded only on first use.
        stored = las.records.nbytes + len(cloud) * _DECODED_LAS_BYTES
    else:
        stored = sum(values.nbytes for values in cloud.fields.values())
    return stored * (4 if is_written else 2) + len(cloud) * WORKING_BYTES


def _file_bytes(source: Source) -> int:
    if source.path is None or source.frame is not None:
        return 0
    if is_las(source):
        from spcli.io.clouds import las

        points, record = las.extent(source.path)
        return points * (3 * record + 70)
    if source.path.is_dir():
        return 3 * sum(file.stat().st_size for file in files_read(source.path))
    plain = source.path.suffix.lower() in (".bin", ".npy", ".ply", ".tensor")
    return source.path.stat().st_size * (3 if plain else 10)
