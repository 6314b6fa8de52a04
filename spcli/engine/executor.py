"""The one executor, which runs a graph's plan on a backend."""

import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from spcli.backends.int8 import Int8Operations
from spcli.backends.protocol import Backend, Held, Loaded
from spcli.backends.sites import Pairs, Sites
from spcli.data.geometry import Box
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.engine.binding import Graph
from spcli.engine.deferred import DeferredTensors, find_branches
from spcli.engine.halo import inside, owned
from spcli.engine.plan import PlannedStep, Step, needed_steps, plan_run, plan_steps
from spcli.engine.ranges import NO_RANGES, WEIGHT_RANGE, input_ranges, int8_precisions
from spcli.engine.weights import layer_weights
from spcli.errors import SpcliError, located, warn
from spcli.ops.background import Background
from spcli.ops.layer import INPUT, Node

_MOST_PLANS = 16


@dataclass(frozen=True)
class StepReport:
    """The measurements of one layer, or of several that are fused."""

    nodes: Step
    input_sites: tuple[int, ...]  # Of the first layer's inputs.
    sites: int
    flops: int  # Counting only the pairs that exist.
    seconds: float  # Finding sites and building maps included.


@dataclass(frozen=True)
class Outcome:
    """The results of a run."""

    tensors: dict[str, SparseTensor]
    steps: list[StepReport]  # Empty, unless the run was measured.


