"""The scenes that `spcli view` shows: of clouds, of results, and of errors against the truth.

Clouds are read in parts, and only a sample of bounded size is held.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, located, option
from spcli.evaluate.confusion import tally_of
from spcli.evaluate.scores import JUDGED_FIELDS, Evaluation
from spcli.inputs.adjust import selected_parts
from spcli.inputs.footprint import PointSample
from spcli.inputs.reader import CloudReader, is_tensor_file
from spcli.inputs.sources import Source
from spcli.io.files import guard_writes
from spcli.jobs.tiling.frames import check_common_frame
from spcli.progress import progress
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
    name = sources[0].name if len(sources) == 1 else listing(arguments, 1)
    cloud, points = sampled(_parts(reader, sources), name, fields, profile)
    return _checked(replace(cloud_scene(cloud, color, behind_boxes), points=points), profile)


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
    tally: Counter[tuple[int, int]] = Counter()

    def tallied() -> Iterator[PointCloud]:
        for part in selected_parts(map(reader.adjust, judged)):
            tally.update(tally_of(*(part[name] for name in JUDGED_FIELDS)))
            yield part

    cloud, points = sampled(tallied(), predicted, JUDGED_FIELDS, profile)
    true, found = (cloud[name] for name in JUDGED_FIELDS)
    coloring = colors.by_error(true, found, tally, evaluation.classes.name)
    return _checked(replace(colored_scene(cloud, coloring), points=points), profile)


def _parts(reader: CloudReader, sources: Sequence[Source]) -> Iterator[PointCloud]:
    with progress("files", len(sources)) as advance:
        for source in sources:
            yield from selected_parts(reader.parts(source, uses_colors=False))
            advance()


def sampled(
    parts: Iterable[PointCloud], name: str, fields: Sequence[str], profile: Profile | None
) -> tuple[PointCloud, int]:
    """The finite points, or an even sample of too many, and the number of them all.

    The cloud has those of the `fields` that all parts have. Its colours run up to 1.
    """
    most = MOST_POINTS if profile is None else MOST_POINTS // 2
    outside, inside = PointSample(most, SAMPLED_POINTS), PointSample(most, SAMPLED_POINTS)
    headers: dict[str, PointCloud] = {}  # A cloud without points for each file.
    numbers: dict[str, int] = {}
    points = 0
    for part in parts:
        number = numbers.setdefault(part.source, len(numbers))
        header = headers.setdefault(part.source, part.take(np.zeros(0, np.intp)))
        header.color_scale = part.color_scale and max(header.color_scale or 0, part.color_scale)
        present = [each for each in fields if fields != _USUAL_FIELDS or part.field_name(each)]
        with located(part.source):
            columns = {each: part[each] for each in (*AXIS_NAMES, *present)}
        if part.color_scale and set(COLORS) <= columns.keys():
            columns["file"] = np.full(len(part), number, np.int32)
        shown = part.finite
        points += int(np.count_nonzero(shown))
        if profile is not None:
            held = shown & profile.holds(part.xyz)
            inside.add({each: values[held] for each, values in columns.items()})
            shown &= ~held
        # The copies let go of the part's other fields.
        outside.add({each: values[shown] for each, values in columns.items()})
    if not points:
        raise SpcliError(f"{name}: there are no points to show")
    if len(headers) > 1:
        check_common_frame(list(headers.values()), "one view")
    columns = outside.columns()
    if profile is not None:
        cut = inside.columns()
        columns = {each: np.concatenate([values, cut[each]]) for each, values in columns.items()}
    return _joined(columns, name, list(headers.values())), points


def _joined(columns: dict[str, Array], name: str, headers: Sequence[PointCloud]) -> PointCloud:
    """The column "file" indexes `headers`, since a file's colour scale is known only at its end."""
    has_colors = set(COLORS) <= columns.keys() and "file" in columns
    if has_colors:
        scales = np.array([each.color_scale for each in headers], np.float32)[columns.pop("file")]
        columns |= {each: columns[each] / scales for each in COLORS}
    cloud = PointCloud(columns, name)
    cloud.color_scale = 1 if has_colors else None
    cloud.details.adjustments = headers[0].details.adjustments
    return cloud


def _checked(scene: Scene, profile: Profile | None) -> Scene:
    if len(scene.xyz) == 0:
        raise SpcliError(f"{scene.name}: there are no points to show")
    if profile is not None and not profile.holds(scene.xyz).any():
        low, high = scene.xyz[:, :2].min(axis=0), scene.xyz[:, :2].max(axis=0)
        spans = ",".join(f"{end:.10g}" for end in (*low, *high))
        raise SpcliError(f"{scene.name}: no point lies along the profile. The points span {spans}")
    return scene
