"""The layers as functions, with gradients. Each returns its input's type.

A weight is [out, in / groups, *kernel], with any strides, and a bias is [out]. The settings are
those of the module of the same name, such as `spcli.nn.Conv`. The weight gives `kernel`, unless
that is a list of offsets.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from spcli.errors import SpcliError, listing
from spcli.nn.bridge import Norm
from spcli.nn.tensor import SparseTensor, run_layer
from spcli.nn.torch_integration import eager
from spcli.ops import make_layer
from spcli.ops.layer import Node

__all__ = [
    "add", "apply", "avg_pool", "batch_norm", "bev", "clamp", "concat", "conv", "conv_transpose",
    "densify", "gelu", "global_pool", "inverse_conv", "layer_norm", "leaky_relu", "linear",
    "max_pool", "multiply", "rearrange", "relu", "rescale", "sigmoid", "silu", "slice_channels",
    "softmax", "subm_conv", "sum_channels",
]  # fmt: skip

Steps = int | Sequence[int]
KernelSize = Steps | Sequence[Sequence[int]]  # A box, or a list of offsets.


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
    return run_layer(make_layer(op, op, **settings), inputs, partial(_checked, weights or {}))


def _checked(weights: Mapping[str, Tensor | None], node: Node) -> dict[str, Tensor]:
    present = {key: values for key, values in weights.items() if values is not None}
    if present.keys() != node.parameters.keys():
        raise SpcliError(
            f"with these settings {node.name} has the weights {listing(node.parameters)}, "
            f"but it was passed {listing(present)}"
        )
    return present


def _weighted(
    op: str, tensor: SparseTensor, weight: Tensor, bias: Tensor | None, **settings: object
) -> SparseTensor:
    if weight.ndim > 2:
        settings.setdefault("kernel", tuple(weight.shape[2:]))
    weights = {"weight": weight, "bias": bias}
    return apply(op, tensor, weights=weights, out=len(weight), bias=bias is not None, **settings)


def subm_conv(
    tensor: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **settings: object,
) -> SparseTensor:
    """Convolve `tensor` with `weight` and add `bias`, at the tensor's own sites."""
    return _weighted("subm_conv", tensor, weight, bias, **settings)


def conv(
    tensor: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    **settings: object,
) -> SparseTensor:
    """Convolve `tensor` with `weight` and add `bias`, at the new sites that `sites` chooses."""
    return _weighted("conv", tensor, weight, bias, stride=stride, padding=padding, **settings)


def conv_transpose(
    tensor: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    **settings: object,
) -> SparseTensor:
    """The transposed convolution of `tensor` with `weight`, plus `bias`, at every site reached."""
    settings |= {"stride": stride, "padding": padding}
    return _weighted("conv_transpose", tensor, weight, bias, **settings)


def inverse_conv(
    tensor: SparseTensor,
    fine: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    *,
    groups: int = 1,
    **window: object,
) -> SparseTensor:
    """Convolve back onto the sites of `fine`, through the window that led from it to `tensor`."""
    window = {"kernel": tuple(weight.shape[2:]), "stride": stride, "padding": padding} | window
    undone = make_layer("conv", "conv", out=1, **window)
    settings = {"out": len(weight), "bias": bias is not None, "groups": groups, "undo": undone.name}
    layer = make_layer("inverse_conv", "inverse_conv", **settings)
    weights = partial(_checked, {"weight": weight, "bias": bias})
    return run_layer(layer, (tensor, fine), weights, undone)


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
    layer = make_layer("batch_norm", "batch_norm", eps=eps)
    return run_layer(layer, [tensor], lambda _: vars(norm))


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