class Program:
    """A graph with its weights loaded on one backend. A run leaves no data behind in it."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        backend: Backend,
        precision: Precision = Precision.FP32,
    ) -> None:
        self.graph, self.weights, self.backend = graph, weights, backend
        self.precision, self.precisions = precision, graph.precisions(precision)
        self.ranges = NO_RANGES
        if precision is Precision.INT8:  # The ranges say which layers use it.
            self.ranges = input_ranges(graph, weights)
            self.precisions = int8_precisions(graph, weights)
        self.steps = plan_steps(graph, self.ranges)
        self.loaded = {name: self._load(node) for name, node in graph.nodes.items()}
        self._plans: dict[tuple[frozenset[str], frozenset[str]], list[PlannedStep]] = {}

    def with_graph(self, graph: Graph) -> "Program | None":
        """The same loaded weights for the config on another grid, or None if they do not fit."""
        if graph.parameters != self.graph.parameters:
            return None
        program = copy.copy(self)
        vars(program).update(graph=graph, steps=plan_steps(graph, self.ranges), _plans={})
        return program

    def _load(self, node: Node) -> Loaded:
        weights, precision = layer_weights(node, self.weights), self.precisions[node.name]
        if precision is Precision.INT8 and node.is_weighted:
            assert isinstance(self.backend, Int8Operations)
            weight_range = self.weights[f"{node.name}.{WEIGHT_RANGE}"]
            return self.backend.load_int8_kernel(weights, self.ranges[node.name][0], weight_range)
        return node.layer.load(node, self.backend, weights, precision)

    def run(
        self,
        tensor: SparseTensor | Mapping[str, SparseTensor],
        names: Collection[str],
        measured: bool = False,
        tile: Box | None = None,
    ) -> Outcome:
        """Compute the named tensors.

        Args:
            tensor: The network's input, or the tensors to start from by their layers' names.
            names: The layers whose results are wanted.
            measured: Whether to time each step, which makes a GPU wait after every one.
            tile: The voxels that the input owns, if the rest of it is a halo. Only their sites
                are counted in the steps' reports, and counts of sites give no warnings.
        """
        inputs = {INPUT: tensor} if isinstance(tensor, SparseTensor) else tensor
        run = Run(self.backend, self.loaded, measured, warns=tile is None)
        if tile is not None:
            run.count_sites = self._counter_within(tile)
        tensors = dict(self._on_host(run, self.plan(names, inputs), inputs, names))
        return Outcome(tensors, run.reports)

    def _counter_within(self, tile: Box) -> Callable[[str, Sites], int]:
        counts: WeakKeyDictionary[Sites, int] = WeakKeyDictionary()

        def count(name: str, sites: Sites) -> int:
            if sites not in counts:
                box = owned(tile, self.graph.specs[name])
                counts[sites] = int(np.count_nonzero(inside(self.backend.coords(sites), box)))
            return counts[sites]

        return count

    def run_deferring(
        self,
        tensor: SparseTensor,
        names: Collection[str],
        deferred: Mapping[str, str],
        measured: bool = False,
    ) -> tuple[Outcome, DeferredTensors]:
        """As `run`. `deferred` maps names to layers that can then be computed at any sites."""
        branches = find_branches(self.steps, self.loaded, names, deferred)
        roots = {branch.root for branch in branches.values()}
        run = Run(self.backend, self.loaded, measured)
        inputs = {INPUT: upload(self.backend, tensor)}
        held = inputs | dict(run.execute(self.plan({*names, *roots}), inputs))
        tensors = dict(self._downloaded((name, held[name]) for name in names))
        later = DeferredTensors(self.backend, self.loaded, branches, {n: held[n] for n in roots})
        return Outcome(tensors, run.reports), later

    def stream(
        self, tensor: SparseTensor, names: Collection[str]
    ) -> Iterator[tuple[str, SparseTensor]]:
        """As `run`, but hand over each result as it is made, so that few are held at once."""
        run = Run(self.backend, self.loaded)
        return self._on_host(run, self.plan(names), {INPUT: tensor}, names)

    def rerun(self, names: Sequence[str], inputs: Mapping[str, SparseTensor]) -> SparseTensor:
        """Run only these layers, from the tensors that they read, and return the last's result."""
        steps = [(self.graph.nodes[name],) for name in names]
        plan = plan_run(steps, self.loaded, names[-1:], self.precisions, self.ranges)
        run = Run(self.backend, self.loaded, warns=False)
        return dict(self._on_host(run, plan, inputs, ()))[names[-1]]

    def run_on_device(self, inputs: Mapping[str, Held], names: Collection[str]) -> dict[str, Held]:
        """As `run`, from tensors that the backend holds, and leaving the results there."""
        results = {name: held for name, held in inputs.items() if name in names}
        return results | dict(Run(self.backend, self.loaded).execute(self.plan(names), inputs))

    def plan(self, names: Collection[str], inputs: Collection[str] = (INPUT,)) -> list[PlannedStep]:
        """The steps from the tensors in `inputs` to the named ones."""
        key = frozenset(names), frozenset(inputs)
        if (plan := self._plans.get(key)) is None:
            steps = needed_steps(self.steps, *key)
            plan = plan_run(steps, self.loaded, key[0], self.precisions, self.ranges)
            if len(self._plans) < _MOST_PLANS:
                self._plans[key] = plan
        return plan

    def _on_host(
        self,
        run: "Run",
        plan: Sequence[PlannedStep],
        inputs: Mapping[str, SparseTensor],
        names: Collection[str],
    ) -> Iterator[tuple[str, SparseTensor]]:
        backend = self.backend
        yield from ((name, tensor) for name, tensor in inputs.items() if name in names)
        yield from self._downloaded(
            run.execute(plan, {name: upload(backend, t) for name, t in inputs.items()})
        )

    def _downloaded(
        self, results: Iterable[tuple[str, Held]]
    ) -> Iterator[tuple[str, SparseTensor]]:
        backend = self.backend
        coords: WeakKeyDictionary[Sites, Array] = WeakKeyDictionary()
        for name, (sites, features) in results:
            if sites not in coords:
                coords[sites] = backend.coords(sites)
            spec, values = self.graph.specs[name], backend.values(features)
            yield name, trusted_tensor(coords[sites], values, spec.shape, spec.stride, spec.offset)


def upload(backend: Backend, tensor: SparseTensor) -> Held:
    return backend.load_sites(tensor.coords), backend.load_features(tensor.features)


