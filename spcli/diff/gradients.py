"""A layer's gradients on two backends, from one input and one gradient of its output."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch

from spcli.backends.compiled import CompiledBackend
from spcli.backends.protocol import Backend
from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.align import Aligned
from spcli.diff.judge import judge
from spcli.diff.replay import Replay, Tensors, magnitude, with_values
from spcli.diff.report import Finding
from spcli.engine.binding import Graph
from spcli.engine.executor import Program
from spcli.engine.weights import layer_weights
from spcli.nn.autograd import AutogradBackend
from spcli.nn.bridge import Bridge
from spcli.ops.bounds import BLOCK_TERMS, Curved
from spcli.ops.layer import Node
from spcli.reference.interpreter import Interpreter

_PARAMETERS = ("weight", "bias")
_SHORT_TERMS = 8


class _OnCore:
    """Runs one layer of the compiled core on torch tensors, as an `Interpreter` does."""

    def __init__(self, graph: Graph, core: Backend) -> None:
        assert isinstance(core, CompiledBackend)
        self._nodes, self._backend = graph.nodes, AutogradBackend(Bridge(core))

    def as_leaf(self, values: Array) -> torch.Tensor:
        return self._backend.load_features(values)

    def differentiate(
        self,
        name: str,
        inputs: Mapping[str, tuple[Array, torch.Tensor]],
        weights: Mapping[str, torch.Tensor],
    ) -> tuple[Array, torch.Tensor]:
        node, backend = self._nodes[name], self._backend
        held = {
            key: (backend.load_sites(coords), values) for key, (coords, values) in inputs.items()
        }
        loaded = node.layer.load(node, backend, weights, Precision.FP32)
        sites, result = node.layer.run(node, backend, loaded, [held[key] for key in node.reads])
        return backend.coords(sites), result


def layer_gradients(
    side: _OnCore | Interpreter,
    node: Node,
    weights: Mapping[str, Array],
    inputs: Tensors,
    upstream: SparseTensor,
) -> dict[str, SparseTensor]:
    """The gradients by name: `input` (or `input0`, `input1`, ... for several), `weight` and `bias`.

    A parameter's sites are its output channel and then its kernel offset.
    """
    stored = {key: side.as_leaf(v) for key, v in layer_weights(node, weights).items()}
    held = {name: (tensor.coords, side.as_leaf(tensor.features)) for name, tensor in inputs.items()}
    sources = list(dict.fromkeys(node.sources))
    keys = ["input"] if len(sources) == 1 else [f"input{i}" for i in range(len(sources))]
    source_of = dict(zip(keys, sources, strict=True))
    leaves = {key: held[source][1] for key, source in source_of.items()}
    leaves |= {key: stored[key] for key in _PARAMETERS if key in stored}
    for leaf in leaves.values():
        leaf.requires_grad_()
    coords, result = side.differentiate(node.name, held, stored)
    if result.requires_grad:  # An empty tensor may depend on nothing.
        rows = Rows.of(upstream).find(coords.astype(np.int32))
        gradient = np.concatenate([upstream.features, np.zeros((1, upstream.channels))])[rows]
        torch.autograd.backward(result, side.as_leaf(gradient))
    found = {
        key: (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).numpy()
        for key, leaf in leaves.items()
    }
    return {
        key: _as_rows(values) if key in stored else with_values(inputs[source_of[key]], values)
        for key, values in found.items()
    }


def _as_rows(parameter: Array) -> SparseTensor:
    kernel = parameter.shape[2:] or (1, 1)
    values = parameter.reshape(len(parameter), -1, math.prod(kernel)).transpose(0, 2, 1)
    coords = np.indices((len(parameter), *kernel), np.int32).reshape(1 + len(kernel), -1).T
    return trusted_tensor(coords, values.reshape(len(coords), -1))


@dataclass(frozen=True)
class GradientReplay(Replay):
    """A replay whose `run` gives one of a layer's gradients instead of its result."""

    upstream: SparseTensor
    key: str

    is_forward: ClassVar[bool] = False

    def run(self) -> SparseTensor:
        side, node = _OnCore(self.segment.subgraph, self.backend), self.segment.last
        return layer_gradients(side, node, self.weights, self.inputs, self.upstream)[self.key]

    def run_rounded(self, precision: Precision, stored: bool = False) -> SparseTensor:
        if self.key == "bias":
            return self.run()
        return replace(
            self,
            weights={key: precision.round(values) for key, values in self.weights.items()},
            inputs={n: with_values(t, precision.round(t.features)) for n, t in self.inputs.items()},
            upstream=with_values(self.upstream, precision.round(self.upstream.features)),
        ).run()

    def bound(self, precision: Precision) -> SparseTensor:
        """The same gradient of absolute values gives S, as it does going forwards."""
        node, key = self.segment.last, self.key
        bound = node.layer.error_bound(node)
        upstream = with_values(self.upstream, magnitude(self.upstream.features))
        if isinstance(bound, Curved):
            size = bound.gradient_size(self.last_point(), upstream.features, key)
            sizes = _as_rows(size) if key in _PARAMETERS else with_values(upstream, size)
        else:
            replay = self if bound.selects else self.on_magnitudes()
            sizes = replace(replay, upstream=upstream).run()
        over_rows = key in _PARAMETERS and not isinstance(bound, Curved)
        terms = _SHORT_TERMS + (BLOCK_TERMS if over_rows else bound.gradient_terms)
        rounded = 0 if precision == Precision.FP32 else 3 * precision.unit
        error = (terms * Precision.FP32.unit + rounded) * magnitude(sizes.features).astype(float)
        return with_values(sizes, error + terms * 2.0**-126)


def judge_gradients(
    forward: Replay,
    output: SparseTensor,
    ours: Program,
    theirs: Program | Interpreter,
    precision: Precision,
) -> list[Finding]:
    """Judge a layer's gradients, from a normal output gradient seeded by the layer's name."""
    segment, weights, inputs = forward.segment, forward.weights, forward.inputs
    node = segment.last
    rng = np.random.default_rng(zlib.crc32(node.name.encode()))
    upstream = with_values(output, rng.standard_normal(output.features.shape, np.float32))
    sides = (_OnCore(s.graph, s.backend) if isinstance(s, Program) else s for s in (ours, theirs))
    a, b = (layer_gradients(side, node, weights, inputs, upstream) for side in sides)
    findings = []
    for key in a:
        replay = GradientReplay(segment, weights, inputs, forward.backend, upstream, key)
        name, pair = f"{node.name}.{key}.grad", Aligned.of(a[key], b[key])
        finding = judge(name, pair, precision, replay)
        if finding.verdict == "precision" and not finding.fixes:
            # One lost row moves every value of a weight's gradient a little, as rounding does.
            remark = "The error is past the bound, and no lower precision explains it."
            finding = replace(finding, verdict="mismatch", remarks=[remark])
        findings.append(replace(finding, places=None))
    return findings
