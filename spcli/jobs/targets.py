"""From the output argument to a path for each source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spcli.errors import SpcliError, listing, located, option
from spcli.inputs.sources import MANIFEST_NAME, Source, Sources
from spcli.io.clouds.formats import EXTENSIONS, SUFFIXES
from spcli.io.clouds.writers import format_to_write
from spcli.io.files import allow_replacing, guard_writes, resolved
from spcli.io.pipes import PIPE, is_pipe, standard_output
from spcli.jobs.manifest import JobOutputs

DEFAULT_SUFFIX = ".npz"
SEQUENCE_SUFFIXES = (".mcap",)  # One such file takes all the inputs of a job.
RUN_SUFFIXES = (*SUFFIXES, ".json", *SEQUENCE_SUFFIXES)


@dataclass(frozen=True)
class Targets:
    """Where a job's results go: to one file, to a folder or nowhere."""

    sources: Sources
    suffix: str = DEFAULT_SUFFIX
    file: Path | None = None
    folder: Path | None = None  # Gets a file for each source, and a manifest.
    is_piped: bool = False  # The file stands in for standard output.

    @property
    def output(self) -> Path | None:
        return self.folder or self.file

    def name_of(self, target: Path) -> str:
        return PIPE if self.is_piped else str(target)

    def path_for(self, source: Source) -> Path | None:
        if self.folder is None:
            return self.file
        # A name that ends in .copc.laz promises an index which the output does not have.
        is_copc = self.suffix in (".las", ".laz") and source.stem.lower().endswith(".copc")
        stem = source.stem[: -len(".copc")] if is_copc else source.stem
        return self.folder / f"{stem}{self.suffix}"


def plan_targets(
    sources: Sources,
    output: Path | None,
    file_format: str | None,
    suffixes: Sequence[str],
    output_name: str | None = None,
) -> Targets:
    """Refuse, before any work is done, outputs that clash with each other or with an input.

    `output_name` is what messages call the output argument, where that is not an option.
    """
    suffix = f".{file_format.lower().lstrip('.')}" if file_format else None
    if suffix is not None and suffix not in suffixes:
        raise SpcliError(f"{option('format', file_format)} is not one of {listing(suffixes)}")
    if output is None:
        return Targets(sources)
    with located(output):
        if is_pipe(output):
            return _piped(sources, suffix)
        targets = _file_or_folder(
            sources, output, suffix, suffixes, output_name or option("output")
        )
    if targets.file is not None and targets.suffix in SUFFIXES:
        format_to_write(targets.file)
    written = [targets.file]
    if (folder := targets.folder) is not None:
        targets = _without_own_sidecars(targets)
        written = [*_distinct_paths(targets), folder / MANIFEST_NAME]
    guard_writes(written)
    return targets


def _piped(sources: Sources, suffix: str | None) -> Targets:
    if suffix is None:
        raise SpcliError(f"standard output has no extension, so give {option('format', 'EXT')}")
    if sources.is_batch and suffix not in SEQUENCE_SUFFIXES:
        raise SpcliError("standard output takes one input, not several, a folder, a glob or a bag")
    return Targets(sources, suffix, file=standard_output(suffix), is_piped=True)


def _file_or_folder(
    sources: Sources, output: Path, suffix: str | None, suffixes: Sequence[str], flag: str
) -> Targets:
    extension, is_folder = output.suffix.lower(), resolved(output).is_dir()
    if sources.is_batch and (
        is_folder or extension not in SEQUENCE_SUFFIXES or extension not in suffixes
    ):
        if not is_folder and (output.exists() or extension in (*RUN_SUFFIXES, *EXTENSIONS)):
            sequences = [each for each in SEQUENCE_SUFFIXES if each in suffixes]
            raise SpcliError(
                f"with several inputs, a folder, a glob or a bag, {flag} names a folder",
                f"One file takes them all only if it ends in {listing(sequences)}."
                if sequences
                else f"{option('format')} picks the extension of the files in it.",
            )
        return Targets(sources, suffix or DEFAULT_SUFFIX, folder=output)
    if is_folder or extension not in suffixes:
        raise SpcliError(f"with one input, {flag} names a file that ends in {listing(suffixes)}")
    if suffix not in (None, extension):
        raise SpcliError(f"{option('format', str(suffix)[1:])} contradicts its extension")
    return Targets(sources, extension, file=output)


def _distinct_paths(targets: Targets) -> list[Path | None]:
    taken: dict[Path | None, Source] = {}
    for source in targets.sources.items:
        if (path := targets.path_for(source)) in taken:
            raise SpcliError(
                f"{taken[path].name} and {source.name} would both be written to {path}",
                "Rename one, or run them apart.",
            )
        taken[path] = source
    return list(taken)


def _without_own_sidecars(targets: Targets) -> Targets:
    """Labels that the job wrote beside its scans are its outputs, and so it can resume."""
    if targets.suffix != ".label":
        return targets
    earlier = JobOutputs(targets.folder)

    def marked(source: Source) -> Source:
        path = targets.path_for(source)
        return (
            replace(source, own_output=resolved(path))
            if path and earlier.includes(path)
            else source
        )

    items = [marked(source) for source in targets.sources.items]
    allow_replacing(item.own_output for item in items if item.own_output)
    return replace(targets, sources=replace(targets.sources, items=items))
