"""Solving for the weights that the other side computed with, by least squares."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spcli.data.precision import Precision
from spcli.data.rows import Rows
from spcli.data.tensor import Array, trusted_tensor
from spcli.diff.difference import finite_part, norm
from spcli.diff.replay import Replay, Segment, layer_groups
from spcli.diff.trials import Trials
from spcli.engine.executor import upload
from spcli.ops.layer import Node

OUTPUTS, INPUTS, OFFSETS = range(3)

_PROBE = 0.05
_ROUGH_FACTORS = 4
_MOST_STEPS = 8
_LONGEST_AXIS = 512
_FIRST_CHANNELS = 3
_MOST_UNKNOWNS, _MOST_WORK = 4096, 1e11  # For each output channel, and multiplications in all.


@dataclass(frozen=True)
class Axis:
    """One axis of some parameters, in layers that agree on its length.

    A change along it is a mixing matrix: their slice i is the sum of mix[i, j] times our slice j.
    A matrix of one number is a factor for the whole parameters.
    """

    nodes: list[Node]
    index: int  # OUTPUTS, INPUTS or OFFSETS.
    keys: tuple[str, ...] = ("weight",)

    @property
    def length(self) -> int:
        shape = self.nodes[0].parameters[self.keys[0]]
        return math.prod(shape[2:]) if self.index == OFFSETS else shape[self.index]

    def slices(self, values: Array) -> Array:
        """The parameter with this axis first."""
        return values.reshape(len(values), (*values.shape, 1)[1], -1).swapaxes(0, self.index)

    def matching(self, ours: Array, theirs: Array) -> Array:
        """The mix that takes each of their slices from the one of ours that is most like it."""
        a, b = (self.slices(values).reshape(self.length, -1) for values in (ours, theirs))
        sizes = np.linalg.norm(a, axis=1) + 1e-30
        along = b @ a.T / sizes
        return np.asarray(np.eye(len(a))[np.abs(along).argmax(axis=1)] * along / sizes)

    def mixed(self, replay: Replay, mix: Array) -> Replay:
        changed = {}
        for key in (f"{node.name}.{key}" for node in self.nodes for key in self.keys):
            ours, factors = self.slices(replay.weights[key]), mix.astype(np.float32)
            if np.count_nonzero(mix) == np.count_nonzero(mix.diagonal()):
                theirs = ours * factors.diagonal()[:, None, None]
            else:
                theirs = np.tensordot(factors, ours, 1)
            shape = replay.weights[key].shape
            changed[key] = np.ascontiguousarray(theirs.swapaxes(0, self.index)).reshape(shape)
        return replay.with_weights(changed)


def axes_of(nodes: Sequence[Node]) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The whole parameters, the axes of the weighted layers, and those of the norms."""
    weighted = [node for node in nodes if node.is_weighted]
    of_weighted = [Axis([node], INPUTS) for node in weighted]
    of_norms: list[Axis] = []
    wholes: list[Axis] = []
    for kernel in dict.fromkeys(node.parameters["weight"][2:] for node in weighted):
        alike = [node for node in weighted if node.parameters["weight"][2:] == kernel]
        of_weighted += [Axis(group, OFFSETS) for group in layer_groups(alike, len(alike))]
    for kind, axes in (
        (weighted, of_weighted),
        ([n for n in nodes if not n.is_weighted], of_norms),
    ):
        for keys in (("weight",), ("bias",), ("weight", "bias"), ("running_mean",)):
            having = [node for node in kind if node.parameters.keys() >= set(keys)]
            axes += [Axis([node], OUTPUTS, keys) for node in having]
            wholes += [Axis(group, OUTPUTS, keys) for group in layer_groups(having, len(having))]
    first, second = (
        [a for a in axes if 1 < a.length <= _LONGEST_AXIS] for axes in (of_weighted, of_norms)
    )
    return wholes, first, second


def equivalents(trials: Trials, axis: Axis, mix: Array, others: Sequence[Axis]) -> list[Axis]:
    """The axes along which the mix has the same effect, as on an output and the next input."""
    if not others:
        return []
    left = trials.error_left(axis.mixed(trials.replay, mix))
    if norm(left) > norm(trials.error) / 10:
        return []
    same = []
    for other in (o for o in others if o.nodes != axis.nodes and len(mix) in (1, o.length)):
        trials.allow_a_few_more()
        apart = trials.error_left(other.mixed(trials.replay, mix)) - left
        same += [other] if norm(apart) <= 1e-4 * norm(trials.error) else []
    return same


