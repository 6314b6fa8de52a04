"""A job over 200 sweeps, and one large LAZ in bounded memory. Exits with 1 if a target is missed.

python benchmarks/jobs.py SCANS [--only sweeps|survey]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import laspy
import numpy as np
from measure import SPCLI, Cost, Targets, command_cost, print_markdown
from scans import SCANS, turned, write_sweeps

from spcli.machine import processor_name


def sweeps(scans: Path, scratch: Path, sweep_count: int, rounds: int, targets: Targets) -> None:
    scan, many, few = scans / SCANS["second"][0], scratch / "many", scratch / "few"
    write_sweeps(many, scan, sweep_count)
    write_sweeps(few, scan, sweep_count // 10)

    def network() -> float:
        command = [str(SPCLI), "bench", "second", str(scan), "--repeat", "40", "--json"]
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return float(report["files"][0]["seconds"])

    def job(folder: Path) -> Cost:
        cost = command_cost([SPCLI, "run", "second", folder, "-o", scratch / "ours"])
        shutil.rmtree(scratch / "ours")
        return cost

    loop = [
        sys.executable,
        Path(__file__).with_name("spconv_script.py"),
        many,
        scratch / "theirs",
        2,
    ]
    alone, costs = [network()], []
    for _ in range(rounds):
        costs.append(job(many))
        alone.append(network())
    small, theirs = job(few), command_cost(loop)
    rate, best = sweep_count / median(cost.seconds for cost in costs), 1 / median(alone)
    memory = max(cost.megabytes for cost in costs)
    targets.require(rate >= 0.8 * best, "80% of the network's rate")
    targets.require(rate >= 3 * sweep_count / theirs.seconds, "three times the spconv loop")
    targets.require(memory <= 1.15 * small.megabytes, "flat memory")
    rows = [
        ("The network alone", f"{best:.1f}", "100%", "-"),
        (
            "`spcli run`",
            f"{rate:.1f}",
            f"{rate / best:.0%}",
            f"{memory:.0f} MB ({small.megabytes:.0f} MB for a tenth)",
        ),
        (
            "A spconv loop",
            f"{sweep_count / theirs.seconds:.1f}",
            f"{sweep_count / theirs.seconds / best:.0%}",
            f"{theirs.megabytes:.0f} MB",
        ),
    ]
    print_markdown(
        (f"`second` on {sweep_count} sweeps", "Sweeps a second", "Share", "Peak memory"), rows
    )


def write_survey(path: Path, sweep: np.ndarray, count: int) -> None:
    """Overlapping sweeps, 60 m apart on a square grid, in map coordinates."""
    header = laspy.LasHeader(point_format=6)
    header.scales, header.offsets = np.full(3, 0.001), np.array([500_000.0, 5_400_000, 0])
    copies = -(-count // len(sweep))
    with laspy.open(path, "w", header=header) as writer:
        for index in range(copies):
            points = turned(sweep, index)[: count - index * len(sweep)]
            place = np.array([*divmod(index, round(copies**0.5)), 0]) * 60 + header.offsets
            record = laspy.ScaleAwarePointRecord.zeros(len(points), header=header)
            record.x, record.y, record.z = (points[:, :3] + place).T
            record.intensity = (points[:, 3] * 65535).astype(np.uint16)
            writer.write_points(record)


def survey(scans: Path, scratch: Path, points: int, targets: Targets) -> None:
    sweep = np.fromfile(scans / SCANS["minkunet"][0], np.float32).reshape(-1, 4)
    source, labelled, rows, paces = scratch / "survey.laz", scratch / "labelled.laz", [], []
    fit = "--recenter", "--field", "intensity=intensity/65535"
    for count in (points // 8, points // 4, points):
        write_survey(source, sweep, count)
        cost = command_cost(
            [
                SPCLI,
                "run",
                "minkunet",
                source,
                "--seed=0",
                *fit,
                "--max-memory",
                "2G",
                "-o",
                labelled,
            ]
        )
        with laspy.open(labelled) as written:
            targets.require(written.header.point_count == count, "every point written")
        targets.require(cost.megabytes <= 2000, f"{count:,} points within 2 GB")
        paces.append(cost.seconds / count * 1e6)
        rows.append(
            (
                f"{count:,}",
                f"{cost.seconds:.0f} s",
                f"{paces[-1]:.1f} s",
                f"{cost.megabytes:,.0f} MB",
            )
        )
    targets.require(paces[-1] <= 1.25 * paces[-2], "time in step with the points")
    print_markdown(("Points", "Time", "For each million", "Peak memory"), rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--only", choices=["sweeps", "survey"])
    parser.add_argument("--sweeps", type=int, default=200)
    parser.add_argument("--points", type=int, default=20_000_000, help="of the largest survey")
    parser.add_argument("--rounds", type=int, default=5)
    given, targets = parser.parse_args(), Targets()
    print(f"{processor_name()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        if given.only != "survey":
            sweeps(given.scans, Path(scratch), given.sweeps, given.rounds, targets)
        if given.only != "sweeps":
            survey(given.scans, Path(scratch), given.points, targets)
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
