"""How faults are looked for inside a segment: in which layers, and with which value."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.diff.causes.evidence import Evidence
from spcli.diff.difference import dot, finite_part, norm
from spcli.diff.replay import Replay
from spcli.ops.layer import Node

_FEW_LAYERS, _MOST_LAYERS = 4, 16
_AFFORDABLE_WORK = 4e9  # Layers times sites times parameters. This takes a few seconds.
_HALVINGS = 24
_SMALLEST_SHARE = 1e-9  # Of the way from a setting's own value to the end of its range.


def layer_groups(nodes: Sequence[Node], most_singly: int = _MOST_LAYERS) -> Iterator[list[Node]]:
    """All the layers at once, and then, unless they are too many, each by itself."""
    if nodes:
        yield list(nodes)
    if 1 < len(nodes) <= most_singly:
        yield from ([node] for node in nodes)


def affordable_layers(replay: Replay) -> int:
    """How many layers can be tried singly for a fault that takes dozens of runs for each."""
    sites = max(len(tensor) for tensor in replay.inputs.values())
    work = sites * sum(values.size for values in replay.weights.values())
    return int(np.clip(_AFFORDABLE_WORK // max(work, 1), _FEW_LAYERS, _MOST_LAYERS))


def place_of(group: Sequence[Node], side: str) -> str:
    """The subject of a sentence on what one side does in these layers."""
    if len(group) == 1:
        return f"In '{group[0].name}', {side}"
    return f"From '{group[0].name}' to '{group[-1].name}', {side}"


def change_under(evidence: Evidence, replay: Replay) -> Array:
    """How these changed layers move the expected values."""
    with np.errstate(all="ignore"):
        return finite_part(evidence.at_sites(replay.run()) - evidence.finite_values[0])


def likeness(evidence: Evidence, change: Array) -> float:
    """The cosine between a change and the error that is to be explained."""
    a, b = evidence.finite_values
    return dot(b - a, change) / (norm(b - a) * norm(change) or 1.0)


@dataclass(frozen=True)
class Setting:
    """A number that the other side may have set otherwise in some layers."""

    nodes: list[Node]
    replay_with: Callable[[float], Replay]
    own: float
    probe: float  # Another value, to see what the setting does.
    largest: float  # The smallest is zero.


def fitted_values(
    evidence: Evidence, replay: Replay, settings: Sequence[Setting]
) -> Iterator[tuple[Setting, float]]:
    """The best value of each setting that moves the result along the error, the closest first."""
    a, b = evidence.finite_values
    probed = []
    for setting in settings:
        change = change_under(evidence, setting.replay_with(setting.probe))
        if norm(b - a - change) < 0.003 * norm(change):
            yield setting, setting.probe
        if abs(cosine := likeness(evidence, change)) > 0.2:
            probed.append((cosine, setting))
    probed.sort(key=lambda pair: -abs(pair[0]))
    for cosine, setting in probed[: affordable_layers(replay)]:
        upwards = (cosine > 0) == (setting.probe > setting.own)
        value = _bisect(evidence, setting, setting.largest if upwards else 0.0)
        if value is not None:
            yield setting, _shortest(evidence, setting, value)


def _error_left(evidence: Evidence, setting: Setting, value: float) -> Array:
    a, b = evidence.finite_values
    return np.asarray(b - a - change_under(evidence, setting.replay_with(value)))


def _bisect(evidence: Evidence, setting: Setting, end: float) -> float | None:
    """The value that leaves nothing along the error's direction. None if it leaves much else."""
    a, b = evidence.finite_values
    error, near, far = b - a, _SMALLEST_SHARE, 1.0
    for halving in range(_HALVINGS):
        share = (near * far) ** 0.5  # The distance may be of any order of magnitude.
        rest = _error_left(evidence, setting, setting.own + share * (end - setting.own))
        if halving == _HALVINGS // 2 and norm(rest) > norm(error) / 2:
            return None
        near, far = (share, far) if dot(rest, error) > 0 else (near, share)
    return float(setting.own + far * (end - setting.own))


def _shortest(evidence: Evidence, setting: Setting, value: float) -> float:
    """The value with the fewest digits that fits about as well, since people choose round ones."""
    allowed = 1.5 * norm(_error_left(evidence, setting, value))
    allowed += Precision.FP32.unit * norm(evidence.finite_values[0])
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, 7)]
    candidates = dict.fromkeys([0.0, *rounded] if value < setting.own / 100 else rounded)
    fitting = (c for c in candidates if norm(_error_left(evidence, setting, c)) <= allowed)
    return next(fitting, value)
