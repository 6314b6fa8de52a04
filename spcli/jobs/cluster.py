"""A job's tasks on Dask distributed. Files are reached through storage that all machines share."""

import collections
import fcntl
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeVar

from spcli import __version__
from spcli.backends.devices import gpu_devices, open_device
from spcli.errors import DeviceError, FatalError, SpcliError, collecting_warnings, warn
from spcli.jobs.memory import working_memory
from spcli.jobs.recipe import Recipe
from spcli.jobs.workers import Placement
from spcli.machine import available_memory, default_threads

try:
    import distributed
except ImportError:
    raise SpcliError(
        "--cluster needs Dask", "Install it with: pip install 'spcli[cluster]'"
    ) from None

T = TypeVar("T")

_CONNECT_SECONDS = 10
_WORKER_SECONDS = 300  # A batch system may take a while to start the first.
_THREADS_OF_A_LOCAL_WORKER = 4


class _Plugin(distributed.WorkerPlugin):  # type: ignore[misc]
    """The scheduler hands it to each worker once, also to those that join later."""

    def __init__(self, name: str, recipe: Recipe, placement: Placement, sharers: int) -> None:
        self._name = name
        self._version, self._packed = __version__, pickle.dumps(recipe)
        self._placement, self._sharers = placement, sharers
        self._recipe: Recipe | None = None
        self._claim: IO[bytes] | None = None

    def setup(self, worker: Any) -> None:
        self._worker, self._turn = worker, threading.Lock()

    def teardown(self, worker: Any) -> None:
        if self._claim is not None:
            Path(self._claim.name).unlink(missing_ok=True)
            self._claim.close()

    def recipe(self) -> Recipe:
        with self._turn:
            if self._recipe is None:
                self._recipe = self._unpack()
            return self._recipe

    def _unpack(self) -> Recipe:
        worker, (device, threads) = self._worker, (self._placement.device, self._placement.threads)
        if self._version != __version__:
            raise FatalError(f"{worker.address} has spcli {__version__}, not {self._version}")
        tasks = worker.state.nthreads
        recipe: Recipe = pickle.loads(self._packed)  # From the job's own client.
        device = self._claim_gpu() if device == "cuda" else device
        recipe.model.move_to(open_device(device, threads or (1 if tasks > 1 else None)))
        # Dask pauses a worker at 80% of its limit.
        limit = 0.7 * (worker.memory_manager.memory_limit or available_memory() / self._sharers)
        asked = recipe.limits.max_memory
        recipe.memory = min(working_memory(asked), int(limit)) // tasks
        return recipe

    def _claim_gpu(self) -> str:
        """Workers that see the same GPUs take one each."""
        names, visible = gpu_devices() or ["cuda"], os.environ.get("CUDA_VISIBLE_DEVICES", "all")
        if len(names) == 1:
            return names[0]  # A batch system calls each worker's own GPU number 0.
        for name in names:
            label = f"{self._name}-{visible.encode().hex()[:64]}-{name}"
            claim = Path(tempfile.gettempdir(), f"{label}.lock").open("ab")  # noqa: SIM115
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                claim.close()
            else:
                self._claim = claim
                return name
        raise DeviceError(
            f"cuda is not available to {self._worker.address}: each GPU there has a worker",
            "Start one worker for each GPU.",
        )


def _run(plugin: str, task: Callable[..., T], packed: bytes) -> tuple[T, list[str]]:
    with collecting_warnings() as messages:
        recipe = distributed.get_worker().plugins[plugin].recipe()
        return task(recipe, *pickle.loads(packed)), messages


class _Cluster:
    def __init__(self, client: Any, plugin: str, address: str) -> None:
        self._client, self._plugin, self._address = client, plugin, address
        # Workers that join later find files waiting.
        self.files_at_once = max(16, 2 * sum(client.nthreads().values()))

    def map(self, task: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        pending: collections.deque[Any] = collections.deque()
        for each in arguments:
            # As bytes, so that Dask does not look for its own collections within.
            packed = pickle.dumps(each)
            pending.append(self._client.submit(_run, self._plugin, task, packed, pure=False))
            if len(pending) > 4 * self.files_at_once:
                yield self._result(pending.popleft())
        while pending:
            yield self._result(pending.popleft())

    def _result(self, future: Any) -> Any:
        try:
            result, messages = future.result()
        except distributed.KilledWorker:
            raise SpcliError("each worker that took it died", "Try --max-memory.") from None
        except (distributed.CancelledError, distributed.comm.CommClosedError):
            raise FatalError(
                f"--cluster {self._address}: the scheduler is gone", "Run this again to resume."
            ) from None
        for message in messages:
            warn(message)
        return result


def _local(placement: Placement) -> tuple[Any, Placement, int]:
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
    return cluster, replace(placement, threads=placement.threads or max(1, cores // count)), count


@contextmanager
def connect(recipe: Recipe, placement: Placement) -> Iterator[_Cluster]:
    name, sharers = f"spcli-{os.urandom(8).hex()}", 1
    address = given = str(placement.cluster)
    with ExitStack() as stack:
        if given == "local":
            cluster, placement, sharers = _local(placement)
            address = stack.enter_context(cluster).scheduler_address
        try:
            client = stack.enter_context(distributed.Client(address, timeout=_CONNECT_SECONDS))
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise SpcliError(
                f"--cluster {given}: {str(error)[:200]}",
                "Give the address of a scheduler that has workers, or 'local'.",
            ) from None
        try:
            client.register_plugin(_Plugin(name, recipe, placement, sharers), name=name)
        except ImportError as error:
            raise SpcliError(f"--cluster {given}: a worker lacks spcli ({error})") from None
        yield _Cluster(client, name, given)
        client.unregister_worker_plugin(name)
