"""The layers as functions, with gradients. A weight is [out, in, *kernel], with any strides.

They compute in float32, and give their result the type of their input.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from spcli.backends.protocol import Activation, Backend, Epilogue
from spcli.backends.sites import Sites
from spcli.data.geometry import Geometry
from spcli.errors import SpcliError, suggest
from spcli.nn.autograd import backend_on
from spcli.nn.derivatives import NO_EPILOGUE
from spcli.nn.epilogue import Norm
from spcli.nn.packing import Arrange, as_stored
from spcli.nn.running import check_weights, load_weights, make_layer, run_layer
from spcli.nn.tensor import SparseTensor
from spcli.nn.torch_integration import check_floats, eager
from spcli.ops import LAYERS
from spcli.ops.layer import Layer, Node

Steps = int | Sequence[int]


@eager
def apply(
    op: str,
    *inputs: SparseTensor,
    weights: Mapping[str, Tensor | None] | None = None,
    **settings: object,
) -> SparseTensor:
    """Any layer, by its `op` and its settings in a config."""
    return run_layer(_layer(op, **settings), inputs, partial(load_weights, weights or {}))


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
    """Goes back to the sites of `fine`, through the window that led from them to `tensor`."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    undone = _layer("conv", out=1, kernel=tuple(weight.shape[2:]), **window)
    layer = _layer("inverse_conv", out=len(weight), bias=bias is not None, undo=undone.name)
    load = partial(load_weights, {"weight": weight, "bias": bias})
    return run_layer(layer, (tensor, fine), load, undone)


def linear(tensor: SparseTensor, weight: Tensor, bias: Tensor | None = None) -> SparseTensor:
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
    norm = Norm(weight, bias, running_mean, running_var, eps, momentum if training else None)

    def load(node: Node, backend: Backend, device: torch.device) -> Norm:
        check_weights(node, vars(norm), device)
        return norm

    return run_layer(_layer("batch_norm", eps=eps), (tensor,), load)


def layer_norm(
    tensor: SparseTensor, weight: Tensor, bias: Tensor, eps: float = 1e-5
) -> SparseTensor:
    return apply("layer_norm", tensor, weights={"weight": weight, "bias": bias}, eps=eps)


# The layers without parameters take their settings by keyword: max_pool(x, kernel=2, stride=2).
add = partial(apply, "add")
avg_pool = partial(apply, "avg_pool")
bev = partial(apply, "bev")
clamp = partial(apply, "clamp")
concat = partial(apply, "concat")
densify = partial(apply, "densify")
gelu = partial(apply, "gelu")
global_pool = partial(apply, "global_pool")
leaky_relu = partial(apply, "leaky_relu")
max_pool = partial(apply, "max_pool")
multiply = partial(apply, "multiply")
rearrange = partial(apply, "rearrange")
relu = partial(apply, "relu")
rescale = partial(apply, "rescale")
sigmoid = partial(apply, "sigmoid")
silu = partial(apply, "silu")
slice_channels = partial(apply, "slice_channels")
softmax = partial(apply, "softmax")
sum_channels = partial(apply, "sum_channels")


def convolve(
    features: Tensor,
    source: Sites,
    target: Sites,
    geometry: Geometry,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: Activation | None = None,
    arrange: Arrange = as_stored,
) -> Tensor:
    """Between any two sets of sites, for libraries that have their own rules for choosing them."""
    device, given = features.device, features.dtype
    if given is not torch.float32:
        check_floats("the input", features, device)
        features = features.float()
    check_floats("the weight", weight, device)
    backend, epilogue = backend_on(device), NO_EPILOGUE
    if norm is not None or activation is not None:
        epilogue = Epilogue(norm, None, activation)
    pairs = backend.kernel_map(source, target, geometry)
    result = backend.convolve_and_finish(features, pairs, weight, bias, epilogue, arrange)
    return result if given is torch.float32 else result.to(given)


def pool(features: Tensor, source: Sites, target: Sites, geometry: Geometry, reduce: str) -> Tensor:
    """As `convolve`, with the `max`, `mean` or `sum` of the inputs that are present."""
    check_floats("the input", features, features.device)
    backend = backend_on(features.device)
    pairs = backend.kernel_map(source, target, geometry)
    return backend.pool(features.float(), pairs, reduce).to(features.dtype)


def norm_of(module: torch.nn.BatchNorm1d | torch.nn.SyncBatchNorm) -> Norm:
    """A module's state for one call. In training, this counts the batch as the module would."""
    momentum = group = None
    if module.training:
        assert module.num_batches_tracked is not None
        count = module.num_batches_tracked.add_(1)
        momentum = 1 / int(count) if module.momentum is None else module.momentum
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if distributed and hasattr(module, "process_group"):
            group = module.process_group or torch.distributed.group.WORLD
    mean, variance = module.running_mean, module.running_var
    assert mean is not None and variance is not None
    return Norm(module.weight, module.bias, mean, variance, module.eps, momentum, group)
