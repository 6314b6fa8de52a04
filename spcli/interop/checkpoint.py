"""A checkpoint of another library as a graph's native weights: which keys, in which layout."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from spcli.config import schema
from spcli.data.geometry import Geometry
from spcli.data.tensor import AXIS_NAMES, Array, Shape
from spcli.errors import SpcliError, listing, suggest, warn
from spcli.graph.binding import Graph
from spcli.interop import conventions
from spcli.interop.conventions import Convention, Kernel
from spcli.io.weights.files import WeightsFile
from spcli.ops import convolutions, norms
from spcli.ops.layer import Node

# Where training frameworks keep the model that they would load again.
_WRAPPERS = ("model_state", "state_dict", "model", "model_state_dict", "net")
_BOOKKEEPING = ("num_batches_tracked", "max_num_voxels_during_training", "global_step")


@dataclass(frozen=True)
class Reading:
    """One way to take a file, and what is wrong with it."""

    convention: Convention
    axes: str
    prefix: str
    naming: schema.Naming = field(default_factory=schema.Naming)
    keys: dict[str, str] = field(default_factory=dict)  # From ours to theirs.
    missing: list[str] = field(default_factory=list)
    misshapen: list[tuple[str, Shape, Shape]] = field(default_factory=list)  # Needed, then found.

    @property
    def faults(self) -> int:
        return 2 * len(self.missing) + len(self.misshapen)

    def facts(self) -> dict[str, str]:
        return {"layout": self.convention.name, "axes": self.axes, "prefix": self.prefix}


def readings(graph: Graph, stored: WeightsFile, settings: schema.Checkpoint) -> list[Reading]:
    """The best ways to take the file, which all have equally few faults."""
    stated = conventions.CONVENTIONS.get(settings.layout or "")
    if stored.is_ours or (stated is None and not stored.is_torch):
        candidates: Iterable[Convention] = [conventions.NATIVE]
    else:
        candidates = [stated] if stated else conventions.GUESSED
    found = []
    for naming in (schema.Naming(), *settings.names.values()):
        for prefix in _prefixes(graph, stored, naming, settings.prefix):
            for convention in candidates:
                axes = AXIS_NAMES if convention is conventions.NATIVE else settings.axes
                # A kernel that is not a cube can show that the axes are the other way round.
                tried = [Reading(convention, a, prefix, naming) for a in (axes, axes[::-1])]
                tried = tried[: 1 if convention is conventions.NATIVE else 2]
                matched = [_match(graph, stored, reading) for reading in tried]
                found.append(
                    matched[-1] if matched[0].faults and not matched[-1].faults else matched[0]
                )
    fewest = min(reading.faults for reading in found)
    return [reading for reading in found if reading.faults == fewest]


def _their_name(name: str, naming: schema.Naming) -> str:
    parts = name.split(".")
    for taken in range(len(parts), 0, -1):
        if (theirs := naming.rename.get(".".join(parts[:taken]))) is not None:
            return ".".join([theirs, *parts[taken:]])
    return name


def _prefixes(
    graph: Graph, stored: WeightsFile, naming: schema.Naming, stated: str | None
) -> list[str]:
    """What stands before the layers' names: a wrapper, `module.`, the model's own attribute."""
    if stated is not None:
        return [stated and stated.removesuffix(".") + "."]
    names = {_their_name(name, naming) for name, node in graph.nodes.items() if node.parameters}
    votes: Counter[str] = Counter()
    for module in {re.sub(r"(\.bn|\.linear)?\.[^.]*$", "", key) for key in stored.arrays} | {
        key.rpartition(".")[0] for key in stored.arrays
    }:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
        votes.update(module[:start] for start in starts if module[start:] in names)
    best = sorted(prefix for prefix, count in votes.items() if count == max(votes.values()))
    if "" in best or not best:
        return [""]
    return [prefix for prefix in best if prefix.partition(".")[0] in _WRAPPERS] or best


def _kernel(node: Node, axes: str) -> Kernel | None:
    if node.geometry is None:
        return None
    order, geometry = _axis_order(axes, len(node.geometry.kernel)), node.geometry
    per_axis = (geometry.kernel, geometry.stride, geometry.padding, geometry.dilation)
    kernel, stride, padding, dilation = (tuple(each[axis] for axis in order) for each in per_axis)
    out, into, *_ = node.parameters["weight"]
    return Kernel(out, into, Geometry(kernel, stride, padding, dilation))


def _axis_order(axes: str, count: int) -> list[int]:
    return [AXIS_NAMES.index(axis) for axis in axes if axis in AXIS_NAMES[:count]]


def _wanted(graph: Graph, reading: Reading) -> Iterator[tuple[str, str, list[Shape]]]:
    """Each parameter's key, its key in the file, and the shapes that it may have there."""
    convention = reading.convention
    for node in graph.nodes.values():
        module = reading.prefix + _their_name(node.name, reading.naming)
        kernel = _kernel(node, reading.axes) if node.parameters else None
        if kernel is None:
            is_norm = isinstance(node.layer, norms.BatchNorm)
            module += convention.norm_inside if is_norm else convention.linear_inside
        for key, shape in node.parameters.items():
            if kernel is None:
                yield f"{node.name}.{key}", f"{module}.{key}", [shape]
            elif key == "weight":
                yield f"{node.name}.{key}", f"{module}.{convention.key}", convention.shapes(kernel)
            elif reading.naming.biases:
                row = convention is conventions.MINKOWSKI
                yield f"{node.name}.{key}", f"{module}.{key}", [(1, *shape) if row else shape]


