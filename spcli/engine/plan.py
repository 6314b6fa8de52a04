"""A run's steps as plain data, worked out once for each set of wanted tensors."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from spcli.backends.protocol import Loaded
from spcli.data.precision import Precision
from spcli.engine.fusion import FusedConvolution, Step, fuse
from spcli.engine.ranges import NO_RANGES, InputRanges
from spcli.ops.layer import Node


@dataclass(frozen=True)
class PlannedStep:
    nodes: Step
    fused: FusedConvolution | None
    results: tuple[str, ...]  # The wanted tensors that the step makes.
    dropped: tuple[str, ...]  # The tensors that no later step reads.
    sites_only: tuple[str, ...]  # The tensors of which later steps read only the sites.
    input_ranges: InputRanges  # Of the step's layers that round their inputs to int8.
    result_range: float  # Not zero if the result is held as int8 codes.

    def runs_on_codes(self, node: Node) -> bool:
        """Moving codes gives what moving floats and then rounding them would."""
        return node.layer.only_moves_values and bool(self.result_range) and not self.input_ranges

    def ranges_read(self, node: Node) -> tuple[float, ...]:
        """The int8 range in which the layer reads each of its inputs, or zero for floats."""
        usual = self.result_range if self.runs_on_codes(node) else 0.0
        return self.input_ranges.get(node.name) or (usual,) * len(node.sources)


def needed_steps(
    steps: Sequence[Step], wanted: Collection[str], inputs: Collection[str] = ()
) -> list[Step]:
    """The steps that lead to the wanted tensors, from `inputs` or from the network's input."""
    needed, kept = set(wanted), []
    for step in reversed(steps):
        for node in reversed(step):
            if node.name in needed:
                needed.update(name for name in node.reads if name not in inputs)
        if nodes := tuple(node for node in step if node.name in needed):
            kept.append(nodes)
    return kept[::-1]


def plan_run(
    steps: Sequence[Step],
    loaded: Mapping[str, Loaded],
    wanted: Collection[str],
    precisions: Mapping[str, Precision],
    ranges: InputRanges = NO_RANGES,
) -> list[PlannedStep]:
    """Fuse the needed steps, and find when each tensor can be freed and how it is stored."""
    read_later: set[str] = set()
    values_read_later: set[str] = set()
    read_as = defaultdict(set, {name: {Precision.FP32} for name in wanted})
    read_in_range = defaultdict(set, {name: {0.0} for name in wanted})
    planned = []
    for step in reversed(needed_steps(steps, wanted)):
        touched = {name for node in step for name in (node.name, *node.reads)}
        last, asked = step[-1].name, read_in_range[step[-1].name]
        result_range = asked.pop() if len(asked) == 1 else 0.0
        planned.append(
            PlannedStep(
                step,
                fuse(step, loaded, wanted, frozenset(read_as[last]), ranges, result_range),
                results=tuple(node.name for node in step if node.name in wanted),
                dropped=tuple(touched - read_later),
                sites_only=tuple((touched & read_later) - values_read_later),
                input_ranges={n.name: ranges[n.name] for n in step if n.name in ranges},
                result_range=result_range,
            )
        )
        for node in step:
            read_later.update(node.reads)
            values_read_later.update(node.sources)
            is_low_float = node.is_weighted and node.name not in ranges
            for name, int8_range in zip(node.sources, planned[-1].ranges_read(node), strict=True):
                read_as[name].add(precisions[node.name] if is_low_float else Precision.FP32)
                read_in_range[name].add(int8_range)
    return planned[::-1]
