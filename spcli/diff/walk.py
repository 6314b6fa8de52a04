"""Going through a network layer by layer, against a side that runs or against a dump."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision, coarsest
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.align import Aligned, align, align_as_declared
from spcli.diff.judge import drift, judge
from spcli.diff.layout import Layout, declared_rows
from spcli.diff.malformed import row_count_finding
from spcli.diff.replay import Replay, Segment, Tensors, replay_backend
from spcli.diff.report import Finding
from spcli.diff.sides import RunnableSide
from spcli.engine.executor import Program
from spcli.engine.ranges import input_ranges
from spcli.errors import DeviceError, SpcliError
from spcli.io.tensors.dumps import Entry, RowCountError
from spcli.ops.layer import INPUT
from spcli.ops.untraced import untraced_steps
from spcli.progress import progress

COMPARED_RUNS = 3  # The memory of a walk: the runs of both sides, and a layer that runs again.


@dataclass(frozen=True)
class FirstDifference:
    """The layers and inputs that reproduce the first difference."""

    finding: Finding
    segment: Segment
    inputs: Tensors
    theirs: Rows


class NetworkWalk:
    """The order of a program's layers, and what has been found on the way through them."""

    def __init__(self, program: Program, threads: int = 1) -> None:
        self.program, graph = program, program.graph
        self.run_order = [node.name for step in program.steps for node in step]
        self.position = {name: index for index, name in enumerate(graph.specs)}
        self.first_difference: FirstDifference | None = None
        self.compared: set[str] = set()  # The layers that some finding depends on.
        self._backend = replay_backend(threads)

        # An untraced step computes nothing, so our run is meaningless from there on.
        self.untraced = untraced_steps([node.layer for node in graph.nodes.values()])
        self.after_untraced = set(self.untraced)
        for name, node in graph.nodes.items():
            if self.after_untraced.intersection(node.reads):
                self.after_untraced.add(name)

    def replay(self, segment: Segment, inputs: Tensors) -> Replay:
        weights = {key: self.program.weights[key] for key in segment.subgraph.parameters}
        ranges = input_ranges(segment.subgraph, self.program.weights)
        return Replay(segment, weights, inputs, self._backend, ranges=ranges)

    def record(self, finding: Finding, replay: Replay, theirs: Rows) -> None:
        segment, first = replay.segment, self.first_difference
        self.compared.update(segment.names)
        position = self.position[segment.last.name]
        if finding.differs and (not first or position < self.position[first.segment.last.name]):
            self.first_difference = FirstDifference(finding, segment, replay.inputs, theirs)

    def untraced_finding(self, name: str, layer: str, sites: int | None = None) -> Finding:
        """For the tensor of a layer that is an untraced step, or depends on one."""
        earlier = Segment.ending_at(self.program.graph, layer, ()).names
        stand_in = [step for step in earlier if step in self.untraced][-1]
        fix = (
            f"The config has only a stand-in, '{stand_in}', for a step that was not traced "
            f"({self.untraced[stand_in]}): write that step as layers."
        )
        return Finding(name, sites_b=sites, fixes={"untraced": fix})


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


def against_backend(
    walk: NetworkWalk,
    tensor: SparseTensor,
    side: RunnableSide,
    names: Collection[str],
    grad: bool = False,
) -> list[Finding]:
    """Judge the named layers, with the same input on both sides, and then their gradients."""
    ours, theirs, graph = walk.program, side.runner, walk.program.graph
    layers = [name for name in walk.run_order if name not in walk.after_untraced]
    segments = {name: Segment(graph, (graph.nodes[name],)) for name in layers}
    held, their_held = HeldTensors(segments), HeldTensors(segments)
    their_run = _until_refused(theirs.stream(tensor, [INPUT, *layers]))
    findings = [walk.untraced_finding(name, name) for name in walk.untraced if name in names]
    gradients: dict[str, list[Finding]] = {}
    with progress("layers", len(names)) as advance:
        for name, mine in ours.stream(tensor, [INPUT, *layers]):
            from_their_run = next(their_run, None)
            if name in names and name != INPUT:
                replay = walk.replay(segments[name], held.inputs(segments[name]))
                precision = _tolerated(ours.precisions[name], side.precisions[name])
                findings.append(
                    _judge_layer(walk, side, replay, mine, from_their_run, their_held, precision)
                )
                if grad:
                    from spcli.diff.gradients import judge_gradients  # It imports torch.

                    gradients[name] = judge_gradients(replay, mine, ours, theirs, precision)
                advance()
            held.add(name, mine)
            if from_their_run is not None and not side.is_oracle:
                their_held.add(name, from_their_run)
    findings.sort(key=lambda finding: walk.position[finding.name])
    return findings + [f for name in reversed(graph.nodes) for f in gradients.get(name, ())]


