"""Colours for points, and the legend that says what they mean."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb

from spcli.data.asprs import ASPRS_NAMES
from spcli.data.tensor import Array

Color = tuple[float, float, float]

COLOR_MAP = "viridis"
_PALETTES = {"tab10": 10, "tab20b": 20, "Set3": 12}
_GREY = 7  # Its position among the palettes' colours.
_SAMPLED_ROWS = 5000
_ASPRS_NAMES = ASPRS_NAMES | {64: "user-defined: in street, vehicle"}
_ASPRS_COLORS = {
    0: "#b0b0b0",
    1: "#808080",
    2: "#a6761d",
    3: "#b2df8a",
    4: "#66bd63",
    5: "#1a7837",
    6: "#d6604d",
    7: "#e7298a",
    9: "#2166ac",
    11: "#404040",
    64: "#1f78d1",
}


@dataclass(frozen=True)
class Coloring:
    title: str
    colors: Array  # [N, 3], from 0 to 1.
    classes: dict[str, Color] = field(default_factory=dict)
    span: tuple[float, float] | None = None  # The values at the ends of the colour map.
    in_front: Array | None = None  # The points that no others may hide in a picture.


def class_color(position: int) -> Color:
    palette = [
        color for name, count in _PALETTES.items() for color in colormaps[name](range(count))
    ]
    return to_rgb(palette[position % len(palette)])


def box_color(position: int) -> Color:
    """Never grey, as the points behind it are."""
    return class_color(position if position < _GREY else position + 1)


def _normalized(values: Array) -> tuple[Array, tuple[float, float]]:
    """From 0 to 1 between the 1st and the 99th percentile, and those two values."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = np.percentile(finite, [1, 99]).tolist() if len(finite) else (0.0, 1.0)
    high = high if high > low else low + 1
    return np.clip((values.astype(np.float64) - low) / (high - low), 0, 1), (low, high)


def by_value(title: str, values: Array) -> Coloring:
    shares, span = _normalized(values)
    return Coloring(title, colormaps[COLOR_MAP](shares)[:, :3], span=span)


def in_grey(title: str, values: Array) -> Coloring:
    """Darker for larger values. It leaves the colours to boxes."""
    return Coloring(f"{title}, in grey", np.tile(0.75 - 0.55 * _normalized(values)[0], (3, 1)).T)


def by_class(title: str, values: Array, names: Mapping[int, str], asprs: bool = False) -> Coloring:
    codes, index = np.unique(values, return_inverse=True)
    legend = {}
    for position, code in enumerate(codes.tolist()):
        name = (_ASPRS_NAMES if asprs else names).get(code, "")
        color = _ASPRS_COLORS.get(code) if asprs else None
        legend[f"{code} {name}".strip()] = to_rgb(color) if color else class_color(position)
    return Coloring(title, np.array(list(legend.values())).reshape(-1, 3)[index], legend)


def by_principal_components(values: Array) -> Coloring:
    if values.shape[1] < 3 or len(values) < 3:
        return by_value("channel 0", values[:, 0])
    centred = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    centred -= centred.mean(axis=0)
    sample = centred[:: 1 + len(centred) // _SAMPLED_ROWS]
    directions = np.linalg.svd(sample, full_matrices=False)[2][:3]
    colors = np.stack([_normalized(centred @ direction)[0] for direction in directions], axis=1)
    return Coloring("the features' three main components, as red, green and blue", colors)
