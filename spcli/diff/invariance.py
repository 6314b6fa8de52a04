"""The trials of `check`: changes to a run that must not change its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spcli.backends.devices import open_device
from spcli.data.cloud import PointCloud
from spcli.data.tensor import INT32_MAX, SparseTensor, trusted_tensor
from spcli.diff.align.rows import Rows
from spcli.diff.align.sites import Aligned
from spcli.diff.findings import Comparison, Finding, Progress, no_progress
from spcli.diff.judge import judge
from spcli.engine.executor import Program
from spcli.inputs.grid import Grid
from spcli.model import CompiledModel

_Results = Iterator[tuple[str, SparseTensor]]


@dataclass(frozen=True)
class Trial:
    name: str
    change: str
    comparison: Comparison | None  # None where it was skipped, and `change` says why.


@dataclass(frozen=True)
class _Variation:
    name: str
    change: str
    run: Callable[[], _Results] | None
    exact: bool = True


def check_model(
    model: CompiledModel,
    tensor: SparseTensor,
    cloud: PointCloud | None,
    progress: Progress = no_progress,
) -> tuple[Comparison, list[Trial]]:
    """Each tensor's worst finding, and each trial."""
    tensor, program = model.prepare(tensor)
    first = dict(program.stream(tensor, program.graph.specs))
    first = {name: first[name] for name in program.graph.specs}
    overall = Comparison([_judged(name, result, result) for name, result in first.items()])
    overall.refuse_if_all_empty()
    variations = list(_variations(model, program, tensor, cloud))
    advance, trials = progress(len(variations)), []
    for variation in variations:
        comparison = None
        if variation.run is not None:
            found = {name: _judged(name, first[name], again) for name, again in variation.run()}
            comparison = Comparison([found[name] for name in first if name in found])
            for finding in comparison.findings:
                if finding.verdict != "identical" and (variation.exact or finding.differs):
                    _mark_as_mismatch(finding, variation)
            overall.findings = [
                found[old.name] if old.name in found and found[old.name].rank > old.rank else old
                for old in overall.findings
            ]
        trials.append(Trial(variation.name, variation.change, comparison))
        advance()
    # A leak is a difference that appears in a batch and in no other trial.
    failed = [t for t in trials if t.comparison and t.comparison.first_difference]
    if [trial.name for trial in failed] == ["batch"] and failed[0].comparison:
        for finding in filter(lambda f: f.differs, failed[0].comparison.findings):
            finding.causes["batch_leak"] = "Other samples change the result: run each by itself."
    return overall, trials


def _judged(name: str, first: SparseTensor, again: SparseTensor) -> Finding:
    return replace(judge(name, Rows.of(first), Aligned.of(again)), places=None)


def _mark_as_mismatch(finding: Finding, variation: _Variation) -> None:
    finding.verdict, finding.causes = "mismatch", {}
    finding.remarks = [f"The bits change with {variation.change}. Please report this."]


def _variations(
    model: CompiledModel, program: Program, tensor: SparseTensor, cloud: PointCloud | None
) -> Iterator[_Variation]:
    graph, config, generator = program.graph, model.config, np.random.default_rng(0)

    def run(given: SparseTensor = tensor, on: Program = program) -> _Results:
        return on.stream(given, graph.specs)

    yield _Variation("repeat", "a second call", run)

    def on_threads(threads: int) -> _Results:
        device = open_device(model.device.name, threads)
        return run(on=Program(graph, program.weights, device, program.precision))

    for threads in [n for n in (1, 3, 2) if n != model.device.threads][:2]:
        change = "1 thread" if threads == 1 else f"{threads} threads"
        yield _Variation(f"threads-{threads}", change, partial(on_threads, threads))

    order = generator.permutation(len(tensor))
    shuffled = SparseTensor(tensor.coords[order], tensor.features[order], tensor.shape)
    yield _Variation("shuffled-rows", "rows in another order", partial(run, shuffled))

    if cloud is None or config.grid is None:
        yield _Variation("shuffled-points", "the input is not a cloud", None)
    elif reason := _depends_on_order(config.grid):
        yield _Variation("shuffled-points", f"{reason} depends on the order of points", None)
    else:
        mixed = model.voxelize(cloud.take(generator.permutation(len(cloud)))).tensor
        # A float64 sum in another order can, rarely, round to the next float32.
        exact = np.array_equal(mixed.features, tensor.features)
        yield _Variation("shuffled-points", "points in another order", partial(run, mixed), exact)

    if int(tensor.coords[:, 0].max(initial=0)) > INT32_MAX - 2:
        yield _Variation("batch", "the batch indices leave no room for more samples", None)
    else:
        yield _Variation(
            "batch", "overlapping samples in the batch", partial(_batched, run, tensor)
        )

    outputs = {config.results[name] for name in config.outputs}
    yield _Variation("taps", "no layer tapped", lambda: program.stream(tensor, outputs))


def _depends_on_order(grid: Grid) -> str | None:
    settings = grid.settings
    caps = [key for key in ("max_points", "max_voxels") if getattr(settings, key)]
    return caps[0] if caps else "reduce: first" if settings.reduce == "first" else None


def _batched(run: Callable[[SparseTensor], _Results], tensor: SparseTensor) -> _Results:
    """Between two samples that have half of its sites each, with other values."""
    last = int(tensor.coords[:, 0].max(initial=0)) + 1
    positions, rows = np.unique(tensor.coords[:, 1:], axis=0, return_index=True)
    halves = [slice(0, None, 2), slice(1 if len(rows) > 1 else 0, None, 2)]
    coords = [
        np.insert(positions[half], 0, batch, axis=1)
        for half, batch in zip(halves, (0, last + 1), strict=True)
    ]
    features = [1 - tensor.features[rows[half]][::-1] / 2 for half in halves]
    step = np.eye(1 + tensor.axes, dtype=np.int32)[0]
    batch = SparseTensor(
        np.concatenate([*coords, tensor.coords + step]),
        np.concatenate([*features, tensor.features]),
        tensor.shape,
    )
    for name, result in run(batch):
        own = (result.coords[:, 0] > 0) & (result.coords[:, 0] <= last)
        yield (
            name,
            trusted_tensor(result.coords[own] - step[: 1 + result.axes], result.features[own]),
        )
