"""Loading a checkpoint for a config, or explaining why it does not fit and what it would fit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from spcli.config.config import Config
from spcli.config.extends import presets
from spcli.data.geometry import TensorSpec
from spcli.engine.binding import Graph, build_graph, stated_input
from spcli.engine.ranges import is_range, read_ranges
from spcli.engine.weights import Weights, checked_weights
from spcli.errors import SpcliError, listing, option, suggest, warn
from spcli.interop import conventions
from spcli.interop.checkpoint import (
    Reading,
    best_readings,
    differing_keys,
    kernel_of,
    match_keys,
    native_weights,
)
from spcli.interop.configs import load_config
from spcli.io.weights.files import WeightsFile
from spcli.ops.untraced import untraced_steps


def _setting(key: str, value: str) -> str:
    return option("overrides", [f"checkpoint.{key}={value}"])


def mismatch_error(
    config: Config, graph: Graph, stored: WeightsFile, reading: Reading
) -> SpcliError:
    """Why the closest reading does not fit, and the setting that is most likely at fault."""
    if reading.missing:
        advice = f"{_setting('prefix', 'PREFIX')} says what stands before the layers' names."
        if unused := reading.unused_keys(stored):
            advice = suggest(reading.missing[0], unused, "file's unused keys") + f"\n{advice}"
        return SpcliError(
            f"{len(reading.missing)} of the config's {len(reading.keys)} weights are missing: "
            f"{listing(reading.missing, 4)}",
            advice,
        )
    (key, needed, found), *others = reading.misshapen
    message = f"'{key}' has shape {list(found)}, but the config needs {list(needed)}."
    if others:
        message += f" {len(others)} more keys do not fit."
    if _layout_is_evident(reading):
        name = next(ours for ours, theirs in reading.keys.items() if theirs == key)
        layer = name.rpartition(".")[0]
        channels_in = graph.specs[graph.nodes[layer].sources[0]].channels
        input_differs = found.count(channels_in) < needed.count(channels_in)
        return SpcliError(message, _setting_at_fault(config, graph, layer, input_differs))
    if reading.convention is conventions.NATIVE:
        closest = "Native weights are [out, in, kx, ky, kz]."
    else:
        closest = f"The file comes closest to {reading.convention.library}."
    layouts = listing(conventions.CONVENTIONS)
    advice = f"{closest} {_setting('layout', 'NAME')} states another layout, from: {layouts}."
    return SpcliError(message, advice)


def _layout_is_evident(reading: Reading) -> bool:
    """Whether most kernels fit, and the rest are no mere permutation of the needed shape."""
    misshapen = {key for key, _, _ in reading.misshapen}
    fitting = sum(reading.keys[name] not in misshapen for name in reading.layouts)
    is_permuted = any(sorted(needed) == sorted(found) for _, needed, found in reading.misshapen)
    return 2 * fitting > len(reading.layouts) and not is_permuted


def _setting_at_fault(config: Config, graph: Graph, name: str, input_differs: bool) -> str:
    """For the first layer whose weights have another shape."""
    heads = {config.results[tensor] for tensor in config.boxes.tensors} if config.boxes else ()
    if name in heads and not input_differs:
        return (
            "This layer feeds the boxes, so the checkpoint was trained with another count of "
            "classes or anchors. List the same ones as in training: `boxes`, or CLASS_NAMES."
        )
    source = graph.nodes.get(graph.nodes[name].sources[0])
    while input_differs and source is not None and not source.parameters:
        if getattr(source.layer, "reduce", None) == "stack":
            return (
                f"'{source.name}' stacks the heights into {source.output.channels} channels, so "
                "the grid's height along z must be as in training. Check voxelize.range, size and "
                "shape, or POINT_CLOUD_RANGE and VOXEL_SIZE."
            )
        source = graph.nodes.get(source.sources[0])
    features = ", and the input's features" if input_differs and source is None else ""
    return (
        f"Most kernels fit. Check the channels and the kernel size of the "
        f"layer '{name}' ({config.places[name]}){features}."
    )


def choose_reading(graph: Graph, stored: WeightsFile, fitting: list[Reading]) -> Reading:
    """The one reading, unless others fit as well and would give other weights."""
    fits_torchsparse = any(reading.convention is conventions.TORCHSPARSE for reading in fitting)
    if fits_torchsparse and any(n.parameters and not n.geometry for n in graph.nodes.values()):
        # The norms and linear layers are torch's own, which is rare in MinkowskiEngine.
        fitting = [each for each in fitting if each.convention is not conventions.MINKOWSKI]
    first, *others = fitting
    for other in others:
        if (key := next(differing_keys(graph, stored, first, other), None)) is None:
            continue
        if other.prefix != first.prefix:
            prefixes = dict.fromkeys(reading.prefix for reading in fitting)
            raise SpcliError(
                f"the network is there twice, as '{first.keys[key]}' and '{other.keys[key]}'",
                f"Choose with {_setting('prefix', 'PREFIX')}, from: {listing(prefixes, 6)}",
            )
        layouts = dict.fromkeys(f"{r.convention.name} ({r.convention.library})" for r in fitting)
        raise SpcliError(
            f"the shapes cannot settle the layout of '{first.keys[key]}'",
            f"Choose with {_setting('layout', 'NAME')}, from: {listing(layouts)}.",
        )
    return first


def refuse_second_reading(graph: Graph, stored: WeightsFile, guessed: Reading) -> None:
    """A rarer layout may have the same keys and shapes as the one that was guessed."""
    nodes = graph.nodes.values()
    if guessed.convention is conventions.SPCONV1 and any(
        node.parameters and node.geometry and kernel_of(node, guessed.axes).is_pointwise
        for node in nodes
    ):
        rival, subject = conventions.SPCONV2_PERMUTED, "1x1 weights"
        case = "on spconv 2, as mmdetection3d and OpenPCDet run such files"
    elif guessed.convention is conventions.TORCHSPARSE and all(
        node.layer.op != "batch_norm" for node in nodes
    ):
        rival, subject, case = conventions.MINKOWSKI, "weights", "on MinkowskiEngine"
    else:
        return
    other = match_keys(graph, stored, replace(guessed, convention=rival))
    if not other.faults and (keys := list(differing_keys(graph, stored, guessed, other))):
        raise SpcliError(
            f"shapes cannot tell which of two readings these {subject} have: "
            f"{listing((guessed.keys[key] for key in keys), 3)}",
            f"If the model ran on {guessed.convention.library}, pass "
            f"{_setting('layout', guessed.convention.name)}. If it ran {case}, pass "
            f"{_setting('layout', rival.name)}.",
        )


def refuse_library_quirks(config: Config, graph: Graph, reading: Reading) -> None:
    """Refuse a layer that the checkpoint's library would not have run as the config describes."""
    for node in graph.nodes.values():
        layout = reading.layouts.get(f"{node.name}.weight")
        if layout is None or (geometry := node.geometry) is None:
            continue
        key, is_spconv1 = reading.keys[f"{node.name}.weight"], layout is conventions.SPCONV1
        dilated = geometry.reach != tuple(size - 1 for size in geometry.kernel)
        if is_spconv1 and node.layer.op == "subm_conv" and (dilated or geometry.volume % 2 == 0):
            raise SpcliError(
                f"'{key}' is a dilated or even submanifold kernel, for which spconv 1.x and "
                "mmcv compute no convolution that spcli can match",
                f"If it comes from another library, say so with {_setting('layout', 'NAME')}.",
            )
        if layout is conventions.TORCHSPARSE and dilated:
            library, ignored = "TorchSparse", "dilation"
        elif is_spconv1 and geometry.volume == 1 and max(geometry.stride) > 1:
            library, ignored = "spconv 1.x", "stride"
        else:
            continue
        if not config.checkpoint.keep_geometry:
            raise SpcliError(
                f"{library} ignores the {ignored} of '{key}', so the weights were trained "
                "without it",
                f"To match {library}, remove it from the layer '{node.name}' "
                f"({config.places[node.name]}). To apply it all the same, pass "
                f"{_setting('keep_geometry', 'true')}.",
            )