def _match(graph: Graph, stored: WeightsFile, reading: Reading) -> Reading:
    reading = replace(reading, keys={}, missing=[], misshapen=[])
    for ours, theirs, shapes in _wanted(graph, reading):
        reading.keys[ours] = theirs
        if theirs not in stored.arrays:
            reading.missing.append(theirs)
        elif (shape := stored.arrays[theirs].shape) not in shapes:
            reading.misshapen.append((theirs, shapes[0], shape))
    return reading


def converted(graph: Graph, stored: WeightsFile, reading: Reading) -> Iterator[tuple[str, Array]]:
    for node in graph.nodes.values():
        kernel = _kernel(node, reading.axes) if node.parameters else None
        for key, shape in node.parameters.items():
            if (name := f"{node.name}.{key}") not in reading.keys:
                yield name, np.zeros(shape, np.float32)
                continue
            array = stored.arrays[reading.keys[name]].read()
            if kernel is not None and key == "weight":
                array = reading.convention.to_native(array, kernel)
                array = array.transpose(
                    0, 1, *(2 + np.argsort(_axis_order(reading.axes, len(shape) - 2)))
                )
            yield name, array.reshape(shape)


def settled(graph: Graph, stored: WeightsFile, sound: list[Reading]) -> Reading:
    """The one reading, unless others fit as well and would give other weights."""
    first = sound[0]
    for other in sound[1:]:
        pairs = zip(converted(graph, stored, first), converted(graph, stored, other), strict=True)
        key = next((key for (key, a), (_, b) in pairs if a.tobytes() != b.tobytes()), None)
        if key is None:
            continue
        if other.prefix != first.prefix:
            prefixes = dict.fromkeys(reading.prefix for reading in sound)
            raise SpcliError(
                f"the network is there twice, as '{first.keys[key]}' and '{other.keys[key]}'",
                f"Choose with --set checkpoint.prefix=PREFIX, from: {listing(prefixes, 6)}",
            )
        layouts = dict.fromkeys(f"{r.convention.name} ({r.convention.library})" for r in sound)
        raise SpcliError(
            f"the shapes cannot settle the layout of '{first.keys[key]}'",
            f"Choose with --set checkpoint.layout=NAME, from: {listing(layouts)}.",
        )
    return first


