"""What a run does, in order. It is worked out once for each set of wanted tensors."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from spcli.backends.protocol import Loaded
from spcli.data.precision import Precision
from spcli.graph.fusion import FusedConvolution, Step, fuse


@dataclass(frozen=True)
class PlannedStep:
    nodes: Step
    fused: FusedConvolution | None
    results: tuple[str, ...]  # The wanted tensors that it makes.
    dropped: tuple[str, ...]  # The tensors that nothing reads after it.
    sites_only: tuple[str, ...]  # Those of which only the sites are read after it.


def needed_steps(steps: Sequence[Step], wanted: Collection[str]) -> list[Step]:
    """Without the layers that no wanted tensor depends on."""
    needed, kept = set(wanted), []
    for step in reversed(steps):
        for node in reversed(step):
            if node.name in needed:
                needed.update(node.reads)
        if nodes := tuple(node for node in step if node.name in needed):
            kept.append(nodes)
    return kept[::-1]


def plan_run(
    steps: Sequence[Step],
    loaded: Mapping[str, Loaded],
    wanted: Collection[str],
    precisions: Mapping[str, Precision],
) -> list[PlannedStep]:
    read_later: set[str] = set()
    values_read_later: set[str] = set()
    read_as = defaultdict(set, {name: {Precision.FP32} for name in wanted})
    planned = []
    for step in reversed(needed_steps(steps, wanted)):
        touched = {name for node in step for name in (node.name, *node.reads)}
        planned.append(
            PlannedStep(
                step,
                fuse(step, loaded, wanted, frozenset(read_as[step[-1].name])),
                results=tuple(node.name for node in step if node.name in wanted),
                dropped=tuple(touched - read_later),
                sites_only=tuple((touched & read_later) - values_read_later),
            )
        )
        for node in step:
            read_later.update(node.reads)
            values_read_later.update(node.sources)
            for name in node.sources:
                read_as[name].add(precisions[node.name] if node.is_weighted else Precision.FP32)
    return planned[::-1]
