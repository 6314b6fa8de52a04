"""Pairing predicted files with labelled ones, by name."""

import glob
from collections import Counter
from pathlib import Path

from spcli.errors import SpcliError, listing, located
from spcli.inputs.sources import walk
from spcli.io.clouds.formats import EXTENSIONS, INCIDENTAL_EXTENSIONS, files_read, is_cloud_folder
from spcli.io.files import note_inputs, resolved

LIDARSEG_ENDING = "_lidarseg.bin"  # nuScenes' labels, with a byte for each point.
_KITTI_FOLDERS = ("labels", "predictions", "velodyne")


def is_label_file(name: str) -> bool:
    """Whether the file holds labels without positions, as SemanticKITTI's and nuScenes' do."""
    return name.lower().endswith((".label", LIDARSEG_ENDING))


def pair_files(predicted: str, truth: str) -> list[tuple[str, str]]:
    """Each predicted file with its truth. Both arguments are a file, a folder or a glob.

    Two single files may have any names.
    """
    is_many = _is_many(predicted) or _is_many(truth)
    pairs = _paired_by_name(predicted, truth) if is_many else [(predicted, truth)]
    for name in (name for pair in pairs for name in pair):
        with located(name):
            note_inputs(files_read(Path(name)))
    return pairs


def _paired_by_name(predicted: str, truth: str) -> list[tuple[str, str]]:
    a, b = _labelled_files(predicted, "predictions"), _labelled_files(truth, "labels")
    a, b = _without(a, b), _without(b, a)  # One folder may lie inside the other.
    # Where names repeat, as few of their parent folders are added as make them unique.
    parts = {path: _name_parts(path) for path in (*a, *b)}
    depth = 2 if all(any(map(_is_in_sequence, side)) for side in (a, b)) else 1
    while twins := _twins(a, parts, depth) or _twins(b, parts, depth):
        if parts[twins[0]] == parts[twins[1]]:
            raise SpcliError(
                f"{twins[0]} and {twins[1]} have the same name",
                "Choose one kind with a quoted glob, such as 'tiles/*.laz'.",
            )
        depth += 1
    named_a, named_b = ({parts[path][-depth:]: path for path in side} for side in (a, b))
    for side, other, where in ((named_a, named_b, truth), (named_b, named_a, predicted)):
        if lone := [path for name, path in side.items() if name not in other]:
            raise SpcliError(
                f"{where} has no file that pairs with {listing(lone, 3)}",
                "Files pair up by name. To score a part, name its folder or a glob on both sides.",
            )
    return [(str(path), str(named_b[name])) for name, path in named_a.items()]


def _is_many(argument: str) -> bool:
    with located(argument):
        if (path := Path(argument)).is_dir():
            return not is_cloud_folder(path)
        return not path.exists() and any(mark in argument for mark in "*?[")


def _labelled_files(argument: str, kitti_folder: str) -> list[Path]:
    if not _is_many(argument):
        return [Path(argument)]
    names = [argument] if Path(argument).is_dir() else glob.glob(argument, recursive=True)  # noqa: PTH207
    with located(argument):
        found = {
            file
            for path in map(Path, names)
            for file in (walk(path) if path.is_dir() and not is_cloud_folder(path) else [path])
            if file.suffix.lower() in (*EXTENSIONS, ".label") or file.is_dir()
        }
        if not found:
            raise SpcliError("there are no clouds or .label files")
    files = sorted(found)
    files = [p for p in files if p.suffix.lower() not in INCIDENTAL_EXTENSIONS] or files
    if labels := [path for path in files if is_label_file(path.name)]:
        in_folder = [path for path in labels if path.parent.name == kitti_folder]
        scans = {path for path in files if path.suffix.lower() == ".bin"} - {*labels}
        return in_folder or [path for path in files if path not in scans]
    return files


def _without(files: list[Path], others: list[Path]) -> list[Path]:
    taken = set(map(resolved, others))
    return [path for path in files if resolved(path) not in taken] or files


def _is_in_sequence(path: Path) -> bool:
    """As in SemanticKITTI's sequences/08/labels/000000.label."""
    folder = path.absolute().parent
    return folder.name in _KITTI_FOLDERS and folder.parent.name.isdigit()


def _name_parts(path: Path) -> tuple[str, ...]:
    folders = path.absolute().parent.parts
    kept = folders[:-1] if folders[-1] in _KITTI_FOLDERS else folders
    return (*kept, path.stem.removesuffix(".copc"))


def _twins(files: list[Path], parts: dict[Path, tuple[str, ...]], depth: int) -> list[Path]:
    ((name, count),) = Counter(parts[path][-depth:] for path in files).most_common(1)
    return [path for path in files if parts[path][-depth:] == name] if count > 1 else []
