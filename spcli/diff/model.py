"""`diff`: a model against an oracle, a device or a dump, on one tensor or on many files."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from spcli.config.config import ALL
from spcli.data.precision import DEVICE_PRECISIONS, Precision, coarsest
from spcli.data.tensor import SparseTensor
from spcli.diff.difference import END_TO_END
from spcli.diff.layout import Declared, Layout, TheirKeywords, declare
from spcli.diff.report import DiffReport, missing_tensor
from spcli.diff.shrink import FILES, write_smallest_case
from spcli.diff.sides import USUAL_SIDES, default_side, is_runnable, open_side
from spcli.diff.walk import (
    COMPARED_RUNS,
    FirstDifference,
    NetworkWalk,
    against_backend,
    against_dump,
)
from spcli.engine.executor import Program
from spcli.engine.weights import weights_hash
from spcli.errors import SpcliError, listing, located, option, suggest
from spcli.inputs.reader import CloudReader, Input
from spcli.inputs.sources import Sources
from spcli.io.files import guard_writes
from spcli.io.tensors.dumps import Entry, Saved, is_path, open_saved, split_pair
from spcli.io.tensors.names import exact_targets, renamed, renaming_hint, with_name
from spcli.jobs import memory
from spcli.jobs.loop import FileReport, FileTask, run_files
from spcli.model import CompiledModel
from spcli.ops.layer import INPUT
from spcli.ops.untraced import untraced_steps
from spcli.progress import progress

_FAR_APART = 0.25  # As a share of a tensor's largest value.


@dataclass(frozen=True)
class DiffRequest:
    against: Saved
    declared: Declared
    taps: Sequence[str] = ()  # Judge only these tensors.
    grad: bool = False


class JudgedFile(FileReport, total=False):
    report: DiffReport  # A file that failed has none.


def diff_tensor(
    model: CompiledModel,
    tensor: SparseTensor,
    against: Saved | None,
    taps: Iterable[str],
    grad: bool,
    theirs: TheirKeywords,
) -> DiffReport:
    other = default_side(model) if against is None else against
    names = [taps] if isinstance(taps, str) else list(taps)
    report, _ = _diff(model, tensor, DiffRequest(other, declare(**theirs), names, grad))
    return report.without_places()


def diff_files(
    model: CompiledModel,
    sources: Sources,
    reader: CloudReader,
    request: DiffRequest,
    on_file: Callable[[JudgedFile], None],
    shrink: Path | None = None,
    plot: Path | None = None,
) -> list[JudgedFile]:
    """`spcli diff`. With several sources, a folder of dumps holds <stem>.npz for each."""
    against = str(request.against)
    has_dump_each = sources.is_batch and not is_runnable(against)
    if sources.is_batch and (shrink or plot):
        raise SpcliError(f"{option('shrink')} and {option('plot')} take one input")
    if has_dump_each and not Path(against).is_dir():
        raise SpcliError(
            f"with several inputs, {option('against')} names a folder, and {against} is not one"
        )
    written = [plot, *(shrink / name for name in FILES if shrink)]
    guard_writes(written)

    def judge_input(read: Input) -> DiffReport:
        side = str(Path(against, f"{read.source.stem}.npz")) if has_dump_each else against
        report, first = _diff(model, read.tensor, replace(request, against=side))
        guard_writes(written)  # The dump's files are known to be inputs only now.
        if plot is not None:
            from spcli.diff.plot import plot_comparison  # It imports matplotlib.

            ours = f"{model.device.name}, {model.precision}"
            plot_comparison(report, (ours, report.details["against"]), plot)
        if shrink is not None:
            report.details["shrunk"] = None
            if first is not None:
                report.details["shrunk"] = write_smallest_case(
                    shrink, model, read.tensor, first, against, request.declared
                )
        return report

    return judge_files(model, sources, reader, judge_input, on_file)


def judge_files(
    model: CompiledModel,
    sources: Sources,
    reader: CloudReader,
    judge_input: Callable[[Input], DiffReport],
    on_file: Callable[[JudgedFile], None],
) -> list[JudgedFile]:
    def work(task: FileTask) -> JudgedFile:
        read = memory.read_whole(task.source, reader, model)
        with located(task.source.name):
            return {"report": judge_input(read).without_places()}

    return run_files(sources, work, on_file)


def _diff(
    model: CompiledModel, tensor: SparseTensor, request: DiffRequest
) -> tuple[DiffReport, FirstDifference | None]:
    model.config.select(request.taps)
    request = replace(request, taps=[]) if ALL in request.taps else request
    tensor, program = model.prepare(tensor)
    memory.require_runs(model, tensor, COMPARED_RUNS)
    walk = NetworkWalk(program, model.device.threads)
    can_run = isinstance(request.against, str) and is_runnable(request.against)
    report = (_against_runnable if can_run else _against_saved)(model, walk, tensor, request)
    report.compared = len(walk.compared)
    report.not_compared = [name for name in program.graph.nodes if name not in walk.compared]
    return report, walk.first_difference


def _against_runnable(
    model: CompiledModel, walk: NetworkWalk, tensor: SparseTensor, request: DiffRequest
) -> DiffReport:
    against, declared, program = str(request.against), request.declared, walk.program
    if declared.layout != Layout() or declared.names:
        raise SpcliError(
            f"the options for names and layout describe a file, and {against} is not one",
            "Remove them.",
        )
    config = model.config
    layers = {config.results[name] for name in request.taps} - {INPUT} or set(program.graph.nodes)
    if not layers:
        raise SpcliError(f"{config.source} has no layers to compare")
    with open_side(against, model, program, tensor, declared.precision) as side:
        theirs = set(side.precisions.values())
        # An oracle's gradients may round their operands, but not to int8.
        computed_in = {model.precision, *(theirs & {Precision.INT8} if side.is_oracle else theirs)}
        if request.grad and computed_in & set(DEVICE_PRECISIONS) != {Precision.FP32}:
            raise SpcliError("gradients are computed in fp32 only", "Leave out the precision.")
        findings = against_backend(walk, tensor, side, layers, request.grad)
    for finding in findings:
        finding.reproduce = []  # An override would change both sides.
    report = DiffReport(findings, details={"against": side.label})
    report.require_values()
    if side.name == model.device.name and side.precisions == program.precisions:
        report.notes.append(
            "B is the same device in the same precision as A, so this shows only that a run "
            f"repeats. {option('against', 'dense')} judges the values."
        )
    _judge_drift(report, walk, coarsest(*program.precisions.values(), *theirs))
    return report


def _judge_drift(report: DiffReport, walk: NetworkWalk, precision: Precision) -> None:
    """Layers that agree one by one may still lie far apart in the two sides' whole runs."""
    worst = max(report.tensors, key=lambda finding: finding.drift or 0)
    if report.first_difference or (worst.drift or 0) <= max(_FAR_APART, END_TO_END[precision]):
        return
    seen = f"End to end, '{worst.name}' differs by {worst.drift:.0%} of its largest value"
    if walk.program.graph.nodes.keys() - walk.compared:
        worst.verdict = "mismatch"
        worst.remarks = [f"{seen}. To find the earlier layer at fault, leave out {option('taps')}."]
    else:
        report.notes.append(f"{seen}: the network amplifies rounding.")


