"""Following features through a model while it runs.

Hooks see its sparse layers, and a torch function mode sees every call on their features.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from spcli.compat.adapter import SparseLayer, adapter_for, layer_of, overridden
from spcli.compat.capture import moves
from spcli.compat.capture.follower import Follower, output_names
from spcli.compat.capture.functions import Call, Step, as_step, chains_of, zero_padding
from spcli.compat.capture.recording import DraftLayer, Origin, Pending, Proposal, Recording, Traced
from spcli.data.rows import Rows
from spcli.data.tensor import Array
from spcli.errors import warn

_COPIES = {
    "contiguous", "clone", "detach", "to", "type", "type_as", "requires_grad",
    "float", "double", "half", "bfloat16", "cpu", "cuda",
}  # fmt: skip
# Calls that read a tensor's sites, size or type, but not its values.
_IGNORED = {
    "indices", "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor",
    "zeros_like", "ones_like", "empty_like", "full_like",
}  # fmt: skip
_LOOSE_TOLERANCE = 0.02  # Enough to tell a module's possible meanings apart, in any precision.


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


@dataclass
class _Frame:
    """A module that is running."""

    name: str
    module: Any
    inputs: list[Tensor]
    layer: SparseLayer | None = None  # Set, with `sources`, for a library's sparse layer.
    sources: tuple[Traced, ...] = ()

    @property
    def is_leaf(self) -> bool:
        return bool(self.name) and next(self.module.children(), None) is None


class Tracer(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording, self.outputs, self.calls = recording, list[str](), 0
        self.layout: str | None = None  # The layout of the model's sparse weights.
        self._follower = Follower(recording)
        self._stack: list[_Frame] = []
        self._partners: dict[object, str] = {}  # The layers that an inverse_conv may undo.
        self._padded: dict[int, tuple[Tensor, tuple[int, ...]]] = {}
        self._is_paused = False

    @property
    def _is_watching(self) -> bool:
        inside_layer = any(frame.layer for frame in self._stack)
        return not self._is_paused and not inside_layer and self.calls <= 1

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Stop tracing while the hooks make torch calls themselves."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        if not self._stack and not name:
            self.calls += 1
        frame = _Frame(name, module, [])
        if self._is_watching:
            with self._paused():
                self._begin(frame, list(_leaves((args, kwargs))))
        self._stack.append(frame)

    def leave(self, module: Any, args: Any, result: Any) -> None:
        frame = self._stack.pop()
        if not self._is_watching or not self.recording.specs:
            return
        with self._paused():
            features, rows = self._follower.split(result)
            if frame.layer is not None and rows is not None:
                self._add_sparse_layer(frame, frame.layer, features, rows)
            elif frame.is_leaf:
                self._follow_opaque_module(frame, features)
            if not self._stack:
                self.outputs += output_names(self._follower, _leaves(result))

    def _begin(self, frame: _Frame, arguments: list[Any]) -> None:
        split = [(value, *self._follower.split(value)) for value in arguments]
        frame.inputs = [tensor for _, tensor, _ in split if isinstance(tensor, Tensor)]
        sparse = [(value, tensor, rows) for value, tensor, rows in split if rows is not None]
        if sparse and not self.recording.specs:
            self._follower.start(*sparse[0][1:])
        if sparse and (layer := layer_of(frame.module, sparse[0][0])):
            frame.sources = tuple(self._follower.settled(t, r, frame.name) for _, t, r in sparse)
            frame.layer = layer

    def _add_sparse_layer(
        self, frame: _Frame, layer: SparseLayer, features: Tensor, result: Rows
    ) -> None:
        op, sources = layer.settings["op"], [source.name for source in frame.sources]
        if op == "inverse_conv":
            layer.settings["undo"] = self._partners.get(layer.key)
        channels = self.recording.specs[sources[0]].channels, result.channels
        proposed = chains_of(layer, sources, channels)
        chains = [self._bind(chain, frame.name or "layer") for chain in proposed]
        if (layers := self._choose(frame, chains, result)) is None:
            kind = type(frame.module).__name__
            self._follower[features] = Pending.after(frame.sources, kind, frame.name, False)
            self._follower.settled(features, result, frame.name)
            return
        self._follower.add(layers, features, result.coords)
        if op == "subm_conv":
            self._partners.setdefault(layer.key, layers[0].node.name)
        elif op not in ("inverse_conv", "conv_transpose"):
            self._partners[layer.key] = layers[0].node.name
        if layer.weight is not None:
            self.layout = layer.convention.name

    def _bind(self, chain: list[Proposal], module: str) -> list[DraftLayer] | None:
        return self.recording.bind([each.in_xyz(self.recording.axes) for each in chain], module)

    def _choose(
        self, frame: _Frame, chains: list[list[DraftLayer] | None], result: Rows
    ) -> list[DraftLayer] | None:
        """The chain that gives the module's result, or None if the module cannot be traced."""
        possible = [chain for chain in chains if chain is not None]
        is_custom = any(overridden(frame.module, name) for name in ("forward", "_conv_forward"))
        if not possible or (len(chains) == 1 and not is_custom):
            return chains[0]
        for chain in possible:
            ours = self.recording.compute(chain)
            if ours is not None and moves.same_rows(result, ours, _LOOSE_TOLERANCE):
                return chain
        if is_custom:
            return None
        # The library itself may be at fault, which is for `diff` to say.
        warn(f"the draft does not give the values of the module '{frame.name}'. Run spcli diff")
        return possible[0]

    def _follow_opaque_module(self, frame: _Frame, output: Any) -> None:
        """A module may compute in a compiled extension, where no torch call is seen."""
        if not isinstance(output, Tensor) or output in self._follower:
            return
        origins = [self._follower[tensor] for tensor in frame.inputs if tensor in self._follower]
        if origins and output.is_floating_point() and not any(output is x for x in frame.inputs):
            kind, may_move = type(frame.module).__name__, adapter_for(frame.module) is not None
            self._follower[output] = Pending.after(origins, kind, frame.name, may_move)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        call = Call(getattr(func, "__name__", "a function").strip("_"), args, kwargs)
        is_tracing = self._stack and self.recording.specs and self._is_watching
        if not is_tracing or call.name in _IGNORED:
            return func(*args, **kwargs)
        if call.name in ("conv2d", "conv3d") and args and id(args[0]) in self._padded:
            image, padding = self._padded[id(args[0])]
            call = replace(call, args=(image, *args[1:]), padding=padding)
        follower, frame, step = self._follower, self._stack[-1], as_step(call)
        if step is not None and step.parameters and call.input not in follower:
            follower.follow_unseen(call.input, frame.name)
        arguments = call.args[:1] if call.name in _COPIES else (call.args, kwargs)
        if not (read := [value for value in _leaves(arguments) if value in follower]):
            return func(*args, **kwargs)
        # The inputs are read before the call, which may overwrite them.
        layers, coords = (step and self._bind_step(frame, step, read)) or (None, None)
        origins = [follower[tensor] for tensor in read]
        result = func(*args, **kwargs)
        if layers is not None:
            follower.add(layers, result, coords)
        else:
            self._follow_call(call, origins, args[0] if call.name == "setitem" else result)
        return result

    def _bind_step(
        self, frame: _Frame, step: Step, read: list[Tensor]
    ) -> tuple[list[DraftLayer], Array | None] | None:
        """The step as a layer, with the sites of its result's rows."""
        if set(map(id, read)) != set(map(id, step.inputs)):
            return None  # The step joins features with a constant, or computes its weights.
        is_join = step.settings["op"] in ("add", "multiply")
        sources = []
        for tensor in step.inputs:
            # The moves before a join may yet turn out to be a part of one layer with it.
            if (source := self._follower.as_input(tensor, frame.name, is_join)) is None:
                return None
            sources.append(source)
        proposal = step.proposal([source.name for source in sources], frame.is_leaf)
        if not (layers := self._bind([proposal], frame.name)):
            return None
        unpooled = [s for s in sources if not self.recording.specs[s.name].pooled] or sources
        first, *others = (source.coords for source in unpooled)
        if first is not None and not all(np.array_equal(first, np.asarray(o)) for o in others):
            warn(
                f"at '{layers[0].node.name}' the model joins rows that are at different sites. "
                "The draft joins by site, so its values differ from the model's"
            )
        return layers, first

    def _follow_call(self, call: Call, origins: list[Origin], result: Any) -> None:
        is_learnt = any(isinstance(value, Parameter) for value in _leaves((call.args, call.kwargs)))
        only_moves = call.name in moves.MOVES and not is_learnt
        pending = Pending.after(origins, call.name, self._stack[-1].name, only_moves)
        for output in _leaves(result):
            if not isinstance(output, Tensor):
                continue
            if call.name in _COPIES and output.is_floating_point():
                self._follower.follow_copy(call.input, output)
            else:
                self._follower[output] = pending
            if (padding := zero_padding(call)) is not None:
                self._padded[id(output)] = call.input, padding
        if result is call.input and isinstance(result, Tensor) and call.name not in _COPIES:
            self._follower.follow_write(result, pending)
