"""How much memory a job may take, and how much reading a file or running a network will."""

import math
import re
from collections.abc import Collection

import numpy as np

from spcli.config import schema
from spcli.config.blocks import INPUT
from spcli.data.tensor import SparseTensor
from spcli.errors import SpcliError
from spcli.graph.binding import Node
from spcli.graph.engine import Program
from spcli.io.clouds import readers
from spcli.io.sources import Source
from spcli.machine import available_memory, resident_memory

# For one point beside its fields: features, the voxelizer's lists, and the results put on it.
WORKING_BYTES = 200
_RESERVE = 110 << 20  # For libraries that are loaded later, and for the allocator's slack.
_SLACK = 1.25  # The core reuses a block for a tensor that is this much smaller.
_UNITS = {"K": 10, "M": 20, "G": 30, "T": 40}


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if found is None:
        raise SpcliError(f"--max-memory {text} is not a size such as 800M or 2G")
    return int(float(found[1]) * 2 ** _UNITS[found[2]])


def amount(size: float) -> str:
    return f"{size / 2**30:.1f}G" if size >= 2**30 else f"{math.ceil(size / 2**20)}M"


def working_memory(limit: int | None) -> int:
    """What is left for points and tensors, of the limit on the process or of what is free."""
    free = int(0.8 * available_memory())
    if limit is None:
        return max(free - _RESERVE, 1 << 24)
    least = (resident_memory() + _RESERVE + (32 << 20)) / 0.92
    if limit < least:
        raise SpcliError(
            f"--max-memory {amount(limit)} is less than the {amount(least)} that this model needs"
        )
    return min(free, int(0.92 * limit) - resident_memory() - _RESERVE)


def is_las(source: Source) -> bool:
    if source.path is None or source.partner is not None:
        return False
    return readers.detect_format(source.path, stated_raw=True) is readers.LAS


def reading_bytes(source: Source) -> int:
    """At most, for reading it whole. A bag's frames are small, and count as nothing."""
    if source.path is None or source.frame is not None:
        return 0
    if is_las(source):
        from spcli.io.clouds import las

        points, record = las.extent(source.path)
        return points * (3 * record + 70)
    plain = source.path.suffix.lower() in (".bin", ".npy", ".ply", ".tensor")
    return source.path.stat().st_size * (3 if plain else 10)


def network_bytes(
    program: Program, tensor: SparseTensor, kept: Collection[str], enough: float = 0
) -> int:
    """The most that a run holds at once. A bound will do, if it is below `enough`."""
    bound = _peak(program, _most_sites(program, tensor), kept)
    return bound if bound <= enough else _peak(program, _count_sites(program, tensor), kept)


def _most_sites(program: Program, tensor: SparseTensor) -> dict[str, int]:
    counts = {INPUT: len(tensor)}
    samples = int(tensor.coords[-1, 0]) + 1 if len(tensor) else 0
    for node in program.graph.nodes.values():
        count, rule = counts[node.sites_of or node.sources[0]], node.site_rule
        if rule is not None and rule.transposed:
            count *= rule.taps
        elif rule is not None:
            per_axis = zip(rule.kernel, rule.reach, rule.stride, strict=True)
            count *= math.prod(min(kernel, reach // step + 1) for kernel, reach, step in per_axis)
        elif isinstance(node.layer, schema.Add) and len({counts[s] for s in node.sources}) > 1:
            count = sum(counts[source] for source in node.sources)
        if rule is not None and node.output.shape is not None:
            count = min(count, samples * math.prod(node.output.shape))
        counts[node.name] = count
    return counts


def _count_sites(program: Program, tensor: SparseTensor) -> dict[str, int]:
    """Finding the sites alone takes a few hundredths of a run's time."""
    backend, graph = program.backend, program.graph
    sites = {INPUT: backend.load_sites(tensor.coords)}
    for node in graph.nodes.values():
        own = sites[node.sites_of or node.sources[0]]
        if node.site_rule is not None:
            own = backend.output_sites(own, node.site_rule, node.output.shape)
        elif isinstance(node.layer, schema.Add):
            for other in (sites[name] for name in node.sources if sites[name] is not own):
                own = backend.unite_sites(own, other)
        elif isinstance(node.layer, schema.Bev):
            nothing = backend.load_features(np.zeros((len(own), 1), np.float32))
            own = backend.pool_columns(own, nothing, "sum")[0]
        sites[node.name] = own
    return {name: len(own) for name, own in sites.items()}


def _peak(program: Program, counts: dict[str, int], kept: Collection[str]) -> int:
    specs = program.graph.specs
    last_read = {
        s: index for index, step in enumerate(program.steps) for n in step for s in n.sources
    }
    sizes = {
        name: 4 * counts[name] * (spec.channels + 6 * (name in kept))
        for name, spec in specs.items()
    }
    alive, maps, peak = {INPUT}, {}, sizes[INPUT]
    for index, step in enumerate(program.steps):
        maps[step[0].geometry, counts[step[0].name]] = _map_bytes(step[0], counts)
        alive |= {step[-1].name, *(node.name for node in step if node.name in kept)}
        # An add on a union copies its inputs, and a narrow precision rounds a copy.
        apart = len({counts[name] for node in step for name in (node.name, *node.sources[1:])}) > 1
        extra = 3 * sizes[step[-1].name] * apart
        extra += sizes[step[0].sources[0]] * (program.precisions[step[0].name] != "fp32")
        peak = max(peak, sum(sizes[name] for name in alive) + sum(maps.values()) + extra)
        alive = {name for name in alive if name in kept or last_read.get(name, -1) > index}
    return int(_SLACK * peak)


def _map_bytes(node: Node, counts: dict[str, int]) -> int:
    """With the keys of its sites. A pair takes six bytes."""
    taps = node.geometry.taps if node.geometry else 0
    fewer = min(counts[node.name], counts[node.sources[0]])
    return 8 * counts[node.name] + 6 * taps * fewer
