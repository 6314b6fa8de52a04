"""A job's tasks on Dask distributed. Files are reached through storage that all machines share."""

import asyncio
import collections
import logging
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import filelock

from spcli import __version__
from spcli.backends.compiled import CompiledBackend
from spcli.backends.devices import gpu_devices, open_device
from spcli.errors import (
    DeviceError,
    FatalError,
    SpcliError,
    collecting_warnings,
    option,
    spelling_options,
    warn,
)
from spcli.jobs.memory import amount, working_memory
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import Placement, Workers
from spcli.machine import available_memory, default_threads

try:
    import distributed
except ImportError:
    raise SpcliError(
        f"{option('cluster')} needs Dask", "Install it with: pip install 'spcli[cluster]'"
    ) from None

T = TypeVar("T")

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 300  # A batch system may take a while to start one.
_LOST_WORKERS_SECONDS = 30  # Dask restarts a worker that died within a few.
_POLL_SECONDS = 1
_THREADS_OF_A_LOCAL_WORKER = 4
_USABLE_SHARE = 0.7  # Dask pauses a worker at 80% of its limit.
_CHECKS_FOR_STOPPED_TASKS = 20


class _Cluster(Workers):
    def __init__(self, recipe: Recipe, client: Any, plugin: str, name: str) -> None:
        super().__init__(recipe)
        self._client, self._plugin, self._name = client, plugin, name
        # Workers that join later find files waiting.
        self.files_at_once = max(16, 2 * sum(client.nthreads().values()))
        self._lock, self._checked = threading.Lock(), time.monotonic()
        self._without_workers_since: float | None = None
        self._is_closed = False
        self._calls, self._call_ended = 0, threading.Condition()

    def close(self, is_shared: bool) -> None:
        """A cluster that others go on using must be rid of the job, however that ends."""
        with self._call_ended:
            self._is_closed = True
            self._call_ended.wait_for(lambda: self._calls == 0, _CONNECT_SECONDS)
        if is_shared and self._client.status == "running":
            with suppress(OSError, ValueError):  # The latter, if it was never registered.
                self._client.unregister_worker_plugin(self._plugin)

    def map(
        self, function: Callable[..., T], arguments: Iterable[tuple[Any, ...]], at_once: int = 1
    ) -> Iterator[T]:
        pending: collections.deque[Any] = collections.deque()
        for each in arguments:
            pending.append(self._submit(function, each))
            if len(pending) > 4 * self.files_at_once:
                yield self._result(pending.popleft())
        while pending:
            yield self._result(pending.popleft())

    def _submit(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        # As bytes, so that Dask does not look for its own collections within.
        packed = pickle.dumps(arguments)
        with self._calling():
            return self._client.submit(_run_on_worker, self._plugin, function, packed, pure=False)

    def _result(self, future: Any) -> Any:
        try:
            result, messages = self._wait_for(future)
        except distributed.KilledWorker:
            hint = f"Try {option('max_memory')}."
            raise SpcliError("each worker that took it died", hint) from None
        except (distributed.CancelledError, distributed.comm.CommClosedError):
            raise self._ended("the scheduler is gone") from None
        except Exception:
            self._require_scheduler()  # A task that was cut short is no fault of its file.
            raise
        for message in messages:
            warn(message)
        return result

    def _wait_for(self, future: Any) -> Any:
        # Not result(timeout=...), which can fail in Dask if the result arrives just as it expires.
        done = threading.Event()
        with self._calling():
            future.add_done_callback(lambda _: done.set())
        while not done.wait(_POLL_SECONDS):
            self._require_scheduler()
            self._require_workers()
        with self._calling():
            return future.result()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A call that is under way when the client closes never returns, so closing waits."""
        with self._call_ended:
            self._require_scheduler()
            self._calls += 1
        try:
            yield
        finally:
            with self._call_ended:
                self._calls -= 1
                self._call_ended.notify_all()

    def _require_scheduler(self) -> None:
        if self._is_closed or self._client.status != "running":
            raise self._ended("the scheduler is gone") from None

    def _require_workers(self) -> None:
        with self._lock:
            now = time.monotonic()
            if now - self._checked < _POLL_SECONDS:
                return
            self._checked = now
            try:
                with self._calling():
                    has_workers = bool(self._client.nthreads())
            except OSError:
                raise self._ended("the scheduler is gone") from None
            if has_workers:
                self._without_workers_since = None
            elif self._without_workers_since is None:
                self._without_workers_since = now
                warn(f"{self._name}: no worker is left. Waiting {_LOST_WORKERS_SECONDS} s for one")
            elif now - self._without_workers_since >= _LOST_WORKERS_SECONDS:
                raise self._ended(f"there was no worker for {_LOST_WORKERS_SECONDS} s") from None

    def _ended(self, cause: str) -> FatalError:
        return FatalError(f"{self._name}: {cause}", "Run this again to resume.")


def _local_cluster(placement: Placement) -> tuple[Any, Placement]:
    cores = default_threads()
    if placement.device.startswith("cuda"):
        open_device(placement.device)  # Raises with the cause if there is no GPU.
        count = len(gpu_devices()) if placement.device == "cuda" else 1
    else:
        usual = min(_THREADS_OF_A_LOCAL_WORKER, max(1, cores // 2))
        count = max(1, cores // (placement.threads or usual))
    cluster = distributed.LocalCluster(
        n_workers=count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        worker_dashboard_address="127.0.0.1:0",
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )
    return cluster, replace(placement, threads=placement.threads or max(1, cores // count))


def _ignore_ctrl_c() -> None:
    """A terminal sends Ctrl-C to local workers too, each of which would print a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _wait_for_first_worker(client: Any, name: str) -> None:
    if client.nthreads():
        return
    try:
        client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
    except TimeoutError:
        warn(f"{name}: there is no worker yet. Waiting {_FIRST_WORKER_SECONDS} s for one")
        client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)


