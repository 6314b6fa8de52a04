"""Tensors that are computed last, and only at the sites where they turn out to be needed.

A detector reads a box's size only at the few cells that score. The bits are those of a whole run.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spcli.backends.protocol import Backend, Held, Loaded
from spcli.backends.sites import Sites
from spcli.data.tensor import Array, unique_rows
from spcli.engine.plan import FusedConvolution, Step, fuse, needed_steps
from spcli.errors import SpcliError
from spcli.ops.layer import Node


@dataclass(frozen=True)
class Branch:
    """A chain of convolutions to a deferred tensor, from one that is computed whole."""

    root: str
    steps: tuple[FusedConvolution, ...]


def find_branches(
    steps: Sequence[Step],
    loaded: Mapping[str, Loaded],
    whole: Collection[str],
    deferred: Mapping[str, str],
) -> dict[str, Branch]:
    computed = {node.name for step in needed_steps(steps, whole) for node in step}
    ending_in = {step[-1].name: step for step in steps if step[0].name not in computed}
    branches = {}
    for name, root in deferred.items():
        chain = []
        while root in ending_in and (fused := fuse(ending_in[root], loaded, ())) is not None:
            if fused.residual is not None or fused.nodes[0].sites_of is not None:
                break
            chain.append(fused)
            root = fused.nodes[0].sources[0]
        branches[name] = Branch(root, tuple(chain[::-1]))
    return branches


class DeferredTensors:
    def __init__(
        self,
        backend: Backend,
        loaded: Mapping[str, Loaded],
        branches: Mapping[str, Branch],
        roots: Mapping[str, Held],
    ) -> None:
        self._backend, self._loaded, self._branches, self._roots = backend, loaded, branches, roots

    def rows_at(self, names: Sequence[str], coords: Array) -> dict[str, Array]:
        """Each tensor's rows at these sites, in their order. The tensors share their maps."""
        wanted, order = unique_rows(np.asarray(coords, np.int32))
        target = self._backend.load_sites(wanted)
        in_use: list[Sites] = []  # Sites keep their maps for as long as they are held.
        return {name: self._rows(name, wanted, target, in_use)[order] for name in names}

    def _rows(self, name: str, wanted: Array, target: Sites, in_use: list[Sites]) -> Array:
        backend, branch = self._backend, self._branches[name]
        held = self._roots[branch.root]
        if not branch.steps:
            rows = _rows_of(backend.coords(held[0]), wanted)
            if (rows < 0).any():
                raise SpcliError(f"'{name}' has no site at {wanted[rows < 0][0].tolist()}")
            return np.asarray(backend.values(held[1])[rows])
        targets = self._targets([step.nodes[0] for step in branch.steps], held[0], target)
        in_use += targets
        for step, sites in zip(branch.steps, targets, strict=True):
            kernel = self._loaded[step.nodes[0].name]
            held = sites, step.convolve(backend, kernel, held, sites, None)[0][-1]
        return backend.values(held[1])

    def _targets(self, nodes: Sequence[Node], root: Sites, last: Sites) -> list[Sites]:
        """For each layer, those of its sites that the next one reads."""
        targets = [last]
        for index in reversed(range(1, len(nodes))):
            geometry, spec = nodes[index].geometry, nodes[index].inputs[0]
            read = targets[-1]
            if geometry is not None and geometry != geometry.pointwise(spec.axes):
                read = self._backend.output_sites(read, geometry.reversed, spec.shape)
                read = read if spec.dense else self._existing(read, nodes[:index], root)
            targets.append(read)
        return targets[::-1]

    def _existing(self, candidates: Sites, nodes: Sequence[Node], root: Sites) -> Sites:
        backend, whole = self._backend, root
        for node in nodes:
            whole = node.layer.find_sites(node, backend, [whole])
        coords = backend.coords(candidates)
        return backend.load_sites(coords[_rows_of(backend.coords(whole), coords) >= 0])


def _rows_of(coords: Array, wanted: Array) -> Array:
    """Each wanted site's row, or -1."""
    both, place = unique_rows(np.concatenate([coords, wanted]))
    rows = np.full(len(both), -1)
    rows[place[: len(coords)]] = np.arange(len(coords))
    return rows[place[len(coords) :]]
