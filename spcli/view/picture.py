"""Top and oblique views with a legend. It needs neither a screen nor Open3D."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from spcli.data.tensor import Array
from spcli.io.files import atomic_write
from spcli.view.scene import SCALE, Scene

_PIXELS = 720
_AZIMUTH, _ELEVATION = np.radians(35), np.radians(30)
_STRAY_PERCENT = 0.5  # At each end. So few would otherwise shrink the rest to a speck.


def draw(scene: Scene, path: Path) -> None:
    figure = Figure(figsize=(15, 7), dpi=110, layout="constrained")
    top, oblique = figure.subplots(1, 2)
    coloring, (x, y, z) = scene.coloring, scene.xyz.T
    figure.suptitle(f"{scene.name}, by {coloring.title}", parse_math=False)
    _paint(top, x, y, z, scene)
    top.set(title="From above", xlabel="x", ylabel="y")
    top.ticklabel_format(style="plain", useOffset=False)
    right, ahead = (x * np.sin(a) - y * np.cos(a) for a in (_AZIMUTH, _AZIMUTH + np.pi / 2))
    up, nearness = (ahead * np.sin(e) + z * np.cos(e) for e in (_ELEVATION, _ELEVATION - np.pi / 2))
    _paint(oblique, right, up, nearness, scene)
    oblique.set(title="Oblique", xticks=[], yticks=[])
    if coloring.classes:
        keys = [Patch(color=color, label=name) for name, color in coloring.classes.items()]  # type: ignore[arg-type]
        for text in figure.legend(handles=keys, loc="outside right center").get_texts():
            text.set_parse_math(False)
    elif coloring.span:
        bar = figure.colorbar(
            ScalarMappable(Normalize(*coloring.span), SCALE), ax=oblique, shrink=0.7
        )
        bar.set_label(coloring.title, parse_math=False)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _paint(axes: Axes, across: Array, up: Array, nearness: Array, scene: Scene) -> None:
    """Far points first, so that near ones cover them."""
    stray = _STRAY_PERCENT * (len(up) > 1000)
    low, high = np.percentile([across, up], [stray, 100 - stray], axis=1)
    cell = 1.08 * (float((high - low).max()) or 1) / _PIXELS
    corner = (low + high - cell * _PIXELS) / 2
    edge = scene.voxel_size[0] / cell if scene.voxel_size else 400 / np.sqrt(len(up))
    dot, order = int(np.clip(np.ceil(edge), 1, 24)), np.argsort(nearness)
    pixels = np.floor((np.stack([across, up], axis=1)[order] - corner) / cell - (dot - 1) / 2)
    inside = ((pixels >= 0) & (pixels <= _PIXELS - dot)).all(axis=1)
    columns, rows = pixels[inside].astype(np.intp).T
    nearest = np.full((_PIXELS, _PIXELS), -1)
    for down, right in np.ndindex(dot, dot):
        np.maximum.at(nearest, (rows + down, columns + right), np.arange(len(rows)))
    colors = np.vstack([np.nan_to_num(scene.coloring.colors[order[inside]]), [[1, 1, 1]]])
    (left, bottom), (right_end, top) = corner, corner + cell * _PIXELS
    axes.imshow(
        np.clip(colors, 0, 1)[nearest], origin="lower", extent=(left, right_end, bottom, top)
    )
