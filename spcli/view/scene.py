"""What is shown: coloured points from a cloud or a tensor, outlines of boxes, and a profile."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from spcli.data import affine
from spcli.data.boxes import EDGES, Boxes, Detections
from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array, SparseTensor
from spcli.errors import SpcliError, located, option, suggest
from spcli.io.arrays import Archive
from spcli.io.clouds.columns import converted, differs
from spcli.io.tensors.results import INPUT, read_meta, read_tensor, tensor_names
from spcli.view import colors
from spcli.view.colors import Color, Coloring

_MOST_CLASSES = 40
_PROFILE_WIDTH = 0.02  # The default, as a share of the profile's length.
_TOP_BACK, _TOP_FRONT = [3, 1], [5, 7]  # Among a box's corners.


@dataclass(frozen=True)
class Profile:
    """A vertical cut through a scene, along a line."""

    ends: Array  # [2, 2]: x and y of its start, and of its end.
    width: float

    @classmethod
    def along(cls, numbers: ArrayLike, width: float | None) -> Self:
        line = np.asarray(numbers, np.float64)
        if line.shape != (4,) or not np.isfinite(line).all() or (line[:2] == line[2:]).all():
            raise SpcliError(f"{option('profile')} takes two different points: x1,y1,x2,y2")
        if width is not None and not 0 < width < np.inf:
            raise SpcliError(f"{option('width', width)} is not a length above zero")
        return cls(line.reshape(2, 2), width or _PROFILE_WIDTH * np.hypot(*(line[2:] - line[:2])))

    @property
    def length(self) -> float:
        return float(np.hypot(*(self.ends[1] - self.ends[0])))

    def place(self, xyz: Array) -> tuple[Array, Array]:
        """Each point's distance along the line, and to the left of it."""
        east, north = (self.ends[1] - self.ends[0]) / self.length
        offset = xyz[:, :2] - self.ends[0]
        return offset @ [east, north], offset @ [-north, east]

    def holds(self, xyz: Array) -> Array:
        along, left = self.place(xyz)
        return (along >= 0) & (along <= self.length) & (np.abs(left) <= self.width / 2)


@dataclass(frozen=True)
class Outlines:
    """The lines of one class's boxes."""

    name: str
    count: int
    color: Color
    lines: Array  # [N, 2, 3]
    width: float = 0.7  # In a picture, in typographic points.


@dataclass(frozen=True)
class Scene:
    name: str
    xyz: Array
    coloring: Coloring
    voxel_size: tuple[float, ...] | None = None
    input_to_scene: Array = field(default_factory=lambda: np.eye(4))
    outlines: tuple[Outlines, ...] = ()
    points: int | None = None  # Of the clouds, of which `xyz` may be a sample.

    @property
    def title(self) -> str:
        """The name, and whether the points are a sample."""
        is_sample = (self.points or 0) > len(self.xyz)
        return f"{self.name} (a sample of {self.points:,} points)" if is_sample else self.name

    def take(self, points: Array) -> "Scene":
        coloring = self.coloring
        in_front = None if coloring.in_front is None else coloring.in_front[points]
        coloring = replace(coloring, colors=coloring.colors[points], in_front=in_front)
        return replace(self, xyz=self.xyz[points], coloring=coloring, points=None)


def cloud_scene(cloud: PointCloud, color: str | None, behind_boxes: bool = False) -> Scene:
    """A cloud of finite points, coloured by the field `color`, or by "rgb"."""
    if color is None and behind_boxes:
        coloring = colors.in_grey("z", cloud["z"])
    else:
        coloring = _cloud_coloring(cloud, color or _default_field(cloud))
    return colored_scene(cloud, coloring)


def colored_scene(cloud: PointCloud, coloring: Coloring) -> Scene:
    moves = cloud.details.adjustments
    matrix = _matrix(moves.transform, moves.recenter)
    return Scene(cloud.source, cloud.xyz.astype(np.float64, copy=False), coloring, None, matrix)


def _default_field(cloud: PointCloud) -> str:
    # Codes have names, so they win unless `label` has more distinct classes.
    kinds = {n: len(np.unique(cloud[n])) for n in ("classification", "label") if n in cloud.fields}
    if max(kinds.values(), default=0) > 1:
        return max(kinds, key=kinds.__getitem__)
    return "rgb" if cloud.color_scale else "z"


def _cloud_coloring(cloud: PointCloud, name: str) -> Coloring:
    if name == "rgb" and cloud.color_scale:
        rgb = np.stack([cloud[channel] for channel in COLORS], axis=1, dtype=np.float32)
        return Coloring("its own colours", np.nan_to_num(rgb / cloud.color_scale).clip(0, 1))
    with located(cloud.source):
        values = cloud[name]
    is_class = any(word in name.lower() for word in ("label", "class", "scan"))
    codes = np.unique(values) if is_class else np.zeros(0)  # Exports often hold them as floats.
    if 0 < len(codes) <= _MOST_CLASSES and not differs(codes, converted(codes, np.int64)):
        is_asprs = name.lower().endswith("classification")
        return colors.by_class(name, values.astype(np.int64), {}, asprs=is_asprs)
    return colors.by_value(name, values)


