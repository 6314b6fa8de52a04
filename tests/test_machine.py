"""A container's limits, from cgroup files as the kernel lays them out."""

from pathlib import Path

import pytest

from spcli.machine import available_memory, cgroup_cpu_limits


def lay_out(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return Path.cwd()


@pytest.mark.parametrize("listed", ["cpuacct,cpu", "cpu,cpuacct"])
@pytest.mark.parametrize("mounted", ["cpu,cpuacct", "cpu"])
def test_version_1_names_its_controllers_in_any_order(listed, mounted):
    files = {
        "proc/self/cgroup": f"5:cpuset:/\n4:{listed}:/docker/abc\n0::/",
        f"sys/fs/cgroup/{mounted}/cpu.cfs_quota_us": "250000",
        f"sys/fs/cgroup/{mounted}/cpu.cfs_period_us": "100000",
    }
    assert list(cgroup_cpu_limits(lay_out(files))) == [3]


def test_a_containers_memory_limit_counts():
    files = {
        "proc/self/cgroup": "0::/jobs/one",
        "sys/fs/cgroup/jobs/one/memory.max": "max",
        "sys/fs/cgroup/jobs/memory.max": "5000000",
        "sys/fs/cgroup/jobs/memory.stat": "anon 1000000\nfile 3000000\nshmem 500000",
    }
    assert available_memory(lay_out(files)) == 3_500_000


def test_without_a_container_the_available_memory_counts():
    files = {"proc/meminfo": "MemTotal: 9000 kB\nMemFree: 100 kB\nMemAvailable:    3000 kB"}
    assert available_memory(lay_out(files)) == 3_072_000
