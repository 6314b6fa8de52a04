"""A network against saved tensors. Each is computed again from the saved ones before it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision, coarsest
from spcli.data.tensor import SparseTensor, trusted_tensor
from spcli.diff.align.layout import Layout, declared_rows
from spcli.diff.align.rows import Rows
from spcli.diff.align.sites import Aligned, align
from spcli.diff.findings import Finding
from spcli.diff.judge import drift, judge
from spcli.diff.replay import Replay, Tensors
from spcli.diff.segments import Segment
from spcli.diff.walk import HeldTensors, NetworkWalk, unless_refused
from spcli.errors import located
from spcli.io.tensors.dumps import Entry
from spcli.ops.layer import INPUT


@dataclass(frozen=True)
class _Ours:
    """Our values of one tensor."""

    expected: SparseTensor  # From the dump's earlier tensors, or else from our own run.
    replay: Replay | None  # None where `expected` is from our own run.
    whole_run: Rows | None  # From the network's input. None after an untraced step.
    stand_in: str | None  # The untraced step for want of which it cannot be computed.


def against_dump(
    walk: NetworkWalk,
    tensor: SparseTensor,
    entries: Mapping[str, Mapping[str, Entry]],
    declared: Layout,
    precision: Precision,
) -> list[Finding]:
    """`entries` has, for each layer, what the dump holds of it under any of its names."""
    graph = walk.program.graph
    complete = {n for n in entries if any("judged" not in e.parts for e in entries[n].values())}
    segments = {n: Segment.ending_at(graph, n, complete) for n in walk.run_order if n in entries}
    wanted = {*entries, *(name for segment in segments.values() for name in segment.inputs)}
    own_run = walk.program.stream(tensor, wanted - walk.after_untraced)
    held, likely = HeldTensors(segments), Layout()
    doubted: set[str] = set()  # Saved tensors that differ, and those computed from them.
    findings: list[tuple[int, Finding]] = []
    for layer in (name for name in (INPUT, *walk.run_order) if name in wanted):
        mine = None if layer in walk.after_untraced else next(own_run)[1]
        segment = segments.get(layer)
        inputs = {} if segment is None else held.inputs(segment)
        ours = _compute(walk, layer, segment, inputs, mine)
        carried = ours.expected if mine is None else mine
        doubts_inputs = not doubted.isdisjoint(inputs)
        own_precisions = [walk.program.precisions[n] for n in (segment.names if segment else ())]
        for name, entry in entries.get(layer, {}).items():
            expected, theirs = _read(entry, Rows.of(ours.expected), declared, likely)
            if ours.stand_in is not None:
                finding = walk.untraced_finding(name, ours.stand_in, len(theirs.as_given))
            else:
                lowest = coarsest(precision, *own_precisions)
                finding = _judge(name, expected, theirs, ours, lowest, doubts_inputs)
            if ours.replay is not None:
                if not finding.bounded:
                    sources = ours.replay.segment.sources
                    finding.judged_from = [[*entries.get(n, [n])][-1] for n in sources]
                walk.record(finding, ours.replay, theirs.rows)
            elif segment is not None and ours.stand_in is None:
                walk.compared.update(segment.names)
            findings.append((walk.position[layer], finding))
            if finding.differs or doubts_inputs:
                doubted.add(layer)
            if "judged" not in entry.parts:
                likely, carried = theirs.layout, _as_input(theirs.rows, carried)
            walk.advance()
        held.add(layer, carried)
    return [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]


def _compute(
    walk: NetworkWalk,
    layer: str,
    segment: Segment | None,
    inputs: Tensors,
    mine: SparseTensor | None,
) -> _Ours:
    whole_run = None if mine is None else Rows.of(mine)
    if segment is not None and walk.untraced.keys().isdisjoint(segment.names):
        with unless_refused():
            result = walk.program.rerun(segment.names, inputs)
            return _Ours(result, walk.replay(segment, inputs), whole_run, None)
    if mine is not None:
        return _Ours(mine, None, whole_run, None)
    graph = walk.program.graph
    stand_in = [n for n in Segment.ending_at(graph, layer, ()).names if n in walk.untraced][-1]
    return _Ours(_empty(graph.specs[layer]), None, None, stand_in)


def _empty(spec: TensorSpec) -> SparseTensor:
    coords, values = (
        np.zeros((0, 1 + spec.axes), np.int32),
        np.zeros((0, spec.channels), np.float32),
    )
    return trusted_tensor(coords, values, spec.shape, spec.stride, spec.offset)


def _read(entry: Entry, expected: Rows, declared: Layout, likely: Layout) -> tuple[Rows, Aligned]:
    """Our rows that the entry has a say on, and its own."""
    stored = entry.read()
    with located(entry):
        given = declared_rows(stored, declared, expected)
    if stored.judged is not None:
        expected = expected.take(Rows(stored.judged, stored.judged).find(expected.coords) >= 0)
    return expected, align(expected, given, likely)


def _judge(
    name: str,
    expected: Rows,
    theirs: Aligned,
    ours: _Ours,
    precision: Precision,
    doubts_inputs: bool,
) -> Finding:
    finding = judge(name, expected, theirs, precision, ours.replay, whole_run=ours.whole_run)
    if ours.whole_run is None:
        return finding
    if finding.differs and doubts_inputs:
        # Their saved input is wrong, but perhaps not the one that they computed from.
        direct = judge(name, ours.whole_run, theirs, precision)
        if not direct.differs or (finding.remarks and not direct.remarks):
            finding = direct
    finding.drift = drift(ours.whole_run, theirs.rows)
    return finding


def _as_input(theirs: Rows, ours: SparseTensor) -> SparseTensor:
    """Their tensor, if later layers can take it, and else ours."""
    coords = theirs.coords
    if coords.shape[1] != 1 + ours.axes or theirs.channels != ours.channels:
        return ours
    if ours.shape is not None and ((coords[:, 1:] < 0) | (coords[:, 1:] >= ours.shape)).any():
        return ours
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(theirs.values, np.float32)
    coords = np.ascontiguousarray(coords, np.int32)
    return trusted_tensor(coords, values, ours.shape, ours.stride, ours.offset)