def _against_saved(
    model: CompiledModel, walk: NetworkWalk, tensor: SparseTensor, request: DiffRequest
) -> DiffReport:
    config, against, declared, taps = model.config, request.against, request.declared, request.taps
    if isinstance(against, str) and not split_pair(against) and not os.path.lexists(against):
        raise SpcliError(
            f"{option('against', against)}: there is no such file or device",
            suggest(against, USUAL_SIDES, "choices besides a file"),
        )
    if request.grad:
        what = f"{against} is a file" if is_path(against) else "B is only tensors"
        hint = f"Try {option('against', 'dense')}."
        raise SpcliError(f"{option('grad', True)} runs both sides, and {what}", hint)
    saved, source = open_saved(against, "B")
    named = [*taps, *exact_targets(saved, declared.names)]
    config.select(named)
    dump = with_name(renamed(saved, declared.names), taps or config.outputs, source)
    matched = [name for name in config.results if name in dump and (not taps or name in taps)]
    if all(config.results[name] == INPUT for name in matched) and not (matched and taps):
        ours = list(taps or config.results)
        raise SpcliError(
            f"no tensor of {source} has a layer's name, so there is nothing to compare. "
            f"It holds: {listing(dump, 12)}",
            f"{renaming_hint(saved, ours, declared.names)} Ours are: {listing(ours, 12)}.",
        )
    last = dump[matched[-1]]
    notes = _check_weights(model, walk.program, last, source, may_be_ours=not is_path(against))
    precision = declared.precision or last.precision
    if config.own_weights and not (declared.precision or last.meta):
        precision = coarsest(model.network.own_precision, Precision.FP16)
        notes.append(f"B is taken to be {precision}, as libspconv is.")

    # What follows an untraced step can only be computed from the dump's tensor, tapped or not.
    stand_ins = [n for n in untraced_steps(config.layers) if n in dump and n not in matched]
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name in (*matched, *stand_ins):
        entries[config.results[name]][name] = dump[name]
    report = DiffReport(notes=notes, details={"against": source})
    findings = report.tensors
    with progress("tensors", len(matched) + len(stand_ins)) as advance:
        for finding in against_dump(walk, tensor, entries, declared.layout, precision):
            if finding.name not in stand_ins:
                findings.append(finding)
            advance()
    if not taps:
        findings += [walk.untraced_finding(n, n) for n in walk.untraced if n not in entries]
    if report.first_difference:
        notes += declared.override_notes(last)
    report.require_values()

    report.tensors_only_b = [name for name in dump if name not in config.results]
    asked = dict.fromkeys([*named, *config.outputs])
    report.tensors_only_a = [n for n in asked if n not in dump and config.results[n] not in entries]
    same_config = last.meta.get("config") == config.resolved() and not taps
    for name in report.tensors_only_a:
        if name in named or same_config:
            reason = "which you named" if name in named else "which is an output"
            findings.append(missing_tensor(name, source, reason))
    order = list(config.results)
    findings.sort(key=lambda f: (order.index(config.results[f.name]), order.index(f.name)))
    return report


def _check_weights(
    model: CompiledModel, program: Program, entry: Entry, source: str, may_be_ours: bool
) -> list[str]:
    """Notes on the dump's weights. Tensors in memory may come from this model's random ones."""
    theirs = entry.meta.get("weights")
    theirs = theirs if isinstance(theirs, dict) else {}
    if not program.weights or theirs.get("sha256") == weights_hash(program.weights):
        return []
    if model.network.seeded and theirs.get("seed") is None:
        if may_be_ours and not theirs:
            return [f"The weights here are seeded, and {source} does not say which made it."]
        made = "was made with others" if theirs else "does not say that it was made with them"
        raise SpcliError(
            f"the weights here are seeded, and {source} {made}",
            f"Pass the weights that made it with {option('weights', 'FILE')}.",
        )
    if not theirs:
        return []
    origin = theirs.get("path") if theirs.get("seed") is None else option("seed", theirs["seed"])
    return [f"{source} was made with other weights, from {origin}."]
