"""Drawing a scene: as a picture, which needs neither a screen nor Open3D, or in a window."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from spcli.data.tensor import Array
from spcli.errors import SpcliError, option
from spcli.inputs.surfaces import open3d
from spcli.io.files import atomic_write
from spcli.view.colors import COLOR_MAP
from spcli.view.scene import Profile, Scene

_PIXELS = 720
_MARGIN = 1.08
_LEAST_SHARE = 0.3  # A picture closes in on its boxes, but shows this much of the cloud's width.
_LARGEST_DOT = 24
_POINTS_AT_ONCE = 200_000
_FARTHEST = 1e100  # Matplotlib's arithmetic overflows on far larger coordinates.
_IN_FRONT = 1e12  # A nearness beyond that of any point.
_OUTLIER_PERCENT = 0.5  # At each end. A few far points would otherwise shrink the rest to a speck.


def _camera(azimuth_degrees: float, elevation_degrees: float) -> Array:
    """A rotation whose rows point right, up, and towards the viewer."""
    azimuth, elevation = np.radians([azimuth_degrees, elevation_degrees])
    right = np.array([np.sin(azimuth), -np.cos(azimuth), 0])
    ahead, z = np.array([np.cos(azimuth), np.sin(azimuth), 0]), np.array([0, 0, 1])
    up = ahead * np.sin(elevation) + z * np.cos(elevation)
    return np.stack([right, up, np.cross(right, up)])


def drawable(text: str) -> str:
    """A file's name need not be UTF-8, and fonts have no glyphs for control characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def draw(scene: Scene, path: Path, profile: Profile | None = None) -> None:
    """Write a picture of a top view, beside an oblique view or the profile."""
    figure = Figure(figsize=(15, 7), dpi=110, layout="constrained")
    figure.suptitle(drawable(f"{scene.title}, by {scene.coloring.title}"), parse_math=False)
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
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """Write a figure in the format of the path's suffix."""
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A title's letter becomes a box.
        figure.savefig(file, format=path.suffix[1:].lower())


def _draw_line(axes: Axes, profile: Profile) -> None:
    axes.locator_params(axis="x", nbins=4)
    axes.plot(*profile.ends.T, color="black", linewidth=1.2, scalex=False, scaley=False)
    for name, end in zip("AB", profile.ends, strict=True):
        axes.annotate(name, end, ha="center", va="center", bbox={"fc": "white", "pad": 2})


def _draw_profile(axes: Axes, scene: Scene, profile: Profile) -> None:
    """Heights have the scale of distances, unless that would squash them flat."""
    (along, left), z = profile.place(scene.xyz), scene.xyz[:, 2]
    # Matplotlib is slow to draw the many points that others hide.
    column, row = 2 * _PIXELS * along / profile.length, _PIXELS * (z - z.min()) / (np.ptp(z) or 1)
    seen, _, _ = _visible(scene, lambda part: (column[part], row[part], -left[part]), 2 * _PIXELS)
    area, colors = np.clip(40_000 / len(z), 1, 12), scene.coloring.colors[seen]
    axes.scatter(along[seen], z[seen], area, colors, linewidths=0, rasterized=True)
    stretch = int(np.clip(profile.length / max(np.ptp(z), 1e-9) / 8, 1, 20))
    axes.set_box_aspect(0.5)
    axes.set_aspect(stretch, adjustable="datalim")
    axes.ticklabel_format(style="plain", useOffset=False)
    title = f"From A to B, {profile.width:.3g} wide"
    title += f", with heights stretched {stretch} times" if stretch > 1 else ""
    axes.set(title=title, xlabel="distance from A", ylabel="z")


