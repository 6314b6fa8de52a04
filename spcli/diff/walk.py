"""What the diffs against a backend and against a dump share as they go through a network."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from spcli.data.tensor import SparseTensor
from spcli.diff.align.rows import Rows
from spcli.diff.findings import Finding
from spcli.diff.replay import Replay, Tensors, replay_backend
from spcli.diff.segments import Segment
from spcli.engine.executor import Program
from spcli.errors import DeviceError, SpcliError
from spcli.ops.untraced import untraced_steps


@dataclass(frozen=True)
class FirstDifference:
    """What it takes to make the first difference happen again."""

    finding: Finding
    segment: Segment
    inputs: Tensors
    theirs: Rows


class NetworkWalk:
    def __init__(
        self, program: Program, threads: int, advance: Callable[[], None] = lambda: None
    ) -> None:
        """`advance` is called after each tensor."""
        graph = program.graph
        self.program, self.advance = program, advance
        self.run_order = [node.name for step in program.steps for node in step]
        self.position = {name: index for index, name in enumerate(graph.specs)}
        self.first_difference: FirstDifference | None = None
        self.compared: set[str] = set()  # The layers that some finding depends on.
        self._backend = replay_backend(threads)

        # A stand-in computes nothing, so our own run means nothing from there on.
        self.untraced = untraced_steps([node.layer for node in graph.nodes.values()])
        self.after_untraced = set(self.untraced)
        for name, node in graph.nodes.items():
            if self.after_untraced.intersection(node.reads):
                self.after_untraced.add(name)

    def replay(self, segment: Segment, inputs: Tensors) -> Replay:
        weights = {key: self.program.weights[key] for key in segment.own_graph.parameters}
        return Replay(segment, weights, inputs, self._backend)

    def record(self, finding: Finding, replay: Replay, theirs: Rows) -> None:
        segment, first = replay.segment, self.first_difference
        self.compared.update(segment.names)
        position = self.position[segment.last.name]
        if finding.differs and (not first or position < self.position[first.segment.last.name]):
            self.first_difference = FirstDifference(finding, segment, replay.inputs, theirs)

    def untraced_finding(self, name: str, stand_in: str, sites: int | None = None) -> Finding:
        fix = (
            f"The config has only a stand-in, '{stand_in}', for a step that was not traced "
            f"({self.untraced[stand_in]}): write that step as layers."
        )
        return Finding(name, sites_b=sites, causes={"untraced": fix})


class HeldTensors:
    """The tensors that later segments start from. Each is kept until the last of them."""

    def __init__(self, segments: Mapping[str, Segment]) -> None:
        self._until = {source: name for name, s in segments.items() for source in s.inputs}
        self._tensors: dict[str, SparseTensor] = {}

    def inputs(self, segment: Segment) -> dict[str, SparseTensor]:
        return {name: self._tensors[name] for name in segment.inputs}

    def add(self, name: str, tensor: SparseTensor) -> None:
        self._tensors[name] = tensor
        self._tensors = {n: t for n, t in self._tensors.items() if self._until.get(n, name) != name}


@contextmanager
def unless_refused() -> Iterator[None]:
    """Once the other side's sites have gone astray, a layer such as concat may refuse them."""
    try:
        yield
    except DeviceError:
        raise
    except SpcliError:
        pass