class Fit(NamedTuple):
    error_left: float  # As a share of the error before.
    mix: Array


def fit_factor(trials: Trials, axis: Axis) -> Fit:
    return _gauss_newton(trials, axis, lambda numbers: 1 + numbers[None], 1)


def fit_factors(trials: Trials, axis: Axis) -> Fit:
    """A factor for each slice."""
    return _gauss_newton(trials, axis, lambda numbers: np.diag(1 + numbers), axis.length)


def fit_missing(trials: Trials, axis: Axis) -> Fit:
    """Leave out the one slice that fits best. Behind norms, a descent often cannot get there."""
    mixes = [np.diag(kept) for kept in 1 - np.eye(axis.length)]
    left = [norm(trials.error_left(axis.mixed(trials.replay, mix))) for mix in mixes]
    return Fit(min(left) / norm(trials.error), mixes[np.argmin(left)])


def rough_error(trials: Trials, axis: Axis) -> float:
    """The share of the error that factors for a few runs of slices would leave. This is quick."""
    count = min(_ROUGH_FACTORS, axis.length)
    run = np.arange(axis.length) * count // axis.length
    return _gauss_newton(trials, axis, lambda n: np.diag(1 + n[run]), count, is_rough=True)[0]


def fit_mixing(trials: Trials, axis: Axis) -> Fit:
    """The whole mixing matrix."""
    same = np.eye(axis.length)
    return _gauss_newton(trials, axis, lambda change: same + change.reshape(same.shape), same.size)


def _gauss_newton(
    trials: Trials, axis: Axis, to_mix: Callable[[Array], Array], count: int, is_rough: bool = False
) -> Fit:
    """Fit `count` numbers from zeros, through any later layers, while the steps gain much."""

    def error_left(numbers: Array) -> Array:
        return trials.error_left(axis.mixed(trials.replay, to_mix(numbers)))

    numbers, rest, error = np.zeros(count), trials.error, norm(trials.error) or 1.0
    for _ in range(_MOST_STEPS):
        probes = (error_left(numbers + _PROBE * unit) for unit in np.eye(count))
        slopes = np.array([(rest - probe).ravel() for probe in probes]) / _PROBE
        inverse, before = np.linalg.pinv(slopes @ slopes.T, 1e-9, hermitian=True), norm(rest)
        for _ in range(_MOST_STEPS):  # The slopes cost most, so they serve as long as they gain.
            step = inverse @ (slopes @ rest.ravel())
            predicted = float(np.linalg.norm(rest.ravel() - step @ slopes))
            if is_rough:
                return Fit(predicted / error, to_mix(step))
            if predicted > 0.97 * norm(rest):
                break
            if norm(left := error_left(numbers + step)) > norm(rest):
                left = error_left(numbers + (step := step / 2))
            if norm(left) > 0.97 * norm(rest):
                break
            numbers, rest = numbers + step, left
        if norm(rest) > 0.8 * before or trials.is_exact(rest, Precision.FP32):
            break
    return Fit(norm(rest) / error, to_mix(numbers))


def _after(segment: Segment, node: Node) -> tuple[Node, ...]:
    """The layers that depend on this one."""
    reached: dict[str, Node] = {}
    for later in segment.nodes:
        if any(name == node.name or name in reached for name in later.reads):
            reached[later.name] = later
    return tuple(reached.values())


def solvable(segment: Segment) -> Iterator[Node]:
    """The weighted layers that only elementwise layers follow."""
    for node in reversed(segment.weighted):
        later, channels = _after(segment, node), node.output.channels
        if not any(n.is_weighted or n.geometry or n.output.channels != channels for n in later):
            yield node


