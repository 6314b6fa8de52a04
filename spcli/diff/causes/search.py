"""How faults are looked for inside a segment: in which layers, and with which value."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from spcli.data.tensor import Array
from spcli.diff.causes.evidence import Evidence
from spcli.diff.difference import finite_part, norm
from spcli.diff.replay import Replay
from spcli.ops.layer import Node

_HALVINGS = 24
_SMALLEST_SHARE = 1e-9  # Of the way from a setting's own value to the end of its range.


def layer_groups(nodes: Sequence[Node], most_singly: int = 4) -> Iterator[list[Node]]:
    """All the layers at once, and then, if they are few, each by itself."""
    if nodes:
        yield list(nodes)
    if 1 < len(nodes) <= most_singly:
        yield from ([node] for node in nodes)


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
    return float(np.vdot(b - a, change)) / (norm(b - a) * norm(change) or 1.0)


def fitted_setting(
    evidence: Evidence,
    changed: Callable[[float], Replay],
    own: float,
    probe: float,
    limits: tuple[float, float],
) -> float | None:
    """The value of one setting under which the layers give the other side's result.

    One run at `probe` shows whether the setting moves the values along the error, and in which
    direction. Bisection then finds the distance from `own`, on a logarithmic scale.
    """
    cosine = likeness(evidence, change_under(evidence, changed(probe)))
    if abs(cosine) < 0.2:
        return None
    end = limits[1] if (cosine > 0) == (probe > own) else limits[0]
    a, b = evidence.finite_values
    error, near, far = b - a, _SMALLEST_SHARE, 1.0
    for halving in range(_HALVINGS):
        share = (near * far) ** 0.5
        rest = error - change_under(evidence, changed(own + share * (end - own)))
        if halving == _HALVINGS // 2 and norm(rest) > norm(error) / 2:
            return None
        near, far = (share, far) if np.vdot(rest, error) > 0 else (near, share)
    return float(own + far * (end - own))


def short_forms(value: float) -> list[float]:
    """The value to ever more digits, since people choose round settings."""
    return list(dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4, 5, 7)))
