"""Facts about the computer that spcli runs on."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def default_threads() -> int:
    """The processors that this process may use, within its container's CPU limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cgroup_cpu_limits()])


def cgroup_cpu_limits(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quotas of this process's cgroup and those above it, in whole processors."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container sees its own group at the mount's root, which is the last of these.
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / str(level).lstrip("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in files for word in _text(folder / name).split()]
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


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
