"""A long call of the CPU core ends when it is told to, or when it would make too many sites."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from spcli.backends.compiled import SiteLimitError
from spcli.backends.devices import open_device
from spcli.backends.protocol import Epilogue
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision


def square(size, stride=1, transposed=False):
    return Geometry((size, size), (stride, stride), (0, 0), (1, 1), transposed)


def grid(core, side):
    return core.load_sites(np.int32(np.argwhere(np.ones((1, side, side)))))


# Each of these would run for a quarter of a minute or more, in little memory.
def long_convolution(core):
    sites = grid(core, 128)
    pairs = core.kernel_map(sites, sites, square(5))
    core.count_pairs(pairs)
    kernel = core.load_kernel(np.ones((256, 256, 5, 5), np.float32), None, Precision.FP32)
    features = np.ones((len(sites), 256), np.float32)
    return lambda: core.convolve(features, pairs, kernel, Epilogue())


def long_search_for_sites(core):
    sites = grid(core, 500)
    return lambda: core.output_sites(sites, square(500, transposed=True), None)


def long_kernel_map(core):
    sites = core.load_sites(np.int32([[0, 1000 * x, 1000 * y] for x, y in np.ndindex(400, 400)]))
    return lambda: core.count_pairs(core.kernel_map(sites, sites, square(600)))


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("prepare", [long_convolution, long_search_for_sites, long_kernel_map])
def test_a_signal_ends_the_call_and_the_device_still_works(prepare, threads):
    core = open_device("cpu:portable", threads)
    call = prepare(core)
    before = signal.signal(signal.SIGUSR1, stop)
    started = time.process_time()
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR1]).start()
    try:
        with pytest.raises(Stop):
            call()
    finally:
        signal.signal(signal.SIGUSR1, before)
    # Python would run the handler after a whole call too. A busy machine adds no processor time.
    assert time.process_time() - started < 3
    assert len(core.output_sites(grid(core, 200), square(2, 2), None)) == 100 * 100


def test_another_thread_cancels_the_call():
    core = open_device("cpu", 2)
    call = long_search_for_sites(core)
    threading.Timer(0.05, core.cancel).start()
    with pytest.raises(KeyboardInterrupt):
        call()


def test_the_limit_on_sites_is_exact():
    core = open_device("cpu", 2)
    with pytest.raises(SiteLimitError, match="more than 899 sites"):
        core.output_sites(grid(core, 10), square(3, 3, True), None, limit=899)
    assert len(core.output_sites(grid(core, 10), square(3, 3, True), None, limit=900)) == 900


REFUSAL = """
import numpy as np, pytest
from spcli.backends.compiled import SiteLimitError
from spcli.backends.devices import open_device
from spcli.data.geometry import Geometry
core, axes = open_device("cpu", 2), {}
sites = core.load_sites(np.int32(np.argwhere(np.ones((1, *[40] * axes)))))
size = ({},) * axes
with pytest.raises(SiteLimitError):
    core.output_sites(sites, Geometry(size, size, (0,) * axes, (1,) * axes, True), None, 10**6)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("axes", "size"), [(2, 800), (3, 25)])
def test_a_billion_sites_are_refused_in_little_memory(axes, size):
    peak_kilobytes = subprocess.check_output([sys.executable, "-c", REFUSAL.format(axes, size)])
    assert int(peak_kilobytes) < 150_000
