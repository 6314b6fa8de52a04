"""Timing that keeps ratios fair on a machine whose speed drifts."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

SPCLI = Path(sys.executable).with_name("spcli")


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
