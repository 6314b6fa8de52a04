"""Following features through a model while it runs.

Hooks see a library's sparse layers. A torch function mode sees the layers of `spcli.nn`, and every
call on the features.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from spcli.compat.adapter import SparseLayer, adapter_for, layer_of, overridden
from spcli.compat.capture import moves
from spcli.compat.capture.follower import Follower, features_of, is_sparse, output_names
from spcli.compat.capture.functions import (
    Call,
    Step,
    as_step,
    chains_of,
    own_proposal,
    zero_padding,
)
from spcli.compat.capture.recording import DraftLayer, Origin, Pending, Proposal, Recording, Traced
from spcli.data.rows import Rows
from spcli.data.tensor import Array
from spcli.errors import warn
from spcli.interop.conventions import NATIVE, TORCH
from spcli.nn.layers import LayerModule
from spcli.nn.tensor import SparseTensor, Weights, run_layer
from spcli.ops.layer import Layer, Node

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
        self.layouts: list[str] = []  # Those that the model's sparse weights may have.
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
            features = features_of(result)
            if frame.layer is not None and is_sparse(result):
                self._add_sparse_layer(frame, frame.layer, features, self._follower.rows_of(result))
            elif frame.is_leaf:
                self._follow_opaque_module(frame, features)
            if not self._stack:
                self.outputs += output_names(self._follower, _leaves(result))

    def _begin(self, frame: _Frame, arguments: list[Any]) -> None:
        sparse = [value for value in arguments if is_sparse(value)]
        frame.inputs = [x for x in map(features_of, arguments) if isinstance(x, Tensor)]
        if sparse and (layer := layer_of(frame.module, sparse[0])):
            frame.layer, frame.sources = layer, self._sources(sparse, frame.name)
        elif sparse and not self.recording.specs:
            self._sources(sparse[:1], frame.name)

    def _sources(self, tensors: Sequence[Any], module: str) -> tuple[Traced, ...]:
        """The layers that give these sparse tensors. The first that is ever seen is the input."""
        split = [(features_of(each), self._follower.rows_of(each)) for each in tensors]
        if not self.recording.specs:
            self._follower.start(*split[0])
        return tuple(self._follower.settled(*each, module) for each in split)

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
            self._add_untraced(type(frame.module).__name__, frame, frame.sources, features, result)
            return
        self._follower.add(layers, features, result.coords)
        if op == "subm_conv":
            self._partners.setdefault(layer.key, layers[0].node.name)
        elif op not in ("inverse_conv", "conv_transpose"):
            self._partners[layer.key] = layers[0].node.name
        if layer.weight is not None:
            self.layouts = [layer.convention.name]

    def _bind(self, chain: list[Proposal], module: str) -> list[DraftLayer] | None:
        return self.recording.bind([each.in_xyz(self.recording.axes) for each in chain], module)

    def _choose(
        self, frame: _Frame, chains: list[list[DraftLayer] | None], result: Rows
    ) -> list[DraftLayer] | None:
        """The chain that gives the module's result, or None if the module cannot be traced."""
        possible = [chain for chain in chains if chain is not None]
        if matching := self._matching(possible, result):
            return matching
        is_custom = any(overridden(frame.module, name) for name in ("forward", "_conv_forward"))
        if is_custom or not possible:
            return None
        # The library itself may be at fault, which is for `diff` to say.
        warn(f"the draft does not give the values of the module '{frame.name}'. Run spcli diff")
        return possible[0]

    def _matching(
        self, chains: Iterable[list[DraftLayer] | None], result: Rows
    ) -> list[DraftLayer] | None:
        for chain in filter(None, chains):
            ours = self.recording.compute(chain)
            if ours is not None and moves.same_rows(result, ours, _LOOSE_TOLERANCE):
                return chain
        return None

    def _add_untraced(
        self, step: str, frame: _Frame, sources: Iterable[Traced], features: Tensor, result: Rows
    ) -> None:
        self._follower[features] = Pending.after(sources, step, frame.name, moves=False)
        self._follower.settled(features, result, frame.name)

    def _run_own_layer(
        self, layer: Layer, inputs: Sequence[Any], weights: Weights, undone: Layer | None = None
    ) -> SparseTensor:
        """Run a layer of `spcli.nn`, as `run_layer` does, and add it to the draft."""
        bound: list[tuple[Node, Mapping[str, Any]]] = []

        def noted_weights(node: Node) -> Mapping[str, Any]:
            bound.append((node, weights(node)))
            return bound[0][1]

        result = run_layer(layer, inputs, noted_weights, undone)
        frame, (node, parameters) = self._stack[-1], bound[0]
        sources = self._sources(inputs, frame.name)
        if result.features in self._follower:  # The layer has only moved the sites.
            result = result.with_features(result.features.clone())
        features, rows = result.features, self._follower.rows_of(result)
        proposal = own_proposal(node, parameters, [source.name for source in sources])
        proposals = [replace(proposal, is_module=isinstance(frame.module, LayerModule))]
        if undone is not None:  # Any layer that has read the fine sites may be the one undone.
            readers = reversed(self.recording.layers_on(sources[-1].name))
            proposals = [
                replace(proposals[0], settings=proposal.settings | {"undo": name})
                for name in readers
            ]
        is_training = parameters.get("momentum") is not None
        chains = (self._bind([each], frame.name) for each in proposals if not is_training)
        if layers := self._matching(chains, rows):
            self._follower.add(layers, features, rows.coords)
            if len(node.parameters.get("weight", ())) > 2:
                self.layouts = [NATIVE.name, TORCH.name]
        else:
            self._add_untraced(layer.op, frame, sources[: len(node.sources)], features, rows)
        return result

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
        is_tracing = self._stack and self._is_watching
        if is_tracing and call.name == run_layer.__name__:
            return self._run_own_layer(*args, **kwargs)
        if not is_tracing or not self.recording.specs or call.name in _IGNORED:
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
