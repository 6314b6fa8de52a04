"""Running one layer of `spcli.ops` on torch's tensors. Its own `run` gives it its gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from spcli.backends.protocol import Backend, Loaded
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.engine.executor import warn_of_sites
from spcli.errors import SpcliError, located
from spcli.nn.autograd import backend_on
from spcli.nn.tensor import SparseTensor
from spcli.nn.torch_integration import check_floats, eager
from spcli.ops.layer import Layer, Node

Load = Callable[[Node, Backend, torch.device], Loaded]


def make_layer(kind: type[Layer], name: str, **settings: object) -> Layer:
    """The settings are checked as a config's are."""
    try:
        return msgspec.convert({"name": name, "from": [], **settings}, kind)
    except msgspec.ValidationError as error:
        raise SpcliError(f"{name}: {str(error).replace('$.', '')}") from None


@functools.lru_cache(maxsize=4096)
def _bind(layer: Layer, specs: tuple[TensorSpec, ...], undone: Layer | None) -> Node:
    earlier = {}
    with located(layer.name):
        if undone is not None:
            earlier[undone.name] = _bind(undone, specs[-1:], None)
            specs = specs[:-1]
        if len(layer.sources) != len(specs):
            sources = tuple(f"input {index}" for index in range(len(specs)))
            layer = msgspec.structs.replace(layer, sources=sources)
        return layer.bind(specs, earlier)


def check_weights(node: Node, weights: Mapping[str, Tensor], device: torch.device) -> None:
    for key, shape in node.parameters.items():
        name, found = f"'{node.name}.{key}'", weights[key]
        if found.shape != shape:
            raise SpcliError(f"{name} is {list(found.shape)}, and this input needs {list(shape)}")
        check_floats(name, found, device)


def load_weights(
    weights: Mapping[str, Any], node: Node, backend: Backend, device: torch.device
) -> Loaded:
    check_weights(node, weights, device)
    own = {key: weights[key] for key in node.parameters}
    return node.layer.load(node, backend, own, Precision.FP32)


@eager
def run_layer(
    layer: Layer, inputs: Sequence[SparseTensor], load: Load, undone: Layer | None = None
) -> SparseTensor:
    """With `undone`, the last input is the tensor that this earlier layer was given."""
    if not all(isinstance(tensor, SparseTensor) for tensor in inputs):
        found = ", ".join(type(tensor).__qualname__ for tensor in inputs)
        raise SpcliError(f"{layer.name} takes spcli.nn.SparseTensor, and was given {found}")
    first = inputs[0].features
    for tensor in inputs[1:]:
        if (other := tensor.features.device) != first.device:
            raise SpcliError(f"one input is on {first.device}, and another on {other}")
    node, backend = _bind(layer, tuple(t.spec for t in inputs), undone), backend_on(first.device)
    loaded = load(node, backend, first.device)
    held = [(tensor.sites, tensor.features.float()) for tensor in inputs]
    try:
        sites, features = node.layer.run(node, backend, loaded, held)
    except (SpcliError, MemoryError):
        with located(f"layer '{node.name}'"):
            raise
    warn_of_sites(node, held, len(sites))
    types = (tensor.features.dtype for tensor in inputs[: len(node.sources)])
    features = features.to(functools.reduce(torch.promote_types, types))
    return SparseTensor.on_sites(sites, features, node.output, inputs)
