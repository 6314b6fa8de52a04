"""Translating a torch call, or a sparse layer, into proposals for layers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from spcli.compat.adapter import SparseLayer, as_array
from spcli.compat.capture.recording import Proposal, Settings, is_image
from spcli.data.tensor import Array
from spcli.interop.conventions import TORCH_CONV_TRANSPOSE, Kernel
from spcli.ops.layer import Node


@dataclass(frozen=True)
class Call:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: tuple[int, ...] | int = 0  # The zeros that were put around its input just before.

    def get(self, position: int, key: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(key, default)

    @property
    def input(self) -> Any:
        return self.get(0, "input")

    def per_axis(self, position: int, key: str, default: Any = None) -> Array:
        return np.broadcast_to(self.get(position, key, default), self.input.ndim - 2)


@dataclass(frozen=True)
class Step:
    """A call as a layer. Its settings and kernels have the model's order of axes."""

    settings: Settings
    inputs: list[Tensor]
    parameters: dict[str, Tensor]

    def proposal(self, sources: list[str], is_module: bool) -> Proposal:
        weights = {key: as_array(values) for key, values in self.parameters.items()}
        if self.settings["op"] == "conv_transpose":
            weight, groups = weights["weight"], self.settings.get("groups", 1)
            kernel = Kernel(
                self.settings["out"], len(weight) // groups, weight.shape[2:], groups=groups
            )
            weights["weight"] = TORCH_CONV_TRANSPOSE.to_native(weight, kernel)
        return Proposal(self.settings, sources, weights, self.parameters.get("weight"), is_module)


def as_step(call: Call) -> Step | None:
    if (translate := _TRANSLATIONS.get(call.name)) is None:
        return None
    inputs = list(call.get(0, "tensors")) if translate is _concat else [call.input]
    if translate in (_add, _multiply):
        inputs.append(call.get(1, "other"))
    if not all(map(_is_features, inputs)) or (settings := translate(call)) is None:
        return None
    return Step(settings, inputs, _parameters(call, settings["op"]))


