"""The one executor: it walks a graph on a backend."""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spcli.backends.protocol import Backend, Epilogue, Features, KernelMap, Loaded, Sites
from spcli.config import schema
from spcli.config.blocks import INPUT
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.errors import SpcliError, located, warn
from spcli.graph.binding import Graph, Node
from spcli.graph.fusion import EPILOGUE, Step, plan_steps
from spcli.graph.weights import layer_weights
from spcli.ops.rearrange import placement

Held = tuple[Sites, Features]  # A tensor as its backend has it.


@dataclass(frozen=True)
class StepReport:
    nodes: Step
    input_sites: tuple[int, ...]  # Of the first layer's inputs.
    sites: int
    flops: int  # Counting only the pairs that exist.
    seconds: float  # Finding sites and building maps included.


@dataclass(frozen=True)
class Outcome:
    tensors: dict[str, SparseTensor]
    steps: list[StepReport]


class Program:
    """A graph with its weights loaded on one backend. A run leaves nothing behind in it."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        backend: Backend,
        precision: Precision | Mapping[str, Precision] = Precision.FP32,
    ) -> None:
        self.graph = graph
        self.weights = weights
        self.backend = backend
        self.steps = plan_steps(graph)
        self.precisions = (
            graph.precisions(precision) if isinstance(precision, Precision) else precision
        )
        self.loaded = {
            name: backend.load_layer(node, layer_weights(node, weights), self.precisions[name])
            for name, node in graph.nodes.items()
            if node.parameters
        }

    def run(
        self,
        tensor: SparseTensor,
        names: Collection[str],
        measured: bool = False,
        warns: bool = True,
    ) -> Outcome:
        """Run every layer, and return the results of those named.

        Measuring each step's time and arithmetic makes a GPU wait after every one.
        """
        run = _HostRun(self, {INPUT: tensor}, names, measured)
        tensors = dict(run.execute(self.steps))
        if warns:
            _point_out(run.reports)
        return Outcome(tensors, run.reports)

    def stream(
        self, tensor: SparseTensor, names: Collection[str]
    ) -> Iterator[tuple[str, SparseTensor]]:
        """As `run`, but hand over each result as it is made, so that few are held at once."""
        run = _HostRun(self, {INPUT: tensor}, names)
        yield from run.execute(self.steps)
        _point_out(run.reports)

    def rerun(self, nodes: Sequence[Node], inputs: Mapping[str, SparseTensor]) -> SparseTensor:
        """Run only these layers, from the tensors that they read, and return the last's result."""
        last = nodes[-1].name
        steps = [(node,) for node in nodes]
        result: SparseTensor = dict(_HostRun(self, inputs, [last]).execute(steps))[last]
        return result


def evaluate(
    graph: Graph,
    backend: Backend,
    loaded: Mapping[str, Loaded],
    inputs: Mapping[str, Held],
    names: Collection[str],
) -> dict[str, Held]:
    """Run a graph on tensors that the backend holds, and leave the results there."""
    run = _Run(graph, backend, loaded, inputs, names)
    results = dict(run.execute(plan_steps(graph)))
    _point_out(run.reports)
    return results


def _point_out(reports: Sequence[StepReport]) -> None:
    for report in reports:
        layer = report.nodes[0].layer
        if report.sites == 0 and any(report.input_sites):
            warn(
                f"layer '{layer.name}' leaves no sites of its input's "
                f"{max(report.input_sites):,}: none reaches its output grid"
            )
        if isinstance(layer, schema.Conv) and report.sites > (layer.output_bound or report.sites):
            warn(
                f"layer '{layer.name}' has {report.sites:,} sites, past its output_bound of "
                f"{layer.output_bound:,}: libspconv would truncate there"
            )


