"""Translating a torch call, or a library's sparse module, into proposals for layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from spcli.compat.adapter import SparseLayer, as_array
from spcli.compat.capture.recording import Proposal, Settings, is_image
from spcli.data.tensor import Array
from spcli.interop.conventions import Kernel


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
    parameters: dict[str, Tensor] = field(default_factory=dict)

    def proposal(self, sources: list[str], is_module: bool) -> Proposal:
        weights = {key: as_array(values) for key, values in self.parameters.items()}
        if self.settings["op"] == "conv_transpose":
            weights["weight"] = weights["weight"].swapaxes(0, 1)
        return Proposal(self.settings, sources, weights, self.parameters.get("weight"), is_module)


def _clamp(low: Any, high: Any) -> Settings | None:
    ends = {"min": low, "max": high}
    if any(isinstance(end, Tensor) for end in ends.values()):
        return None
    finite = {key: float(e) for key, e in ends.items() if e is not None and math.isfinite(e)}
    return {"op": "clamp", **finite}


def _is_channel_axis(dim: Any, tensor: Tensor) -> bool:
    channel_axis = 1 if is_image(tensor) else tensor.ndim - 1
    return isinstance(dim, int) and dim % tensor.ndim == channel_axis


# By the name of torch's function: the layer's settings, or None if there is no such layer.
ACTIVATIONS: dict[str, Callable[[Call], Settings | None]] = {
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
    "softmax": lambda call: (
        {"op": "softmax"} if _is_channel_axis(call.get(1, "dim"), call.input) else None
    ),
}


def as_step(call: Call) -> Step | None:
    if call.name in ("cat", "concat", "concatenate"):
        return _concat(call)
    if not _is_features(call.input):
        return None
    if call.name in ACTIVATIONS:
        settings = ACTIVATIONS[call.name](call)
        return None if settings is None else Step(settings, [call.input])
    return _LAYERS[call.name](call) if call.name in _LAYERS else None


def _is_features(value: Any) -> bool:
    """Whether it may be one row, a row for each site, or an image."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim in (1, 2, 4, 5)


def _concat(call: Call) -> Step | None:
    parts, dim = list(call.get(0, "tensors")), call.get(1, "dim", call.kwargs.get("axis", 0))
    if len(parts) > 1 and all(_is_features(p) and _is_channel_axis(dim, p) for p in parts):
        return Step({"op": "concat"}, parts)
    return None


def _add(call: Call) -> Step | None:
    other = call.get(1, "other")
    if _is_features(other) and other.shape == call.input.shape and call.kwargs.get("alpha", 1) == 1:
        return Step({"op": "add"}, [call.input, other])
    return None


def _multiply(call: Call) -> Step | None:
    other = call.get(1, "other")
    if _is_features(other) and (is_image(other) == is_image(call.input)):
        return Step({"op": "multiply"}, [call.input, other])
    return None


def _weighted(call: Call, settings: Settings, out: int) -> Step:
    parameters = {"weight": call.get(1, "weight")}
    if (bias := call.get(2, "bias")) is not None:
        parameters["bias"], settings = bias, {**settings, "bias": True}
    return Step({"op": settings["op"], "out": out, **settings}, [call.input], parameters)


def _linear(call: Call) -> Step | None:
    if is_image(call.input):
        return None
    return _weighted(call, {"op": "linear"}, len(call.get(1, "weight")))


def _batch_norm(call: Call) -> Step | None:
    if "eps" not in call.kwargs or call.kwargs["training"]:
        return None
    statistics = {
        "running_mean": call.get(1, "running_mean"),
        "running_var": call.get(2, "running_var"),
    }
    parameters = _affine(call, 3, len(statistics["running_mean"])) | statistics
    return Step({"op": "batch_norm", "eps": float(call.kwargs["eps"])}, [call.input], parameters)


def _layer_norm(call: Call) -> Step | None:
    if is_image(call.input) or np.size(call.get(1, "normalized_shape")) != 1:
        return None
    settings = {"op": "layer_norm", "eps": float(call.get(4, "eps", 1e-5))}
    return Step(settings, [call.input], _affine(call, 2, call.input.shape[-1]))


def _affine(call: Call, position: int, channels: int) -> dict[str, Tensor]:
    weight, bias = call.get(position, "weight"), call.get(position + 1, "bias")
    return {
        "weight": call.input.new_ones(channels) if weight is None else weight,
        "bias": call.input.new_zeros(channels) if bias is None else bias,
    }