def solved_weights(replay: Replay, node: Node, theirs: Rows) -> Iterator[tuple[Array, Array]]:
    """Their weight for a `solvable` layer.

    Gives the solved output channels and the weight: first after a few channels, then after all.
    """
    ours = replay.weights[f"{node.name}.weight"]
    out, unknowns = len(ours), ours[0].size
    tail = _after(replay.segment, node)
    if (
        unknowns > _MOST_UNKNOWNS
        or ours.shape[1] != node.inputs[0].channels
        or len(theirs) < 2 * unknowns
    ):
        return
    sample = np.random.default_rng(0).permutation(len(theirs))[: max(4096, 4 * unknowns)]
    theirs = theirs.take(np.sort(sample))
    sums = Rows.of(replay.tensor(node.name)).at(theirs.coords, out)
    wanted, is_live = _undone(replay, node, tail, theirs, sums)
    errors = np.where(is_live, finite_part(wanted - sums), 0)
    sizes = np.linalg.norm(errors, axis=0)
    wrong = np.argsort(-sizes)[: int((sizes > 1e-5 * np.linalg.norm(sums, axis=0)).sum())]
    gathered, solved = _gathered(replay, node, theirs.coords), ours.reshape(out, -1).copy()
    for count, channel in enumerate(wrong, 1):
        rows, error = gathered[is_live[:, channel]], errors[is_live[:, channel], channel]
        gram = rows.T @ rows
        gram[np.diag_indices(unknowns)] += 1e-11 * gram.trace() / unknowns + 1e-30
        change = np.linalg.solve(gram, rows.T @ error)
        if np.linalg.norm(error - rows @ change) > 0.05 * np.linalg.norm(error):
            return
        solved[channel] += change
        if count in (_FIRST_CHANNELS, len(wrong)):
            channels = np.arange(out) if count == len(wrong) else wrong[:count]
            yield channels, solved.reshape(ours.shape)
        if count >= _FIRST_CHANNELS and len(wrong) * len(theirs) * unknowns**2 > _MOST_WORK:
            return


def _undone(
    replay: Replay, node: Node, tail: tuple[Node, ...], theirs: Rows, sums: Array
) -> tuple[Array, Array]:
    """The sums from which the tail gives their values, by bisection, and which sums are certain."""
    if not tail:
        return theirs.values, np.isfinite(theirs.values)
    segment = Segment(replay.segment.graph, tail)
    coords = np.ascontiguousarray(theirs.coords, np.int32)
    others = {name: Rows.of(replay.tensor(name)) for name in segment.inputs if name != node.name}
    inputs = {
        n: trusted_tensor(coords, rows.at(coords, rows.channels)) for n, rows in others.items()
    }

    def excess(values: Array) -> Array:
        read = inputs | {node.name: trusted_tensor(coords, values.astype(np.float32))}
        result = Rows.of(replace(replay, segment=segment, inputs=read).run())
        return np.asarray(result.at(coords, theirs.channels) - theirs.values)

    size = float(np.abs(finite_part(sums)).max())
    middle, step = np.zeros(sums.shape), 16 * size
    direction = np.sign(excess(middle + step) - excess(middle - step))
    for _ in range(28):
        step /= 2
        middle -= step * direction * np.where(excess(middle) > 0, 1, -1)
    # A sum is uncertain where the tail is flat, as on the dead half of a ReLU.
    return middle, excess(middle - 1e-4 * size) * excess(middle + 1e-4 * size) < 0


def _gathered(replay: Replay, node: Node, coords: Array) -> Array:
    """For each site, the input values that one output channel's weights multiply."""
    backend, source = replay.backend, replay.tensor(node.sources[0])
    kernel = node.parameters["weight"][2:]
    offsets = math.prod(kernel)
    # The layer itself finds the neighbours, when it convolves row numbers with an identity.
    numbers = np.arange(1, len(source) + 1, dtype=np.float32)[:, None]
    held = [upload(backend, replay.tensor(name)) for name in node.reads[1:]]
    held.insert(0, upload(backend, trusted_tensor(source.coords, numbers)))
    identity = np.eye(offsets, dtype=np.float32).reshape(offsets, 1, *kernel)
    loaded = node.layer.load(node, backend, {"weight": identity}, Precision.FP32)
    sites, table = node.layer.run(node, backend, loaded, held)
    neighbours = Rows(backend.coords(sites), backend.values(table)).at(coords, offsets)
    values = np.pad(finite_part(source.features), ((1, 0), (0, 0))).astype(np.float64)
    return values[neighbours.astype(np.intp)].transpose(0, 2, 1).reshape(len(coords), -1)
