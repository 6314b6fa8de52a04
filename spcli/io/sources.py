"""From the INPUT arguments to a list of sources, and from -o to an output for each."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spcli.errors import SpcliError, listing, located, warn
from spcli.io.clouds.labels import labels_beside
from spcli.io.clouds.readers import (
    BAG,
    EXTENSIONS,
    SAMPLE_PREFIX,
    detect_format,
    is_bag_folder,
    locate,
)
from spcli.io.clouds.writers import SUFFIXES
from spcli.io.files import check_target
from spcli.io.tensors import random_tensor
from spcli.io.tensors.dumps import split_pair

MANIFEST_NAME = "manifest.jsonl"  # A job's record, which is never one of its inputs.


@dataclass(frozen=True)
class Source:
    name: str  # As the user would write it.
    path: Path | None
    stem: str  # Of its output, with the subfolders to mirror.
    partner: Path | None = None  # The second of a pair of arrays.
    frame: int | None = None  # Of a bag.
    as_given: str | None = None  # Its name, where that has been made absolute.

    def anchored(self) -> "Source":
        if self.path is None or self.name.startswith(SAMPLE_PREFIX):
            return self
        path, partner = self.path.absolute(), self.partner and self.partner.absolute()
        name = f"{path}:{partner}" if partner else str(path)
        return replace(self, name=name, path=path, partner=partner, as_given=self.name)

    @property
    def files(self) -> list[Path]:
        """All that reading it may touch."""
        is_scan = self.path is not None and self.path.suffix.lower() == ".bin"
        labels = labels_beside(self.path) if self.path and is_scan else None
        return [path for path in (self.path, self.partner, labels) if path]


@dataclass(frozen=True)
class Sources:
    items: list[Source]
    is_batch: bool  # Then -o names a folder, and one bad file does not stop the rest.


def find_sources(
    arguments: Sequence[str], output: Path | None, topic: str | None, frame: int | None
) -> Sources:
    items: list[Source] = []
    arguments = list(_with_pairs_joined(arguments))
    is_batch = len(arguments) > 1
    for argument in arguments:
        with located(argument):
            path = Path(argument)
            if argument.startswith(random_tensor.PREFIX):
                items.append(Source(argument, None, "random"))
            elif pair := split_pair(argument):
                items.append(Source(argument, pair[0], pair[0].stem, pair[1]))
            elif path.is_dir() and not is_bag_folder(path):
                items += _in_folder(path, output)
                is_batch = True
            elif not path.exists() and any(mark in argument for mark in "*?["):
                items += _matching(argument)
                is_batch = True
            else:
                file = locate(argument) if argument.startswith(SAMPLE_PREFIX) else path
                items.append(Source(argument, file, file.stem))
    if frame is None and any(map(_is_bag, items)):
        return Sources([each for item in items for each in _frames(item, topic, is_batch)], True)
    return Sources([replace(item, frame=frame) for item in items], is_batch)


def _is_bag(source: Source) -> bool:
    try:
        return source.path is not None and detect_format(source.path, stated_raw=True) is BAG
    except (SpcliError, OSError):
        return False  # Reading it will say what is wrong.


def _frames(source: Source, topic: str | None, among_others: bool) -> list[Source]:
    if source.path is None or not _is_bag(source):
        return [source]
    from spcli.io.clouds.bags import count_frames

    try:
        with located(source.name):
            if (count := count_frames(source.path, topic)) == 0:
                raise SpcliError("the topic has no messages")
    except SpcliError:
        if among_others:
            return [source]
        raise
    return [replace(source, stem=f"{source.stem}_{n:06d}", frame=n) for n in range(count)]


def _with_pairs_joined(arguments: Sequence[str]) -> Iterator[str]:
    def is_half(argument: str) -> bool:
        return argument.lower().endswith(".tensor") and not split_pair(argument)

    remaining = iter(arguments)
    for argument in remaining:
        if is_half(argument) and not is_half(partner := next(remaining, "")):
            raise SpcliError(
                f"{argument} is half of a tensor", "Give its features and its indices together."
            )
        yield f"{argument}:{partner}" if is_half(argument) else argument


def _walk(folder: Path, output: Path | None) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise SpcliError(f"cannot list {error.filename}: {error.strerror}")

    # An earlier run's results are not inputs.
    results = None if output is None else output.resolve()
    for root, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = [f for f in folders if f[0] != "." and Path(root, f).resolve() != results]
        bags = [name for name in folders if is_bag_folder(Path(root, name))]
        folders[:] = [name for name in folders if name not in bags]
        yield from (Path(root, name) for name in (*files, *bags) if name[0] != ".")


def _in_folder(folder: Path, output: Path | None) -> list[Source]:
    files = sorted(path for path in _walk(folder, output) if path.name != MANIFEST_NAME)
    readable = [path for path in files if path.suffix.lower() in EXTENSIONS or path.is_dir()]
    # Beside scans, such files are a data set's notes, poses and calibration.
    readable = [path for path in readable if path.suffix.lower() != ".txt"] or readable
    if not readable:
        raise SpcliError(
            "the folder holds no clouds or tensors", f"spcli reads {listing(EXTENSIONS)}."
        )
    if others := [path.name for path in sorted({*files} - {*readable}) if path.suffix != ".label"]:
        warn(f"{folder}: left out {len(others):,} files of other kinds: {listing(others, 3)}")
    return [Source(str(p), p, str(p.relative_to(folder).with_suffix(""))) for p in readable]


def _matching(pattern: str) -> list[Source]:
    names = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    found = [Source(name, Path(name), Path(name).stem) for name in names if Path(name).is_file()]
    if not found:
        raise SpcliError("no file matches")
    return found


def plan_outputs(
    sources: Sources, output: Path | None, kind: str | None, also_read: Sequence[Path | None] = ()
) -> list[Path | None]:
    """Where each source's results go. Clashes are refused before any work is done."""
    suffix = f".{(kind or 'npz').lower().lstrip('.')}"
    if suffix not in SUFFIXES:
        raise SpcliError(f"--format {kind} is not one of {listing(SUFFIXES)}")
    if output is None:
        return [None] * len(sources.items)
    with located(output):
        names_a_file = output.suffix.lower() in SUFFIXES and not output.is_dir()
        if sources.is_batch and (output.is_file() or names_a_file):
            raise SpcliError("with several inputs, a folder, a glob or a bag, -o names a folder")
        if not sources.is_batch and not names_a_file:
            raise SpcliError(f"with one input, -o names a file that ends in {listing(SUFFIXES)}")
        if not sources.is_batch and kind and suffix != output.suffix.lower():
            raise SpcliError(f"--format {kind} contradicts its extension")
    taken: dict[Path, Source] = {}
    for source in sources.items:
        target = output / f"{source.stem}{suffix}" if sources.is_batch else output
        if target in taken:
            raise SpcliError(
                f"{taken[target].name} and {source.name} would both be written to {target}",
                "Rename one, or run them apart.",
            )
        taken[target] = source
    read = (path for source in sources.items for path in source.files)
    inputs = [path for path in (*read, *also_read) if path]
    check_target(*taken, inputs=inputs)
    return list(taken)