def _tolerated(ours: Precision, theirs: Precision) -> Precision:
    """Two int8 sides have the same ranges, so they are held to float32's bound."""
    return Precision.FP32 if ours is theirs is Precision.INT8 else coarsest(ours, theirs)


def _judge_layer(
    walk: NetworkWalk,
    side: RunnableSide,
    replay: Replay,
    mine: SparseTensor,
    from_their_run: SparseTensor | None,
    their_held: HeldTensors,
    precision: Precision,
) -> Finding:
    segment = replay.segment

    def judged(replay: Replay, a: SparseTensor, b: SparseTensor) -> Finding:
        name = segment.last.name
        finding = judge(name, Aligned.of(a, b), precision, replay)
        finding.drift = end_to_end
        walk.record(finding, replay, Rows.of(b))
        return finding

    end_to_end = None
    if from_their_run is not None:
        end_to_end = drift(Rows.of(mine), Rows.of(from_their_run))
        if end_to_end == 0 and np.array_equal(mine.coords, from_their_run.coords):
            return judged(replay, mine, from_their_run)
    finding = judged(replay, mine, side.runner.rerun(segment.names, replay.inputs))
    if from_their_run is None or finding.differs or side.is_oracle:
        return finding
    # Side B fuses layers only in its whole run, so judge that too, from B's earlier tensors.
    from_theirs = replay.with_inputs(their_held.inputs(segment))
    again = walk.program.rerun(segment.names, from_theirs.inputs)
    second = judged(from_theirs, again, from_their_run)
    return second if second.rank > finding.rank else finding


def _until_refused(run: Iterator[tuple[str, SparseTensor]]) -> Iterator[SparseTensor]:
    with unless_refused():
        yield from (tensor for _, tensor in run)


def against_dump(
    walk: NetworkWalk,
    tensor: SparseTensor,
    entries: Mapping[str, Mapping[str, Entry]],
    declared: Layout,
    precision: Precision,
) -> Iterator[Finding]:
    """Judge saved tensors, each computed again from the saved tensors before it.

    `entries` has, for each layer, the dump's tensors under any of that layer's names.
    """
    program, graph = walk.program, walk.program.graph
    complete = {n for n in entries if any("judged" not in e.parts for e in entries[n].values())}
    segments = {n: Segment.ending_at(graph, n, complete) for n in walk.run_order if n in entries}
    wanted = {*entries, *(name for segment in segments.values() for name in segment.inputs)}
    our_run = program.stream(tensor, wanted - walk.after_untraced)
    held, likely = HeldTensors(segments), Layout()
    doubted: set[str] = set()  # Saved tensors that differ, and those computed from them.
    overrides: list[str] = []
    for layer in (name for name in (INPUT, *walk.run_order) if name in wanted):
        mine = None if layer in walk.after_untraced else next(our_run)[1]
        segment = segments.get(layer)
        names, inputs = (segment.names, held.inputs(segment)) if segment else ([], {})
        expected, replay = _empty(graph.specs[layer]) if mine is None else mine, None
        if segment and walk.untraced.keys().isdisjoint(names):
            with unless_refused():
                expected, replay = program.rerun(names, inputs), walk.replay(segment, inputs)
        carried = expected if mine is None else mine
        doubts_inputs = not doubted.isdisjoint(inputs)
        lowest = coarsest(precision, *(program.precisions[name] for name in names))
        for name, entry in entries.get(layer, {}).items():
            try:
                sides = _aligned(entry, Rows.of(expected), declared, likely)
            except RowCountError as error:
                layout = likely if declared == Layout() else declared
                others = _every_layers_sites(walk, tensor, layer)
                walk.compared.update(names)
                doubted.add(layer)
                yield row_count_finding(name, "B", error, layout, Rows.of(expected), others, lowest)
                continue
            if mine is None and replay is None:
                finding = walk.untraced_finding(name, layer, len(sides.saved_b))
            else:
                finding = _judge_saved(name, sides, lowest, replay, mine, doubts_inputs)
                walk.compared.update(names)
            if replay is not None:
                if not finding.bounded:
                    finding.judged_from = [
                        [*entries.get(n, [n])][-1] for n in replay.segment.sources
                    ]
                walk.record(finding, replay, sides.b)
            if finding.reproduce:  # From the network's input, the earlier faults count too.
                finding.reproduce = overrides = list(dict.fromkeys(overrides + finding.reproduce))
            if finding.differs or doubts_inputs:
                doubted.add(layer)
            if "judged" not in entry.parts:
                likely, carried = sides.layout, _as_input(sides.b, carried)
            yield finding
        held.add(layer, carried)


