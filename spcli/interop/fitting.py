"""Loading a checkpoint for a config, and finding the parameters under which it would fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from spcli.config.config import Config
from spcli.data.geometry import TensorSpec
from spcli.errors import SpcliError
from spcli.graph.binding import Graph, build_graph
from spcli.graph.weights import Weights, checked_weights
from spcli.interop import checkpoint
from spcli.interop.checkpoint import Reading
from spcli.io.weights.files import WeightsFile

_MOST_CHANGES = 3
_MOST_VALUES_TRIED = 8


def import_weights(config: Config, graph: Graph, stored: WeightsFile) -> tuple[Weights, Reading]:
    found = checkpoint.readings(graph, stored, config.checkpoint)
    if found[0].faults:
        fit = closest_fit(config, graph.specs["input"], stored)
        raise checkpoint.refusal(stored, found[0], "" if fit.reading.faults else f"It fits {fit}.")
    reading = checkpoint.settled(graph, stored, found)
    weights = checked_weights(graph, dict(checkpoint.converted(graph, stored, reading)))
    checkpoint.point_out_differences(graph, stored, reading, stored.source)
    return weights, reading


@dataclass(frozen=True)
class Fit:
    reading: Reading
    params: dict[str, object]
    channels: int | None = None  # Of the input, where the config has other ones.

    def __str__(self) -> str:
        changes = [f"--set params.{name}={str(v).lower()}" for name, v in self.params.items()]
        if self.channels is not None:
            changes.append(f"{self.channels} input features (--set voxelize.features=...)")
        return f"with {' '.join(changes)}" if changes else "as it is"


def closest_fit(config: Config, spec: TensorSpec, stored: WeightsFile) -> Fit:
    def tried(params: dict[str, object], channels: int | None) -> Fit:
        changed = config.with_params(params) if params else config
        given = TensorSpec(channels or spec.channels, spec.shape, spec.stride, spec.offset)
        graph = build_graph(changed, given)
        return Fit(checkpoint.readings(graph, stored, changed.checkpoint)[0], params, channels)

    best = tried({}, None)
    for _ in range(_MOST_CHANGES):
        start = best
        # With most keys missing it is another network, which no parameter will mend.
        if not start.reading.faults or 2 * len(start.reading.missing) > len(start.reading.keys):
            break
        for name, value in _changes(config, spec, start.reading):
            with suppress(SpcliError):
                if name is None:
                    fit = tried(start.params, int(value))
                else:
                    fit = tried(start.params | {name: value}, start.channels)
                best = fit if _distance(fit.reading) < _distance(best.reading) else best
        if best is start:
            break
    return best


def _distance(reading: Reading) -> tuple[int, int]:
    wrong = (
        a != b
        for _, needed, found in reading.misshapen
        for a, b in zip(needed, found, strict=False)
    )
    return reading.faults, sum(wrong)


def _changes(
    config: Config, spec: TensorSpec, reading: Reading
) -> Iterator[tuple[str | None, float]]:
    """Values that would turn a size that is needed into the one that was found."""
    sizes = {
        (a, b)
        for _, needed, found in reading.misshapen
        if len(needed) == len(found)
        for a, b in zip(needed, found, strict=True)
        if a != b
    }
    yield from ((None, found) for needed, found in sorted(sizes) if needed == spec.channels)
    for name, value in config.params.items():
        if isinstance(value, bool):
            yield name, not value
        elif isinstance(value, int | float):
            # A width is rounded down to whole channels, so the exact ratio may be a little low.
            scaled = [found for needed, found in sorted(sizes) if needed == value] + [
                round(value * (found + more) / needed, 3 - 1 * bool(more))
                for needed, found in sorted(sizes, reverse=True)
                for more in (0, 0.5)
            ]
            for guess in list(dict.fromkeys(scaled))[:_MOST_VALUES_TRIED]:
                yield name, int(guess) if guess == int(guess) else guess