def _conv(call: Call) -> Step | None:
    weight, padding = call.get(1, "weight"), call.get(4, "padding", 0)
    if weight.ndim != call.input.ndim or call.get(6, "groups", 1) != 1:
        return None
    kernel, dilation = np.array(weight.shape[2:]), call.per_axis(5, "dilation", 1)
    if isinstance(padding, str):
        padding, uneven = np.divmod((kernel - 1) * dilation * (padding == "same"), 2)
        if uneven.any():
            return None
    window = {
        "kernel": kernel,
        "stride": call.per_axis(3, "stride", 1),
        "padding": np.broadcast_to(padding, len(kernel)) + call.padding,
        "dilation": dilation,
    }
    return _weighted(call, {"op": "conv", **window}, len(weight))


def _conv_transpose(call: Call) -> Step | None:
    weight = call.get(1, "weight")
    if weight.ndim != call.input.ndim or call.get(6, "groups", 1) != 1:
        return None
    window = {
        "kernel": weight.shape[2:],
        "stride": call.per_axis(3, "stride", 1),
        "padding": call.per_axis(4, "padding", 0),
        "output_padding": call.per_axis(5, "output_padding", 0),
        "dilation": call.per_axis(7, "dilation", 1),
    }
    return _weighted(call, {"op": "conv_transpose", **window}, weight.shape[1])


def _pool(call: Call) -> Step | None:
    if call.input.ndim != 2 + int(call.name[-2]):
        return None
    kernel, padding = call.per_axis(1, "kernel_size"), call.per_axis(3, "padding", 0)
    stride = call.per_axis(2, "stride") if call.get(2, "stride") else kernel
    window = {"kernel": kernel, "stride": stride, "padding": padding}
    if call.name.startswith("max"):
        settings = {"op": "max_pool", **window, "dilation": call.per_axis(4, "dilation", 1)}
        return None if call.get(5, "ceil_mode") else Step(settings, [call.input])
    counts_padding = padding.any() and call.get(5, "count_include_pad", True)
    if counts_padding or call.get(4, "ceil_mode") or call.get(6, "divisor_override"):
        return None
    return Step({"op": "avg_pool", **window}, [call.input])


def _global_pool(call: Call) -> Step | None:
    if call.input.ndim != 2 + int(call.name[-2]) or any(call.per_axis(1, "output_size") != 1):
        return None
    reduce = "max" if "max" in call.name else "mean"
    return Step({"op": "global_pool", "reduce": reduce}, [call.input])


_LAYERS: dict[str, Callable[[Call], Step | None]] = {
    **dict.fromkeys(("add", "iadd", "radd"), _add),
    **dict.fromkeys(("mul", "imul", "rmul", "multiply"), _multiply),
    **dict.fromkeys(("conv2d", "conv3d"), _conv),
    **dict.fromkeys(("conv_transpose2d", "conv_transpose3d"), _conv_transpose),
    **dict.fromkeys(("max_pool2d", "max_pool3d", "avg_pool2d", "avg_pool3d"), _pool),
    **dict.fromkeys(("adaptive_avg_pool2d", "adaptive_avg_pool3d"), _global_pool),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _global_pool),
    "linear": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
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
    strided = max(settings.get("stride", [1])) > 1
    kernel = Kernel(out, into, tuple(settings["kernel"]), strided)
    weights = layer.native_weights(kernel)
    if layer.bias is not None:
        settings["bias"] = True
    return Proposal(settings, [source], weights, layer.weight, is_module=True)


def _generative_by_gathering(main: Proposal, source: str) -> list[Proposal]:
    """TorchSparse 2.1 makes a transposed convolution's sites, but fills them by a forward one."""
    kernel, padding = main.settings["kernel"], main.settings["padding"]
    gather = {
        key: value for key, value in main.settings.items() if key in ("out", "kernel", "bias")
    }
    return [
        Proposal({"op": "rescale", "factor": main.settings["stride"]}, [source]),
        Proposal({"op": "max_pool", "kernel": kernel, "padding": [k // 2 for k in kernel]}),
        Proposal({"op": "clamp", "min": 0, "max": 0}),  # Only the pool's sites are wanted.
        Proposal({"op": "add"}, [0, 2]),
        replace(main, settings={"op": "subm_conv", **gather, "padding": padding}, sources=()),
    ]
