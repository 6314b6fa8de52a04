"""The device's time for each layer and for its maps, from marks that do not make it wait.

On a GPU the marks are CUDA events, so a time also holds any gap in which it waited for the host.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, cast

from spcli import SparseTensor
from spcli.backends.cuda import CudaBackend
from spcli.backends.int8 import Int8Operations
from spcli.backends.protocol import Backend
from spcli.backends.sites import Pairs, Sites
from spcli.engine.executor import Run, upload
from spcli.engine.plan import PlannedStep
from spcli.model import CompiledModel


class _Marking(Int8Operations):
    """A backend that marks where each step, and each search for sites or pairs, starts."""

    def __init__(self, backend: Backend, mark: Callable[[], Any]) -> None:
        self._backend, self._mark, self._layer = backend, mark, ""
        self.marks: list[tuple[tuple[str, str], Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def start(self, part: str) -> None:
        self.marks.append(((self._layer, part), self._mark()))

    def steps(self, plan: Sequence[PlannedStep]) -> Iterator[PlannedStep]:
        for step in plan:
            self._layer = step.nodes[0].name
            self.start("ms")
            yield step
        self.start("end")

    def output_sites(self, *arguments: Any) -> Sites:
        self.start("map_ms")
        sites = self._backend.output_sites(*arguments)
        self.start("ms")
        return sites

    def kernel_map(self, *arguments: Any) -> Pairs:
        self.start("map_ms")
        pairs = self._backend.kernel_map(*arguments)
        _ = pairs.map  # It is built on first use.
        self.start("ms")
        return pairs


def _milliseconds_between(start: float, end: float) -> float:
    return 1e3 * (end - start)


def layer_times(model: CompiledModel, tensor: SparseTensor, rounds: int) -> dict[str, Any]:
    tensor, program = model.prepare(tensor)
    backend = program.backend
    mark: Callable[[], Any] = time.perf_counter
    between: Callable[[Any, Any], float] = _milliseconds_between
    if isinstance(backend, CudaBackend):
        mark, between = backend.record_event, backend.milliseconds_between
    plan = program.plan({model.config.results[name] for name in model.config.outputs})
    taken: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * rounds)
    for index in range(rounds):
        marking = _Marking(backend, mark)
        run = Run(cast(Backend, marking), program.loaded)
        dict(run.execute(marking.steps(plan), {"input": upload(backend, tensor)}))
        backend.synchronize()
        for (key, start), (_, end) in pairwise(marking.marks):
            taken[key][index] += between(start, end)
    layers: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, part), times in taken.items():
        layers[name][part] = median(times)
    totals = {
        part: sum(layer.get(part, 0) for layer in layers.values()) for part in ("ms", "map_ms")
    }
    return {"layers_ms": totals["ms"], "maps_ms": totals["map_ms"], "layers": layers}
