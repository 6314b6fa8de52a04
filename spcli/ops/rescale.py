"""`rescale` multiplies the coordinates, which puts the same rows on a finer grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from spcli.backends.protocol import Backend, Epilogue, Held, Loaded
from spcli.data.geometry import Geometry, TensorSpec
from spcli.data.settings import Steps
from spcli.ops.bounds import Summed
from spcli.ops.layer import Node
from spcli.ops.windows import Windowed, per_axis, resampled

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights


class Rescale(Windowed, frozen=True, kw_only=True, tag="rescale"):
    factor: Steps

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (given,) = inputs
        factor = per_axis(self, "factor", given.axes)
        rule = replace(Geometry.pointwise(given.axes), stride=factor, transposed=True)
        return Node(self, inputs, resampled(replace(given, dense=False), rule), site_rule=rule)

    def error_bound(self, node: Node) -> Summed:
        return Summed(0)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        ((sites, features),) = inputs
        return self.find_sites(node, backend, [sites]), backend.apply(features, Epilogue())

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        factor = np.broadcast_to(self.factor, x.axes)
        shape = x.shape and tuple(((np.array(x.shape) - 1) * factor + 1).tolist())
        return replace(x, coords=x.coords * [1, *factor], shape=shape, pooled=False, dense=False)
