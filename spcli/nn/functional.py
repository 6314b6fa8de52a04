"""The layers as functions, with gradients. They compute in float32 and return their input's type.

A weight is [out, in, *kernel], with any strides, and a bias is [out]. `stride`, `padding`,
`dilation` and `sites` are those of the module of the same name, such as `spcli.nn.Conv`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from spcli.backends.protocol import Backend, Loaded
from spcli.errors import SpcliError, listing, suggest
from spcli.nn.derivatives import Norm
from spcli.nn.tensor import SparseTensor, check_weights, load_weights, make_layer, run_layer
from spcli.nn.torch_integration import eager
from spcli.ops import LAYERS
from spcli.ops.layer import Layer, Node

__all__ = [
    "add", "apply", "avg_pool", "batch_norm", "bev", "clamp", "concat", "conv", "conv_transpose",
    "densify", "gelu", "global_pool", "inverse_conv", "layer_norm", "leaky_relu", "linear",
    "max_pool", "multiply", "rearrange", "relu", "rescale", "sigmoid", "silu", "slice_channels",
    "softmax", "subm_conv", "sum_channels",
]  # fmt: skip

Steps = int | Sequence[int]


@eager
def apply(
    op: str,
    *inputs: SparseTensor,
    weights: Mapping[str, Tensor | None] | None = None,
    **settings: object,
) -> SparseTensor:
    """Run any layer of a config.

    Args:
        op: The layer's type, such as "max_pool".
        inputs: Its input tensors.
        weights: Its parameters by name, such as "weight" and "bias".
        settings: Its settings, as in a config.
    """
    return run_layer(_layer(op, **settings), inputs, partial(_load, weights or {}))


def _load(
    weights: Mapping[str, Tensor | None], node: Node, backend: Backend, device: torch.device
) -> Loaded:
    present = {key: values for key, values in weights.items() if values is not None}
    if present.keys() != node.parameters.keys():
        raise SpcliError(
            f"with these settings {node.name} has the weights {listing(node.parameters)}, "
            f"but it was passed {listing(present)}"
        )
    return load_weights(present, node, backend, device)


def _layer(op: str, **settings: object) -> Layer:
    if op not in LAYERS:
        raise SpcliError(f"there is no layer '{op}'", suggest(op, LAYERS, "layers"))
    return make_layer(LAYERS[op], op, **settings)


def _weighted(
    op: str, tensor: SparseTensor, weight: Tensor, bias: Tensor | None, **settings: object
) -> SparseTensor:
    if weight.ndim > 2:
        settings["kernel"] = tuple(weight.shape[2:])
    weights = {"weight": weight, "bias": bias}
    return apply(op, tensor, weights=weights, out=len(weight), bias=bias is not None, **settings)


def subm_conv(
    tensor: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: Steps | None = None,
    dilation: Steps = 1,
) -> SparseTensor:
    """Convolve `tensor` with `weight` and add `bias`, at the tensor's own sites."""
    return _weighted("subm_conv", tensor, weight, bias, padding=padding, dilation=dilation)


def conv(
    tensor: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    *,
    dilation: Steps = 1,
    sites: str = "touched",
) -> SparseTensor:
    """Convolve `tensor` with `weight` and add `bias`, at the new sites that `sites` chooses."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return _weighted("conv", tensor, weight, bias, sites=sites, **window)


def conv_transpose(
    tensor: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    *,
    dilation: Steps = 1,
    output_padding: Steps = 0,
) -> SparseTensor:
    """The transposed convolution of `tensor` with `weight`, plus `bias`, at every site reached."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return _weighted(
        "conv_transpose", tensor, weight, bias, output_padding=output_padding, **window
    )


def inverse_conv(
    tensor: SparseTensor,
    fine: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    *,
    dilation: Steps = 1,
) -> SparseTensor:
    """Convolve back onto the sites of `fine`, through the window that led from it to `tensor`."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    undone = _layer("conv", out=1, kernel=tuple(weight.shape[2:]), **window)
    layer = _layer("inverse_conv", out=len(weight), bias=bias is not None, undo=undone.name)
    load = partial(_load, {"weight": weight, "bias": bias})
    return run_layer(layer, (tensor, fine), load, undone)


def linear(tensor: SparseTensor, weight: Tensor, bias: Tensor | None = None) -> SparseTensor:
    """Multiply each row of `tensor` by `weight`, [out, in], and add `bias`."""
    return _weighted("linear", tensor, weight, bias)


def batch_norm(
    tensor: SparseTensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> SparseTensor:
    """As `torch.nn.functional.batch_norm`, with the same arguments, over the tensor's sites."""
    norm = Norm(weight, bias, running_mean, running_var, eps, momentum if training else None)

    def load(node: Node, backend: Backend, device: torch.device) -> Norm:
        check_weights(node, vars(norm), device)
        return norm

    return run_layer(_layer("batch_norm", eps=eps), (tensor,), load)


def layer_norm(
    tensor: SparseTensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> SparseTensor:
    """Normalize each row over its channels, with `eps`, then scale by `weight` and add `bias`."""
    return apply("layer_norm", tensor, weights={"weight": weight, "bias": bias}, eps=eps)


def _without_parameters(op: str) -> Callable[..., SparseTensor]:
    function = partial(apply, op)
    function.__doc__ = f"The `{op}` layer. Pass its input tensors, and its settings by keyword."
    return function


add = _without_parameters("add")
avg_pool = _without_parameters("avg_pool")
bev = _without_parameters("bev")
clamp = _without_parameters("clamp")
concat = _without_parameters("concat")
densify = _without_parameters("densify")
gelu = _without_parameters("gelu")
global_pool = _without_parameters("global_pool")
leaky_relu = _without_parameters("leaky_relu")
max_pool = _without_parameters("max_pool")
multiply = _without_parameters("multiply")
rearrange = _without_parameters("rearrange")
relu = _without_parameters("relu")
rescale = _without_parameters("rescale")
sigmoid = _without_parameters("sigmoid")
silu = _without_parameters("silu")
slice_channels = _without_parameters("slice_channels")
softmax = _without_parameters("softmax")
sum_channels = _without_parameters("sum_channels")
