"""A layer's gradients on two backends, from one input and one gradient of its output."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from spcli.backends.autograd import AutogradBackend
from spcli.backends.bridge import Bridge
from spcli.backends.compiled import CompiledBackend
from spcli.backends.protocol import Backend
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.judge import Finding, Reconciled, Standard, judge
from spcli.diff.layout import Layout
from spcli.diff.rows import Rows
from spcli.diff.segments import Lab, Tensors, magnitude, with_values
from spcli.graph.binding import Graph
from spcli.graph.engine import Program
from spcli.graph.weights import layer_weights
from spcli.ops.bounds import BLOCK_TERMS, Curved
from spcli.ops.layer import Node

_LEARNT = ("weight", "bias")
_SHORT_TERMS = 8


class Differentiable(Protocol):
    """A side that can run one layer on torch tensors."""

    def as_leaf(self, values: Array) -> torch.Tensor: ...

    def differentiate(
        self,
        name: str,
        inputs: Mapping[str, tuple[Array, torch.Tensor]],
        weights: Mapping[str, torch.Tensor],
    ) -> tuple[Array, torch.Tensor]: ...


class _OnCore:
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
    side: Differentiable,
    node: Node,
    weights: Mapping[str, Array],
    inputs: Tensors,
    upstream: SparseTensor,
) -> dict[str, SparseTensor]:
    """By name: `input` (or `input0`, `input1`, ... for several), `weight` and `bias`.

    A parameter's sites are its output channel and then its tap.
    """
    stored = {key: side.as_leaf(v) for key, v in layer_weights(node, weights).items()}
    held = {name: (tensor.coords, side.as_leaf(tensor.features)) for name, tensor in inputs.items()}
    sources = list(dict.fromkeys(node.sources))
    keys = ["input"] if len(sources) == 1 else [f"input{i}" for i in range(len(sources))]
    leaves = {key: held[source][1] for key, source in zip(keys, sources, strict=True)}
    leaves |= {key: stored[key] for key in _LEARNT if key in stored}
    for leaf in leaves.values():
        leaf.requires_grad_()
    coords, result = side.differentiate(node.name, held, stored)
    if result.requires_grad:  # An empty tensor may depend on nothing.
        rows = Rows.of(upstream).find(coords.astype(np.int32))
        given = np.concatenate([upstream.features, np.zeros((1, upstream.channels))])[rows]
        torch.autograd.backward(result, side.as_leaf(given))
    found = {
        key: (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).numpy()
        for key, leaf in leaves.items()
    }
    return {
        key: _as_rows(values)
        if key in stored
        else with_values(inputs[sources[keys.index(key)]], values)
        for key, values in found.items()
    }


def _as_rows(parameter: Array) -> SparseTensor:
    kernel = parameter.shape[2:] or (1, 1)
    values = parameter.reshape(len(parameter), -1, math.prod(kernel)).transpose(0, 2, 1)
    coords = np.indices((len(parameter), *kernel), np.int32).reshape(1 + len(kernel), -1).T
    return trusted_tensor(coords, values.reshape(len(coords), -1))


class GradientLab(Lab):
    """Computes one of a layer's gradients again on the CPU, with something changed."""

    takes_other_sites = False

    def __init__(self, forward: Lab, upstream: SparseTensor, key: str) -> None:
        super().__init__(forward.segment, forward.weights, forward.inputs, forward._backend)
        self._upstream, self._key = upstream, key

    def run(
        self,
        weights: Mapping[str, Array] | None = None,
        inputs: Tensors | None = None,
        operands: Precision = Precision.FP32,
        upstream: SparseTensor | None = None,
    ) -> SparseTensor:
        weights, inputs = {**self.weights, **(weights or {})}, {**self.inputs, **(inputs or {})}
        upstream = self._upstream if upstream is None else upstream
        if operands != Precision.FP32 and self._key != "bias":
            weights = {key: operands.round(values) for key, values in weights.items()}
            inputs = {n: with_values(t, operands.round(t.features)) for n, t in inputs.items()}
            upstream = with_values(upstream, operands.round(upstream.features))
        side, node = _OnCore(self._graph, self._backend), self.segment.last
        return layer_gradients(side, node, weights, inputs, upstream)[self._key]

    def run_storing(self, precision: Precision, parameters: Precision) -> SparseTensor:
        return self.run(operands=precision)

    def bound(self, precision: Precision) -> SparseTensor:
        """The same gradient of absolute values gives S, as it does going forwards."""
        node, key = self.segment.last, self._key
        bound = node.layer.error_bound(node)
        upstream = with_values(self._upstream, magnitude(self._upstream.features))
        if isinstance(bound, Curved):
            size = bound.gradient_size(self.last_point(), upstream.features, key)
            sizes = _as_rows(size) if key in _LEARNT else with_values(upstream, size)
        elif bound.selects:
            sizes = self.run(upstream=upstream)
        else:
            inputs = {n: with_values(t, magnitude(t.features)) for n, t in self.inputs.items()}
            sizes = self.run(self.absolute_weights(), inputs, upstream=upstream)
        over_rows = key in _LEARNT and not isinstance(bound, Curved)
        terms = _SHORT_TERMS + (BLOCK_TERMS if over_rows else bound.gradient_terms)
        relative = terms * Precision.FP32.unit + (precision != Precision.FP32) * 3 * precision.unit
        error = relative * magnitude(sizes.features).astype(np.float64) + terms * 2.0**-126
        return with_values(sizes, error)


def judge_gradients(
    lab: Lab,
    output: SparseTensor,
    ours: Program,
    theirs: Program | Differentiable,
    precision: Precision,
) -> list[Finding]:
    """The gradient of the layer's output is normally distributed, and seeded by its name."""
    node = lab.segment.last
    rng = np.random.default_rng(zlib.crc32(node.name.encode()))
    upstream = with_values(output, rng.standard_normal(output.features.shape, np.float32))
    case: tuple[Any, ...] = node, lab.weights, lab.inputs, upstream
    sides = (_OnCore(s.graph, s.backend) if isinstance(s, Program) else s for s in (ours, theirs))
    a, b = (layer_gradients(side, *case) for side in sides)
    findings = []
    for key in a:
        standard = Standard(precision, GradientLab(lab, upstream, key), suspect_either=True)
        other = Reconciled(Rows.of(b[key]), {}, Layout(), Rows.of(b[key]))
        finding = judge(f"{node.name}.{key}.grad", Rows.of(a[key]), other, standard)
        if finding.verdict == "precision" and not finding.causes:
            # One lost row moves every value of a weight's gradient a little, as rounding does.
            remark = "The error is past the bound, and no narrower type explains it."
            finding = replace(finding, verdict="mismatch", remarks=[remark])
        findings.append(replace(finding, places=None))
    return findings
