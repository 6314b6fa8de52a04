"""Scoring files of boxes: finding them, and bringing both sides into one coordinate frame."""

import math
from pathlib import Path

from spcli.errors import SpcliError, listing, located, option, warn
from spcli.evaluate.pairing import files_of, is_many, pair_by_name
from spcli.evaluate.protocols import RECALLS, Kitti, NuScenes, Precisions, Protocol
from spcli.inputs.sources import Source, Sources
from spcli.io.box_labels import LABEL_SUFFIX, Labels, holds_labels, read_labels, seen_by
from spcli.io.boxes import SUFFIXES
from spcli.io.clouds.formats import EXTENSIONS
from spcli.io.files import guard_writes, note_inputs, read_small_text
from spcli.io.kitti import camera_for_labels, find_camera
from spcli.jobs.loop import FileReport, FileTask, run_files

_BOX_SUFFIXES = (*SUFFIXES, LABEL_SUFFIX)
_LABEL_FOLDERS = ("label_2", "labels")  # In the root of KITTI's and of OpenPCDet's layout.
_MAX_LIST_BYTES = 16 << 20


def names_boxes(argument: str) -> bool:
    """Whether a file, a folder or a glob holds boxes, and no clouds or labels of points."""
    files = files_of(argument, (*EXTENSIONS, *_BOX_SUFFIXES, ".label"))
    if any(path.suffix.lower() not in _BOX_SUFFIXES for path in files):
        return False
    tables = [path for path in files if path.suffix.lower() != ".json"]  # JSON may be a sidecar.
    with located(argument):
        return any(map(holds_labels, tables or files))


def score_boxes(
    predicted: str,
    truth: str,
    protocol: Protocol,
    frames: Path | None = None,
    plot: Path | None = None,
) -> Precisions:
    """Score two arguments, each a file, a folder or a glob. One bad file ends the work.

    Args:
        predicted: The found boxes, a file for each frame.
        truth: The true boxes.
        protocol: A new one, which gathers the frames.
        frames: A text file with the names of the frames to score. The default is all.
        plot: The file that will be drawn, which is checked before any scoring.
    """
    pairs = _pairs(predicted, truth, frames)
    note_inputs(Path(name) for pair in pairs for name in pair)
    guard_writes([plot])

    def add_frame(task: FileTask) -> FileReport:
        found_file, true_file = map(Path, pairs[task.index])
        found, true = _read_frame(found_file, true_file, protocol)
        with located(f"{found_file} against {true_file}"):
            protocol.add(found, true)
        return {}

    sources = Sources([Source(name, None, name) for name, _ in pairs], is_batch=False)
    run_files(sources, add_frame, lambda report: None)
    _check_scores(scores := protocol.scores(), protocol, truth)
    return scores


def _pairs(predicted: str, truth: str, frames: Path | None) -> list[tuple[str, str]]:
    if frames is None and not is_many(predicted) and not is_many(truth):
        return [(predicted, truth)]
    names = None
    if frames is not None:
        with located(frames):
            if not (names := set(read_small_text(frames, _MAX_LIST_BYTES).split())):
                raise SpcliError("it lists no frames")
    a, b = (_box_files(argument, names) for argument in (predicted, truth))
    how = f"list its frames in {option('frames', 'FILE')}. A frame without boxes needs a file too"
    return pair_by_name(a, b, predicted, truth, how)


def _box_files(argument: str, names: set[str] | None) -> list[Path]:
    with located(argument):
        inner = (str(path) for name in _LABEL_FOLDERS if (path := Path(argument, name)).is_dir())
        folder = next(inner, argument)
    files = [
        path
        for path in files_of(folder, _BOX_SUFFIXES)
        if "calib" not in (path.stem, path.parent.name) and (names is None or path.stem in names)
    ]
    if names and (missing := names - {path.stem for path in files}):
        raise SpcliError(f"{argument} has no file for the frames {listing(sorted(missing), 3)}")
    if not files:
        raise SpcliError(f"{argument}: there are no files of boxes: {listing(_BOX_SUFFIXES)}")
    return files


def _read_frame(predicted: Path, true: Path, protocol: Protocol) -> tuple[Labels, Labels]:
    """Both sides in the lidar's frame, or in the camera's where the benchmark or both use it."""
    found, truth = read_labels(predicted), read_labels(true, as_truth=True)
    if found.is_kitti == truth.is_kitti:
        return found, truth
    # An empty text file may be in either format, and only KITTI's has a calibration.
    if isinstance(protocol, Kitti) and truth.is_kitti and (len(truth.boxes) or find_camera(true)):
        return seen_by(camera_for_labels(true, predicted), found.boxes), truth
    return Labels(found.in_lidar_frame(predicted, true)), Labels(
        truth.in_lidar_frame(true, predicted)
    )


def _check_scores(scores: Precisions, protocol: Protocol, truth: str) -> None:
    classes = scores["classes"]
    if math.isnan(scores["mean_ap"]):
        hint = f"The benchmark scores {listing(protocol.classes, 10)}" if protocol.classes else ""
        hint += ", up to 50 m from the origin" if isinstance(protocol, NuScenes) else ""
        raise SpcliError(f"{truth}: no true box counts, so there is no AP", hint and f"{hint}.")
    strangers = [each["name"] for each in classes if each["found"] and not each["boxes"]]
    if strangers and not any(each["found"] and each["boxes"] for each in classes):
        true = listing(each["name"] for each in classes if each["boxes"])
        warn(f"the two sides share no class: {listing(strangers)} were found, and {true} are true")
    few = [c["name"] for c in classes if any(0 < v["boxes"] <= RECALLS for v in c["curves"])]
    if few and isinstance(protocol, Kitti):
        warn(
            f"KITTI's AP cannot reach 1 with {RECALLS} true boxes or fewer, "
            f"which some difficulties of {listing(few)} have"
        )