def _matrix(transform: list[list[float]] | None, recenter: list[float] | None) -> Array:
    matrix = np.array(transform or np.eye(4))
    matrix[:3, 3] -= recenter or 0
    return matrix


def tensor_scene(path: Path, name: str | None, color: str | None) -> Scene:
    with located(path), Archive(path) as archive:
        meta, names = read_meta(archive), tensor_names(archive)
        classes = meta.get("config", {}).get("classes") or {}
        name = name or (classes["from"] if classes.get("from") in names else [INPUT, *names][-1])
        if names and name not in names:
            raise SpcliError(f"there is no tensor '{name}'", suggest(name, names, "tensors"))
        tensor = read_tensor(archive, f"{name}/" if names else "")
    size = np.array(meta.get("voxel_size") or [1.0] * 4)[: tensor.axes]
    origin = np.array(meta.get("grid_origin") or [0.0] * 4)[: tensor.axes]
    first = np.isin(tensor.coords[:, 0], tensor.coords[:1, 0])  # Samples would cover each other.
    centres = origin + (tensor.coords[first, 1:] * tensor.stride + tensor.offset + 0.5) * size
    xyz = np.pad(centres, ((0, 0), (0, 1)))[:, :3]  # A fourth axis is not shown.
    class_names = classes["names"] if classes.get("from") == name else []
    color = color or ("class" if class_names else "z" if name == INPUT else "features")
    with located(f"{path}: {name}"):
        coloring = _tensor_coloring(tensor, first, xyz, color, class_names)
    voxel_size = tuple((size * tensor.stride)[:3].tolist())
    return Scene(f"{path}: {name}", xyz, coloring, voxel_size, _stored_matrix(meta))


def _tensor_coloring(
    tensor: SparseTensor, rows: Array, xyz: Array, color: str, class_names: list[str]
) -> Coloring:
    values = tensor.features[rows]
    if color == "class":
        return colors.by_class("class", values.argmax(axis=1), dict(enumerate(class_names)))
    if color == "features":
        return colors.by_principal_components(values)
    if color in tuple(AXIS_NAMES):
        return colors.by_value(color, xyz[:, AXIS_NAMES.index(color)])
    if color.isdecimal() and int(color) < tensor.channels:
        return colors.by_value(f"channel {color}", values[:, int(color)])
    raise SpcliError(
        f"it cannot be coloured by '{color}'",
        f"Choose class, features, x, y, z, or a channel from 0 to {tensor.channels - 1}.",
    )


def _stored_matrix(meta: dict[str, Any]) -> Array:
    """Results are in metres, and in the frame that their cloud was moved to."""
    moves, units = meta.get("adjustments") or {}, meta.get("units") or {}
    moved = _matrix(moves.get("transform"), moves.get("recenter"))
    return affine.compose(np.diag([*(units.get("metres") or (1, 1, 1)), 1]), moved)


def with_boxes(scene: Scene, found: Detections, min_score: float = 0.0) -> Scene:
    """Add found boxes, with a colour for each class."""
    boxes = found.boxes.take(found.boxes.scores >= min_score)
    # The detector's order of classes gives each the same colour in every frame.
    known = [name for cutoffs in found.cutoffs for name in cutoffs.classes]
    counts, lines = Counter(boxes.classes), _box_lines(scene, boxes)
    outlines = tuple(
        Outlines(name, counts[name], colors.box_color(n), np.vstack(lines[boxes.classes == name]))
        for n, name in enumerate(dict.fromkeys([*known, *sorted(counts)]))
        if name in counts
    )
    return replace(scene, outlines=scene.outlines + outlines)


def with_true_boxes(scene: Scene, boxes: Boxes) -> Scene:
    """Add true boxes in black. They are thick, so as to show under boxes that are added later."""
    counts, lines = Counter(boxes.classes), _box_lines(scene, boxes)
    outlines = tuple(
        Outlines(f"true {name}", count, (0, 0, 0), np.vstack(lines[boxes.classes == name]), 2)
        for name, count in sorted(counts.items())
    )
    return replace(scene, outlines=scene.outlines + outlines)


def _box_lines(scene: Scene, boxes: Boxes) -> Array:
    """Each box gets its twelve edges, and on its top an arrowhead that points along its heading."""
    corners = affine.moved(scene.input_to_scene, boxes.corners().reshape(-1, 3)).reshape(-1, 8, 3)
    tip = corners[:, _TOP_FRONT].mean(axis=1)
    barbs = [np.stack([corners[:, back], tip], axis=1) for back in _TOP_BACK]
    return np.concatenate([corners[:, EDGES], np.stack(barbs, axis=1)], axis=1)
