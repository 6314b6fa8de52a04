"""From the INPUT arguments to a list of sources, and from -o to an output for each."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from spcli.errors import SpcliError, listing, located, warn
from spcli.formats import random_tensor
from spcli.formats.clouds import EXTENSIONS, SAMPLE_PREFIX, locate
from spcli.formats.dumps import split_pair
from spcli.formats.files import check_target


@dataclass(frozen=True)
class Source:
    name: str  # As the user would write it.
    path: Path | None
    stem: str  # Of its output, with the subfolders to mirror.
    partner: Path | None = None  # The second of a pair of arrays.


@dataclass(frozen=True)
class Sources:
    items: list[Source]
    is_batch: bool  # Then -o names a folder, and one bad file does not stop the rest.


def find_sources(arguments: Sequence[str], output: Path | None = None) -> Sources:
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
            elif path.is_dir():
                items += _in_folder(path, output)
                is_batch = True
            elif not path.exists() and any(mark in argument for mark in "*?["):
                items += _matching(argument)
                is_batch = True
            else:
                file = locate(argument) if argument.startswith(SAMPLE_PREFIX) else path
                items.append(Source(argument, file, file.stem))
    return Sources(items, is_batch)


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
        yield from (Path(root, name) for name in files if name[0] != ".")


def _in_folder(folder: Path, output: Path | None) -> list[Source]:
    files = sorted(_walk(folder, output))
    readable = [path for path in files if path.suffix.lower() in EXTENSIONS]
    if not readable:
        raise SpcliError(
            "the folder holds no clouds or tensors", f"spcli reads {listing(EXTENSIONS)}."
        )
    if others := [path.name for path in files if path.suffix.lower() not in EXTENSIONS]:
        warn(f"{folder}: left out {len(others):,} files of other kinds: {listing(others, 3)}")
    return [Source(str(p), p, str(p.relative_to(folder).with_suffix(""))) for p in readable]


def _matching(pattern: str) -> list[Source]:
    names = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    found = [Source(name, Path(name), Path(name).stem) for name in names if Path(name).is_file()]
    if not found:
        raise SpcliError("no file matches")
    return found


def plan_outputs(
    sources: Sources, output: Path | None, also_read: Sequence[Path | None] = ()
) -> list[Path | None]:
    """Where each source's results go. Clashes are refused before any work is done."""
    if output is None:
        return [None] * len(sources.items)
    with located(output):
        if sources.is_batch and (output.is_file() or output.suffix.lower() == ".npz"):
            raise SpcliError("with several inputs, a folder or a glob, -o names a folder")
        if not sources.is_batch and (output.suffix.lower() != ".npz" or output.is_dir()):
            raise SpcliError("with one input, -o names a file that ends in .npz")
    taken: dict[Path, Source] = {}
    for source in sources.items:
        target = output / f"{source.stem}.npz" if sources.is_batch else output
        if target in taken:
            raise SpcliError(
                f"{taken[target].name} and {source.name} would both be written to {target}",
                "Rename one, or run them apart.",
            )
        taken[target] = source
    read = (path for source in sources.items for path in (source.path, source.partner))
    inputs = [path for path in (*read, *also_read) if path]
    check_target(*taken, inputs=inputs)
    return list(taken)
