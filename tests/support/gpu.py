"""Running torch code on the CUDA core, on a GPU or on the emulator, and counting what it does."""

import os
import tempfile
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from spcli.nn import bridge

EMULATED = "EMULATOR_ORDER" in os.environ


def emulator_only(monkeypatch):
    """A GPU skips this test, so the kernels that it launches do not count as tested there."""
    if not EMULATED:
        pytest.skip("needs the emulator")
    monkeypatch.delenv("EMULATOR_KERNELS", raising=False)


def torch_gpu(monkeypatch):
    """The torch device whose tensors reach the CUDA core. The emulator's memory is the host's."""
    if not EMULATED:
        if not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        return "cuda"
    monkeypatch.setenv("EMULATOR_HOST_ALLOCATES", "1")
    emulated = bridge.CudaBridge(0, 0, lambda count: torch.full([count], np.nan))
    monkeypatch.setattr(bridge, "_on_cpu", lambda threads: emulated)
    return "cpu"


class _TorchOperations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self._counts.update(["torch", str(operation)])
        return operation(*arguments, **keywords or {})


@contextmanager
def counting():
    """Counts torch's operations, as "torch" and by name, and the emulator's calls of the driver.

    Those are "launch", "memset", "upload", "download" and "synchronize". Read them after the block.
    """
    counts = Counter()
    with tempfile.NamedTemporaryFile("r") as log, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMULATOR_LOG", log.name)
        with _TorchOperations(counts):
            yield counts
        counts.update(line.split()[0] for line in log)