class _Run:
    """One pass. It owns the kernel maps, and frees each tensor after its last reader."""

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        loaded: Mapping[str, Loaded],
        inputs: Mapping[str, Held],
        wanted: Collection[str],
        measured: bool = False,
    ) -> None:
        self._specs, self._backend, self._loaded = graph.specs, backend, loaded
        self._wanted, self._measured = set(wanted), measured
        self._sites = {name: sites for name, (sites, _) in inputs.items()}
        self._features = {name: features for name, (_, features) in inputs.items()}
        # Each entry holds the sites that it was made from, so their ids cannot be reused.
        self._derived: dict[tuple[Any, ...], tuple[tuple[Sites, ...], Any]] = {}
        self._results: dict[str, Any] = {n: held for n, held in inputs.items() if n in wanted}
        self.reports: list[StepReport] = []

    def execute(self, steps: Sequence[Step]) -> Iterator[tuple[str, Any]]:
        reads = [(index, node) for index, step in enumerate(steps) for node in step]
        features_until = {source: index for index, node in reads for source in node.sources}
        sites_until = {
            name: index for index, node in reads for name in (*node.sources, node.sites_of)
        }
        yield from self._hand_over()
        for index, step in enumerate(steps):
            while step:
                step = step[self._run_step(step) :]
            self._features = {
                name: value
                for name, value in self._features.items()
                if features_until.get(name, -1) > index
            }
            self._sites = {
                name: value
                for name, value in self._sites.items()
                if sites_until.get(name, -1) > index
            }
            alive = set(map(id, self._sites.values()))
            self._derived = {
                key: entry
                for key, entry in self._derived.items()
                if alive >= set(map(id, entry[0]))
            }
            yield from self._hand_over()

    def _hand_over(self) -> Iterator[tuple[str, Any]]:
        for name in list(self._results):
            yield name, self._results.pop(name)

    def _run_step(self, step: Step) -> int:
        """Run as many of the step's layers as can be fused, and return how many that was."""
        head, started, pairs = step[0], time.perf_counter(), None
        with located(f"layer '{head.name}'"):
            if isinstance(head.layer, schema.Weighted):
                step, pairs = self._convolve(step)
            else:
                step = (head,)
                self._store(head, *self._evaluate(head))
            if self._measured:
                self._backend.synchronize()
            seconds, flops = time.perf_counter() - started, 0
            if self._measured and pairs is not None:
                out, into, *_ = head.parameters["weight"]
                flops = 2 * self._backend.count_pairs(pairs) * into * out
        counts = tuple(len(self._sites[source]) for source in head.sources)
        self.reports.append(StepReport(step, counts, len(self._sites[head.name]), flops, seconds))
        return len(step)

    def _store(self, node: Node, sites: Sites, features: Features | None) -> None:
        self._sites[node.name], self._features[node.name] = sites, features
        if node.name in self._wanted:
            self._results[node.name] = self._result(node, sites, features)

    def _result(self, node: Node, sites: Sites, features: Features) -> Any:
        return sites, features

    def _once(self, what: object, sites: tuple[Sites, ...], make: Callable[[], Any]) -> Any:
        key = (what, *map(id, sites))
        if key not in self._derived:
            self._derived[key] = sites, make()
        return self._derived[key][1]

    def _same(self, a: Sites, b: Sites) -> bool:
        return a is b or self._backend.same_sites(a, b)

    def _map(self, source: Sites, target: Sites, geometry: Geometry | None) -> KernelMap:
        assert geometry is not None
        make = functools.partial(self._backend.kernel_map, source, target, geometry)
        return self._once(geometry, (source, target), make)

    def _output_sites(self, node: Node) -> Sites:
        source = self._sites[node.sites_of or node.sources[0]]
        if node.site_rule is None:
            return source
        rule = node.site_rule, node.output.shape
        return self._once(rule, (source,), lambda: self._backend.output_sites(source, *rule))

    def _convolve(self, step: Step) -> tuple[Step, KernelMap]:
        head, loaded = step[0], self._loaded
        source, sites = head.sources[0], self._output_sites(head)
        stages: list[Node | None] = [head, None, None, None]
        norm = residual = activation = None
        for before, node in itertools.pairwise(step):
            if isinstance(node.layer, schema.BatchNorm):
                norm = loaded[node.name]
            elif isinstance(node.layer, schema.Activation):
                activation = node.layer
            else:
                (other,) = set(node.sources) - {before.name}
                if not self._same(sites, self._sites[other]):
                    break  # Rows would not line up, so the add runs apart, on the union.
                residual = self._features[other]
            stages[1 + [isinstance(node.layer, kind) for kind in EPILOGUE].index(True)] = node
        *inner, last = [(index, node) for index, node in enumerate(stages) if node is not None]
        tapped = [index for index, node in inner if node.name in self._wanted]
        epilogue = Epilogue(norm, residual, activation, (0 in tapped, 1 in tapped, 2 in tapped))
        pairs = self._map(self._sites[source], sites, head.geometry)
        values = self._backend.convolve(self._features[source], pairs, loaded[head.name], epilogue)
        for index, node in inner:
            self._store(node, sites, values[index])
        self._store(last[1], sites, values[-1])
        return step[: len(inner) + 1], pairs

    def _evaluate(self, node: Node) -> tuple[Sites, Features]:
        backend, layer = self._backend, node.layer
        sites, features = self._sites[node.sources[0]], self._features[node.sources[0]]
        match layer:
            case schema.BatchNorm():
                return sites, backend.apply(features, Epilogue(self._loaded[node.name]))
            case schema.Activation():
                return sites, backend.apply(features, Epilogue(activation=layer))
            case schema.Softmax():
                return sites, backend.softmax(features)
            case schema.Pool():
                target = self._output_sites(node)
                reduce = "max" if isinstance(layer, schema.MaxPool) else "mean"
                pairs = self._map(sites, target, node.geometry)
                return target, backend.pool(features, pairs, reduce)
            case schema.GlobalPool():
                return backend.pool_samples(sites, features, layer.reduce)
            case schema.Bev(reduce="stack"):
                depth = node.output.channels // self._specs[node.sources[0]].channels
                return backend.stack_columns(sites, features, depth)
            case schema.Bev():
                return backend.pool_columns(sites, features, layer.reduce)
            case schema.Rescale():
                return self._output_sites(node), backend.apply(features, Epilogue())
            case schema.Rearrange():
                return self._rearrange(node, layer)
            case schema.Add():
                return self._add(node)
            case schema.Concat():
                return sites, self._concatenate(node)
        raise AssertionError(f"the engine lacks {layer.op}")

    def _rearrange(self, node: Node, layer: schema.Rearrange) -> tuple[Sites, Features]:
        backend, source = self._backend, node.sources[0]
        given, made = self._specs[source], node.output
        before, after = ((spec.channels, *(spec.shape or ())) for spec in (given, made))
        order = layer.order or tuple(range(len(before)))
        if (before, order) == (after, tuple(sorted(order))):
            return self._sites[source], self._features[source]
        coords, places = placement(backend.coords(self._sites[source]), before, order, after)
        moved = backend.scatter(self._features[source], places, (len(coords), made.channels))
        return backend.load_sites(coords), moved

    def _add(self, node: Node) -> tuple[Sites, Features]:
        backend = self._backend
        union = self._sites[node.sources[0]]
        for name in node.sources[1:]:
            if not self._same(union, self._sites[name]):
                union = backend.unite_sites(union, self._sites[name])

        def on_union(name: str) -> Features:
            if len(self._sites[name]) == len(union):
                return self._features[name]
            pairs = self._map(self._sites[name], union, Geometry.pointwise(node.output.axes))
            return backend.pool(self._features[name], pairs, "sum")

        total = on_union(node.sources[0])
        for name in node.sources[1:]:
            total = backend.apply(total, Epilogue(residual=on_union(name)))
        return union, total

    def _concatenate(self, node: Node) -> Features:
        first, *others = node.sources
        for other in others:
            if not self._same(self._sites[first], self._sites[other]):
                raise SpcliError(
                    f"concat needs equal sites, but '{first}' has {len(self._sites[first]):,} "
                    f"and '{other}' has {len(self._sites[other]):,} that are not the same",
                    "Return to the earlier sites with inverse_conv, or join them with add.",
                )
        return self._backend.concatenate([self._features[name] for name in node.sources])


class _HostRun(_Run):
    """A pass that starts and ends with tensors on the host."""

    def __init__(
        self,
        program: Program,
        inputs: Mapping[str, SparseTensor],
        wanted: Collection[str],
        measured: bool = False,
    ) -> None:
        backend = program.backend
        held = {
            name: (backend.load_sites(tensor.coords), backend.load_features(tensor.features))
            for name, tensor in inputs.items()
        }
        super().__init__(program.graph, backend, program.loaded, held, wanted, measured)
        self._results = {name: inputs[name] for name in self._results}

    def _result(self, node: Node, sites: Sites, features: Features) -> SparseTensor:
        spec, backend = node.output, self._backend
        coords = self._once("coords", (sites,), lambda: backend.coords(sites))
        values = backend.values(features)
        return trusted_tensor(coords, values, spec.shape, spec.stride, spec.offset)
