"""A prediction of a network's time on more cores than this machine has.

One thread runs the work as it is cut for that many, and records each parallel region's tasks. The
replay deals them out as the thread pool does. It knows nothing of shared caches and memory
bandwidth, so real gains will be lower.
"""

import heapq
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sides import Cost

import spcli
from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.model import CompiledModel, Network

# Assumed costs of starting and joining a region, while the workers spin and once they sleep.
_AWAKE_SECONDS, _ASLEEP_SECONDS, _SPIN_SECONDS = 2e-6, 50e-6, 300e-6


def region_seconds(tasks: Sequence[float], cores: int) -> float:
    """Each worker takes its own stretch of the tasks, and then helps with the next stretches."""
    count = len(tasks)
    stretches = [deque(tasks[count * w // cores : count * (w + 1) // cores]) for w in range(cores)]
    free_at, end = [(0.0, worker) for worker in range(cores)], 0.0
    for _ in range(count):
        now, worker = heapq.heappop(free_at)
        now += next(filter(None, stretches[worker:] + stretches[:worker])).popleft()
        heapq.heappush(free_at, (now, worker))
        end = max(end, now)
    return end


@dataclass(eq=False)
class Predicted:
    """A side whose time is predicted. For one core it is simply measured."""

    preset: str
    scan: tuple[Path, dict[str, Any]]
    cores: int

    def start(self, threads: int) -> None:
        self._backend = CpuBackend(instruction_sets()[0], self.cores)
        self._model = CompiledModel(Network.load(self.preset), self._backend)
        path, layout = self.scan
        self._tensor = self._model.voxelize(spcli.read_cloud(path, **layout)).tensor
        self.cost()

    def cost(self) -> Cost:
        last_end, total = time.thread_time(), 0.0
        regions = self._backend.record_regions(lambda: self._model.run(self._tensor))
        finished = time.thread_time()
        for start, end, tasks in regions:
            serial, last_end = start - last_end, end
            waking = _AWAKE_SECONDS if serial < _SPIN_SECONDS else _ASLEEP_SECONDS
            total += serial + waking + region_seconds(tasks, self.cores)
        return Cost(total + finished - last_end)

    def stop(self) -> None:
        del self._backend, self._model, self._tensor