def refuse_unused_biases(
    config: Config, graph: Graph, stored: WeightsFile, reading: Reading
) -> None:
    """A layer that lacks the bias it was trained with gives wrong values."""
    used = set(reading.keys.values())
    for name, node in graph.nodes.items():
        if "weight" not in node.parameters or "bias" in node.parameters:
            continue
        if f"layers.{name}.bias=false" in config.overrides:  # Left out on purpose, as by `diff`.
            continue
        key = reading.keys[f"{name}.weight"].rpartition(".")[0] + ".bias"
        if key in stored.arrays and key not in used and stored.read(key).any():
            raise SpcliError(
                f"the file has '{key}', but the config's layer '{name}' has no bias",
                f"Add bias: true to it ({config.places[name]}).",
            )


def summary_of_keys(keys: list[str], prefix: str) -> str:
    """A few keys by name, or many as counts for each module where they leave the prefix."""
    if len(keys) <= 6:
        return listing(keys)
    ours = prefix.split(".")
    groups: Counter[str] = Counter()
    for parts in (key.split(".") for key in keys):
        shared = next((i for i, part in enumerate(parts) if ours[i : i + 1] != [part]), len(parts))
        groups[".".join(parts[: shared + 1])] += 1
    return listing((f"{group} ({count:,})" for group, count in groups.items()), 12)


_MOST_CHANGES = 3
_MOST_VALUES_TRIED = 8


def import_weights(config: Config, graph: Graph, stored: WeightsFile) -> tuple[Weights, Reading]:
    """The graph's weights in the native layout, and how they were found in the file."""
    readings = best_readings(graph, stored, config.checkpoint)
    if readings[0].faults:
        error = mismatch_error(config, graph, stored, readings[0])
        raise SpcliError(error.message, _known_fix(config, graph, stored, error.hint))
    reading = choose_reading(graph, stored, readings)
    refuse_library_quirks(config, graph, reading)
    refuse_unused_biases(config, graph, stored, reading)
    if config.checkpoint.layout is None:
        refuse_second_reading(graph, stored, reading)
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
    message += summary_of_keys(unused, reading.prefix)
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
        config = load_config(name, stored=stored)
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
