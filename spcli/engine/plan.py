"""Which layers are fused into one step, and the steps that a set of wanted tensors needs."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from spcli.backends.protocol import Backend, Epilogue, Features, Held, Loaded, Stages
from spcli.backends.sites import Pairs, Sites
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
from spcli.data.tensor import Array
from spcli.engine.binding import Graph
from spcli.engine.ranges import NO_RANGES, InputRanges, range_of
from spcli.ops.activations import ActivationLayer
from spcli.ops.background import Background
from spcli.ops.convolutions import Weighted
from spcli.ops.joins import Add
from spcli.ops.layer import Node
from spcli.ops.norms import BatchNorm

Step = tuple[Node, ...]

# What a convolution's epilogue can do, in its order.
_EPILOGUE = (BatchNorm, Add, ActivationLayer)


def plan_steps(graph: Graph, ranges: InputRanges = NO_RANGES) -> list[Step]:
    """Group each convolution with the norm, add and activation that alone read its result."""
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes.values():
        for name in node.reads:
            readers[name].append(node)

    fused: set[str] = set()
    by_last: dict[str, Step] = {}
    for node in graph.nodes.values():
        if node.name in fused:
            continue
        step = [node]
        for kind in _EPILOGUE if isinstance(node.layer, Weighted) else ():
            match readers[step[-1].name]:
                case [only] if isinstance(only.layer, kind) and len(only.sources) <= 2:
                    if only.name in fused or range_of(step[-1].name, only, ranges):
                        break
                    step.append(only)
                    fused.add(only.name)
        by_last[step[-1].name] = tuple(step)
    # A step waits for its last layer's turn, by when its residual has been computed.
    return [by_last[name] for name in graph.nodes if name in by_last]


@dataclass(frozen=True)
class FusedConvolution:
    """A step that starts with a convolution, as one call of the backend."""

    nodes: Step
    geometry: Geometry
    epilogue: Epilogue  # Without its residual, which each run supplies.
    residual: str | None
    stored: tuple[tuple[str, int], ...]  # Each result that is kept, and its place in `Stages`.
    before_add: "FusedConvolution | None"  # For a residual on other sites, which is added apart.

    def run(
        self,
        backend: Backend,
        kernel: Loaded,
        held: Mapping[str, Held],
        background: Background | None,
    ) -> tuple[Step, dict[str, Held], Pairs]:
        """Returns the layers that ran, the results that are kept, and the kernel map."""
        head, step, residual = self.nodes[0], self, None
        sites = head.layer.find_sites(head, backend, [held[name][0] for name in head.reads])
        if self.before_add is not None and self.residual is not None:
            other_sites, residual = held[self.residual]
            if not backend.same_sites(sites, other_sites):
                step, residual = self.before_add, None
        source = held[head.sources[0]]
        if background is None:
            stages, pairs = step.convolve(backend, kernel, source, sites, residual)
        else:
            stages, pairs = step.convolve_distinct(backend, kernel, source, background, residual)
        return step.nodes, {name: (sites, stages[place]) for name, place in step.stored}, pairs

    def convolve(
        self,
        backend: Backend,
        kernel: Loaded,
        source: Held,
        sites: Sites,
        residual: Features | None,
    ) -> tuple[Stages, Pairs]:
        """Compute the step at `sites`, which may be only some of the layer's."""
        pairs = backend.kernel_map(source[0], sites, self.geometry)
        epilogue = self.epilogue if residual is None else self.epilogue._replace(residual=residual)
        return backend.convolve(source[1], pairs, kernel, epilogue), pairs

    def convolve_distinct(
        self,
        backend: Backend,
        kernel: Loaded,
        source: Held,
        background: Background,
        residual: Array | None,
    ) -> tuple[Stages, Pairs]:
        """Compute one cell of each set of equal ones, and copy it to the others."""
        coords, cells, rows = background.representatives()
        added = None if residual is None else residual.take(cells, axis=0)
        stages, pairs = self.convolve(backend, kernel, source, backend.load_sites(coords), added)
        return [None if values is None else values.take(rows, axis=0) for values in stages], pairs


