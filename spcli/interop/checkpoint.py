"""Matching another library's checkpoint to a graph: which keys it uses, and in which layout."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from spcli.config import schema
from spcli.data.tensor import AXIS_NAMES, GRID_AXES, Array, Shape
from spcli.engine.binding import Graph
from spcli.interop import conventions
from spcli.interop.conventions import Convention, Kernel
from spcli.io.weights.files import WeightsFile
from spcli.ops.layer import Node

# Where training frameworks keep the model that they would load again.
_WRAPPERS = ("model_state", "state_dict", "model", "model_state_dict", "net")
_BOOKKEEPING = ("num_batches_tracked", "max_num_voxels_during_training", "global_step")
# MinkowskiEngine wraps torch's modules under these names. Its users also apply them unwrapped.
_MINKOWSKI_CHILDREN = {"batch_norm": ".bn", "linear": ".linear", "layer_norm": ".ln"}


@dataclass(frozen=True)
class Reading:
    """One interpretation of a checkpoint's keys and layout, and the keys that do not fit it."""

    convention: Convention
    axes: str
    prefix: str
    naming: schema.Naming = field(default_factory=schema.Naming)
    keys: dict[str, str] = field(default_factory=dict)  # From the graph's keys to the file's.
    layouts: dict[str, Convention] = field(default_factory=dict)  # Of each convolution's weight.
    missing: list[str] = field(default_factory=list)
    misshapen: list[tuple[str, Shape, Shape]] = field(default_factory=list)  # Needed, then found.

    @property
    def faults(self) -> int:
        return 2 * len(self.missing) + len(self.misshapen)

    def facts(self) -> dict[str, str]:
        return {"layout": self.convention.name, "axes": self.axes, "prefix": self.prefix}

    def unused_keys(self, stored: WeightsFile) -> list[str]:
        used = set(self.keys.values())
        return [key for key in stored.arrays if key not in used and not key.endswith(_BOOKKEEPING)]


@dataclass(frozen=True)
class _Form:
    """One way in which a parameter may be stored."""

    key: str
    shapes: list[Shape]
    layout: Convention | None = None


def best_readings(graph: Graph, stored: WeightsFile, settings: schema.Checkpoint) -> list[Reading]:
    """The readings with the fewest missing or misshapen keys."""
    stated = conventions.CONVENTIONS.get(settings.layout or "")
    if stored.is_ours or (stated is None and not stored.is_torch):
        candidates = [conventions.NATIVE]
    else:
        candidates = [stated] if stated else list(conventions.GUESSED)
    found = [
        _match_either_way(graph, stored, Reading(convention, settings.axes, prefix, naming))
        for naming in (schema.Naming(), *filter(None, settings.names.values()))
        for prefix in _prefixes(graph, stored, naming, settings.prefix)
        for convention in candidates
    ]
    fewest = min(reading.faults for reading in found)
    return [reading for reading in found if reading.faults == fewest]


def _match_either_way(graph: Graph, stored: WeightsFile, reading: Reading) -> Reading:
    """A kernel that is not a cube can show that the axes are in reverse."""
    if reading.convention is conventions.NATIVE:
        return match_keys(graph, stored, replace(reading, axes=AXIS_NAMES))
    as_stated = match_keys(graph, stored, reading)
    if not as_stated.misshapen:
        return as_stated
    in_reverse = match_keys(graph, stored, replace(reading, axes=reading.axes[::-1]))
    return as_stated if in_reverse.faults else in_reverse


def match_keys(graph: Graph, stored: WeightsFile, reading: Reading) -> Reading:
    """The reading with its keys and its faults filled in."""
    reading = replace(reading, keys={}, layouts={}, missing=[], misshapen=[])
    for node in graph.nodes.values():
        for parameter in node.parameters:
            if not (forms := _forms(node, parameter, reading)):
                continue
            present = [form for form in forms if form.key in stored.arrays]
            fitting = [form for form in present if stored.arrays[form.key].shape in form.shapes]
            form, ours = (fitting or present or forms)[0], f"{node.name}.{parameter}"
            reading.keys[ours] = form.key
            if form.layout is not None:
                reading.layouts[ours] = form.layout
            if not present:
                reading.missing.append(form.key)
            elif not fitting:
                reading.misshapen.append((form.key, form.shapes[0], stored.arrays[form.key].shape))
    return reading


