"""A network against another backend or a dump, with the same input for each layer on both sides."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from spcli.data.precision import Precision, coarsest
from spcli.data.tensor import SparseTensor, trusted_tensor
from spcli.diff.judge import Finding, Reconciled, Standard, drift, judge, reconcile
from spcli.diff.layout import Layout, declared_rows
from spcli.diff.rows import Rows
from spcli.diff.segments import Lab, Segment
from spcli.errors import DeviceError, SpcliError, located
from spcli.graph.engine import Program
from spcli.io.tensors.dumps import Entry
from spcli.ops.layer import INPUT

if TYPE_CHECKING:
    from spcli.reference.interpreter import Interpreter


@dataclass(frozen=True)
class Departure:
    """What it takes to make the first difference happen again."""

    finding: Finding
    segment: Segment
    inputs: dict[str, SparseTensor]
    theirs: Rows


@dataclass(frozen=True)
class Other:
    """The other side, where it can be run."""

    runner: "Program | Interpreter"
    name: str
    precisions: Mapping[str, Precision]
    is_oracle: bool = False  # It has no fused steps whose faults a single layer would not show.

    @classmethod
    def of(cls, program: Program) -> Self:
        return cls(program, program.backend.name, program.precisions)


class _Held:
    """Tensors that later segments start from, each kept until the last of them."""

    def __init__(self, segments: Mapping[str, Segment]) -> None:
        self._until = {source: name for name, s in segments.items() for source in s.inputs}
        self.tensors: dict[str, SparseTensor] = {}

    def inputs(self, segment: Segment) -> dict[str, SparseTensor]:
        return {name: self.tensors[name] for name in segment.inputs}

    def pass_on(self, name: str, tensor: SparseTensor) -> None:
        self.tensors[name] = tensor
        self.tensors = {n: t for n, t in self.tensors.items() if self._until.get(n, name) != name}


class NetworkDiff:
    def __init__(
        self, program: Program, threads: int, advance: Callable[[], None] = lambda: None
    ) -> None:
        self._program, self._advance = program, advance
        self._lab_backend = Lab.backend(threads)
        self._run_order = [node.name for step in program.steps for node in step]
        self._position = {name: index for index, name in enumerate(program.graph.specs)}
        self.departure: Departure | None = None

    def against_backend(
        self, tensor: SparseTensor, other: Other, names: Collection[str], grad: bool = False
    ) -> list[Finding]:
        gradients: dict[str, list[Finding]] = {}
        ours, theirs, graph = self._program, other.runner, self._program.graph
        segments = {name: Segment(graph, (graph.nodes[name],)) for name in self._run_order}
        held, their_held = _Held(segments), _Held(segments)
        their_run, findings = (
            _as_far_as_it_goes(theirs.stream(tensor, [INPUT, *self._run_order])),
            [],
        )
        for name, mine in ours.stream(tensor, graph.specs):
            whole = next(their_run, None)
            if name in names and name != INPUT:
                segment, a = segments[name], Rows.of(mine)
                precision = coarsest(ours.precisions[name], other.precisions[name])
                apart = None if whole is None else drift(a, Rows.of(whole))
                inputs = held.inputs(segment)
                same = whole is not None and apart == 0 and np.array_equal(a.coords, whole.coords)
                b = whole if same and whole is not None else theirs.rerun(segment.names, inputs)
                finding = self._judge_live(segment, inputs, mine, b, precision)
                if whole is not None and not (same or finding.differs or other.is_oracle):
                    # Only their whole run shows what their fused steps give.
                    their_inputs = their_held.inputs(segment)
                    again = ours.rerun(segment.names, their_inputs)
                    second = self._judge_live(segment, their_inputs, again, whole, precision)
                    finding = second if second.rank > finding.rank else finding
                findings.append(replace(finding, drift=apart))
                if grad:
                    from spcli.diff.gradients import judge_gradients  # It imports torch.

                    lab = Lab(segment, ours.weights, inputs, self._lab_backend)
                    sides = ours, theirs
                    gradients[name] = judge_gradients(lab, mine, *sides, precision)
                self._advance()
            held.pass_on(name, mine)
            if whole is not None and not other.is_oracle:
                their_held.pass_on(name, whole)
        findings.sort(key=lambda finding: self._position[finding.name])
        return findings + [f for name in reversed(graph.nodes) for f in gradients.get(name, ())]

    def _judge_live(
        self,
        segment: Segment,
        inputs: dict[str, SparseTensor],
        a: SparseTensor,
        b: SparseTensor,
        precision: Precision,
    ) -> Finding:
        lab = Lab(segment, self._program.weights, inputs, self._lab_backend)
        theirs = Reconciled(Rows.of(b), {}, Layout(), Rows.of(b))
        standard = Standard(precision, lab, suspect_either=True)
        return self._noted(judge(segment.last.name, Rows.of(a), theirs, standard), lab, theirs)

    def _noted(self, finding: Finding, lab: Lab, theirs: Reconciled) -> Finding:
        first, position = self.departure, self._position[lab.segment.last.name]
        if finding.differs and (not first or position < self._position[first.segment.last.name]):
            self.departure = Departure(finding, lab.segment, dict(lab.inputs), theirs.rows)
        return finding

    def against_dump(
        self,
        tensor: SparseTensor,
        entries: Mapping[str, Mapping[str, Entry]],
        declared: Layout,
        precision: Precision,
    ) -> list[Finding]:
        """`entries` has, for each layer, what the dump holds of it under any of its names."""
        graph = self._program.graph
        starts = {
            layer
            for layer, named in entries.items()
            if any("judged" not in entry.parts for entry in named.values())
        }
        segments = {n: Segment.ending_at(graph, n, starts) for n in self._run_order if n in entries}
        wanted = {*entries, *(name for segment in segments.values() for name in segment.inputs)}
        held, likely = _Held(segments), Layout()
        departed: set[str] = set()
        findings: list[tuple[int, Finding]] = []
        for layer, mine in self._program.stream(tensor, wanted):
            whole, segment, carried = Rows.of(mine), segments.get(layer), mine
            inputs = {} if segment is None else held.inputs(segment)
            for name, entry in entries.get(layer, {}).items():
                stored = entry.read()
                with located(entry):
                    given = declared_rows(stored, declared, whole)
                expected, lab = self._rerun(segment, inputs, whole)
                if stored.judged is not None:
                    expected = expected.take(
                        Rows(stored.judged, stored.judged).find(expected.coords) >= 0
                    )
                theirs = reconcile(expected, given, likely)
                ours = (
                    self._program.precisions[node.name]
                    for node in (segment.nodes if segment else ())
                )
                standard = Standard(coarsest(precision, Precision.FP32, *ours), lab, whole)
                finding = judge(name, expected, theirs, standard)
                if finding.differs and departed.intersection(inputs):
                    # Their saved input is wrong, but perhaps not the one that they computed from.
                    direct = judge(name, whole, theirs, Standard(standard.precision))
                    finding = finding if direct.differs else direct
                if lab is not None:
                    known_as = [[*entries.get(n, [n])][-1] for n in lab.segment.sources]
                    finding.after = [] if finding.bounded else known_as
                    self._noted(finding, lab, theirs)
                finding.drift = drift(whole, theirs.rows)
                findings.append((self._position[layer], finding))
                if finding.differs:
                    departed.add(layer)
                if stored.judged is None:
                    likely, carried = theirs.layout, _as_input(theirs.rows, mine)
                self._advance()
            held.pass_on(layer, carried)
        return [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]

    def _rerun(
        self, segment: Segment | None, inputs: dict[str, SparseTensor], whole: Rows
    ) -> tuple[Rows, Lab | None]:
        if segment is not None:
            with _unless_refused():  # Their tensors may not fit together, as for a concat.
                result = Rows.of(self._program.rerun(segment.names, inputs))
                return result, Lab(segment, self._program.weights, inputs, self._lab_backend)
        return whole, None


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except SpcliError:
        pass


def _as_far_as_it_goes(run: Iterator[tuple[str, SparseTensor]]) -> Iterator[SparseTensor]:
    with _unless_refused():  # Once its sites have gone astray, a concat may refuse them.
        yield from (tensor for _, tensor in run)


def _as_input(theirs: Rows, ours: SparseTensor) -> SparseTensor:
    """Their tensor, if later layers can take it. Else ours stands in."""
    coords = theirs.coords
    if coords.shape[1] != 1 + ours.axes or theirs.channels != ours.channels:
        return ours
    if ours.shape is not None and ((coords[:, 1:] < 0) | (coords[:, 1:] >= ours.shape)).any():
        return ours
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(theirs.values, np.float32)
    coords = np.ascontiguousarray(coords, np.int32)
    return trusted_tensor(coords, values, ours.shape, ours.stride, ours.offset)
