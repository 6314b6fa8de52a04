"""Colours for points, and the legend that says what they mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from matplotlib import color_sequences, colormaps
from matplotlib.colors import to_rgb

from spcli.data.asprs import ASPRS_NAMES
from spcli.data.tensor import Array
from spcli.evaluate.labels import NO_CLASS

Color = tuple[float, float, float]

COLOR_MAP = "viridis"
_PALETTE = [*color_sequences["tab10"], *color_sequences["tab20b"], *color_sequences["Set3"]]
_GREY = 7  # The position of grey in the palette.
_SAMPLED_ROWS = 5000
_MOST_ERROR_COLORS = 8
_RIGHT, _NOT_COUNTED, _OTHER_ERRORS = map(to_rgb, ("#c4c4c4", "#f0ead6", "#000000"))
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
    return to_rgb(_PALETTE[position % len(_PALETTE)])


def box_color(position: int) -> Color:
    """A colour that stands out from grey points."""
    return class_color(position if position < _GREY else position + 1)


def _normalized(values: Array) -> tuple[Array, tuple[float, float]]:
    """From 0 to 1 between the 1st and the 99th percentile, and those two values."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = np.percentile(finite, [1, 99]).tolist() if len(finite) else (0.0, 1.0)
    high = high if high > low else low + 1
    return np.clip((values.astype(np.float64) - low) / (high - low), 0, 1), (low, high)


def by_value(title: str, values: Array) -> Coloring:
    shares, span = _normalized(values)
    colors = colormaps[COLOR_MAP](shares, bytes=True)[:, :3] / np.float32(255)
    return Coloring(title, colors, span=span)


def in_grey(title: str, values: Array) -> Coloring:
    """Darker for larger values, which leaves the colours to boxes."""
    grey = 0.75 - 0.55 * _normalized(values)[0]
    return Coloring(f"{title}, in grey", np.broadcast_to(grey[:, None], (len(grey), 3)))


def by_class(title: str, values: Array, names: Mapping[int, str], asprs: bool = False) -> Coloring:
    codes, legend = np.unique(values), {}
    for position, code in enumerate(codes.tolist()):
        name = (_ASPRS_NAMES if asprs else names).get(code, "")
        color = _ASPRS_COLORS.get(code) if asprs else None
        legend[f"{code} {name}".strip()] = to_rgb(color) if color else class_color(position)
    palette = np.array(list(legend.values()), np.float32).reshape(-1, 3)
    return Coloring(title, palette[np.searchsorted(codes, values)], legend)


def by_error(
    true: Array, predicted: Array, tally: Mapping[tuple[int, int], int], name: Callable[[int], str]
) -> Coloring:
    """The commonest kinds of error get a colour each, and are drawn in front of the rest.

    Args:
        true: Each drawn point's true class, or NO_CLASS if it does not count.
        predicted: Each drawn point's predicted class.
        tally: The points of each pair of classes, drawn or not. The legend's shares come from it.
        name: The name of a class.
    """
    counted = {pair: points for pair, points in sorted(tally.items()) if pair[0] != NO_CLASS}
    errors = sorted((pair for pair in counted if pair[0] != pair[1]), key=lambda p: -counted[p])
    total = max(sum(counted.values()), 1)
    right = sum(points for pair, points in counted.items() if pair[0] == pair[1])
    legend = {f"right ({right / total:.1%})": _RIGHT}
    is_wrong = (true != NO_CLASS) & (true != predicted)
    colors = np.full((len(true), 3), _RIGHT, np.float32)
    colors[true == NO_CLASS], colors[is_wrong] = _NOT_COUNTED, _OTHER_ERRORS
    for position, pair in enumerate(errors[:_MOST_ERROR_COLORS]):
        names = ("no class" if key == NO_CLASS else name(key) for key in pair)
        colors[(true == pair[0]) & (predicted == pair[1])] = color = box_color(position)
        legend[f"{' taken for '.join(names)} ({counted[pair] / total:.1%})"] = color
    if len(errors) > _MOST_ERROR_COLORS:
        legend["other errors"] = _OTHER_ERRORS
    if len(counted) < len(tally):
        legend["not counted"] = _NOT_COUNTED
    return Coloring("errors against the truth", colors, legend, in_front=is_wrong)


def by_principal_components(values: Array) -> Coloring:
    if values.shape[1] < 3 or len(values) < 3:
        return by_value("channel 0", values[:, 0])
    centred = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    centred -= centred.mean(axis=0)
    sample = centred[:: 1 + len(centred) // _SAMPLED_ROWS]
    directions = np.linalg.svd(sample, full_matrices=False)[2][:3]
    colors = np.stack([_normalized(centred @ direction)[0] for direction in directions], axis=1)
    return Coloring("the features' three main components, as red, green and blue", colors)
