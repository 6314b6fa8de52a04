"""Timing a model on one input."""

import time
from dataclasses import replace
from statistics import median

from spcli.errors import located
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source
from spcli.jobs import memory
from spcli.jobs.facts import RunReport, input_report, layer_reports
from spcli.model import CompiledModel


class BenchReport(RunReport, total=False):
    voxelize_seconds: float | None  # None for a tensor file.
    runs: list[float]  # The network's seconds in each timed run.
    flops: int


def bench_file(
    model: CompiledModel, reader: CloudReader, source: Source, repeat: int
) -> BenchReport:
    """The medians of `repeat` runs, after one run to warm up."""
    read = memory.read_whole(source, reader, model)
    with located(source.name):
        memory.require_runs(model, read.tensor)
    measured, voxelizing, running = [], [], []
    for _ in range(1 + repeat):
        started = time.perf_counter()
        tensor = read.tensor if read.cloud is None else model.voxelize(read.cloud).tensor
        voxelized = time.perf_counter()
        with located(source.name):
            model.run(tensor)
            running.append(time.perf_counter() - voxelized)
            # Layers are timed in a second run, since that makes a GPU wait after each.
            measured.append(model.run(tensor, measured=True).steps)
        voxelizing.append(voxelized - started)
    steps = [
        replace(same[0], seconds=median(step.seconds for step in same))
        for same in zip(*measured[1:], strict=True)
    ]
    return {
        **input_report(read, model.config.grid),
        "voxelize_seconds": None if read.cloud is None else median(voxelizing[1:]),
        "seconds": median(running[1:]),
        "runs": running[1:],
        "flops": sum(step.flops for step in steps),
        "layers": layer_reports(steps),
    }
