"""A network against a side that can be run, with the same input for each layer on both."""

from collections.abc import Collection, Iterator

import numpy as np

from spcli.data.precision import Precision, coarsest
from spcli.data.tensor import SparseTensor
from spcli.diff.align.rows import Rows
from spcli.diff.align.sites import Aligned
from spcli.diff.findings import Finding
from spcli.diff.judge import drift, judge
from spcli.diff.replay import Replay
from spcli.diff.segments import Segment
from spcli.diff.sides import RunnableSide
from spcli.diff.walk import HeldTensors, NetworkWalk, unless_refused
from spcli.ops.layer import INPUT


def against_backend(
    walk: NetworkWalk,
    tensor: SparseTensor,
    side: RunnableSide,
    names: Collection[str],
    grad: bool = False,
) -> list[Finding]:
    """The findings on the named layers, and then on their gradients from the last layer back."""
    ours, theirs, graph = walk.program, side.runner, walk.program.graph
    layers = [name for name in walk.run_order if name not in walk.after_untraced]
    segments = {name: Segment(graph, (graph.nodes[name],)) for name in layers}
    held, their_held = HeldTensors(segments), HeldTensors(segments)
    their_run = _until_refused(theirs.stream(tensor, [INPUT, *layers]))
    findings = [walk.untraced_finding(name, name) for name in walk.untraced if name in names]
    gradients: dict[str, list[Finding]] = {}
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
            walk.advance()
        held.add(name, mine)
        if from_their_run is not None and not side.is_oracle:
            their_held.add(name, from_their_run)
    findings.sort(key=lambda finding: walk.position[finding.name])
    return findings + [f for name in reversed(graph.nodes) for f in gradients.get(name, ())]


def _tolerated(ours: Precision, theirs: Precision) -> Precision:
    """Two int8 sides share their ranges, and so their codes and sums."""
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
        finding = judge(name, Rows.of(a), Aligned.of(b), precision, replay, suspect_either=True)
        finding.drift = apart
        walk.record(finding, replay, Rows.of(b))
        return finding

    apart = None if from_their_run is None else drift(Rows.of(mine), Rows.of(from_their_run))
    if from_their_run is not None and apart == 0 and _same_sites(mine, from_their_run):
        return judged(replay, mine, from_their_run)
    finding = judged(replay, mine, side.runner.rerun(segment.names, replay.inputs))
    if from_their_run is None or finding.differs or side.is_oracle:
        return finding
    # Only their whole run shows what their fused steps give.
    from_theirs = replay.with_inputs(their_held.inputs(segment))
    again = walk.program.rerun(segment.names, from_theirs.inputs)
    second = judged(from_theirs, again, from_their_run)
    return second if second.rank > finding.rank else finding


def _same_sites(a: SparseTensor, b: SparseTensor) -> bool:
    return np.array_equal(a.coords, b.coords)


def _until_refused(run: Iterator[tuple[str, SparseTensor]]) -> Iterator[SparseTensor]:
    with unless_refused():
        yield from (tensor for _, tensor in run)
