"""`densify` gives every cell of a bounded grid a site, with zeros where there was none."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.geometry import Box, TensorSpec
from spcli.errors import SpcliError, sizes
from spcli.ops.bounds import Summed
from spcli.ops.joins import spread_over
from spcli.ops.layer import Layer, Node, SiteBound
from spcli.ops.windows import MAX_CELLS, grid_sites

if TYPE_CHECKING:
    from spcli.reference.dense import Oracle
    from spcli.reference.values import Exact, ExactWeights

_BYTES_OF_A_SITE = 48  # Its coordinates on the host, its key and its place in a map.


class Densify(Layer, frozen=True, kw_only=True, tag="densify"):
    """A sample without any site stays absent, as it does in every other layer."""

    def bind(self, inputs: tuple[TensorSpec, ...], earlier: Mapping[str, Node]) -> Node:
        (given,) = inputs
        if given.shape is None:
            raise SpcliError("densify needs a bounded grid", "Give the input a range or a shape.")
        if math.prod(given.shape) > MAX_CELLS:
            raise SpcliError(
                f"a grid of {sizes(given.shape)} is over densify's limit of {MAX_CELLS:,} cells",
                "Downsample it first, or drop z with bev.",
            )
        return Node(self, inputs, replace(given, dense=True), fills_grid=True)

    def find_sites(self, node: Node, backend: Backend, inputs: Sequence[Sites]) -> Sites:
        return grid_sites(backend, inputs[0], node.output)

    def most_sites(self, node: Node, inputs: Sequence[SiteBound]) -> SiteBound:
        samples = inputs[0].samples
        return SiteBound(samples * math.prod(node.output.shape or ()), samples)

    def working_bytes(self, node: Node, inputs: Sequence[int], sites: int) -> int:
        return _BYTES_OF_A_SITE * sites

    def reach(self, node: Node, box: Box) -> None:
        """One point anywhere gives the whole grid its sites."""
        return

    def error_bound(self, node: Node) -> Summed:
        return Summed(0)

    def run(self, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]) -> Held:
        grid = self.find_sites(node, backend, [inputs[0][0]])
        return grid, spread_over(backend, inputs[0], grid, node.output.axes)

    def reference(self, oracle: Oracle, inputs: Sequence[Exact], weights: ExactWeights) -> Exact:
        (x,) = inputs
        cells = x.cells(x.shape or ())
        return replace(x, coords=cells, values=x.at(cells), dense=True)