def refusal(stored: WeightsFile, reading: Reading, hint: str) -> SpcliError:
    if reading.missing:
        unused = [key for key in stored.arrays if key not in set(reading.keys.values())]
        return SpcliError(
            f"{len(reading.missing)} of the config's {len(reading.keys)} weights are missing: "
            f"{listing(reading.missing, 4)}",
            hint
            or (suggest(reading.missing[0], unused, "file's unused keys") + "\n" if unused else "")
            + "--set checkpoint.prefix=PREFIX says what stands before the layers' names.",
        )
    key, needed, found = reading.misshapen[0]
    others = f" {len(reading.misshapen) - 1} more keys do not fit." * (len(reading.misshapen) > 1)
    if reading.convention is conventions.NATIVE:
        otherwise = "Native weights are [out, in, kx, ky, kz]."
    else:
        otherwise = f"The file comes closest to {reading.convention.library}."
    layouts = listing(conventions.CONVENTIONS)
    return SpcliError(
        f"'{key}' has shape {list(found)}, but the config needs {list(needed)}.{others}",
        hint or f"{otherwise} --set checkpoint.layout=NAME states another, from: {layouts}.",
    )


def point_out_differences(graph: Graph, stored: WeightsFile, reading: Reading, source: str) -> None:
    """Say what goes unused, and where the library would not have run a layer as the config does."""
    used = set(reading.keys.values())
    unused = [key for key in stored.arrays if key not in used and not key.endswith(_BOOKKEEPING)]
    if unused:
        warn(
            f"{source}: the config does not use {len(unused):,} keys: "
            + _summary(unused, reading.prefix)
        )
    for node in graph.nodes.values():
        if not node.parameters or (geometry := node.geometry) is None:
            continue
        dilated, key = max(geometry.dilation) > 1, reading.keys.get(f"{node.name}.weight")
        if reading.convention is conventions.SPCONV1:
            if isinstance(node.layer, convolutions.SubmConv) and (
                dilated or geometry.taps % 2 == 0
            ):
                raise SpcliError(
                    f"'{key}' is a dilated or even submanifold kernel, for which spconv 1.x and "
                    "mmcv compute no convolution that spcli can match",
                    "If it comes from another library, say so with --set checkpoint.layout=NAME.",
                )
            if geometry.taps == 1 and max(geometry.stride) > 1:
                warn(f"{source}: spconv 1.x ignores the stride of '{key}'. To match it, remove it")
        if reading.convention is conventions.TORCHSPARSE and dilated:
            warn(f"{source}: TorchSparse ignores the dilation of '{key}'. To match it, remove it")


def _summary(keys: list[str], prefix: str) -> str:
    if len(keys) <= 6:
        return listing(keys)
    ours = prefix.split(".")
    groups: Counter[str] = Counter()
    for parts in (key.split(".") for key in keys):
        shared = next((i for i, part in enumerate(parts) if ours[i : i + 1] != [part]), len(parts))
        groups[".".join(parts[: shared + 1])] += 1
    return listing((f"{group} ({count:,})" for group, count in groups.items()), 12)


def likely_conventions(shapes: Mapping[str, Shape]) -> list[Convention]:
    """From names and shapes alone, with no config."""
    if any(key.endswith(".kernel") for key in shapes):
        inside = any(
            ".bn." in key and key.replace(".bn.", ".conv.") not in shapes for key in shapes
        )
        return [conventions.MINKOWSKI if inside else conventions.TORCHSPARSE]
    kernels = [s for key, s in shapes.items() if key.endswith(".weight") and len(s) == 5]
    votes: Counter[str] = Counter()
    for shape in kernels:
        volumes = {"oki": shape[1:4], "kio": shape[:3], "oik": shape[2:]}
        votes[min(volumes, key=lambda order: np.prod(volumes[order], dtype=float))] += 1
    orders = {order for order, count in votes.items() if count * 2 >= len(kernels)}
    orders |= {"koi"} if "kio" in orders else set()
    return [c for c in conventions.GUESSED if len(c.orders) == 1 and c.orders[0] in orders]
