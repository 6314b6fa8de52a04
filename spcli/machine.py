"""Facts about the computer that spcli runs on."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def default_threads() -> int:
    """The processors that this process may use, within its container's CPU limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cgroup_cpu_limits()])


def shorten_idle_spinning() -> None:
    """Have idle threads sleep sooner, in libraries that are not loaded yet and in child processes.

    OpenBLAS's spin for a tenth of a second, beside the core's. OpenMP's, which torch uses, spin for
    milliseconds: on a busy machine that makes a script ten times as slow as its share of the cores.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's cgroup and those above it, and whether each is version 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 may list cpuacct,cpu for a folder named cpu,cpuacct, or only cpu.
        names = [controllers, ",".join(sorted(controllers.split(","))), controller]
        mounts = [root / "sys/fs/cgroup" / name for name in names]
        mount = next(filter(Path.is_dir, mounts), mounts[0])
        # A container sees its own group at the mount's root, which is the last of these.
        for level in (Path(group), *Path(group).parents):
            yield mount / str(level).lstrip("/"), not controllers


def cgroup_cpu_limits(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota of each cgroup that has one, in whole processors."""
    for folder, unified in _cgroup_folders("cpu", root):
        files = ("cpu.max",) if unified else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in files for word in _text(folder / name).split()]
        if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take, within its container's and its own limits."""
    rooms = [_figure(root / "proc/meminfo", "MemAvailable:") * 1024 or _free_memory()]
    for folder, unified in _cgroup_folders("memory", root):
        limit = _text(folder / ("memory.max" if unified else "memory.limit_in_bytes")).strip()
        if limit.isdigit():  # The page cache is given up on demand, so it is not counted.
            held = ("anon", "shmem") if unified else ("total_rss", "total_shmem")
            rooms.append(int(limit) - sum(_figure(folder / "memory.stat", key) for key in held))
    for kind, taken in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(most - getattr(_own_memory(), taken, 0))  # Only Linux tells `data`.
    return max(0, min(rooms))


def resident_memory() -> int:
    return int(_own_memory().rss)


def _own_memory() -> Any:
    import psutil  # It is slow to load, and a job on Linux without limits never needs it.

    return psutil.Process().memory_info()


def _free_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def _figure(path: Path, key: str) -> int:
    lines = (line.split() for line in _text(path).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [key]), 0)


def processor_name() -> str:
    facts = {}
    for line in _text(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines():
        key, _, value = line.partition(":")
        facts[key.strip()] = value.strip()
    if "model name" not in facts:
        return os.uname().machine
    # Virtual machines often hide the exact name, but not the generation.
    generation = (
        f" (family {facts['cpu family']}, model {facts['model']})" if "model" in facts else ""
    )
    return facts["model name"] + generation


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
