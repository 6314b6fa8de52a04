"""What `run` and `voxelize` share: a job's options, and the printing of its results."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.cli import output
from spcli.errors import SpcliError

if TYPE_CHECKING:
    from spcli.jobs.facts import RunReport
    from spcli.jobs.recipe import Limits, Recipe
    from spcli.jobs.targets import Targets
    from spcli.outputs.kind import OutputKind

_MOST_ROWS = 50
_MOST_BOXES = 20


@dataclass(frozen=True)
class JobOptions:
    force: Annotated[bool, Option("--force", help="Redo the files that are done already.")] = False
    min_kept: Annotated[
        float, Option(metavar="SHARE", help="Fail a file of which fewer points are kept: 0 to 1.")
    ] = 0.0
    tile: Annotated[
        float | None, Option(metavar="METRES", help="Work in tiles. The results are the same.")
    ] = None
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Stay within this, such as 2G, by using tiles.")
    ] = None
    mosaic: Annotated[
        bool, Option("--mosaic", help="The inputs are adjacent parts of one cloud.")
    ] = False
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS|local", help="A Dask scheduler to run on.")
    ] = None

    def limits(self) -> "Limits":
        from spcli.jobs.memory import parse_bytes
        from spcli.jobs.recipe import Limits

        if self.tile is not None and not 0 < self.tile < math.inf:
            raise SpcliError(f"--tile {self.tile:g} is not a length above zero")
        if not 0 <= self.min_kept <= 1:
            raise SpcliError(f"--min-kept {self.min_kept:g} is not a share from 0 to 1")
        memory = None if self.max_memory is None else parse_bytes(self.max_memory)
        return Limits(self.tile, memory, self.mosaic, self.min_kept)

    def own_device(self, device: str) -> str:
        """The machine that starts a cluster's job needs none of its devices."""
        return device if self.cluster is None else "cpu"

    def run(
        self, recipe: "Recipe", targets: "Targets", device: str, threads: int | None
    ) -> list["RunReport"]:
        from spcli.jobs.job import run_job
        from spcli.jobs.workers import Placement

        placement = Placement(self.cluster, device, threads, output.as_flag)
        return run_job(recipe, targets, placement, output.file_printer(), self.force)


def print_results(file: "RunReport") -> None:
    """The count of each class, or the best boxes."""
    if classes := file.get("classes"):
        total = max(sum(each["points"] for each in classes), 1)
        rows = [(c["name"], c["points"], f"{c['points'] / total:.1%}") for c in classes]
        output.say()
        output.print_table(("predicted class", "points>", "share>"), rows)
        if "mean_confidence" in file:
            output.say(f"The mean confidence is {file['mean_confidence']:.3f}.")
        if (others := file["points"] - sum(each["points"] for each in classes)) > 0:
            output.say(f"The model gave no class to the other {others:,} points.")
    if boxes := sorted(file.get("detections", ()), key=lambda box: -box["score"]):
        numbers = [
            (b["score"], *b["center"], *b["size"], b["heading"]) for b in boxes[:_MOST_BOXES]
        ]
        table = [
            (b["class"], *(f"{n:.2f}" for n in row)) for b, row in zip(boxes, numbers, strict=False)
        ]
        headers = "score", "x", "y", "z", "length", "width", "height", "heading"
        output.say()
        output.print_table(("class", *(f"{header}>" for header in headers)), table)
    if "detections" in file and not 0 < len(boxes) <= _MOST_BOXES:
        tally = ", ".join(f"{n:,} {name}" for name, n in Counter(b["class"] for b in boxes).items())
        output.say("", f"These score highest of {tally}." if boxes else "No box was found.")


def print_written(kind: "OutputKind", file: "RunReport") -> None:
    output.say("", f"Wrote {kind.contents(file)} to {file['output']}.")
    for loss in file.get("losses", ()):
        output.say(f"  {loss}")


def print_summary(files: Sequence["RunReport"], started: float) -> None:
    """A long job lists only the files that failed or were empty."""
    from spcli.jobs.facts import to_review
    from spcli.jobs.loop import label, status

    shown = files if len(files) <= _MOST_ROWS else [f for f in files if f["status"] != "ok"]

    def counts(file: "RunReport") -> list[int | None]:
        kept = (file.get("point_counts") or {}).get("kept")
        return [file.get("points"), kept, file.get("voxels")]

    rows = [(label(file), status(file), *counts(file), file.get("output")) for file in shown]
    totals = [sum(filter(None, column)) for column in zip(*map(counts, files), strict=True)]
    headers = ("file", "status", "points>", "kept>", "voxels>", "output")
    total = (f"all {len(files):,}", "", *totals, "")
    if rows:
        output.print_table(headers, rows, total, {"failed": "bold red", "empty": "yellow"})
    else:
        output.print_table(headers, [total])
    tally = Counter(map(status, files))
    words = ", ".join(f"{count:,} {word}" for word, count in tally.items())
    output.say("", f"{words}, in {time.monotonic() - started:,.1f} s.")
    for loss, count in Counter(loss for f in files for loss in f.get("losses", ())).most_common(5):
        output.say(f"In {output.counted(count, 'output')}: {loss}")
    if tally["skipped"]:
        output.say("Skipped files were done before, in the same way. --force redoes them.")
    if doubtful := to_review(files):
        output.say("", "Most worth a review, since the model is least sure of them:")
        ranked = [
            (file["output"] or label(file), file["points"], f"{file['mean_confidence']:.3f}")
            for file in doubtful
        ]
        output.print_table(("file", "points>", "mean confidence>"), ranked)