class Run:
    """One pass through a plan. Each tensor is freed after its last reader."""

    def __init__(
        self,
        backend: Backend,
        loaded: Mapping[str, Loaded],
        measured: bool = False,
        warns: bool = True,
    ) -> None:
        self._backend, self._loaded = backend, loaded
        self._measured, self._warns = measured, warns
        self._held: dict[str, Held] = {}
        self._backgrounds: dict[str, Background | None] = {}
        self.reports: list[StepReport] = []
        self.count_sites: Callable[[str, Sites], int] = lambda name, sites: len(sites)

    def execute(
        self, plan: Iterable[PlannedStep], inputs: Mapping[str, Held]
    ) -> Iterator[tuple[str, Held]]:
        self._held = dict(inputs)
        return self._results(plan)

    def _results(self, plan: Iterable[PlannedStep]) -> Iterator[tuple[str, Held]]:
        held = self._held
        for step in plan:
            if step.nodes[-1].output.dense:
                self._find_backgrounds(step.nodes)
            done = 0
            while done < len(step.nodes):
                try:
                    done += self._advance(step, step.nodes[done])
                except (SpcliError, MemoryError):
                    with located(f"layer '{step.nodes[done].name}'"):
                        raise
            for name in step.results:
                yield name, held[name]
            for name in step.dropped:
                held.pop(name, None)
            for name in step.sites_only:
                held[name] = held[name][0], None

    def _find_backgrounds(self, nodes: Step) -> None:
        known = self._backgrounds
        for node in nodes:
            if not node.fills_grid:
                known[node.name] = node.layer.background(node, [known.get(n) for n in node.sources])
                continue
            sites, features = self._held[node.sources[0]]
            # A GPU computes every cell faster than the host can find the equal ones.
            if isinstance(features, np.ndarray) and node.output.shape is not None:
                known[node.name] = Background.around(self._backend.coords(sites), node.output.shape)

    def _advance(self, step: PlannedStep, node: Node) -> int:
        """Run this layer with those that are fused into it, and return how many that was."""
        backend, held, started = self._backend, self._held, time.perf_counter()
        inputs, loaded = [held[name] for name in node.reads], self._loaded[node.name]
        if step.fused is not None and node is step.nodes[0]:
            background = self._backgrounds.get(step.nodes[-1].name)
            nodes, results, pairs = step.fused.run(backend, loaded, held, background)
        elif step.input_ranges or step.result_range:
            nodes, pairs = (node,), None
            results = {node.name: _run_rounding(step, node, backend, loaded, inputs)}
        else:
            nodes, pairs = (node,), None
            results = {node.name: node.layer.run(node, backend, loaded, inputs)}
        held.update(results)
        sites = results[nodes[-1].name][0]
        if self._measured:
            self._measure(nodes, inputs, sites, pairs, started)
        if self._warns:
            warn_of_sites(node, inputs, len(sites))
        return len(nodes)

    def _measure(
        self, nodes: Step, inputs: Sequence[Held], sites: Sites, pairs: Pairs | None, started: float
    ) -> None:
        self._backend.synchronize()
        seconds, flops = time.perf_counter() - started, 0
        if pairs is not None:
            out, into, *_ = nodes[0].parameters["weight"]
            flops = 2 * self._backend.count_pairs(pairs) * into * out
        sources = zip(nodes[0].sources, inputs, strict=False)
        counts = tuple(self.count_sites(name, held[0]) for name, held in sources)
        count = self.count_sites(nodes[-1].name, sites)
        self.reports.append(StepReport(nodes, counts, count, flops, seconds))


def _run_rounding(
    step: PlannedStep, node: Node, backend: Backend, loaded: Loaded, inputs: Sequence[Held]
) -> Held:
    """A layer on its own, whose inputs or result are int8."""
    assert isinstance(backend, Int8Operations)
    read = backend.to_codes if step.runs_on_codes(node) else backend.rounded
    rounded = [
        (sites, read(features, int8_range))
        for (sites, features), int8_range in zip(inputs, step.ranges_read(node), strict=True)
    ]
    sites, result = node.layer.run(node, backend, loaded, rounded)
    return sites, backend.to_codes(result, step.result_range if node is step.nodes[-1] else 0)


def warn_of_sites(node: Node, inputs: Sequence[Held], sites: int) -> None:
    """Warn of a layer that loses all its sites, or that has more than libspconv would keep."""
    if sites == 0 and (before := max(len(held[0]) for held in inputs[: len(node.sources)])):
        warn(
            f"layer '{node.name}' leaves no sites of its input's {before:,}: "
            "none reaches its output grid"
        )
    if node.site_limit is not None and sites > node.site_limit:
        warn(
            f"layer '{node.name}' has {sites:,} sites, past its output_bound of "
            f"{node.site_limit:,}: libspconv would truncate there"
        )
