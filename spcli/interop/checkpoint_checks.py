"""What a user is told of a checkpoint: why it does not fit, or where it may be misread."""

from collections import Counter
from dataclasses import replace

from spcli.engine.binding import Graph
from spcli.errors import SpcliError, listing, option, suggest, warn
from spcli.interop import conventions
from spcli.interop.checkpoint import Reading, differing_keys, kernel_of, match_keys
from spcli.io.weights.files import WeightsFile


def _setting(key: str, value: str) -> str:
    return option("overrides", [f"checkpoint.{key}={value}"])


def misfit_error(stored: WeightsFile, reading: Reading, fix: str) -> SpcliError:
    """`fix` replaces the general advice, where a config is known to fit."""
    if reading.missing:
        advice = f"{_setting('prefix', 'PREFIX')} says what stands before the layers' names."
        if unused := reading.unused_keys(stored):
            advice = suggest(reading.missing[0], unused, "file's unused keys") + f"\n{advice}"
        return SpcliError(
            f"{len(reading.missing)} of the config's {len(reading.keys)} weights are missing: "
            f"{listing(reading.missing, 4)}",
            fix or advice,
        )
    (key, needed, found), *others = reading.misshapen
    message = f"'{key}' has shape {list(found)}, but the config needs {list(needed)}."
    if others:
        message += f" {len(others)} more keys do not fit."
    if reading.convention is conventions.NATIVE:
        closest = "Native weights are [out, in, kx, ky, kz]."
    else:
        closest = f"The file comes closest to {reading.convention.library}."
    layouts = listing(conventions.CONVENTIONS)
    advice = f"{closest} {_setting('layout', 'NAME')} states another layout, from: {layouts}."
    return SpcliError(message, fix or advice)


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


def warn_of_second_reading(graph: Graph, stored: WeightsFile, guessed: Reading) -> None:
    """A rarer layout may have the same keys and shapes as the one that was guessed."""
    nodes = graph.nodes.values()
    if guessed.convention is conventions.SPCONV1 and any(
        node.parameters and node.geometry and kernel_of(node, guessed.axes).is_pointwise
        for node in nodes
    ):
        rival, subject = conventions.SPCONV2_PERMUTED, "1x1 weights"
        case = "If the model ran on spconv 2, as mmdetection3d and OpenPCDet run such files"
    elif guessed.convention is conventions.TORCHSPARSE and all(
        node.layer.op != "batch_norm" for node in nodes
    ):
        rival, subject = conventions.MINKOWSKI, "weights"
        case = "If the model ran on MinkowskiEngine"
    else:
        return
    other = match_keys(graph, stored, replace(guessed, convention=rival))
    if not other.faults and (keys := list(differing_keys(graph, stored, guessed, other))):
        warn(
            f"{stored.source}: shapes cannot tell which of two readings these {subject} have: "
            f"{listing((guessed.keys[key] for key in keys), 3)}. They are read as in "
            f"{guessed.convention.library}. {case}, pass {_setting('layout', rival.name)}. "
            f"{_setting('layout', guessed.convention.name)} confirms the present reading."
        )


def check_library_quirks(graph: Graph, source: str, reading: Reading) -> None:
    """Say where the checkpoint's library would not have run a layer as the config does."""
    for node in graph.nodes.values():
        layout = reading.layouts.get(f"{node.name}.weight")
        if layout is None or (geometry := node.geometry) is None:
            continue
        key, dilated = reading.keys[f"{node.name}.weight"], max(geometry.dilation) > 1
        if layout is conventions.TORCHSPARSE and dilated:
            warn(f"{source}: TorchSparse ignores the dilation of '{key}'. To match it, remove it")
        if layout is not conventions.SPCONV1:
            continue
        if node.layer.op == "subm_conv" and (dilated or geometry.taps % 2 == 0):
            raise SpcliError(
                f"'{key}' is a dilated or even submanifold kernel, for which spconv 1.x and "
                "mmcv compute no convolution that spcli can match",
                f"If it comes from another library, say so with {_setting('layout', 'NAME')}.",
            )
        if geometry.taps == 1 and max(geometry.stride) > 1:
            warn(f"{source}: spconv 1.x ignores the stride of '{key}'. To match it, remove it")


def summary_of_keys(keys: list[str], prefix: str) -> str:
    """Many keys are counted by the module at which they branch off from the prefix."""
    if len(keys) <= 6:
        return listing(keys)
    ours = prefix.split(".")
    groups: Counter[str] = Counter()
    for parts in (key.split(".") for key in keys):
        shared = next((i for i, part in enumerate(parts) if ours[i : i + 1] != [part]), len(parts))
        groups[".".join(parts[: shared + 1])] += 1
    return listing((f"{group} ({count:,})" for group, count in groups.items()), 12)
