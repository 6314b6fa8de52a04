"""The scenes that `spcli view` shows: of clouds, of results, and of errors against the truth.

Clouds are read in parts, and only a sample of bounded size is held.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES
from spcli.errors import SpcliError, listing, located, option
from spcli.evaluate.confusion import tally_of
from spcli.evaluate.scores import JUDGED_FIELDS, Evaluation
from spcli.inputs.adjust import selected_parts
from spcli.inputs.footprint import PointSample
from spcli.inputs.reader import CloudReader, is_tensor_file
from spcli.inputs.sources import Sources
from spcli.io.files import guard_writes
from spcli.jobs.loop import FileReport, FileTask, run_files
from spcli.jobs.tiling.frames import check_common_frame
from spcli.view import colors
from spcli.view.scene import Profile, Scene, cloud_scene, colored_scene, tensor_scene

MOST_POINTS = 4_000_000
SAMPLED_POINTS = 1_000_000  # A picture has half as many pixels.
_USUAL_FIELDS = ("classification", "label", *COLORS)


def files_scene(
    reader: CloudReader,
    arguments: Sequence[str],
    picture: Path | None,
    *,
    color: str | None = None,
    tap: str | None = None,
    profile: Profile | None = None,
    behind_boxes: bool = False,
) -> Scene:
    """One scene of several clouds, or of one file of voxels or results.

    Args:
        reader: How to read and adjust the clouds.
        arguments: Files, folders or globs.
        picture: The file that will be drawn, which is checked before any reading.
        color: What to colour by. The default suits the fields that the points have.
        tap: The tensor to show, of a results file.
        profile: A cut, whose points are sampled apart from the others.
        behind_boxes: Whether to leave the colours to boxes, and default to grey.
    """
    sources = reader.sources(arguments).items
    if reader.frame is None and any(source.frame is not None for source in sources):
        sources = [reader.only_source(each) for each in arguments]  # Frames are not tiles.
    guard_writes([picture])
    if len(sources) == 1 and sources[0].path and is_tensor_file(sources[0]):
        return _checked(tensor_scene(sources[0].path, tap, color), profile)
    if tap is not None:
        raise SpcliError(f"{option('tap')} is for results, and {listing(arguments, 3)} is a cloud")
    if reader.recenter and len(sources) > 1:
        raise SpcliError(
            f"{option('recenter', True)} would move each cloud apart", f"Use {option('transform')}."
        )
    fields = _USUAL_FIELDS if color is None else COLORS if color == "rgb" else (color,)
    gathered = GatheredPoints(fields, profile)

    def gather(task: FileTask) -> FileReport:
        gathered.add_file(selected_parts(reader.parts(task.source, uses_colors=False)))
        return {}

    # A scene with a file missing would mislead, so unlike in a batch the first failure ends it.
    run_files(Sources(sources, is_batch=False), gather, on_file=lambda _: None)
    cloud = gathered.cloud(sources[0].name if len(sources) == 1 else listing(arguments, 1))
    scene = cloud_scene(cloud, color, behind_boxes)
    return _checked(replace(scene, points=gathered.points), profile)


def error_scene(
    reader: CloudReader,
    evaluation: Evaluation,
    predicted: str,
    truth: str,
    picture: Path | None,
    profile: Profile | None = None,
) -> Scene:
    """Where the classes of `predicted` differ from those of `truth`, as `evaluate` counts them."""
    if reader.recenter:
        raise SpcliError(
            f"{option('recenter', True)} does not go with {option('truth')}",
            f"Use {option('transform')}.",
        )
    judged = evaluation.judged_clouds(predicted, truth)
    guard_writes([picture])
    gathered, tally = GatheredPoints(JUDGED_FIELDS, profile), Counter[tuple[int, int]]()
    for part in selected_parts(map(reader.adjust, judged)):
        tally.update(tally_of(*(part[name] for name in JUDGED_FIELDS)))
        gathered.add_file([part])
    cloud = gathered.cloud(predicted)
    true, found = (cloud[name] for name in JUDGED_FIELDS)
    scene = colored_scene(cloud, colors.by_error(true, found, tally, evaluation.classes.name))
    return _checked(replace(scene, points=gathered.points), profile)


class GatheredPoints:
    """The finite points of several files, or an even sample of too many.

    Args:
        fields: The fields to keep, of which those that every file has remain.
        profile: A cut, whose points are sampled apart from the others.
    """

    def __init__(self, fields: Sequence[str], profile: Profile | None) -> None:
        most = MOST_POINTS if profile is None else MOST_POINTS // 2
        self._outside, self._inside = (PointSample(most, SAMPLED_POINTS) for _ in range(2))
        self._fields, self._profile, self.points = fields, profile, 0
        self._color_scales: list[int] = []  # Of each file. It is known after the file's last part.
        self._frames: dict[object, PointCloud] = {}  # A cloud without points for each CRS.

    def add_file(self, parts: Iterable[PointCloud]) -> None:
        scale = 0
        for part in parts:
            self._add(part)
            scale = max(scale, part.color_scale or 0)
        self._color_scales.append(scale)
        crs = part.details.crs
        self._frames.setdefault(crs and (crs.wkt, *crs.keys.items()), part.take(np.arange(0)))

    def _add(self, part: PointCloud) -> None:
        names = self._fields
        with located(part.source):
            if names == _USUAL_FIELDS:  # The user has not asked for them, so any may be missing.
                names = [n for n in names if (k := part.field_like(n)) and part.fields[k].ndim == 1]
            columns = {name: part[name] for name in (*AXIS_NAMES, *names)}
        if part.color_scale and set(COLORS) <= columns.keys():
            columns["file"] = np.full(len(part), len(self._color_scales), np.int32)
        shown = part.finite
        self.points += int(np.count_nonzero(shown))
        held = shown & (self._profile is not None and self._profile.holds(part.xyz))
        for sample, rows in ((self._inside, held), (self._outside, shown & ~held)):
            sample.add({name: values[rows] for name, values in columns.items()})

    def cloud(self, name: str) -> PointCloud:
        """The points as one cloud, whose colours run up to 1."""
        if not self.points:
            raise SpcliError(f"{name}: there are no points to show")
        frames = list(self._frames.values())
        if len(frames) > 1:
            check_common_frame(frames, "one view")
        columns, cut = self._outside.columns(), self._inside.columns()
        if len(cut["x"]):
            columns = {key: np.concatenate([values, cut[key]]) for key, values in columns.items()}
        if has_colors := set(COLORS) <= columns.keys() and "file" in columns:
            scales = np.array(self._color_scales, np.float32)[columns.pop("file")]
            columns |= {key: columns[key] / scales for key in COLORS}
        cloud = PointCloud(columns, name)
        cloud.color_scale = 1 if has_colors else None
        cloud.details.adjustments = frames[0].details.adjustments
        return cloud


def _checked(scene: Scene, profile: Profile | None) -> Scene:
    if len(scene.xyz) == 0:
        raise SpcliError(f"{scene.name}: there are no points to show")
    if profile is not None and not profile.holds(scene.xyz).any():
        low, high = scene.xyz[:, :2].min(axis=0), scene.xyz[:, :2].max(axis=0)
        spans = ",".join(f"{end:.10g}" for end in (*low, *high))
        raise SpcliError(f"{scene.name}: no point lies along the profile. The points span {spans}")
    return scene