def _forms(node: Node, key: str, reading: Reading) -> list[_Form]:
    """The forms that a parameter may have in the file, the likeliest first."""
    is_dense = node.output.dense and reading.convention is not conventions.NATIVE
    module, shape = reading.prefix + _their_name(node.name, reading.naming), node.parameters[key]
    is_minkowski = reading.convention is conventions.MINKOWSKI
    plain = _Form(f"{module}.{key}", [shape])
    if node.geometry is None:
        forms = [plain]
        if is_minkowski and (child := _MINKOWSKI_CHILDREN.get(node.layer.op)):
            forms.insert(0, _Form(f"{module}{child}.{key}", [shape]))
        if is_dense and len(shape) == 2:  # A linear layer may be a dense 1x1 convolution there.
            forms.append(_Form(plain.key, [(*shape, *(1,) * node.output.axes)]))
        return forms
    if key == "weight":
        layouts, kernel = [reading.convention], kernel_of(node, reading.axes)
        if is_dense and node.geometry.transposed:
            layouts.insert(0, conventions.TORCH_CONV_TRANSPOSE)
        elif is_dense:
            layouts.insert(0, conventions.TORCH_CONV)
        return [_Form(f"{module}.{each.key}", each.shapes(kernel), each) for each in layouts]
    bias = _Form(plain.key, [(1, *shape)]) if is_minkowski else plain
    if is_dense:
        return [plain, bias]
    return [bias] if reading.naming.biases else []


def _their_name(name: str, naming: schema.Naming) -> str:
    for ours, ending in naming.endings.items():
        if name.endswith(f".{ours}"):
            name = name.removesuffix(ours) + ending
            break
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
    modules = {key.rpartition(".")[0] for key in stored.arrays}
    modules |= {m.removesuffix(child) for m in modules for child in _MINKOWSKI_CHILDREN.values()}
    votes: Counter[str] = Counter()
    for module in modules:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
        votes.update(module[:start] for start in starts if module[start:] in names)
    best = sorted(prefix for prefix, count in votes.items() if count == max(votes.values()))
    if "" in best or not best:
        return [""]
    return [prefix for prefix in best if prefix.partition(".")[0] in _WRAPPERS] or best


def kernel_of(node: Node, axes: str) -> Kernel:
    """A convolution's kernel, with its sizes in the model's order of axes."""
    assert node.geometry is not None
    out, into, *size = node.parameters["weight"]
    theirs = tuple(size[axis] for axis in _axis_order(axes, len(size)))
    return Kernel(out, into, theirs, max(node.geometry.stride) > 1, node.groups)


def _axis_order(axes: str, count: int) -> list[int]:
    """The index of each of the model's axes among ours. Axes that it does not name come last."""
    return [GRID_AXES.index(a) for a in dict.fromkeys(axes + GRID_AXES) if a in GRID_AXES[:count]]


def native_weights(
    graph: Graph, stored: WeightsFile, reading: Reading
) -> Iterator[tuple[str, Array]]:
    for node in graph.nodes.values():
        for key, shape in node.parameters.items():
            if (name := f"{node.name}.{key}") not in reading.keys:
                yield name, np.zeros(shape, np.float32)
                continue
            array = stored.read(reading.keys[name])
            if (layout := reading.layouts.get(name)) is not None:
                array = layout.to_native(array, kernel_of(node, reading.axes))
                to_xyz = np.argsort(_axis_order(reading.axes, len(shape) - 2))
                array = array.transpose(0, 1, *(2 + to_xyz))
            yield name, array.reshape(shape)


def differing_keys(graph: Graph, stored: WeightsFile, a: Reading, b: Reading) -> Iterator[str]:
    """The parameters to which two readings give other values."""
    pairs = zip(native_weights(graph, stored, a), native_weights(graph, stored, b), strict=True)
    return (key for (key, first), (_, second) in pairs if first.tobytes() != second.tobytes())
