"""The other side of a diff, where it is a device, a precision or an oracle that can be run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from typing_extensions import Self

from spcli.backends.devices import can_open, gpu_devices, open_device
from spcli.data.precision import DEVICE_PRECISIONS, NAMED_PRECISIONS, Precision, coarsest
from spcli.data.tensor import SparseTensor
from spcli.engine.executor import Program
from spcli.engine.ranges import int8_precisions, require_ranges, without_ranges
from spcli.errors import SpcliError, option, suggest
from spcli.model import CompiledModel

if TYPE_CHECKING:
    from spcli.reference.interpreter import Interpreter

USUAL_SIDES = ("dense", "dense:tf32", "spconv", "cpu", "cuda", *DEVICE_PRECISIONS)
_RUNNABLE = re.compile(r"(dense|spconv)(:.*)?|(cpu|cuda)(:[^.]*)?|fp32|fp16|bf16|int8")


@dataclass(frozen=True)
class RunnableSide:
    runner: "Program | Interpreter"
    name: str
    precisions: Mapping[str, Precision]  # Of each layer.
    is_oracle: bool = False  # An oracle fuses no layers, so each can be judged alone.

    @classmethod
    def of(cls, program: Program) -> Self:
        return cls(program, program.backend.name, program.precisions)

    @property
    def label(self) -> str:
        precision = coarsest(*self.precisions.values())
        return self.name if self.is_oracle else f"{self.name}, {precision}"


def default_side(model: CompiledModel) -> str:
    """The other kind of device where a GPU is usable, and else the oracle."""
    if model.device.name.startswith("cuda"):
        return "cpu"
    return next(filter(can_open, gpu_devices()), "dense")


def is_runnable(against: str) -> bool:
    return _RUNNABLE.fullmatch(against) is not None


@contextmanager
def open_side(
    against: str,
    model: CompiledModel,
    ours: Program,
    tensor: SparseTensor,
    precision: Precision | None,
) -> Iterator[RunnableSide]:
    """Set up the side that `--against` names. `precision` is that of `--their-precision`."""
    names_a_type = against in DEVICE_PRECISIONS or against.startswith(("dense:", "spconv"))
    if precision is None and ours.precision is Precision.INT8 and not names_a_type:
        precision = Precision.INT8  # Both sides then must give the same bits.
    if Precision.INT8 in (precision, against.removeprefix("dense:")):
        require_ranges(ours.weights)
        precision = precision or Precision.INT8
    if not against.startswith(("dense", "spconv")):
        yield _on_device(against, model, ours, precision)
        return
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(model.device.threads)
    try:
        yield _on_torch(against, ours, tensor, precision)
    finally:
        torch.set_num_threads(threads)


def _on_device(
    against: str, model: CompiledModel, ours: Program, precision: Precision | None
) -> RunnableSide:
    if against in DEVICE_PRECISIONS:
        if precision not in (None, against):
            declaration = option("their_precision", str(precision))
            raise SpcliError(f"{option('against', against)} contradicts {declaration}")
        against, precision = model.device.name, Precision(against)
    if precision not in (None, *DEVICE_PRECISIONS):
        raise SpcliError(
            f"{against} never computes in {precision}", f"Try {option('against', 'dense:tf32')}."
        )
    device = open_device(against, model.device.threads)
    return RunnableSide.of(Program(ours.graph, ours.weights, device, precision or Precision.FP32))


def _on_torch(
    against: str, ours: Program, tensor: SparseTensor, precision: Precision | None
) -> RunnableSide:
    from spcli.reference.dense import Oracle
    from spcli.reference.interpreter import Interpreter
    from spcli.reference.spconv import SpconvOracle

    nodes, (kind, _, variant) = ours.graph.nodes, against.partition(":")
    layers = [node.layer for node in nodes.values()]
    if kind == "spconv":
        if precision not in (None, Precision.FP32, Precision.TF32):
            raise SpcliError(f"spconv is run in float32 here, not in {precision}")
        oracle: Oracle = SpconvOracle(layers, variant)
    elif variant and variant not in NAMED_PRECISIONS:
        raise SpcliError(
            f"{option('against', against)}: there is no such type",
            suggest(variant, NAMED_PRECISIONS, "types"),
        )
    else:
        oracle = Oracle(layers, Precision(variant) if variant else precision)
    precisions = {
        name: precision if precision and node.is_weighted else Precision.FP32
        for name, node in nodes.items()
    }
    weights = without_ranges(ours.weights)
    if oracle.name == "dense:int8":
        weights, precisions = dict(ours.weights), int8_precisions(ours.graph, ours.weights)
    runner = Interpreter(oracle, weights, tensor)
    return RunnableSide(runner, oracle.name, precisions, is_oracle=kind == "dense")
