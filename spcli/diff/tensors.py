"""Judging one tensor that another library computed, outside any config."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor
from spcli.diff.align.layout import Layout
from spcli.diff.align.rows import Rows
from spcli.diff.align.sites import align, sorted_unique, without_padding
from spcli.diff.findings import Finding
from spcli.diff.judge import drift, judge
from spcli.diff.replay import Replay, replay_backend
from spcli.diff.segments import Segment
from spcli.engine.binding import Graph
from spcli.ops.layer import Node

CoordsAndFeatures = tuple[Array, Array]  # The rows may come in any order, and repeat a site.


def judge_layer(
    name: str,
    node: Node,
    weights: Mapping[str, Array],
    inputs: Sequence[SparseTensor],
    theirs: CoordsAndFeatures,
    precision: Precision = Precision.FP32,
    threads: int = 1,
) -> Finding:
    """Runs the layer on `inputs`, which are in the order of `node.reads`, and judges `theirs`."""
    given = dict(zip(node.reads, inputs, strict=True))
    graph = Graph({node.name: node.output}, {node.name: node})
    own = {f"{node.name}.{key}": weights[key] for key in node.parameters}
    replay = Replay(Segment(graph, (node,)), own, given, replay_backend(threads))
    ours = Rows.of(replay.run())
    return judge(name, ours, align(ours, Rows(*theirs), Layout()), precision, replay)


def judge_tensors(
    name: str, a: CoordsAndFeatures, b: CoordsAndFeatures, precision: Precision = Precision.FP32
) -> Finding:
    return judge_rows(name, Rows(*a), Rows(*b), precision, Layout())[0]


def judge_rows(
    name: str, a: Rows, b: Rows, precision: Precision, likely: Layout
) -> tuple[Finding, Layout]:
    """Either side may be out of order or padded. Also returns the layout that B was found in."""
    if lacks_batch := a.coords.shape[1] + 1 == b.coords.shape[1]:
        a = replace(a, coords=Layout(batch="none").columns(a.coords))
    a, padding = without_padding(a, b, "A")
    a, causes = sorted_unique(a, b)
    aligned = align(a, b, likely)
    if lacks_batch and (aligned.rows.find(a.coords) >= 0).any():
        causes["batch_column"] = "A has no batch column: put one first."
    finding = judge(name, a, replace(aligned, causes=padding | causes | aligned.causes), precision)
    finding.drift = drift(a, aligned.rows)
    return finding, aligned.layout
