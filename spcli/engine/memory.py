"""How much memory a run will hold at once, found without computing any value."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from spcli.backends.compiled import CompiledBackend, SiteLimitError
from spcli.backends.protocol import Backend
from spcli.data.precision import Precision
from spcli.data.tensor import SparseTensor
from spcli.engine.executor import Program
from spcli.engine.plan import Step, needed_steps
from spcli.ops.layer import Node, SiteBound

TOO_MUCH = 2**62  # Stands for a size that was too large to finish counting.

_KEY_BYTES, _SEARCH_BYTES = 8, 32  # For a site that is stored, and for one while it is found.
_SLACK = 1.25  # The core reuses a block for a tensor that is this much smaller.
_RESULT_WORDS = 6  # Beside a result's values: its coordinates, and their keys.


def network_bytes(
    program: Program, start: str, tensor: SparseTensor, kept: Collection[str], room: int
) -> int:
    """The most that a run holds at once, or an upper bound if that is within `room`.

    The run goes from `tensor`, which is the input or the result of the layer `start`, to the
    layers in `kept`. The estimate itself stays within `room`, and is TOO_MUCH where it cannot.
    """
    steps = needed_steps(program.steps, kept, [start])
    nodes = [node for step in steps for node in step]
    bound = _peak(program, steps, _most_sites(nodes, start, tensor), kept)
    if bound <= room:
        return bound
    if _is_sure_to_outgrow(nodes, start, tensor, room):
        return TOO_MUCH
    try:
        return _peak(
            program, steps, _count_sites(program.backend, nodes, start, tensor, room), kept
        )
    except SiteLimitError:
        return TOO_MUCH


def _samples(tensor: SparseTensor) -> int:
    return int(tensor.coords[-1, 0]) + 1 if len(tensor) else 0


def _most_sites(nodes: Sequence[Node], start: str, tensor: SparseTensor) -> dict[str, int]:
    bounds = {start: SiteBound(len(tensor), _samples(tensor))}
    for node in nodes:
        bounds[node.name] = node.layer.most_sites(node, [bounds[name] for name in node.reads])
    return {name: bound.count for name, bound in bounds.items()}


def _is_sure_to_outgrow(nodes: Sequence[Node], start: str, tensor: SparseTensor, room: int) -> bool:
    """Upsampling on an unbounded grid multiplies the sites, which is known without a search."""
    fewest = {start: SiteBound(len(tensor), _samples(tensor))}
    for node in nodes:
        inputs, rule = [fewest[name] for name in node.reads], node.site_rule
        count = 0
        if rule is not None and rule.transposed and node.output.shape is None:
            # Kernel offsets that differ modulo the stride never reach the same site.
            cells = np.array(rule.offsets or [*np.ndindex(rule.kernel)])
            count = inputs[0].count * len(np.unique(cells * rule.dilation % rule.stride, axis=0))
        elif (same := node.layer.most_sites(node, inputs)) in inputs:
            count = same.count
        if 4 * count * node.output.channels > room:
            return True
        fewest[node.name] = SiteBound(count, _samples(tensor))
    return False


def _count_sites(
    backend: Backend, nodes: Sequence[Node], start: str, tensor: SparseTensor, room: int
) -> dict[str, int]:
    """Finding the sites alone takes a few hundredths of a run's time."""
    assert isinstance(backend, CompiledBackend)
    sites = {start: backend.load_sites(tensor.coords)}
    bounds = {sites[start]: SiteBound(len(tensor), _samples(tensor))}
    for node in nodes:
        inputs = [sites[name] for name in node.reads]
        free = room - _KEY_BYTES * sum(map(len, bounds))
        if node.site_rule is not None:
            # More sites could not be searched for, or could not be given their values.
            limit = min(free // _SEARCH_BYTES, room // (4 * node.output.channels))
            found = backend.output_sites(
                inputs[0], node.site_rule, node.output.shape, max(limit, 0)
            )
        else:
            most = node.layer.most_sites(node, [bounds[each] for each in inputs])
            makes_sites = most not in [bounds[each] for each in inputs]
            counts = [len(each) for each in inputs]
            if makes_sites and node.layer.working_bytes(node, counts, most.count) > free:
                raise SiteLimitError(f"the sites of '{node.name}' do not fit in memory")
            found = node.layer.find_sites(node, backend, inputs)
        sites[node.name] = found
        bounds.setdefault(found, SiteBound(len(found), _samples(tensor)))
    return {name: len(found) for name, found in sites.items()}


def _peak(
    program: Program, steps: Sequence[Step], counts: Mapping[str, int], kept: Collection[str]
) -> int:
    specs = program.graph.specs
    last_read = {s: index for index, step in enumerate(steps) for n in step for s in n.sources}
    sizes = {
        name: 4 * count * (specs[name].channels + (_RESULT_WORDS if name in kept else 0))
        for name, count in counts.items()
    }
    start = next(iter(counts))
    alive, maps, peak = {start}, {}, sizes[start]
    for index, step in enumerate(steps):
        head, passing = step[0], 0
        for node in step:
            inputs = [counts[name] for name in node.reads]
            working = node.layer.working_bytes(node, inputs, counts[node.name])
            if node.geometry is not None:  # A kernel map stays, for the layers that share it.
                maps[node.geometry, counts[node.name]] = working
            else:
                passing += working
        if counts[head.name] != counts[step[-1].name]:  # The add runs apart, on a union.
            passing += sizes[head.name] + sizes[step[-1].name]
        if program.precisions[head.name] is not Precision.FP32:  # It rounds a copy of its input.
            passing += sizes[head.sources[0]]
        if head.groups > 1:  # A copy of its input, its groups' sums, and then their concatenation.
            passing += sizes[head.sources[0]] + 2 * sizes[head.name]
        alive |= {step[-1].name, *(node.name for node in step if node.name in kept)}
        peak = max(peak, sum(sizes[name] for name in alive) + sum(maps.values()) + passing)
        alive = {name for name in alive if name in kept or last_read.get(name, -1) > index}
    return int(_SLACK * peak)
