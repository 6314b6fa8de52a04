"""Points with colours, and what the colours mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located, suggest
from spcli.io.arrays import Archive
from spcli.io.tensors.results import INPUT, read_meta, read_tensor, tensor_names

SCALE = "viridis"
_MOST_CLASSES = 40
_ASPRS = {
    0: ("never classified", "#b0b0b0"),
    1: ("unclassified", "#808080"),
    2: ("ground", "#a6761d"),
    3: ("low vegetation", "#b2df8a"),
    4: ("medium vegetation", "#66bd63"),
    5: ("high vegetation", "#1a7837"),
    6: ("building", "#d6604d"),
    7: ("low noise", "#e7298a"),
    9: ("water", "#2166ac"),
    11: ("road surface", "#404040"),
    64: ("user-defined: in street, vehicle", "#1f78d1"),
}


@dataclass(frozen=True)
class Coloring:
    title: str
    colors: Array  # [N, 3], from 0 to 1.
    classes: dict[str, tuple[float, ...]] = field(default_factory=dict)
    span: tuple[float, float] | None = None  # The values at the ends of the scale.


@dataclass(frozen=True)
class Scene:
    name: str
    xyz: Array
    coloring: Coloring
    voxel_size: tuple[float, ...] | None = None


def cloud_scene(cloud: PointCloud, color: str | None) -> Scene:
    shown = cloud.finite
    cloud = cloud.take(shown if cloud.details.selected is None else shown & cloud.details.selected)
    # Codes have names, so they win unless `label` tells more classes apart.
    kinds = {n: len(np.unique(cloud[n])) for n in ("classification", "label") if n in cloud.fields}
    if color is None and max(kinds.values(), default=0) > 1:
        color = max(kinds, key=kinds.__getitem__)
    color = color or ("rgb" if cloud.color_scale else "z")
    if color == "rgb" and cloud.color_scale:
        coloring = Coloring(
            "its own colours", np.stack([cloud[c] for c in COLORS], 1) / cloud.color_scale
        )
    else:
        with located(cloud.source):
            values = cloud[color]
        is_class = any(word in color.lower() for word in ("label", "class", "scan"))
        if is_class and values.dtype.kind != "f" and len(np.unique(values)) <= _MOST_CLASSES:
            coloring = _by_class(color, values, {}, asprs=color.lower().endswith("classification"))
        else:
            coloring = _by_value(color, values)
    return Scene(cloud.source, cloud.xyz.astype(np.float64), coloring)


def tensor_scene(path: Path, name: str | None, color: str | None) -> Scene:
    with located(path), Archive(path) as archive:
        meta, names = read_meta(archive), tensor_names(archive)
        classes = meta.get("config", {}).get("classes") or {}
        name = name or (classes["from"] if classes.get("from") in names else [INPUT, *names][-1])
        if names and name not in names:
            raise SpcliError(f"there is no tensor '{name}'", suggest(name, names, "tensors"))
        tensor = read_tensor(archive, f"{name}/" if names else "")
    size = np.array(meta.get("voxel_size") or [1.0] * 3)[: tensor.axes]
    origin = np.array(meta.get("grid_origin") or [0.0] * 3)[: tensor.axes]
    first = tensor.coords[:, 0] == tensor.coords[:1, 0].sum()  # Samples would cover each other.
    centres = origin + (tensor.coords[first, 1:] * tensor.stride + tensor.offset + 0.5) * size
    xyz, values = np.pad(centres, ((0, 0), (0, 3 - tensor.axes))), tensor.features[first]
    color = color or (
        "class" if classes.get("from") == name else "z" if name == INPUT else "features"
    )
    if color == "class":
        known = dict(enumerate(classes["names"])) if classes.get("from") == name else {}
        coloring = _by_class("class", values.argmax(axis=1), known)
    elif color == "features":
        coloring = _by_components(values)
    elif color in tuple(AXIS_NAMES):
        coloring = _by_value(color, xyz[:, AXIS_NAMES.index(color)])
    elif color.isdecimal() and int(color) < tensor.channels:
        coloring = _by_value(f"channel {color}", values[:, int(color)])
    else:
        raise SpcliError(
            f"{path}: '{name}' cannot be coloured by '{color}'",
            f"Choose class, features, x, y, z, or a channel from 0 to {tensor.channels - 1}.",
        )
    return Scene(f"{path}: {name}", xyz, coloring, tuple((size * tensor.stride).tolist()))


def _stretched(values: Array) -> tuple[Array, tuple[float, float]]:
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = np.percentile(finite, [1, 99]).tolist() if len(finite) else (0.0, 1.0)
    high = high if high > low else low + 1
    return np.clip((values.astype(np.float64) - low) / (high - low), 0, 1), (low, high)


def _by_value(title: str, values: Array) -> Coloring:
    shares, span = _stretched(values)
    return Coloring(title, colormaps[SCALE](shares)[:, :3], span=span)


def _by_class(title: str, values: Array, names: Mapping[int, str], asprs: bool = False) -> Coloring:
    codes, index = np.unique(values, return_inverse=True)
    palette = np.concatenate(
        [
            colormaps[name](range(count))
            for name, count in (("tab10", 10), ("tab20b", 20), ("Set3", 12))
        ]
    )
    legend = {}
    for position, code in enumerate(codes.tolist()):
        name, color = _ASPRS.get(code, ("", None)) if asprs else (names.get(code, ""), None)
        legend[f"{code} {name}".strip()] = to_rgb(color or palette[position % len(palette)])
    return Coloring(title, np.array(list(legend.values())).reshape(-1, 3)[index], dict(legend))


def _by_components(values: Array) -> Coloring:
    if values.shape[1] < 3 or len(values) < 3:
        return _by_value("channel 0", values[:, 0])
    centred = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    centred -= centred.mean(axis=0)
    directions = np.linalg.svd(centred[:: 1 + len(centred) // 5000], full_matrices=False)[2][:3]
    colors = np.stack([_stretched(centred @ direction)[0] for direction in directions], axis=1)
    return Coloring("the features' three main components, as red, green and blue", colors)