def _is_features(value: Any) -> bool:
    """Whether it may be one row, a row for each site, or an image."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim in (1, 2, 4, 5)


# Where torch's function for each `op` takes the layer's parameters.
_POSITIONS = {
    **{op: {"weight": 1, "bias": 2} for op in ("linear", "conv", "conv_transpose")},
    "batch_norm": {"weight": 3, "bias": 4, "running_mean": 1, "running_var": 2},
    "layer_norm": {"weight": 2, "bias": 3},
}


def _parameters(call: Call, op: str) -> dict[str, Tensor]:
    passed = {key: call.get(position, key) for key, position in _POSITIONS.get(op, {}).items()}
    defaults = {}
    if op.endswith("norm"):  # A config's norm always has a weight and a bias.
        ones = call.input.new_ones(call.input.shape[_channel_axis(call.input)])
        defaults = {"weight": ones, "bias": ones * 0}
    return defaults | {key: values for key, values in passed.items() if values is not None}


def _channel_axis(tensor: Tensor) -> int:
    return 1 if is_image(tensor) else tensor.ndim - 1


def _is_channel_axis(dim: Any, tensor: Tensor) -> bool:
    return isinstance(dim, int) and dim % tensor.ndim == _channel_axis(tensor)


def _clamp(low: Any, high: Any) -> Settings | None:
    ends = {"min": low, "max": high}
    if any(isinstance(end, Tensor) for end in ends.values()):
        return None
    finite = {key: float(e) for key, e in ends.items() if e is not None and math.isfinite(e)}
    return {"op": "clamp", **finite}


def _softmax(call: Call) -> Settings | None:
    return {"op": "softmax"} if _is_channel_axis(call.get(1, "dim"), call.input) else None


def _concat(call: Call) -> Settings | None:
    parts, dim = call.get(0, "tensors"), call.get(1, "dim", call.kwargs.get("axis", 0))
    fits = len(parts) > 1 and all(_is_channel_axis(dim, part) for part in parts)
    return {"op": "concat"} if fits else None


def _add(call: Call) -> Settings | None:
    fits = call.get(1, "other").shape == call.input.shape and call.kwargs.get("alpha", 1) == 1
    return {"op": "add"} if fits else None


def _multiply(call: Call) -> Settings | None:
    return {"op": "multiply"} if is_image(call.get(1, "other")) == is_image(call.input) else None


def _weighted(call: Call, op: str, **window: object) -> Settings:
    weight, groups = call.get(1, "weight"), call.get(6, "groups", 1)
    out = weight.shape[1] * groups if op == "conv_transpose" else len(weight)
    bias = {} if call.get(2, "bias") is None else {"bias": True}
    return {"op": op, "out": out, **window, **({"groups": groups} if groups > 1 else {}), **bias}


def _batch_norm(call: Call) -> Settings | None:
    is_fixed = "eps" in call.kwargs and not call.kwargs["training"]
    return {"op": "batch_norm", "eps": float(call.kwargs["eps"])} if is_fixed else None


def _layer_norm(call: Call) -> Settings | None:
    fits = not is_image(call.input) and np.size(call.get(1, "normalized_shape")) == 1
    return {"op": "layer_norm", "eps": float(call.get(4, "eps", 1e-5))} if fits else None


def _conv(call: Call) -> Settings | None:
    weight = call.get(1, "weight")
    if weight.ndim != call.input.ndim:
        return None
    kernel, padding = np.array(weight.shape[2:]), call.get(4, "padding", 0)
    window = {"kernel": kernel, "stride": call.per_axis(3, "stride", 1)}
    if "transpose" in call.name:
        window["padding"] = call.per_axis(4, "padding", 0)
        window["output_padding"] = call.per_axis(5, "output_padding", 0)
        return _weighted(call, "conv_transpose", **window, dilation=call.per_axis(7, "dilation", 1))
    dilation = call.per_axis(5, "dilation", 1)
    if isinstance(padding, str):
        padding, uneven = np.divmod((kernel - 1) * dilation * (padding == "same"), 2)
        if uneven.any():
            return None
    window["padding"] = np.broadcast_to(padding, len(kernel)) + call.padding
    return _weighted(call, "conv", **window, dilation=dilation)


def _pool(call: Call) -> Settings | None:
    if call.input.ndim != 2 + int(call.name[-2]):
        return None
    if call.name.startswith("adaptive"):
        pool = {"op": "global_pool", "reduce": "max" if "max" in call.name else "mean"}
        return pool if all(call.per_axis(1, "output_size") == 1) else None
    kernel, padding = call.per_axis(1, "kernel_size"), call.per_axis(3, "padding", 0)
    stride = call.per_axis(2, "stride") if call.get(2, "stride") else kernel
    window: Settings = {
        "op": call.name[:-2],
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
    }
    if call.name.startswith("max"):
        window["dilation"] = call.per_axis(4, "dilation", 1)
        return None if call.get(5, "ceil_mode") else window
    counts_padding = padding.any() and call.get(5, "count_include_pad", True)
    differs = counts_padding or call.get(4, "ceil_mode") or call.get(6, "divisor_override")
    return None if differs else window


# By the name of torch's function: the layer's settings, or None if there is no such layer.
_TRANSLATIONS: dict[str, Callable[[Call], Settings | None]] = {
    "relu": lambda call: {"op": "relu"},
    "sigmoid": lambda call: {"op": "sigmoid"},
    "silu": lambda call: {"op": "silu"},
    "gelu": lambda call: None if call.get(1, "approximate") == "tanh" else {"op": "gelu"},
    "leaky_relu": lambda call: {
        "op": "leaky_relu",
        "slope": float(call.get(1, "negative_slope", 0.01)),
    },
    "clamp": lambda call: _clamp(call.get(1, "min"), call.get(2, "max")),
    "clip": lambda call: _clamp(call.get(1, "min"), call.get(2, "max")),
    "clamp_min": lambda call: _clamp(call.get(1, "min"), None),
    "clamp_max": lambda call: _clamp(None, call.get(1, "max")),
    "hardtanh": lambda call: _clamp(call.get(1, "min_val", -1), call.get(2, "max_val", 1)),
    "relu6": lambda call: _clamp(0, 6),
    "softmax": _softmax,
    "linear": lambda call: None if is_image(call.input) else _weighted(call, "linear"),
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    **dict.fromkeys(("add", "iadd", "radd"), _add),
    **dict.fromkeys(("mul", "imul", "rmul", "multiply"), _multiply),
    **dict.fromkeys(("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"), _conv),
    **dict.fromkeys(("max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d"), _pool),
    **dict.fromkeys(("adaptive_avg_pool2d", "adaptive_avg_pool3d"), _pool),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _pool),
}


def zero_padding(call: Call) -> tuple[int, ...] | None:
    """The zeros on each axis, if the call pads both sides of an image equally with zeros."""
    if call.name != "pad" or not is_image(call.input):
        return None
    sides, axes = list(call.get(1, "pad")), call.input.ndim - 2
    is_even = sides[::2] == sides[1::2] and len(sides) <= 2 * axes and min(sides) >= 0
    if not is_even or call.get(2, "mode", "constant") != "constant" or call.get(3, "value"):
        return None
    return (*[0] * (axes - len(sides) // 2), *reversed(sides[::2]))  # Torch's last axis is first.


def own_proposal(node: Node, weights: Mapping[str, Any], sources: list[str]) -> Proposal:
    """A layer that `spcli.nn` has run, with the settings that are not its defaults."""
    settings = {"op": node.layer.op}
    for field in msgspec.structs.fields(node.layer):
        value = getattr(node.layer, field.name)
        if field.name not in ("name", "sources") and value != field.default:
            settings[field.encode_name] = msgspec.to_builtins(value)
    arrays = {key: as_array(weights[key]) for key in node.parameters}
    return Proposal(settings, sources[: len(node.sources)], arrays, weights.get("weight"))


def chains_of(
    layer: SparseLayer, sources: list[str], channels: tuple[int, int]
) -> list[list[Proposal]]:
    """The chains that the module may compute, likeliest first. `channels` is (in, out).

    There are several where the library's behaviour depends on its version, device or input.
    """
    main = _main_layer(layer, sources[0], *channels)
    if layer.is_generative:
        return [[main], _generative_by_gathering(main, sources[0])]
    if layer.starts_from_zero:
        return [[main], [main, Proposal({"op": "relu"})]]
    activation = [] if layer.activation is None else [Proposal(layer.activation)]
    chains = [[main, *activation]]
    if len(sources) > 1:  # spconv's `add_input`.
        add = Proposal({"op": "add"}, [-1, sources[1]])
        chains = [[main, add, *activation]]
        if activation:
            chains.insert(0, [main, *activation, add, *activation])
    if layer.is_matrix_product and len(chains[0]) > 1:  # spconv 2.3 then returns before either.
        chains.insert(0, [main])
    return chains


def _main_layer(layer: SparseLayer, source: str, into: int, out: int) -> Proposal:
    if layer.weight is None:
        return Proposal(layer.settings, [source], is_module=True)
    settings = {"op": layer.settings["op"], "out": out, **layer.settings}
    if layer.bias is not None:
        settings["bias"] = True
    return Proposal(
        settings, [source], layer.native_weights(into, out), layer.weight, is_module=True
    )


def _generative_by_gathering(main: Proposal, source: str) -> list[Proposal]:
    """TorchSparse 2.1 makes a transposed convolution's sites, but fills them by a forward one."""
    kernel, padding = main.settings["kernel"], main.settings["padding"]
    gather = {key: value for key, value in main.settings.items() if key in ("out", "bias")}
    window = {"op": "subm_conv", "kernel": kernel, "padding": padding}
    return [
        Proposal({"op": "rescale", "factor": main.settings["stride"]}, [source]),
        Proposal({"op": "max_pool", "kernel": kernel, "padding": [k // 2 for k in kernel]}),
        Proposal({"op": "clamp", "min": 0, "max": 0}),  # Only the pool's sites are wanted.
        Proposal({"op": "add"}, [0, 2]),
        replace(main, settings=window | gather, sources=()),
    ]
