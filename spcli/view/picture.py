"""A top view beside an oblique one or a profile. It needs neither a screen nor Open3D."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from spcli.data.tensor import Array
from spcli.io.files import atomic_write
from spcli.view.colors import COLOR_MAP
from spcli.view.profile import Profile
from spcli.view.scene import Scene

_PIXELS = 720
_MARGIN = 1.08
_LEAST_SHARE = 0.3  # A picture closes in on its boxes, but shows this much of the cloud's width.
_LARGEST_DOT = 24
_OUTLIER_PERCENT = 0.5  # At each end. A few far points would otherwise shrink the rest to a speck.


def _camera(azimuth_degrees: float, elevation_degrees: float) -> Array:
    """Its rows point right, up, and towards the viewer."""
    azimuth, elevation = np.radians([azimuth_degrees, elevation_degrees])
    right = np.array([np.sin(azimuth), -np.cos(azimuth), 0])
    ahead, z = np.array([np.cos(azimuth), np.sin(azimuth), 0]), np.array([0, 0, 1])
    up = ahead * np.sin(elevation) + z * np.cos(elevation)
    return np.stack([right, up, np.cross(right, up)])


def draw(scene: Scene, path: Path, profile: Profile | None = None) -> None:
    figure = Figure(figsize=(15, 7), dpi=110, layout="constrained")
    figure.suptitle(f"{scene.name}, by {scene.coloring.title}", parse_math=False)
    top, side = figure.subplots(1, 2, width_ratios=[1, 2 if profile else 1])
    _draw_view(top, scene, np.eye(3))
    top.set(title="From above", xlabel="x", ylabel="y")
    top.ticklabel_format(style="plain", useOffset=False)
    if profile is None:
        _draw_view(side, scene, _camera(35, 30))
        side.set(title="Oblique", xticks=[], yticks=[])
    else:
        _draw_line(top, profile)
        _draw_profile(side, scene.take(profile.holds(scene.xyz)), profile)
    _draw_legend(figure, side, scene)
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw_line(axes: Axes, profile: Profile) -> None:
    axes.locator_params(axis="x", nbins=4)
    axes.plot(*profile.ends.T, color="black", linewidth=1.2, scalex=False, scaley=False)
    for name, end in zip("AB", profile.ends, strict=True):
        axes.annotate(name, end, ha="center", va="center", bbox={"fc": "white", "pad": 2})


def _draw_profile(axes: Axes, scene: Scene, profile: Profile) -> None:
    """Heights have the scale of distances, unless that would squash them flat."""
    (along, left), z = profile.place(scene.xyz), scene.xyz[:, 2]
    order = _far_to_near(scene, -left)
    colors = np.clip(np.nan_to_num(scene.coloring.colors[order]), 0, 1)
    area = np.clip(40_000 / len(z), 1, 12)
    axes.scatter(along[order], z[order], area, colors, linewidths=0, rasterized=True)
    stretch = int(np.clip(profile.length / max(np.ptp(z), 1e-9) / 8, 1, 20))
    axes.set_box_aspect(0.5)
    axes.set_aspect(stretch, adjustable="datalim")
    axes.ticklabel_format(style="plain", useOffset=False)
    title = f"From A to B, {profile.width:.3g} wide"
    title += f", with heights stretched {stretch} times" if stretch > 1 else ""
    axes.set(title=title, xlabel="distance from A", ylabel="z")


def _far_to_near(scene: Scene, nearness: Array) -> Array:
    in_front = scene.coloring.in_front
    return np.argsort(nearness) if in_front is None else np.lexsort((nearness, in_front))


def _draw_view(axes: Axes, scene: Scene, camera: Array) -> None:
    points = scene.xyz @ camera.T
    lines = [(outlines.lines @ camera.T)[..., :2] for outlines in scene.outlines]
    outliers = _OUTLIER_PERCENT if len(points) > 1000 else 0
    ends = np.percentile(points[:, :2], [outliers, 100 - outliers], axis=0)
    least = _LEAST_SHARE * float(np.ptp(ends, axis=0).max())
    if lines:
        ends = np.vstack(lines).reshape(-1, 2)
    low, high = ends.min(axis=0), ends.max(axis=0)
    side = _MARGIN * (max(float((high - low).max()), least) or 1)
    left, bottom = corner = (low + high - side) / 2
    image = _rasterized(scene, points, corner, side / _PIXELS)
    axes.imshow(image, origin="lower", extent=(left, left + side, bottom, bottom + side))
    for outlines, projected in zip(scene.outlines, lines, strict=True):
        collection = LineCollection(list(projected), colors=[outlines.color], linewidths=0.7)
        axes.add_collection(collection, autolim=False)


def _rasterized(scene: Scene, points: Array, corner: Array, pixel: float) -> Array:
    """Each pixel takes the colour of the nearest point that covers it, or else white."""
    width = scene.voxel_size[0] / pixel if scene.voxel_size else max(400 / len(points) ** 0.5, 2)
    dot = int(np.clip(np.ceil(width), 1, _LARGEST_DOT))
    far_to_near = _far_to_near(scene, points[:, 2])
    pixels = np.floor((points[far_to_near, :2] - corner) / pixel - (dot - 1) / 2)
    inside = ((pixels >= 0) & (pixels <= _PIXELS - dot)).all(axis=1)
    columns, rows = pixels[inside].astype(np.intp).T
    nearest = np.full((_PIXELS, _PIXELS), -1)
    for down, right in np.ndindex(dot, dot):
        np.maximum.at(nearest, (rows + down, columns + right), np.arange(len(rows)))
    colors = np.vstack([np.nan_to_num(scene.coloring.colors[far_to_near[inside]]), [[1, 1, 1]]])
    return np.asarray(np.clip(colors, 0, 1)[nearest])


def _draw_legend(figure: Figure, beside: Axes, scene: Scene) -> None:
    coloring = scene.coloring
    keys = [Patch(color=color) for color in coloring.classes.values()]
    keys += [Patch(edgecolor=each.color, fill=False, linewidth=2) for each in scene.outlines]
    labels = [*coloring.classes, *(f"{each.name} ({each.count:,})" for each in scene.outlines)]
    if keys:
        for text in figure.legend(keys, labels, loc="outside right center").get_texts():
            text.set_parse_math(False)
    if coloring.span:
        scale = ScalarMappable(Normalize(*coloring.span), COLOR_MAP)
        figure.colorbar(scale, ax=beside, shrink=0.7).set_label(coloring.title, parse_math=False)
