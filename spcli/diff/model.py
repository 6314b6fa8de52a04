"""A model's diff against whatever the user names as the other side."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spcli.config.config import ALL, Config
from spcli.data.precision import DEVICE_PRECISIONS, Precision, coarsest
from spcli.data.tensor import SparseTensor
from spcli.diff.against_backend import against_backend
from spcli.diff.against_dump import against_dump
from spcli.diff.align.layout import Layout
from spcli.diff.declared import Declared
from spcli.diff.findings import Comparison, Progress, missing_tensor, no_progress
from spcli.diff.sides import USUAL_SIDES, is_runnable, open_side
from spcli.diff.walk import FirstDifference, NetworkWalk
from spcli.engine.executor import Program
from spcli.engine.weights import weights_hash
from spcli.errors import SpcliError, listing, option, suggest
from spcli.io.tensors.dumps import Dump, Entry, split_pair
from spcli.io.tensors.names import exact_targets, renamed, renaming_hint, with_name
from spcli.io.tensors.saved import Saved, is_path, open_saved
from spcli.model import CompiledModel
from spcli.ops.layer import INPUT
from spcli.ops.untraced import untraced_steps


@dataclass(frozen=True)
class ModelDiff:
    comparison: Comparison
    first_difference: FirstDifference | None
    other: str  # As the report names it.


def diff_model(
    model: CompiledModel,
    tensor: SparseTensor,
    against: Saved,
    declared: Declared,
    taps: Sequence[str] = (),
    progress: Progress = no_progress,
    grad: bool = False,
) -> ModelDiff:
    model.config.select(taps)
    taps = [] if ALL in taps else taps
    tensor, program = model.prepare(tensor)
    if isinstance(against, str) and is_runnable(against):
        return _against_runnable(model, program, tensor, against, declared, taps, progress, grad)
    if isinstance(against, str) and not split_pair(against) and not os.path.lexists(against):
        raise SpcliError(
            f"{option('against', against)}: there is no such file or device",
            suggest(against, USUAL_SIDES, "choices besides a file"),
        )
    if grad:
        raise SpcliError(
            f"{option('grad', True)} runs both sides, and {against if is_path(against) else 'B'} "
            f"is {'a file' if is_path(against) else 'only tensors'}",
            f"Try {option('against', 'dense')}.",
        )
    return _against_saved(model, program, tensor, against, declared, taps, progress)


def _against_runnable(
    model: CompiledModel,
    program: Program,
    tensor: SparseTensor,
    against: str,
    declared: Declared,
    taps: Sequence[str],
    progress: Progress,
    grad: bool,
) -> ModelDiff:
    if declared.layout != Layout() or declared.names:
        raise SpcliError(f"the options for names and layout describe a file, and {against} is none")
    config = model.config
    layers = {config.results[name] for name in taps} - {INPUT} or set(program.graph.nodes)
    if not layers:
        raise SpcliError(f"{config.source} has no layers to compare")
    with open_side(against, model, program, tensor, declared.precision) as side:
        computed_in = {model.precision, *(() if side.is_oracle else side.precisions.values())}
        if Precision.INT8 in side.precisions.values():
            computed_in.add(Precision.INT8)
        if grad and computed_in & set(DEVICE_PRECISIONS) != {Precision.FP32}:
            raise SpcliError("gradients are computed in fp32 only", "Leave out the precision.")
        walk = NetworkWalk(program, model.device.threads, progress(len(layers)))
        comparison = Comparison(against_backend(walk, tensor, side, layers, grad))
    return _concluded(comparison, walk, side.label)


def _against_saved(
    model: CompiledModel,
    program: Program,
    tensor: SparseTensor,
    against: Saved,
    declared: Declared,
    taps: Sequence[str],
    progress: Progress,
) -> ModelDiff:
    config = model.config
    dump, source = open_saved(against, "B")
    named = [*taps, *exact_targets(dump, declared.names)]
    config.select(named)
    dump = with_name(renamed(dump, declared.names), taps or config.outputs, source)
    matched = _matched(config, dump, taps, source)
    last = dump[matched[-1]]
    notes = _check_weights(model, program, last, source, may_be_ours=not is_path(against))
    precision = declared.precision_of(last)
    if config.own_weights and not (declared.precision or last.meta):
        precision = coarsest(model.network.own_precision, Precision.FP16)
        notes.append(f"B is taken to be {precision}, as libspconv is.")

    # What follows an untraced step can only be computed from the dump's tensor, tapped or not.
    stand_ins = [n for n in untraced_steps(config.layers) if n in dump and n not in matched]
    walk = NetworkWalk(program, model.device.threads, progress(len(matched) + len(stand_ins)))
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name in (*matched, *stand_ins):
        entries[config.results[name]][name] = dump[name]
    findings = against_dump(walk, tensor, entries, declared.layout, precision)
    findings = [finding for finding in findings if finding.name not in stand_ins]
    if not taps:
        findings += [walk.untraced_finding(n, n) for n in walk.untraced if n not in entries]
    comparison = Comparison(findings, notes=notes)

    comparison.only_in_b = [name for name in dump if name not in config.results]
    asked = dict.fromkeys([*named, *config.outputs])
    comparison.only_in_a = [n for n in asked if n not in dump and config.results[n] not in entries]
    diffed = _concluded(comparison, walk, source)
    same_config = last.meta.get("config") == config.resolved() and not taps
    for name in comparison.only_in_a:
        if name in named or same_config:
            reason = "which you named" if name in named else "which is an output"
            findings.append(missing_tensor(name, source, reason))
    order = list(config.results)
    findings.sort(key=lambda f: (order.index(config.results[f.name]), order.index(f.name)))
    return diffed


def _concluded(comparison: Comparison, walk: NetworkWalk, other: str) -> ModelDiff:
    comparison.refuse_if_all_empty()
    comparison.compared = len(walk.compared)
    comparison.not_compared = [n for n in walk.program.graph.nodes if n not in walk.compared]
    return ModelDiff(comparison, walk.first_difference, other)


def _matched(config: Config, dump: Dump, taps: Sequence[str], source: str) -> list[str]:
    """The names that both sides have, in the order of the layers."""
    matched = [name for name in config.results if name in dump and (not taps or name in taps)]
    if all(config.results[name] == INPUT for name in matched) and not (matched and taps):
        ours = list(taps or config.results)
        raise SpcliError(
            f"no tensor of {source} has a layer's name, so there is nothing to compare. "
            f"It holds: {listing(dump, 12)}",
            f"{renaming_hint(dump, ours)} Ours are: {listing(ours, 12)}.",
        )
    return matched


def _check_weights(
    model: CompiledModel, program: Program, entry: Entry, source: str, may_be_ours: bool
) -> list[str]:
    """Returns notes. Tensors in memory may well come from this very model's seeded weights."""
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
