"""The sides of a comparison: a call in a library's own process, or a whole command.

This module imports no spcli, since a side may need another build of it, or a library that spcli
would stand in for.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

BASELINE = "baseline"  # The peer that --baseline adds. The manual leaves it out.
_SHORTEST_TIMING = 0.02  # A quicker call is repeated for this many seconds.
# A child's peak memory starts at its parent's, so a small process of its own starts each command.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

# In a library's process: each prepared call, with its clock.
_calls: dict[int, tuple[Callable[[], Any], Callable[[], float]]] = {}


class Cost(NamedTuple):
    seconds: float
    megabytes: float | None = None  # The peak resident memory of a command.


class Side(Protocol):
    def start(self, threads: int) -> Any:
        """Prepare and warm up. Returns values that every side of the case must share, or None."""

    def cost(self) -> Cost: ...

    def stop(self) -> None: ...


class Library(NamedTuple):
    """What a side's process imports. By default, this spcli and the real peers."""

    stands_in: bool = False  # Whether `import spconv` and the like give spcli's versions.
    folder: Path | None = None  # Of another build of spcli.


@dataclass(frozen=True, eq=False)
class Call:
    """`prepare()` runs once in the library's process, and returns the call to time.

    That call returns features to compare, as a matrix in any order of rows, or None.
    """

    prepare: Callable[[], Callable[[], Any]]
    library: Library = field(default_factory=Library)

    def start(self, threads: int) -> Any:
        return _process(self.library).submit(_start, id(self), self.prepare, threads).result()

    def cost(self) -> Cost:
        return Cost(_process(self.library).submit(_seconds, id(self)).result())

    def stop(self) -> None:
        _process(self.library).submit(_stop, id(self)).result()


@dataclass(frozen=True, eq=False)
class Command:
    """Each run starts in an empty folder, so that no job resumes."""

    arguments: Sequence[object]
    environment: Mapping[str, str] = field(default_factory=dict)

    def start(self, threads: int) -> None:
        """A command has nothing to warm up: its input was just written, and is in memory."""

    def cost(self) -> Cost:
        launch = [sys.executable, "-c", _LAUNCHER, *map(str, self.arguments)]
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, **self.environment}
            done = subprocess.run(
                launch, capture_output=True, text=True, cwd=folder, env=environment
            )
        if done.returncode:
            sys.exit(done.stderr)
        seconds, peak = map(float, done.stdout.split())
        return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6)

    def stop(self) -> None:
        pass


@dataclass(frozen=True, eq=False)
class UnderLoad:
    """A side that is timed beside busy loops, one for each of its threads."""

    side: Side
    threads: int

    def start(self, threads: int) -> Any:
        return self.side.start(threads)

    def cost(self) -> Cost:
        loop = [sys.executable, "-S", "-c", "print(flush=True)\nwhile True: pass"]
        with ExitStack() as stack:
            for _ in range(self.threads):
                busy = stack.enter_context(subprocess.Popen(loop, stdout=subprocess.PIPE))
                stack.callback(busy.kill)
                assert busy.stdout is not None and busy.stdout.readline()
            return self.side.cost()

    def stop(self) -> None:
        self.side.stop()


class Peer(NamedTuple):
    name: str
    side: Side
    least_ratio: float = 0  # Of its time over spcli's. A lower one is a miss.


@dataclass(frozen=True)
class Case:
    """One piece of work, through each of spcli's interfaces and by each peer."""

    title: str
    ours: Mapping[str, Side]  # By interface, or by "" if there is only one.
    peers: Sequence[Peer] = ()
    tolerance: float | None = 1e-4  # Of the largest value. None if the sides' values may differ.
    most_megabytes: float | None = None


@dataclass(frozen=True)
class Setup:
    """What the tables of cases are made from."""

    scans: Path
    scratch: Path
    threads: int
    seed: int
    scale: float  # Of the inputs that are generated. Tests use a tiny one.
    baseline: Path | None  # The folder of another build of spcli.
    tile: Path | None  # A real airborne tile, from which the large survey is laid out.

    def on_baseline(self, side: Call | Command, least_ratio: float = 0.9) -> list[Peer]:
        """The same work by the other build, if there is one."""
        if self.baseline is None:
            return []
        if isinstance(side, Call):
            other: Side = replace(side, library=side.library._replace(folder=self.baseline))
        else:
            other = replace(side, environment={"PYTHONPATH": str(self.baseline)})
        return [Peer(BASELINE, other, least_ratio)]


def spcli(*arguments: object) -> Command:
    return Command([Path(sys.executable).with_name("spcli"), *arguments])


def if_installed(module: str, peer: Peer) -> list[Peer]:
    return [peer] if find_spec(module) or shutil.which(module) else []


@cache
def _process(library: Library) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _open, (library,))


def _open(library: Library) -> None:
    if library.folder is not None:
        sys.path.insert(0, str(library.folder))
    if library.stands_in:
        import spcli.compat

        spcli.compat.install()


def _start(key: int, prepare: Callable[[], Callable[[], Any]], threads: int) -> Any:
    """Returns the sorted values of the first and the last channel."""
    call = prepare()
    # One thread's processor time is its wall time, less what other programs took.
    _calls[key] = call, time.process_time if threads == 1 else time.perf_counter
    _set_torch_threads(1)  # On more, spconv returns a few wrong rows.
    features = call()
    _set_torch_threads(threads)
    call()
    _wait_until_idle()
    if features is None:
        return None
    features = features.detach() if hasattr(features, "detach") else features
    return np.sort(np.asarray(features)[:, [0, -1]], axis=0)


def _set_torch_threads(threads: int) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _seconds(key: int) -> float:
    call, clock = _calls[key]
    started, calls = clock(), 0
    while (taken := clock() - started) < _SHORTEST_TIMING or not calls:
        call()
        calls += 1
    _wait_until_idle()
    return taken / calls


def _wait_until_idle() -> None:
    """OpenMP's and OpenBLAS's threads spin after a call, which would slow the next side."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def _stop(key: int) -> None:
    _calls.pop(key, None)
