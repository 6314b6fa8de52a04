"""Loading a checkpoint for a config, and finding the parameters or presets that it would fit."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from spcli.config.config import Config
from spcli.config.extends import presets
from spcli.data.geometry import TensorSpec
from spcli.engine.binding import Graph, build_graph, stated_input
from spcli.engine.ranges import is_range, read_ranges
from spcli.engine.weights import Weights, checked_weights
from spcli.errors import SpcliError, option, warn
from spcli.interop import checkpoint_checks as checks
from spcli.interop.checkpoint import Reading, best_readings, native_weights
from spcli.interop.configs import load_config
from spcli.io.weights.files import WeightsFile
from spcli.ops.untraced import untraced_steps

_MOST_CHANGES = 3
_MOST_VALUES_TRIED = 8


def import_weights(config: Config, graph: Graph, stored: WeightsFile) -> tuple[Weights, Reading]:
    """The graph's weights in the native layout, and how they were found in the file."""
    readings = best_readings(graph, stored, config.checkpoint)
    if readings[0].faults:
        error = checks.mismatch_error(config, graph, stored, readings[0])
        raise SpcliError(error.message, _known_fix(config, graph, stored, error.hint))
    reading = checks.choose_reading(graph, stored, readings)
    checks.refuse_library_quirks(config, graph, reading)
    checks.refuse_unused_biases(config, graph, stored, reading)
    if config.checkpoint.layout is None:
        checks.refuse_second_reading(graph, stored, reading)
    weights = checked_weights(graph, dict(native_weights(graph, stored, reading)))
    if not stored.is_torch:
        weights |= read_ranges(graph, stored)
    _warn_of_unused_keys(config, stored, reading, weights)
    return weights, reading


def _known_fix(config: Config, graph: Graph, stored: WeightsFile, advice: str) -> str:
    """Parameters or a preset that the file fits, and else the general `advice`."""
    if not (fit := closest_fit(config, graph.specs["input"], stored)).reading.faults:
        return f"It fits {fit}."
    if config.source in presets():
        for name, fit in fitting_presets(stored, presets()).items():
            if name == config.source:  # An override has changed it.
                return f"{advice}\nIt fits the preset {name} without your changes, {fit}."
            return f"It fits the preset {name}, {fit}."
    return advice


def _warn_of_unused_keys(
    config: Config, stored: WeightsFile, reading: Reading, used: Weights
) -> None:
    # The drafts of spcli 0.1.0 stored a weight for each step that was not traced.
    known = {f"{name}.weight" for name in untraced_steps(config.layers)}
    known.update(filter(is_range, used))
    if not (unused := [key for key in reading.unused_keys(stored) if key not in known]):
        return
    message = f"the config does not use {len(unused):,} keys: "
    message += checks.summary_of_keys(unused, reading.prefix)
    # A preset that extends a backbone is named after it, as second_detector is after second.
    larger = [name for name in presets() if name.startswith(f"{config.source}_")]
    for name, fit in fitting_presets(stored, larger).items():
        gained = len(unused) - len(fit.reading.unused_keys(stored))
        if gained > 0:
            share = "them all" if gained == len(unused) else f"{gained:,} of them"
            needs = f", {fit}" if fit.params or fit.channels else ""
            message += f". The preset {name} uses {share}{needs}"
    warn(f"{stored.source}: {message}")


@dataclass(frozen=True)
class Fit:
    """A reading, and the changes to the config that it needs."""

    reading: Reading
    params: dict[str, object]
    channels: int | None = None  # Of the input, where the config has other ones.

    def __str__(self) -> str:
        changes = []
        if self.params:
            values = [f"params.{name}={str(value).lower()}" for name, value in self.params.items()]
            changes.append(option("overrides", values))
        if self.channels is not None:
            features = option("overrides", ["voxelize.features=..."])
            changes.append(f"{self.channels} input features ({features})")
        return f"with {' '.join(changes)}" if changes else "as it is"


def fitting_presets(stored: WeightsFile, names: Iterable[str]) -> dict[str, Fit]:
    """The named presets that the file fits, starting with the one that uses most of its keys."""
    fits = {}
    for name in names:
        config = load_config(name)
        spec = stated_input(config)
        if spec is not None and not (fit := closest_fit(config, spec, stored)).reading.faults:
            fits[name] = fit
    return dict(sorted(fits.items(), key=lambda item: -len(item[1].reading.keys)))


def closest_fit(config: Config, spec: TensorSpec, stored: WeightsFile) -> Fit:
    """Change one parameter at a time, for as long as that brings the shapes closer."""

    def tried(params: dict[str, object], channels: int | None) -> Fit:
        changed = config.with_params(params) if params else config
        graph = build_graph(changed, replace(spec, channels=channels or spec.channels))
        return Fit(best_readings(graph, stored, changed.checkpoint)[0], params, channels)

    best = tried({}, None)
    for _ in range(_MOST_CHANGES):
        start = best
        # With most keys missing it is another network, which no parameter will fix.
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
    """Parameter values that might cure a wrong size. None names the input's channels."""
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
                round(value * (found + more) / needed, digits)
                for needed, found in sorted(sizes, reverse=True)
                for more, digits in ((0, 3), (0.5, 2))
            ]
            for guess in list(dict.fromkeys(scaled))[:_MOST_VALUES_TRIED]:
                yield name, int(guess) if guess == int(guess) else guess
