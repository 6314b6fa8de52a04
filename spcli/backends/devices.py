"""From a name such as `cpu:avx2` to a device. Nothing here ever falls back to another."""

import re

from spcli.backends import cpu
from spcli.backends.protocol import Device
from spcli.errors import SpcliError, listing
from spcli.machine import default_threads

MAX_THREADS = 1024


def available_devices() -> list[str]:
    return [f"cpu:{name}" for name in cpu.instruction_sets()]


def open_device(name: str = "cpu", threads: int | None = None) -> Device:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise SpcliError(f"cannot run on {threads} threads", f"Give 1 to {MAX_THREADS}.")
    available = available_devices()
    hint = f"The devices here are: {listing(['cpu', *available])}."
    if re.fullmatch(r"cuda(:[0-9]+)?", name):
        device = "cuda:0" if name == "cuda" else name
        raise SpcliError(f"{device} is not available: this build of spcli has no CUDA core", hint)
    if name != "cpu" and name not in available:
        known = name.removeprefix("cpu:") in cpu.INSTRUCTION_SETS and name.startswith("cpu:")
        cause = "this processor lacks those instructions" if known else "there is no such device"
        raise SpcliError(f"{name} is not available: {cause}", hint)
    chosen = available[0] if name == "cpu" else name
    return cpu.CpuBackend(chosen.removeprefix("cpu:"), threads or default_threads())
