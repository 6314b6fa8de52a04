"""Opening a device by a name such as `cpu:avx2`. There is never a fallback to another device."""

import re

from spcli.backends import cpu, cuda
from spcli.backends.compiled import UnavailableDeviceError
from spcli.backends.protocol import Device
from spcli.errors import SpcliError, listing
from spcli.machine import default_threads

MAX_THREADS = 1024


def cpu_devices() -> list[str]:
    return [f"cpu:{name}" for name in cpu.instruction_sets()]


def gpu_devices() -> list[str]:
    """The names of the GPUs. Calling this starts the CUDA driver."""
    return [f"cuda:{index}" for index in range(cuda.gpu_count())]


def can_open(name: str) -> bool:
    try:
        open_device(name)
    except UnavailableDeviceError:
        return False
    return True


def full_name(name: str) -> str:
    return {"cpu": cpu_devices()[0], "cuda": "cuda:0"}.get(name, name)


def open_device(name: str = "cpu", threads: int | None = None) -> Device:
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise SpcliError(f"cannot run on {threads} threads", f"Give 1 to {MAX_THREADS}.")
    kind, _, which = full_name(name).partition(":")
    if kind == "cuda" and re.fullmatch(r"[0-9]{1,4}", which):
        return cuda.CudaBackend(int(which), threads or default_threads())
    if kind == "cpu" and which in cpu.instruction_sets():
        return cpu.CpuBackend(which, threads or default_threads())
    known = kind == "cpu" and which in cpu.INSTRUCTION_SETS
    cause = "this processor lacks those instructions" if known else "there is no such device"
    choices = listing(["cpu", *cpu_devices(), "cuda", "cuda:N"])
    raise UnavailableDeviceError.of(name, cause, f"The devices are: {choices}.")
