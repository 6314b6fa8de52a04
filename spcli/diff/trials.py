"""Running hundreds of changed versions of some layers cheaply, on a small patch of their input."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from spcli.backends.protocol import Held, Loaded
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.diff.difference import Difference, finite_part, norm
from spcli.diff.replay import Replay, replay_backend
from spcli.engine.executor import upload
from spcli.engine.weights import layer_weights
from spcli.errors import SpcliError
from spcli.ops.layer import Node

_PATCH_VALUES = 4096  # Enough to fit a factor for each channel.
_PATCH_SITES = 300  # Of the input: enough to use every kernel offset, and yet cheap.
_FEW_SITES = 5000
_CENTRES_TRIED = 48
_MOST_HELD_VALUES = 1 << 26
# Work is counted in multiplications, and not timed, so that a diagnosis is the same everywhere.
_WORK_OF_A_VALUE, _WORK_OF_A_CALL = 100, 2e6
_WORK_FOR_EACH_LAYER, _USUAL_SITES = 1.7e10, 50_000


class OutOfWork(Exception):
    """The search has cost as much as it may."""


class Trials:
    """Tries changed layers against the other side's values, around a site with a large error.

    Only the changed layers and those after them run again, and kernel maps are built once.
    """

    def __init__(self, replay: Replay, ours: Rows, found: Array) -> None:
        """`ours` and `found` have a row for each site that both sides have."""
        self.replay, self._work = replay, 0.0
        self._results: dict[str, tuple[Node, Loaded, Held]] = {}
        size = max(1, max(map(len, replay.inputs.values())) / _USUAL_SITES)
        self._allowed = _WORK_FOR_EACH_LAYER * max(1, len(replay.segment.weighted)) * size
        self.inputs, rows = replay.inputs, np.arange(len(ours))
        if replay.is_forward and not any(node.output.dense for node in replay.segment.nodes):
            with suppress(SpcliError):  # A concat may refuse the sites of a patch.
                self.inputs, rows = _patch(replay, ours, found)
        self.coords, self.found = ours.coords[rows], found[rows]
        is_small = max(map(len, self.inputs.values())) < _FEW_SITES  # Threads would only wait.
        self._backend = replay_backend(1) if is_small else replay.backend
        self._held = {name: upload(self._backend, tensor) for name, tensor in self.inputs.items()}
        self._values_held = 0
        self.error = self.error_left(replay)

    def error_left(self, changed: Replay) -> Array:
        """The other side's values less those of the changed layers, in the patch."""
        if self._work > self._allowed:
            raise OutOfWork
        with np.errstate(all="ignore"):
            values = self._run(changed).at(self.coords, self.found.shape[1])
            return finite_part(np.subtract(self.found, values, dtype=np.float64))

    def allow_a_few_more(self) -> None:
        """For a last method, which needs few trials."""
        self._work = min(self._work, 0.95 * self._allowed)

    def is_exact(self, error_left: Array, precision: Precision) -> bool:
        """Whether no more is left than rounding."""
        rounding = max(2e-6, 4 * precision.unit) * norm(finite_part(self.found))
        return norm(error_left) <= min(rounding, norm(self.error) / 10)

    def largest_input(self, node: Node) -> float:
        source = self.replay.with_inputs(self.inputs).tensor(node.sources[0])
        return float(finite_part(source.features).max(initial=0))

    def _run(self, changed: Replay) -> Rows:
        if not changed.is_forward:
            self._work += _work(changed.segment.last, max(map(len, changed.inputs.values())))
            return Rows.of(changed.run())
        backend, held = self._backend, dict(self._held)
        stale: set[str] = set()
        last_reader = {name: node.name for node in changed.segment.nodes for name in node.reads}
        for node in changed.segment.nodes:
            before, loaded, result = self._results.get(node.name, (None, None, None))
            keys = (f"{node.name}.{key}" for key in node.parameters)
            if before is not node or any(
                changed.weights[k] is not self.replay.weights[k] for k in keys
            ):
                weights = layer_weights(node, changed.weights)
                loaded, result = node.layer.load(node, backend, weights, Precision.FP32), None
            if result is None or not stale.isdisjoint(node.reads):
                result = node.layer.run(node, backend, loaded, [held[n] for n in node.reads])
                self._work += _work(node, len(result[0]))
                stale.add(node.name)
            if changed is self.replay and self._values_held < _MOST_HELD_VALUES:
                self._results[node.name] = node, loaded, result
                self._values_held += len(result[0]) * node.output.channels
            held[node.name] = result
            for name in node.reads:
                if last_reader[name] == node.name:
                    held.pop(name, None)
        sites, features = held[changed.segment.last.name]
        return Rows(backend.coords(sites), backend.values(features))