def _draw_view(axes: Axes, scene: Scene, camera: Array) -> None:
    points = scene.xyz[:: 1 + len(scene.xyz) // _POINTS_AT_ONCE] @ camera.T
    lines = [(outlines.lines @ camera.T)[..., :2] for outlines in scene.outlines]
    outliers = _OUTLIER_PERCENT if len(points) > 1000 else 0
    ends = np.percentile(points[:, :2], [outliers, 100 - outliers], axis=0, method="nearest")
    if np.abs(ends).max() > _FARTHEST:
        raise SpcliError(
            f"{scene.name}: it has points beyond {_FARTHEST:g}, too far away to draw",
            f"Leave them out with {option('crop')}.",
        )
    least = _LEAST_SHARE * float(np.ptp(ends, axis=0).max())
    if lines:
        ends = np.vstack(lines).reshape(-1, 2)
    low, high = ends.min(axis=0), ends.max(axis=0)
    side = _MARGIN * (max(float((high - low).max()), least) or 1)
    left, bottom = corner = (low + high - side) / 2
    image = _rasterized(scene, camera, corner, side / _PIXELS)
    axes.imshow(image, origin="lower", extent=(left, left + side, bottom, bottom + side))
    for outlines, projected in zip(scene.outlines, lines, strict=True):
        collection = LineCollection(
            list(projected), colors=[outlines.color], linewidths=outlines.width
        )
        axes.add_collection(collection, autolim=False)


def _rasterized(scene: Scene, camera: Array, corner: Array, pixel: float) -> Array:
    """Each pixel takes the colour of the nearest point that covers it, or else white."""
    width = scene.voxel_size[0] / pixel if scene.voxel_size else max(400 / len(scene.xyz) ** 0.5, 2)
    dot = int(np.clip(np.ceil(width), 1, _LARGEST_DOT))
    origin = corner + pixel * (dot - 1) / 2

    def project(part: slice) -> tuple[Array, Array, Array]:
        right, up, near = camera @ scene.xyz[part].T
        return (right - origin[0]) / pixel, (up - origin[1]) / pixel, near

    seen, rows, columns = _visible(scene, project, _PIXELS - dot)
    nearest = np.full((_PIXELS, _PIXELS), -1)
    for down, right in np.ndindex(dot, dot):
        np.maximum.at(nearest, (rows + down, columns + right), np.arange(len(seen)))
    return np.asarray(np.vstack([scene.coloring.colors[seen], [[1, 1, 1]]])[nearest])


def _visible(
    scene: Scene, project: Callable[[slice], tuple[Array, Array, Array]], last_pixel: int
) -> tuple[Array, Array, Array]:
    """A depth buffer: the nearest point at each pixel, from far to near, and its row and column.

    `project(part)` gives the column, the row and the nearness of a slice of the points.
    """
    in_front, side = scene.coloring.in_front, last_pixel + 1
    nearness, nearest = np.full(side**2, -np.inf), np.full(side**2, -1)
    for first in range(0, len(scene.xyz), _POINTS_AT_ONCE):
        column, row, near = project(slice(first, first + _POINTS_AT_ONCE))
        inside = np.flatnonzero((np.minimum(column, row) >= 0) & (np.maximum(column, row) < side))
        pixels = row[inside].astype(np.intp) * side + column[inside].astype(np.intp)
        points, near = first + inside, near[inside]
        if in_front is not None:
            near += _IN_FRONT * in_front[points]
        np.maximum.at(nearness, pixels, near)
        is_nearest = near == nearness[pixels]
        nearest[pixels[is_nearest]] = points[is_nearest]
    pixels = np.flatnonzero(nearest >= 0)
    pixels = pixels[np.argsort(nearness[pixels])]
    return nearest[pixels], pixels // side, pixels % side


def _draw_legend(figure: Figure, beside: Axes, scene: Scene) -> None:
    coloring = scene.coloring
    keys = [Patch(color=color) for color in coloring.classes.values()]
    keys += [Patch(edgecolor=each.color, fill=False, linewidth=2) for each in scene.outlines]
    labels = [*coloring.classes, *(f"{each.name} ({each.count:,})" for each in scene.outlines)]
    if keys:
        legend = figure.legend(keys, [*map(drawable, labels)], loc="outside right center")
        for text in legend.get_texts():
            text.set_parse_math(False)
    if coloring.span:
        scale = ScalarMappable(Normalize(*coloring.span), COLOR_MAP)
        bar = figure.colorbar(scale, ax=beside, shrink=0.7)
        bar.set_label(drawable(coloring.title), parse_math=False)


def has_screen() -> bool:
    return sys.platform != "linux" or "DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ


def show(scene: Scene) -> None:
    """Open an Open3D window, and return once the user has closed it."""
    library = open3d("A window")
    vectors = library.utility.Vector3dVector
    # Open3D draws in float32, in which survey coordinates would move in steps.
    middle = np.median(scene.xyz, axis=0)
    geometry = library.geometry.PointCloud(vectors(scene.xyz - middle))
    geometry.colors = vectors(scene.coloring.colors.astype(np.float64))
    if scene.voxel_size and len(set(scene.voxel_size)) == 1:  # Its voxels are cubes.
        geometry = library.geometry.VoxelGrid.create_from_point_cloud(geometry, scene.voxel_size[0])
    window = library.visualization.Visualizer()
    if not window.create_window(drawable(f"spcli: {scene.title}"), 1280, 800):
        raise SpcliError(
            "Open3D cannot open a window", f"Draw a picture with {option('output', 'FILE.png')}."
        )
    window.add_geometry(geometry)
    for outlines in scene.outlines:
        ends = vectors(outlines.lines.reshape(-1, 3) - middle)
        pairs = library.utility.Vector2iVector(np.arange(len(ends), dtype=np.int32).reshape(-1, 2))
        lines = library.geometry.LineSet(ends, pairs)
        window.add_geometry(lines.paint_uniform_color(outlines.color))
    window.get_render_option().point_size = 2
    window.run()
    window.destroy_window()
