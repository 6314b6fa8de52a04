"""Time spcli beside its peers, and print the worst ratios first. Exits with 1 if one is too low.

    python benchmarks/speed.py SCANS [--only TABLE...] [--seed N] [--docs]

SCANS holds the files that scan_files.py names. Peers that are not installed are left out: spconv,
MinkowskiEngine, Open3D and PDAL.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from measure import markdown
from sides import BASELINE, Case, Cost, Peer, Setup

MANUAL = Path(__file__).parents[1] / "docs" / "performance.md"
_WORST_SHOWN = 15
_LEAST_MEAN_RATIO = {"forwards": 5, "with gradients": 3.5}  # Of the layers in a spconv script.


@dataclass(frozen=True)
class Result:
    """A case through one interface."""

    case: Case
    interface: str
    ours: Cost
    peers: dict[Peer, Cost]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.case.title, self.interface)))

    def ratio(self, peer: Peer) -> float:
        return self.peers[peer].seconds / self.ours.seconds


def tables() -> dict[str, Callable[[Setup], Iterable[Case]]]:
    """The imports wait until here, since each library's process imports this module too."""
    import command_cases
    import layer_cases
    import network_cases

    return {
        "layers": layer_cases.layers,
        "networks": network_cases.networks,
        "precisions": network_cases.precisions,
        "cores": network_cases.cores,
        "scripts": network_cases.scripts,
        "load": network_cases.load,
        "detectors": network_cases.detectors,
        "voxelizing": network_cases.voxelizing,
        "reading": command_cases.reading,
        "sweeps": command_cases.sweeps,
        "surveys": command_cases.surveys,
    }


def measure(case: Case, threads: int, rounds: int) -> Iterator[Result]:
    """Check that the sides give the same values, and then time them in turns."""
    sides = [*case.ours.values(), *(peer.side for peer in case.peers)]
    names = [*case.ours, *(peer.name for peer in case.peers)]
    expected, *others = (side.start(threads) for side in sides)
    for name, values in zip(names[1:], others, strict=True):
        if case.tolerance is not None and values is not None:
            allowed = case.tolerance * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(
                values, expected, 0, allowed, err_msg=f"{case.title}: {name}"
            )
    taken: list[list[Cost]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, costs in zip(sides, taken, strict=True):
            costs.append(side.cost())
    for side in sides:
        side.stop()
    typical = [
        Cost(median(c.seconds for c in costs), max(c.megabytes or 0 for c in costs) or None)
        for costs in taken
    ]
    peers = dict(zip(case.peers, typical[len(case.ours) :], strict=True))
    for interface, ours in zip(case.ours, typical, strict=False):
        yield Result(case, interface, ours, peers)


def described(cost: Cost) -> str:
    scale, unit = next(u for u in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if cost.seconds * u[0] >= 1)
    amount = cost.seconds * scale
    memory = f", {cost.megabytes:,.0f} MB" if cost.megabytes else ""
    return f"{amount:.{int(amount < 20)}f} {unit}{memory}"


def times(ratio: float) -> str:
    return f"{ratio:.{1 + (ratio < 2)}f}x"


def table(results: Sequence[Result], without: str = "") -> str:
    """A row for each result, and a column for each peer."""
    names = dict.fromkeys(p.name for r in results for p in r.peers if p.name != without)
    rows = []
    for result in results:
        cells = {
            peer.name: f"**{times(result.ratio(peer))}** ({described(cost)})"
            for peer, cost in result.peers.items()
        }
        rows.append([result.title, described(result.ours), *(cells.get(n, "") for n in names)])
    return markdown(["Work", "spcli", *names], rows)


def layer_ratios(results: Sequence[Result]) -> dict[str, dict[str, list[float]]]:
    """The ratios to each layer's fastest peer, by interface and then by direction."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in (result for result in results if result.peers):
        direction = result.case.title.rpartition(", ")[2]
        ratios[result.interface][direction].append(min(map(result.ratio, result.peers)))
    return ratios


def layer_summary(results: Sequence[Result]) -> str:
    rows = [
        (interface, direction, len(each), times(geometric_mean(each)), times(min(each)))
        for interface, directions in layer_ratios(results).items()
        for direction, each in directions.items()
    ]
    return markdown(["Interface", "Direction", "Layers", "Geometric mean", "Worst"], rows)


def worst_first(results: Sequence[Result]) -> list[tuple[float, Result, Peer]]:
    """Each ratio over the least that is allowed for it, so that under 1 is a miss."""
    margins = [
        (r.ratio(p) / p.least_ratio, r, p) for r in results for p in r.peers if p.least_ratio
    ]
    return sorted(margins, key=lambda each: each[0])


def misses(results: dict[str, list[Result]]) -> Iterator[str]:
    every = [result for each in results.values() for result in each]
    if count := sum(margin < 1 for margin, *_ in worst_first(every)):
        yield f"{count} ratios are under their least"
    for result in every:
        if (most := result.case.most_megabytes) and (result.ours.megabytes or 0) > most:
            yield f"{result.title} takes over {most:,} MB"
    for direction, each in layer_ratios(results.get("layers", []))["spconv's API"].items():
        if geometric_mean(each) < (least := _LEAST_MEAN_RATIO[direction]):
            yield f"the layers of spconv's API, {direction}, have a mean under {least}x"


def write_manual(name: str, text: str) -> None:
    between = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    MANUAL.write_text(re.sub(between, lambda _: f"{text}\n\n", MANUAL.read_text(), count=1))


def main() -> int:
    from spcli.machine import processor_name

    cases = tables()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases, metavar="TABLE")
    parser.add_argument("--matching", default="", help="only the cases whose title has this regex")
    parser.add_argument("--seed", type=int, default=0, help="from which the layers are drawn")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of the generated inputs")
    parser.add_argument("--tile", type=Path, help="a real LAZ, to lay the large survey out from")
    parser.add_argument("--baseline", type=Path, help="another spcli, from pip install --target")
    parser.add_argument("--docs", action="store_true", help=f"rewrite the tables in {MANUAL.name}")
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(given.threads)
    scans, baseline, tile = (p and p.resolve() for p in (given.scans, given.baseline, given.tile))
    results: dict[str, list[Result]] = {}
    for name in given.only:
        with tempfile.TemporaryDirectory() as scratch:
            setup = Setup(
                scans, Path(scratch), given.threads, given.seed, given.scale, baseline, tile
            )
            chosen = (case for case in cases[name](setup) if re.search(given.matching, case.title))
            results[name] = found = [
                result for case in chosen for result in measure(case, given.threads, given.rounds)
            ]
        drawn = f", seed {given.seed}" if name == "layers" else ""
        method = f"{processor_name()}, {given.threads} threads{drawn}, medians of {given.rounds}."
        summary = layer_summary(found) if name == "layers" else table(found, BASELINE)
        print(f"## {name}", method, table(found), sep="\n\n", end="\n\n", flush=True)
        if name == "layers":
            print(summary, end="\n\n", flush=True)
        if given.docs:
            write_manual(name, f"{method}\n\n{summary}")
    worst = worst_first([result for each in results.values() for result in each])[:_WORST_SHOWN]
    rows = [(r.title, p.name, times(r.ratio(p)), times(p.least_ratio)) for _, r, p in worst]
    print("## The worst first", markdown(["Work", "Peer", "Ratio", "Least"], rows), sep="\n\n")
    missed = list(misses(results))
    print(*(f"\nMissed: {each}." for each in missed), sep="")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
