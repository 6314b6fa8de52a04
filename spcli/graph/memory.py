"""How much memory a run will hold at once, found without computing any value."""

from collections.abc import Collection, Mapping, Sequence

from spcli.data.precision import Precision
from spcli.data.tensor import SparseTensor
from spcli.graph.engine import Program
from spcli.graph.fusion import Step
from spcli.graph.plan import needed_steps
from spcli.ops.layer import INPUT, SiteBound

_SLACK = 1.25  # The core reuses a block for a tensor that is this much smaller.
_RESULT_WORDS = 6  # Beside a result's values: its coordinates, and their keys.


def network_bytes(
    program: Program, tensor: SparseTensor, kept: Collection[str], enough: float = 0
) -> int:
    """The most that a run holds at once. An upper bound will do, if it is below `enough`."""
    steps = needed_steps(program.steps, kept)
    bound = _peak(program, steps, _most_sites(steps, tensor), kept)
    if bound <= enough:
        return bound
    return _peak(program, steps, _count_sites(program, steps, tensor), kept)


def _most_sites(steps: Sequence[Step], tensor: SparseTensor) -> dict[str, int]:
    samples = int(tensor.coords[-1, 0]) + 1 if len(tensor) else 0
    bounds = {INPUT: SiteBound(len(tensor), samples)}
    for node in (node for step in steps for node in step):
        bounds[node.name] = node.layer.most_sites(node, [bounds[name] for name in node.reads])
    return {name: bound.count for name, bound in bounds.items()}


def _count_sites(program: Program, steps: Sequence[Step], tensor: SparseTensor) -> dict[str, int]:
    """Finding the sites alone takes a few hundredths of a run's time."""
    sites = {INPUT: program.backend.load_sites(tensor.coords)}
    for node in (node for step in steps for node in step):
        inputs = [sites[name] for name in node.reads]
        sites[node.name] = node.layer.find_sites(node, program.backend, inputs)
    return {name: len(own) for name, own in sites.items()}


def _peak(
    program: Program, steps: Sequence[Step], counts: Mapping[str, int], kept: Collection[str]
) -> int:
    specs = program.graph.specs
    last_read = {s: index for index, step in enumerate(steps) for n in step for s in n.sources}
    sizes = {
        name: 4 * count * (specs[name].channels + (_RESULT_WORDS if name in kept else 0))
        for name, count in counts.items()
    }
    alive, maps, peak = {INPUT}, {}, sizes[INPUT]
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
        alive |= {step[-1].name, *(node.name for node in step if node.name in kept)}
        peak = max(peak, sum(sizes[name] for name in alive) + sum(maps.values()) + passing)
        alive = {name for name in alive if name in kept or last_read.get(name, -1) > index}
    return int(_SLACK * peak)