def fuse(
    step: Step,
    loaded: Mapping[str, Loaded],
    wanted: Collection[str],
    read_as: frozenset[Precision] = frozenset({Precision.FP32}),
    ranges: InputRanges = NO_RANGES,
    result_range: float = 0.0,
) -> FusedConvolution | None:
    """The step as one call of the backend, or None if its first layer is not a convolution."""
    head = step[0].layer
    if not isinstance(head, Weighted):
        return None
    norm = residual = activation = before_add = None
    places, residual_range = {head.name: 0}, 0.0
    for index, node in enumerate(step[1:], 1):
        if isinstance(node.layer, ActivationLayer):
            activation, places[node.name] = node.layer.activation, 3
        elif isinstance(node.layer, BatchNorm):
            norm, places[node.name] = loaded[node.name], 1
        else:
            (residual,) = set(node.sources) - {step[index - 1].name}
            residual_range = range_of(residual, node, ranges)
            before_add, places[node.name] = fuse(step[:index], loaded, wanted), 2
    stored = {name: place for name, place in places.items() if name in wanted} | {step[-1].name: 3}
    keep = (0 in stored.values(), 1 in stored.values(), 2 in stored.values())
    epilogue = Epilogue(norm, None, activation, keep, read_as, residual_range, result_range)
    geometry = step[0].geometry or Geometry.pointwise(step[0].output.axes)
    return FusedConvolution(step, geometry, epilogue, residual, tuple(stored.items()), before_add)


@dataclass(frozen=True)
class PlannedStep:
    nodes: Step
    fused: FusedConvolution | None
    results: tuple[str, ...]  # The wanted tensors that the step makes.
    dropped: tuple[str, ...]  # The tensors that no later step reads.
    sites_only: tuple[str, ...]  # The tensors of which later steps read only the sites.
    input_ranges: InputRanges  # Of the step's layers that round their inputs to int8.
    result_range: float  # Not zero if the result is held as int8 codes.

    def runs_on_codes(self, node: Node) -> bool:
        """Moving codes gives what moving floats and then rounding them would."""
        return node.layer.only_moves_values and bool(self.result_range) and not self.input_ranges

    def ranges_read(self, node: Node) -> tuple[float, ...]:
        """The int8 range in which the layer reads each of its inputs, or zero for floats."""
        usual = self.result_range if self.runs_on_codes(node) else 0.0
        return self.input_ranges.get(node.name) or (usual,) * len(node.sources)


def needed_steps(
    steps: Sequence[Step], wanted: Collection[str], inputs: Collection[str] = ()
) -> list[Step]:
    """The steps that lead to the wanted tensors, from `inputs` or from the network's input."""
    needed, kept = set(wanted), []
    for step in reversed(steps):
        for node in reversed(step):
            if node.name in needed:
                needed.update(name for name in node.reads if name not in inputs)
        if nodes := tuple(node for node in step if node.name in needed):
            kept.append(nodes)
    return kept[::-1]


def plan_run(
    steps: Sequence[Step],
    loaded: Mapping[str, Loaded],
    wanted: Collection[str],
    precisions: Mapping[str, Precision],
    ranges: InputRanges = NO_RANGES,
) -> list[PlannedStep]:
    """Fuse the needed steps, and find when each tensor can be freed and how it is stored."""
    read_later: set[str] = set()
    values_read_later: set[str] = set()
    read_as = defaultdict(set, {name: {Precision.FP32} for name in wanted})
    read_in_range = defaultdict(set, {name: {0.0} for name in wanted})
    planned = []
    for step in reversed(needed_steps(steps, wanted)):
        touched = {name for node in step for name in (node.name, *node.reads)}
        last, asked = step[-1].name, read_in_range[step[-1].name]
        result_range = asked.pop() if len(asked) == 1 else 0.0
        planned.append(
            PlannedStep(
                step,
                fuse(step, loaded, wanted, frozenset(read_as[last]), ranges, result_range),
                results=tuple(node.name for node in step if node.name in wanted),
                dropped=tuple(touched - read_later),
                sites_only=tuple((touched & read_later) - values_read_later),
                input_ranges={n.name: ranges[n.name] for n in step if n.name in ranges},
                result_range=result_range,
            )
        )
        for node in step:
            read_later.update(node.reads)
            values_read_later.update(node.sources)
            is_low_float = node.is_weighted and node.name not in ranges
            for name, int8_range in zip(node.sources, planned[-1].ranges_read(node), strict=True):
                read_as[name].add(precisions[node.name] if is_low_float else Precision.FP32)
                read_in_range[name].add(int8_range)
    return planned[::-1]