def _work(node: Node, sites: int) -> float:
    """About a third of a kernel's offsets have a neighbour."""
    per_site = node.parameter_count / 3 + _WORK_OF_A_VALUE * node.output.channels
    return _WORK_OF_A_CALL + sites * per_site


def _patch(replay: Replay, ours: Rows, found: Array) -> tuple[Mapping[str, SparseTensor], Array]:
    """The inputs within a square, and some rows of `ours` that nothing outside it reaches."""
    every, spec = np.arange(len(ours)), replay.segment.last.output
    if ours.values.size <= 4 * _PATCH_VALUES:
        return replay.inputs, every
    step = max(max(node.output.stride[:2]) for node in replay.segment.nodes)
    positions = {name: _positions(t.coords, t) for name, t in replay.inputs.items()}
    results = _positions(ours.coords, spec)

    def around(row: int) -> tuple[Array, dict[str, Array]]:
        """The rows nearest to this one, and how far each input site lies beyond them."""
        apart = np.abs(results - results[:, [row]]).max(axis=0)
        rows = np.union1d(np.argpartition(apart, count)[:count], [row])
        beyond = {
            n: np.abs(p - results[:, [row]]).max(axis=0) - apart[rows].max()
            for n, p in positions.items()
        }
        return rows, beyond

    def misfit(beyond: dict[str, Array]) -> float:
        sites = 1 + sum(int((distances <= 4 * step).sum()) for distances in beyond.values())
        return max(sites / _PATCH_SITES, _PATCH_SITES / sites)

    def within(margin: float) -> dict[str, SparseTensor]:
        near = ((n, t, beyond[n] <= margin) for n, t in replay.inputs.items())
        return {
            n: trusted_tensor(t.coords[i], t.features[i], t.shape, t.stride, t.offset)
            for n, t, i in near
        }

    # Of the sites with a large error, take the one whose patch is nearest to the wanted size.
    errors = Difference(ours.values, found).finite_error.max(axis=1)
    count = _PATCH_VALUES // ours.channels
    wrong = np.flatnonzero(errors >= max(np.quantile(errors, 0.6), errors.max() / 100))
    patches = map(around, wrong[:: 1 + len(wrong) // _CENTRES_TRIED])
    rows, beyond = min(patches, key=lambda patch: misfit(patch[1]))
    whole, margin = Rows.of(replay.run()).at(ours.coords[rows], ours.channels), step
    while any((distances <= margin).mean() < 0.5 for distances in beyond.values()):
        result = Rows.of(replay.with_inputs(within(margin)).run())
        if np.array_equal(result.at(ours.coords[rows], ours.channels), whole, equal_nan=True):
            return within(margin + step), rows  # With room for a wider dilation.
        margin += max(step, margin / 3)
    return replay.inputs, every


def _positions(coords: Array, grid: SparseTensor | TensorSpec) -> Array:
    """A row of x and a row of y, in the input's voxels."""
    return np.ascontiguousarray((coords[:, 1:3] * grid.stride[:2] + grid.offset[:2]).T)
