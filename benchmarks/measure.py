"""Timing that keeps ratios fair on a machine whose speed drifts."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

SPCLI = Path(sys.executable).with_name("spcli")

# A child's peak memory starts at its parent's, so a small process of its own starts each command.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def alternate(
    calls: Sequence[Callable[[], object]], rounds: int, pause: float = 0.03
) -> list[float]:
    """The median seconds of each call, taken in turns after one round to warm up."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + rounds):
        for call, taken in zip(calls, seconds, strict=True):
            time.sleep(pause)  # Until the other side's threads stop spinning.
            started = time.perf_counter()
            call()
            taken.append(time.perf_counter() - started)
    return [median(taken[1:]) for taken in seconds]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def command_cost(command: Sequence[object]) -> Cost:
    launch = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)


def command_costs(commands: Sequence[Sequence[object]], rounds: int) -> list[Cost]:
    """The median wall time and the highest resident memory of each command, run in turns.

    A first round warms up, and is timed only if `rounds` is 0.
    """
    costs = zip(*([command_cost(c) for c in commands] for _ in range(1 + rounds)), strict=True)
    return [
        Cost(
            median(cost.seconds for cost in taken[1:] or taken),
            max(cost.megabytes for cost in taken),
        )
        for taken in costs
    ]


class Targets:
    def __init__(self) -> None:
        self._missed: list[str] = []

    def require(self, holds: bool, target: str) -> None:
        if not holds:
            self._missed.append(target)

    def exit_code(self) -> int:
        for target in self._missed:
            print(f"Missed: {target}")
        return int(bool(self._missed))


def markdown(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = (headers, ["---"] * len(headers), *rows)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def print_markdown(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(markdown(headers, rows), end="\n\n", flush=True)
