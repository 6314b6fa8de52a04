"""Time and peak memory of the streaming commands on one large LAZ, beside laspy and PDAL.

python benchmarks/large_clouds.py [TILE] [--points N] [--write SURVEY.laz]

The survey is laid out from copies of TILE. Exits with 1 if a command exceeds its time or memory.
"""

import argparse
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import laspy
from measure import SPCLI, Cost, Targets, command_costs, print_markdown

import spcli
from spcli.io.clouds.writers import write_cloud
from spcli.machine import processor_name

_LASPY_READ = """
import sys, laspy
with laspy.open(sys.argv[1]) as reader:
    for points in reader.chunk_iterator(1_000_000):
        pass
"""
_LASPY_COPY = """
import sys, laspy
_, source, target = sys.argv
with laspy.open(source) as reader, laspy.open(target, "w", header=reader.header) as writer:
    for points in reader.chunk_iterator(1_000_000):
        writer.write_points(points)
"""


@dataclass(frozen=True)
class Row:
    title: str
    arguments: tuple[object, ...]
    baseline: str  # Which of laspy's times the command is held to.
    allowed_ratio: float
    allowed_megabytes: float  # Infinite where the memory may grow with the survey.
    pdal_arguments: tuple[object, ...] = ()


def load_tile(tile: str, scratch: Path) -> laspy.LasData:
    if Path(tile).suffix.lower() in (".las", ".laz"):
        return laspy.read(tile)
    write_cloud(scratch / "tile.las", spcli.read_cloud(tile))
    return laspy.read(scratch / "tile.las")


def write_survey(path: Path, tile: laspy.LasData, points: int) -> None:
    """Copies of the tile on a grid, mirrored so that the terrain is continuous across the seams."""
    copies = math.ceil(points / len(tile))
    columns = math.ceil(math.sqrt(copies))
    with laspy.open(path, "w", header=tile.header) as writer:
        for index in range(copies):
            records = tile.points[: points - index * len(tile)].copy()
            for axis, place in zip("XY", divmod(index, columns), strict=True):
                low, high = tile.points.array[axis].min(), tile.points.array[axis].max()
                values = records.array[axis]
                if place % 2:
                    values[:] = high - (values - low)
                values += place * (high - low + 1)
            writer.write_points(records)


def rows_for(survey: Path, out: Path, points: int) -> list[Row]:
    run = ("run", "airborne", survey, "-o", out)
    return [
        Row("`info`", ("info", survey), "read", 1.5, 500, ("info", "--stats", survey)),
        Row(
            "`convert` to LAZ",
            ("convert", survey, out),
            "read and write",
            1.5,
            500,
            ("translate", survey, out, "--writers.las.forward=all"),
        ),
        Row("`view -o`", ("view", survey, "-o", out.with_suffix(".png")), "read", 3, 700),
        Row("`run airborne`", run, "read and write", 2.5, 1500 if points < 1e7 else math.inf),
        Row(
            "The same with `--max-memory 1G`",
            (*run, "--max-memory", "1G"),
            "read and write",
            3.5,
            1000,
        ),
    ]


def measure(survey: Path, scratch: Path, points: int, rounds: int) -> int:
    out, targets = scratch / "out.laz", Targets()
    rows, pdal = rows_for(survey, out, points), shutil.which("pdal")
    commands: dict[str, list[object]] = {
        "read": [sys.executable, "-c", _LASPY_READ, survey],
        "read and write": [sys.executable, "-c", _LASPY_COPY, survey, out],
    }
    for row in rows:
        commands[row.title] = [SPCLI, *row.arguments]
        if pdal and row.pdal_arguments:
            commands[f"PDAL {row.title}"] = [pdal, *row.pdal_arguments]
    costs = dict(zip(commands, command_costs(list(commands.values()), rounds), strict=True))
    table = []
    for row in rows:
        cost = costs[row.title]
        ratio = cost.seconds / costs[row.baseline].seconds
        targets.require(ratio <= row.allowed_ratio, f"{row.title} within {row.allowed_ratio}x")
        targets.require(
            cost.megabytes <= row.allowed_megabytes,
            f"{row.title} within {row.allowed_megabytes:,} MB",
        )
        peer = _described(costs.get(f"PDAL {row.title}"))
        table.append((row.title, _described(cost), f"{ratio:.1f}x its {row.baseline}", peer))
    print(f"{processor_name()}, {points:,} points\n")
    for baseline in ("read", "read and write"):
        print(f"laspy's {baseline}, in chunks: {_described(costs[baseline])}\n")
    print_markdown(("Command", "spcli", "Time over laspy's", "PDAL"), table)
    return targets.exit_code()


def _described(cost: Cost | None) -> str:
    return "-" if cost is None else f"{cost.seconds:.1f} s, {cost.megabytes:,.0f} MB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tile", nargs="?", default="sample:survey")
    parser.add_argument("--points", type=int, default=9_500_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", type=Path, help="only write the survey, to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        survey = arguments.write or scratch / "survey.laz"
        write_survey(survey, load_tile(arguments.tile, scratch), arguments.points)
        if arguments.write:
            return 0
        return measure(survey, scratch, arguments.points, arguments.rounds)


if __name__ == "__main__":
    sys.exit(main())
