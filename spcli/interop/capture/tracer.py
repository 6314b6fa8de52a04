"""Following features through a model. Hooks see its sparse layers, and a torch function mode sees
the norms, activations, adds and joins that are applied to their features in between."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spcli.data.tensor import Array
from spcli.interop.capture.libraries import Sparse, SparseLayer, as_sparse, as_sparse_layer
from spcli.interop.capture.recording import Recording
from spcli.interop.conventions import Kernel
from spcli.ops.layer import INPUT

_COPIES = {"contiguous", "clone", "detach", "to", "float", "half", "bfloat16", "cpu", "cuda"}
_COPIES |= {"type_as", "requires_grad_"}


@dataclass(frozen=True)
class _Origin:
    """Where a torch tensor's values come from: a layer, and then perhaps unknown steps."""

    name: str
    coords: Array
    unknown: tuple[str, ...] = ()


class Tracer(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording, self.outputs, self.calls = recording, list[str](), 0
        # Each tensor is held, so that its id is not given to another.
        self._origins: dict[int, tuple[Tensor, _Origin]] = {}
        self._stack: list[tuple[str, Any]] = []
        self._partners: dict[object, str] = {}
        self._within: tuple[int, SparseLayer, _Origin] | None = None

    def enter(self, name: str, module: Any, arguments: Any) -> None:
        self.calls += not self._stack and not name
        self._stack.append((name, module))
        found = next(_sparse_tensors(arguments), None)
        if self._within is not None or self.calls > 1 or found is None:
            return
        value, sparse = found
        if not self.recording.tensors:
            self.recording.add_input(sparse.coords, _numbers(sparse.features), sparse.shape)
            self._follow(sparse.features, _Origin(INPUT, sparse.coords))
        if (layer := as_sparse_layer(module, value)) is not None:
            self._within = len(self._stack), layer, self._settled(sparse)

    def leave(self, result: Any) -> None:
        if self._within is not None and self._within[0] == len(self._stack):
            _, layer, origin = self._within
            if (sparse := as_sparse(result)) is not None:
                self._add_sparse_layer(layer, origin, sparse)
            self._within = None
        if len(self._stack) == 1 and self.calls <= 1 and self.recording.tensors:
            for value in _leaves(result):
                if (sparse := as_sparse(value)) is not None:
                    self.outputs.append(self._settled(sparse).name)
                elif (known := self._origin(value)) is not None and not known.unknown:
                    self.outputs.append(known.name)
        self._stack.pop()

    def _origin(self, value: Any) -> _Origin | None:
        return self._origins[id(value)][1] if id(value) in self._origins else None

    def _follow(self, tensor: Tensor, origin: _Origin) -> None:
        self._origins[id(tensor)] = tensor, origin

    def _settled(self, sparse: Sparse) -> _Origin:
        """The layer that gives these features, which may have to be a stand-in."""
        latest = _Origin(list(self.recording.tensors)[-1], sparse.coords, ("an unseen step",))
        origin = self._origin(sparse.features) or latest
        if not np.array_equal(origin.coords, sparse.coords):
            origin = _Origin(origin.name, sparse.coords, (*origin.unknown, "new coordinates"))
        return self._stood_in(sparse.features, origin)

    def _stood_in(self, features: Tensor, origin: _Origin) -> _Origin:
        if not origin.unknown:
            return origin
        out, into = features.shape[1], self.recording.tensors[origin.name][1].shape[1]
        settings = {"op": "linear", "from": [origin.name], "out": out}
        copying = {"weight": np.eye(out, into, dtype=np.float32)}
        name = self._add("untraced", settings, features, origin.coords, copying)
        self.recording.untraced[name] = ", ".join(dict.fromkeys(origin.unknown))
        return _Origin(name, origin.coords)

    def _add(
        self,
        wish: str,
        settings: dict[str, Any],
        result: Tensor,
        coords: Array,
        weights: dict[str, Array],
    ) -> str:
        name = self.recording.add_layer(wish, settings, (coords, _numbers(result)), weights)
        self._follow(result, _Origin(name, coords))
        return name

    def _add_sparse_layer(self, layer: SparseLayer, origin: _Origin, result: Sparse) -> None:
        settings, weights = {"op": layer.settings["op"], "from": [origin.name]}, {}
        module, undoes = self._stack[-1][0] or "layer", settings["op"] == "inverse_conv"
        if undoes and layer.key not in self._partners:
            unknown = (f"the transposed convolution {module}, whose partner is not known",)
            self._follow(result.features, _Origin(origin.name, result.coords, unknown))
            return
        if layer.weight is not None:
            size, out = tuple(layer.settings["kernel"]), result.features.shape[1]
            stride = tuple(layer.settings.get("stride", [1]))
            kernel = Kernel(
                out, self.recording.tensors[origin.name][1].shape[1], size, max(stride) > 1
            )
            weights["weight"] = layer.convention.to_native(_numbers(layer.weight), kernel)
            settings["out"] = out
        settings |= layer.settings | ({"undo": self._partners[layer.key]} if undoes else {})
        if layer.bias is not None:
            weights["bias"], settings["bias"] = _numbers(layer.bias).ravel(), True
        name = self._add(module, settings, result.features, result.coords, weights)
        if (
            not undoes
            and layer.key is not None
            and (settings["op"] != "subm_conv" or layer.key not in self._partners)
        ):
            self._partners[layer.key] = name

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        read = [value for value in _leaves((args, kwargs)) if id(value) in self._origins]
        if self._within is not None or self.calls > 1 or not self._stack or not read:
            return func(*args, **kwargs)
        called = getattr(func, "__name__", "a function")
        step = _known_step(called.strip("_"), args, kwargs, self._origin)
        # Before the call, which may overwrite its argument.
        sources = [self._stood_in(t, self._origins[id(t)][1]) for t in (step[1] if step else ())]
        first, result = self._origins[id(read[0])][1], func(*args, **kwargs)
        if step is not None:
            settings, _, weights = step
            module, child = self._stack[-1]
            is_leaf = module and next(child.children(), None) is None
            wish = module if is_leaf else ".".join(filter(None, [module, settings["op"]]))
            stated = {"op": settings["op"], "from": [source.name for source in sources], **settings}
            self._add(wish, stated, result, sources[0].coords, weights)
        elif called in _COPIES or (called == "dropout" and result is read[0]):
            self._follow(result, first)
        else:
            where = f"{called.strip('_')} in {self._stack[-1][0] or 'the model'}"
            for made in _leaves(args[0] if called == "__setitem__" else result):
                if isinstance(made, Tensor) and made.is_floating_point():
                    self._follow(made, replace(first, unknown=(*first.unknown, where)))
        return result


_Step = tuple[dict[str, Any], list[Tensor], dict[str, Array]]


def _known_step(
    called: str, args: Any, kwargs: Any, origin: Callable[[Any], _Origin | None]
) -> _Step | None:
    """The layer that this call is, with the features that it reads and its weights."""

    def argument(position: int, key: str, default: Any = None) -> Any:
        return args[position] if len(args) > position else kwargs.get(key, default)

    def are_features(*values: Any) -> bool:
        found = [(value, origin(value)) for value in values]
        return all(o is not None and v.ndim == 2 and len(v) == len(o.coords) for v, o in found)

    if called in ("cat", "concat", "concatenate"):
        parts = list(argument(0, "tensors"))
        joins = len(parts) > 1 and argument(1, "dim", 0) in (1, -1) and are_features(*parts)
        return ({"op": "concat"}, parts, {}) if joins else None
    if not are_features(given := argument(0, "input")):
        return None
    if called in ("relu", "sigmoid") or (called == "softmax" and argument(1, "dim") in (1, -1)):
        return {"op": called}, [given], {}
    if called == "leaky_relu":
        return {"op": called, "slope": float(argument(1, "negative_slope", 0.01))}, [given], {}
    if called in ("add", "iadd", "radd") and kwargs.get("alpha", 1) == 1:
        other = argument(1, "other")
        return (
            ({"op": "add"}, [given, other], {})
            if are_features(other) and other.shape == given.shape
            else None
        )
    if called == "linear":
        weight, bias = argument(1, "weight"), argument(2, "bias")
        own = {"weight": _numbers(weight)} | ({} if bias is None else {"bias": _numbers(bias)})
        return {"op": "linear", "out": len(weight), "bias": bias is not None}, [given], own
    if called == "batch_norm" and "eps" in kwargs and not kwargs["training"]:
        keys = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        own = {
            key: np.full(given.shape[1], default, np.float32) if value is None else _numbers(value)
            for position, (key, default) in enumerate(keys.items(), 1)
            for value in [argument(position, key)]
        }
        return {"op": "batch_norm", "eps": kwargs["eps"]}, [given], own
    return None


def _numbers(tensor: Tensor) -> Array:
    with torch._C.DisableTorchFunction():
        return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


def _sparse_tensors(arguments: Any) -> Iterator[tuple[Any, Sparse]]:
    for value in _leaves(arguments):
        if (sparse := as_sparse(value)) is not None:
            yield value, sparse