@contextmanager
def connect(recipe: Recipe, placement: Placement) -> Iterator[Workers]:
    """Connect to the scheduler, or start a local one, and send the recipe to its workers."""
    plugin, name = f"spcli-{os.urandom(8).hex()}", option("cluster", placement.cluster)
    with ExitStack() as stack:
        address = placement.cluster
        if address == "local":
            try:
                local, placement = _local_cluster(placement)
            except RuntimeError as error:
                raise SpcliError(f"{name}: Dask could not start its workers ({error})") from None
            address = stack.enter_context(local).scheduler_address
        try:
            client = stack.enter_context(distributed.Client(address, timeout=_CONNECT_SECONDS))
            _wait_for_first_worker(client, name)
        except (OSError, ValueError, TypeError) as error:
            raise SpcliError(
                f"{name}: {str(error)[:200]}",
                "Give the address of a scheduler that has workers, or 'local'.",
            ) from None
        if placement.cluster == "local":
            client.run(_ignore_ctrl_c)
        hosts = collections.Counter(map(distributed.comm.get_address_host, client.nthreads()))
        cluster = _Cluster(recipe, client, plugin, name)
        try:
            client.register_plugin(_JobPlugin(plugin, recipe, placement, dict(hosts)), name=plugin)
            yield cluster
        except ImportError as error:
            raise SpcliError(f"{name}: a worker lacks a package ({error})") from None
        finally:
            cluster.close(is_shared=placement.cluster != "local")


class _JobPlugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """A job's recipe, device and memory on one worker. Workers that join later get it too."""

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


def _run_on_worker(plugin: str, function: Callable[..., T], packed: bytes) -> tuple[T, list[str]]:
    """The function's result, and its warnings."""
    with collecting_warnings() as messages:
        job: _JobPlugin = distributed.get_worker().plugins[plugin]
        return job.run(function, pickle.loads(packed)), messages
