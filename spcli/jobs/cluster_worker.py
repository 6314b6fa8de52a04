"""A job's part on each Dask worker: its recipe, its device and its share of the memory."""

import asyncio
import os
import pickle
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import distributed
import filelock

from spcli import __version__
from spcli.backends.compiled import CompiledBackend
from spcli.backends.devices import gpu_devices, open_device
from spcli.errors import DeviceError, FatalError, collecting_warnings, spelling_options, warn
from spcli.jobs.memory import amount, working_memory
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import Placement
from spcli.machine import available_memory

T = TypeVar("T")

_USABLE_SHARE = 0.7  # Dask pauses a worker at 80% of its limit.
_CHECKS_FOR_STOPPED_TASKS = 20


class JobPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """The scheduler hands it to each worker once, also to those that join later."""

    def __init__(
        self, name: str, recipe: Recipe, placement: Placement, workers_on_host: dict[str, int]
    ) -> None:
        self._name, self._placement, self._workers_on_host = name, placement, workers_on_host
        self._version, self._packed = __version__, pickle.dumps(recipe)
        self._recipe: Recipe | None = None
        self._running: set[int] = set()  # The threads that run its tasks.

    def setup(self, worker: Any) -> None:
        self._worker, self._lock, self._cleanup = worker, threading.Lock(), ExitStack()
        self._cleanup.enter_context(spelling_options(self._placement.spell_option))

    async def teardown(self, worker: Any) -> None:
        """If the job was stopped, end its running tasks before it removes their partial files."""
        for _ in range(_CHECKS_FOR_STOPPED_TASKS):
            if not self._running:
                break
            if self._recipe is not None and isinstance(self._recipe.model.device, CompiledBackend):
                self._recipe.model.device.cancel()
            await asyncio.sleep(0.05)
        self._cleanup.close()

    def run(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._running.add(thread := threading.get_ident())
        try:
            return function(self._loaded_recipe(), *arguments)
        except KeyboardInterrupt:  # From `teardown`. Dask would take it for the worker's own end.
            raise FatalError("the job was stopped") from None
        finally:
            self._running.discard(thread)

    def _loaded_recipe(self) -> Recipe:
        with self._lock:
            if self._recipe is None:
                self._recipe = self._unpack()
            return self._recipe

    def _unpack(self) -> Recipe:
        worker, placement = self._worker, self._placement
        if self._version != __version__:
            raise FatalError(f"{worker.address} has spcli {__version__}, not {self._version}")
        tasks = worker.state.nthreads
        recipe: Recipe = pickle.loads(self._packed)  # From the job's own client.
        device = self._claim_gpu() if placement.device == "cuda" else placement.device
        recipe.model.move_to(open_device(device, placement.threads or (1 if tasks > 1 else None)))
        usable = int(_USABLE_SHARE * self._memory_limit())
        recipe.memory = min(working_memory(recipe.limits.max_memory), usable) // tasks
        return recipe

    def _memory_limit(self) -> int:
        """Dask's limit for this worker, or without one its share of the machine."""
        worker = self._worker
        share = available_memory() // self._workers_on_host.get(worker.ip, 1)
        limit = int(worker.memory_manager.memory_limit or share)
        if limit < share // 2:
            warn(
                f"{worker.address}: Dask limits this worker to {amount(limit)} of the "
                f"{amount(share)} that it could have. `dask worker --memory-limit 0` lifts that"
            )
        return limit

    def _claim_gpu(self) -> str:
        """Workers that see the same GPUs take one each."""
        names, visible = gpu_devices() or ["cuda"], os.environ.get("CUDA_VISIBLE_DEVICES", "all")
        if len(names) == 1:
            return names[0]  # A batch system calls each worker's own GPU number 0.
        for name in names:
            label = f"{self._name}-{visible.encode().hex()[:64]}-{name}"
            path = Path(tempfile.gettempdir(), f"{label}.lock")
            claim = filelock.FileLock(path, thread_local=False)
            try:
                claim.acquire(blocking=False)
            except filelock.Timeout:
                continue
            self._cleanup.callback(claim.release)
            self._cleanup.callback(path.unlink, missing_ok=True)
            return name
        raise DeviceError(
            f"cuda is not available to {self._worker.address}: each GPU there has a worker",
            "Start one worker for each GPU.",
        )


def run_on_worker(plugin: str, function: Callable[..., T], packed: bytes) -> tuple[T, list[str]]:
    """The function's result, and its warnings."""
    with collecting_warnings() as messages:
        job: JobPlugin = distributed.get_worker().plugins[plugin]
        return job.run(function, pickle.loads(packed)), messages
