"""From `--against` to the other side, and a model's diff against it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spcli.backends.devices import gpu_devices, open_device
from spcli.config.config import ALL
from spcli.data.precision import DEVICE_PRECISIONS, NAMED_PRECISIONS, Precision, coarsest
from spcli.data.tensor import SparseTensor
from spcli.diff.comparison import Comparison, lacking
from spcli.diff.layout import Layout
from spcli.diff.network import Departure, NetworkDiff, Other
from spcli.errors import SpcliError, listing, suggest
from spcli.graph.engine import Program
from spcli.graph.weights import weights_hash
from spcli.io.tensors.dumps import UNNAMED, Dump, Entry, open_dump, renamed, split_pair
from spcli.model.compiled import CompiledModel
from spcli.ops.layer import INPUT

_RUNNABLE = re.compile(r"(dense|spconv)(:.*)?|(cpu|cuda)(:[^.]*)?|fp32|fp16|bf16")


@dataclass(frozen=True)
class Declared:
    """What the user says of the other side."""

    layout: Layout = field(default_factory=Layout)
    precision: Precision | None = None
    names: Mapping[str, str] = field(default_factory=dict)  # From theirs to ours.

    def precision_of(self, entry: Entry) -> Precision:
        stated = self.precision or entry.meta.get("precision")
        return Precision(stated) if stated in NAMED_PRECISIONS else Precision.FP32


def default_side(model: CompiledModel) -> str:
    if model.device.name.startswith("cuda"):
        return "cpu"
    return "cuda" if gpu_devices() else "dense"


def is_runnable(against: str) -> bool:
    return _RUNNABLE.fullmatch(against) is not None


def open_other(
    against: str,
    model: CompiledModel,
    ours: Program,
    tensor: SparseTensor,
    precision: Precision | None,
) -> Other:
    graph, threads = ours.graph, model.device.threads
    layers = [node.layer for node in graph.nodes.values()]
    declared = {
        name: precision if precision and node.is_weighted else Precision.FP32
        for name, node in graph.nodes.items()
    }
    if against.startswith("dense"):
        operands = against.partition(":")[2] or None
        if operands is not None and operands not in NAMED_PRECISIONS:
            raise SpcliError(
                f"--against {against}: no such type", suggest(operands, NAMED_PRECISIONS, "types")
            )
        import torch

        from spcli.reference.dense import Oracle
        from spcli.reference.interpreter import Interpreter

        torch.set_num_threads(threads)
        oracle = Oracle(layers, Precision(operands) if operands else precision)
        return Other(
            Interpreter(oracle, ours.weights, tensor), oracle.name, declared, is_oracle=True
        )
    if against.startswith("spconv"):
        import torch

        from spcli.reference.interpreter import Interpreter
        from spcli.reference.spconv import SpconvOracle

        if precision not in (None, Precision.FP32, Precision.TF32):
            raise SpcliError(f"spconv is run in float32 here, not in {precision}")
        torch.set_num_threads(threads)
        library = SpconvOracle(layers, against.partition(":")[2])
        return Other(Interpreter(library, ours.weights, tensor), library.name, declared)
    if against in DEVICE_PRECISIONS:
        if precision not in (None, against):
            raise SpcliError(f"--against {against} contradicts --their-precision {precision}")
        against, precision = model.device.name, Precision(against)
    if precision not in (None, *DEVICE_PRECISIONS):
        raise SpcliError(f"{against} never computes in {precision}", "Try --against dense:tf32.")
    return Other.of(
        Program(graph, ours.weights, open_device(against, threads), precision or Precision.FP32)
    )


@dataclass(frozen=True)
class Diffed:
    comparison: Comparison
    departure: Departure | None
    other: str  # As the report names it.


def diff_model(
    model: CompiledModel,
    tensor: SparseTensor,
    against: str,
    declared: Declared,
    taps: Sequence[str] = (),
    progress: Callable[[int], Callable[[], None]] = lambda _: lambda: None,
    grad: bool = False,
) -> Diffed:
    """`progress` is told how many tensors there are, and returns what to call after each."""
    config = model.config
    config.select([*taps, *declared.names.values()])
    tensor, program = model.prepare(tensor)
    taps = [] if ALL in taps else taps
    if is_runnable(against):
        if declared.layout != Layout() or declared.names:
            raise SpcliError(f"--map and the layout options describe a file, and {against} is none")
        other = open_other(against, model, program, tensor, declared.precision)
        narrow = not other.is_oracle and {Precision.FP16, Precision.BF16} & {
            *other.precisions.values()
        }
        if grad and (narrow or model.precision != Precision.FP32):
            raise SpcliError("gradients are computed in fp32 only", "Leave out the precision.")
        layers = {config.results[name] for name in taps} - {INPUT} or set(program.graph.nodes)
        if not layers:
            raise SpcliError(f"{config.source} has no layers to compare")
        diff = NetworkDiff(program, model.device.threads, progress(len(layers)))
        comparison = Comparison(diff.against_backend(tensor, other, layers, grad))
        comparison.refuse_if_vacuous()
        label = other.name
        if not other.is_oracle:
            label += f", {coarsest(*other.precisions.values())}"
        return Diffed(comparison, diff.departure, label)

    if not split_pair(against) and not Path(against).exists():
        sides = ["dense", "dense:tf32", "spconv", "cpu", "cuda", *DEVICE_PRECISIONS]
        raise SpcliError(
            f"--against {against}: there is no such file or device",
            suggest(against, sides, "choices besides a file"),
        )
    if grad:
        raise SpcliError(f"--grad runs both sides, and {against} is a file", "Try --against dense.")
    dump = _named(renamed(open_dump(against), declared.names), config.outputs, taps, against)
    named = [*taps, *declared.names.values()]
    matched = [name for name in config.results if name in dump and (not taps or name in taps)]
    if all(config.results[name] == INPUT for name in matched) and not (matched and taps):
        raise SpcliError(
            f"no tensor of {against} has a layer's name, so there is nothing to compare. "
            f"It holds: {listing(dump, 12)}",
            f"Rename them with --map THEIRS=OURS. Ours are: {listing(taps or config.results, 12)}.",
        )
    first = dump[matched[-1]]
    comparison = Comparison(notes=_check_weights(model, program, first, against))
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name in matched:
        entries[config.results[name]][name] = dump[name]
    diff = NetworkDiff(program, model.device.threads, progress(len(matched)))
    precision = declared.precision_of(first)
    if config.own_weights and not (declared.precision or first.meta):
        precision = Precision.FP16
        comparison.notes.append("B is taken to be fp16, as libspconv is.")
    comparison.findings = diff.against_dump(tensor, entries, declared.layout, precision)
    comparison.refuse_if_vacuous()

    comparison.only_in_b = [name for name in dump if name not in config.results]
    absent = [
        n for n in (*named, *config.outputs) if n not in dump and config.results[n] not in entries
    ]
    comparison.only_in_a = list(dict.fromkeys(absent))
    same_config = first.meta.get("config") == config.resolved() and not taps
    for name in comparison.only_in_a:
        if name in named or same_config:
            reason = "which you named" if name in named else "which is an output"
            comparison.findings.append(lacking(name, against, reason))
    order = list(config.results)
    comparison.findings.sort(
        key=lambda f: (order.index(config.results[f.name]), order.index(f.name))
    )
    return Diffed(comparison, diff.departure, against)


def _named(dump: Dump, outputs: Sequence[str], taps: Sequence[str], source: str) -> Dump:
    """A lone array or pair stands for the one tensor that is asked for."""
    if list(dump) != [UNNAMED]:
        return dump
    if len(names := taps or outputs) != 1:
        raise SpcliError(
            f"{source} holds one tensor without a name, which could be {listing(names)}",
            "Say which with --tap NAME.",
        )
    return {names[0]: dump[UNNAMED]}


def _check_weights(model: CompiledModel, program: Program, entry: Entry, source: str) -> list[str]:
    theirs = entry.meta.get("weights")
    theirs = theirs if isinstance(theirs, dict) else {}
    if not program.weights or theirs.get("sha256") == weights_hash(program.weights):
        return []
    if model.network.seeded and theirs.get("seed") is None:
        raise SpcliError(
            f"the weights here are seeded, and {source} was made with others, "
            "so the comparison would mean nothing",
            "Pass the weights that made it with -w FILE.",
        )
    if not theirs:
        return []
    origin = f"--seed {theirs['seed']}" if theirs.get("seed") is not None else theirs.get("path")
    return [f"{source} was made with other weights, from {origin}."]
