"""`check`: changes to a run that must not change its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spcli.backends.devices import open_device
from spcli.data.cloud import PointCloud
from spcli.data.tensor import INT32_MAX, SparseTensor, trusted_tensor
from spcli.diff.align import Aligned
from spcli.diff.judge import judge
from spcli.diff.model import JudgedFile, judge_files
from spcli.diff.report import DiffReport, Finding, TrialReport
from spcli.engine.executor import Program
from spcli.inputs.grid import Grid
from spcli.inputs.reader import CloudReader, Input
from spcli.inputs.sources import Sources
from spcli.jobs import memory
from spcli.model import CompiledModel
from spcli.progress import progress

_Results = Iterator[tuple[str, SparseTensor]]


@dataclass(frozen=True)
class _Variation:
    name: str
    change: str  # For a skipped trial, why it is skipped.
    run: Callable[[], _Results] | None
    exact: bool = True  # Else rounding is allowed.


def check_files(
    model: CompiledModel,
    sources: Sources,
    reader: CloudReader,
    on_file: Callable[[JudgedFile], None],
) -> list[JudgedFile]:
    """Each report has every tensor's worst finding, and the trials under `checks`."""
    return judge_files(model, sources, reader, partial(_check, model), on_file)


def _check(model: CompiledModel, read: Input) -> DiffReport:
    tensor, program = model.prepare(read.tensor)
    memory.require_runs(model, tensor, keeps_every_layer=True)
    first = dict(program.stream(tensor, program.graph.specs))
    worst = {name: _judged(name, first[name], first[name]) for name in program.graph.specs}
    overall = DiffReport(list(worst.values()))
    overall.require_values()
    variations = list(_variations(model, program, tensor, read.cloud))
    trials: list[TrialReport] = []
    with progress("trials", len(variations)) as advance:
        for variation in variations:
            found = {
                name: _held_to(variation, _judged(name, first[name], again))
                for name, again in (variation.run() if variation.run else ())
            }
            trial = DiffReport([found[name] for name in worst if name in found])
            worst |= {name: f for name, f in found.items() if f.rank > worst[name].rank}
            trials.append(
                TrialReport(
                    name=variation.name,
                    verdict=trial.verdict if variation.run else "skipped",
                    tensors=len(found),
                    first_difference=trial.first_difference,
                    detail=variation.change,
                )
            )
            advance()
    # A leak is a difference that appears in a batch and in no other trial.
    if [trial["name"] for trial in trials if trial["first_difference"]] == ["batch"]:
        for finding in filter(lambda f: f.differs, worst.values()):
            finding.fixes["batch_leak"] = "Other samples change the result: run each by itself."
    return replace(overall, tensors=list(worst.values()), details={"checks": trials})


def _judged(name: str, first: SparseTensor, again: SparseTensor) -> Finding:
    return replace(judge(name, Aligned.of(first, again)), places=None)


def _held_to(variation: _Variation, finding: Finding) -> Finding:
    """Any changed bit is a mismatch, unless the trial changes the input's own rounding."""
    if finding.verdict == "identical" or not (variation.exact or finding.differs):
        return finding
    remark = f"The bits change with {variation.change}. Please report this."
    return replace(finding, verdict="mismatch", fixes={}, remarks=[remark])


def _variations(
    model: CompiledModel, program: Program, tensor: SparseTensor, cloud: PointCloud | None
) -> Iterator[_Variation]:
    graph, config, generator = program.graph, model.config, np.random.default_rng(0)

    def run(varied: SparseTensor = tensor, on: Program = program) -> _Results:
        return on.stream(varied, graph.specs)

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
    """Run the tensor between two samples that each have half its sites, with other values."""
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
        kept = (result.coords[:, 0] > 0) & (result.coords[:, 0] <= last)
        yield (
            name,
            trusted_tensor(result.coords[kept] - step[: 1 + result.axes], result.features[kept]),
        )