def _every_layers_sites(
    walk: NetworkWalk, tensor: SparseTensor, layer: str
) -> Iterator[tuple[str, Array]]:
    """Each layer's coordinates. Of layers that share theirs, the nearest to `layer` comes first."""
    names = [name for name in walk.position if name not in walk.after_untraced]
    sites = {name: result.coords for name, result in walk.program.stream(tensor, names)}
    for name in sorted(sites, key=lambda name: abs(walk.position[name] - walk.position[layer])):
        yield name, sites[name]


def _empty(spec: TensorSpec) -> SparseTensor:
    coords = np.zeros((0, 1 + spec.axes), np.int32)
    values = np.zeros((0, spec.channels), np.float32)
    return trusted_tensor(coords, values, spec.shape, spec.stride, spec.offset)


def _aligned(entry: Entry, expected: Rows, declared: Layout, likely: Layout) -> Aligned:
    if (judged := entry.judged_sites()) is not None:
        expected = expected.take(Rows(judged, judged).find(expected.coords) >= 0)

    def read_and_align(layout: Layout, likely: Layout) -> Aligned:
        return align(expected, declared_rows(entry, layout, expected), likely)

    return align_as_declared(read_and_align, declared, likely)


def _judge_saved(
    name: str,
    sides: Aligned,
    precision: Precision,
    replay: Replay | None,
    mine: SparseTensor | None,
    doubts_inputs: bool,
) -> Finding:
    """`mine` is the tensor as computed from the network's input, unless a step is untraced."""
    whole_run = None if mine is None else Rows.of(mine)
    finding = judge(name, sides, precision, replay, whole_run=whole_run)
    if whole_run is None:
        return finding
    if finding.differs and doubts_inputs:
        # B's saved input is wrong, but B may have computed from a right one.
        direct = judge(name, replace(sides, a=whole_run), precision)
        if not direct.differs or (finding.remarks and not direct.remarks):
            finding = direct
    finding.drift = drift(whole_run, sides.b)
    return finding


def _as_input(theirs: Rows, ours: SparseTensor) -> SparseTensor:
    """Side B's tensor, if later layers can take it, and else side A's."""
    coords = theirs.coords
    if coords.shape[1] != 1 + ours.axes or theirs.channels != ours.channels:
        return ours
    if ours.shape is not None and ((coords[:, 1:] < 0) | (coords[:, 1:] >= ours.shape)).any():
        return ours
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(theirs.values, np.float32)
    coords = np.ascontiguousarray(coords, np.int32)
    return trusted_tensor(coords, values, ours.shape, ours.stride, ours.offset)
