"""A job's tasks on Dask distributed. Files are reached through storage that all machines share."""

import collections
import logging
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from spcli.backends.devices import gpu_devices, open_device
from spcli.errors import FatalError, SpcliError, option, warn
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import Placement
from spcli.machine import default_threads

try:
    import distributed
except ImportError:
    raise SpcliError(
        f"{option('cluster')} needs Dask", "Install it with: pip install 'spcli[cluster]'"
    ) from None

from spcli.jobs.cluster_worker import JobPlugin, run_on_worker

T = TypeVar("T")

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 300  # A batch system may take a while to start one.
_LOST_WORKERS_SECONDS = 30  # Dask restarts a worker that died within a few.
_POLL_SECONDS = 1
_THREADS_OF_A_LOCAL_WORKER = 4


class _Cluster:
    def __init__(self, client: Any, plugin: str, name: str) -> None:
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

    def map(self, function: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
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
            return self._client.submit(run_on_worker, self._plugin, function, packed, pure=False)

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
        open_device(placement.device)  # It says why, if there is none.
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
    """A terminal sends it to local workers too, each of which would print a traceback."""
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
def connect(recipe: Recipe, placement: Placement) -> Iterator[_Cluster]:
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
        cluster = _Cluster(client, plugin, name)
        try:
            client.register_plugin(JobPlugin(plugin, recipe, placement, dict(hosts)), name=plugin)
            yield cluster
        except ImportError as error:
            raise SpcliError(f"{name}: a worker lacks a package ({error})") from None
        finally:
            cluster.close(is_shared=placement.cluster != "local")
