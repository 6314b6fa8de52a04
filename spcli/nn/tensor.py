"""The sparse tensor with torch features, and running one layer of `spcli.ops` on such tensors."""
# ruff: noqa: SLF001 (The functions here are the package's access to a tensor's private parts.)

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spcli.backends.protocol import Backend, Loaded
from spcli.backends.sites import Sites
from spcli.data import tensor as plain
from spcli.data.geometry import TensorSpec
from spcli.data.precision import Precision
from spcli.engine.executor import warn_of_sites
from spcli.errors import SpcliError, listing, located
from spcli.nn.autograd import backend_on
from spcli.nn.torch_integration import (
    FLOAT_TYPES,
    FxConstructible,
    check_floats,
    eager,
    one_torch_call,
)
from spcli.ops import make_layer
from spcli.ops.layer import Layer, Node


# DistributedDataParallel looks for a module's results in dataclasses, and in no other objects.
@dataclass(init=False, repr=False, eq=False)
class SparseTensor(FxConstructible):
    """An immutable sparse tensor whose features are a torch tensor, on the CPU or a GPU.

    Rows are sorted by site. If they arrive sorted, `features` is the tensor that was passed.

    Args:
        coords: Integers [N, 1 + axes], the batch index first. No site may repeat.
        features: [N, channels] of float32, float16 or bfloat16.
        shape: The grid's size along each axis, or None for an unbounded grid.
    """

    _features: Tensor

    @eager
    def __init__(
        self, coords: Tensor | ArrayLike, features: Tensor, shape: ArrayLike | None = None
    ) -> None:
        if not isinstance(coords, Tensor) or coords.ndim != 2 or not 3 <= coords.shape[1] <= 5:
            coords = torch.from_numpy(plain.checked_coords(_on_host(coords)))
        _check(features, len(coords))
        backend = backend_on(features.device)
        self._sites, order = backend.bridge.sort_sites(coords.to(features.device))
        extent = _checked_shape(coords, self._sites, shape)
        self._spec = TensorSpec.of_input(features.shape[1], coords.shape[1] - 1, extent)
        self._order = None if order is None else order.first_rows.tensor
        self._features = features if order is None else backend.permute(features, *order)

    @classmethod
    @eager
    def batch(
        cls, tensors: Sequence[plain.SparseTensor], device: torch.device | str = "cpu"
    ) -> "SparseTensor":
        """Join NumPy-backed tensors into one batch, in order.

        Args:
            tensors: `spcli.SparseTensor`s with the same channels and grid.
            device: The torch device for the features.
        """
        if len({TensorSpec.of(tensor) for tensor in tensors}) != 1:
            raise SpcliError("a batch needs one or more tensors with the same channels and grid")
        parts, first = [], 0
        for tensor in tensors:
            parts.append(tensor.coords + np.array([first] + [0] * tensor.axes, np.int32))
            first += int(tensor.coords[:, 0].max(initial=0)) + 1
        features = torch.from_numpy(np.concatenate([t.features for t in tensors])).to(device)
        sites = backend_on(features.device).load_sites(np.concatenate(parts))
        return on_sites(sites, features, TensorSpec.of(tensors[0]))

    @cached_property
    def coords(self) -> Tensor:
        """int32 [N, 1 + axes], the batch index first, on the device of the features."""
        return self._device_coords()

    @eager
    def _device_coords(self) -> Tensor:
        return backend_on(self.features.device).bridge.coords(self._sites)

    @eager
    def _host_coords(self) -> plain.Array:
        return backend_on(self.features.device).coords(self._sites)

    @property
    def features(self) -> Tensor:
        """[N, channels], in the order of `coords`."""
        return self._features

    @property
    def shape(self) -> plain.Shape | None:
        """The grid's size along each axis, or None if it is unbounded."""
        return self._spec.shape

    @property
    def stride(self) -> tuple[float, ...]:
        """The size of one cell along each axis, in input voxels."""
        return self._spec.stride

    @property
    def offset(self) -> tuple[float, ...]:
        """The centre of site 0 along each axis, in input voxels."""
        return self._spec.offset

    @property
    def permutation(self) -> Tensor:
        """Row i is row `permutation[i]` of the input, also after layers that keep the sites."""
        order = torch.arange(len(self)) if self._order is None else self._order
        return order.to(self.features.device, torch.int64)

    @eager
    def with_features(self, features: Tensor) -> "SparseTensor":
        """A tensor on the same sites with `features`, [N, any channels], on their device."""
        _check(features, len(self))
        sites, spec = self._sites, replace(self._spec, channels=features.shape[1])
        if features.device != self.features.device:
            sites = backend_on(features.device).load_sites(self._host_coords())
        result = on_sites(sites, features, spec)
        result._order = self._order
        return result

    def to(self, device: torch.device | str) -> "SparseTensor":
        """This tensor on `device`. Gradients flow through the move."""
        return self.with_features(self.features.to(device))

    def dense(self, batch_size: int | None = None) -> Tensor:
        """[batch, channels, *shape], with zeros where there is no site.

        Args:
            batch_size: The number of samples. By default, the largest batch index plus one.
        """
        if self.shape is None:
            raise SpcliError("dense() needs a bounded grid", "Give the tensor a shape.")
        samples = int(self.coords[-1, 0]) + 1 if len(self) else 0
        if batch_size is not None and batch_size < samples:
            raise SpcliError(f"batch_size is {batch_size}, but the tensor has {samples} samples")
        grid = self.features.new_zeros(batch_size or samples, self._spec.channels, *self.shape)
        grid.movedim(1, -1)[tuple(self.coords.long().T)] = self.features
        return grid

    def numpy(self) -> plain.SparseTensor:
        """A float32 `spcli.SparseTensor` on the host, without gradients."""
        values = self.features.detach().to("cpu", torch.float32, copy=True).contiguous().numpy()
        coords = self._host_coords()
        return plain.trusted_tensor(coords, values, self.shape, self.stride, self.offset)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        """The sum by coordinate, on the union of the sites."""
        if not isinstance(other, SparseTensor):
            return NotImplemented
        return run_layer(_ADD, (self, other), lambda _: {})

    def __len__(self) -> int:
        return len(self._sites)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._host_coords(), self._features, self._spec, self._order

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        coords, self._features, self._spec, self._order = state
        self._sites = backend_on(self._features.device).load_sites(coords)

    def __repr__(self) -> str:
        channels, device = self._spec.channels, self.features.device
        return f"nn.SparseTensor({len(self)} sites, {channels} channels, on {device})"


def sites_of(tensor: SparseTensor) -> Sites:
    """The sites as the core holds them, with their cached kernel maps."""
    return tensor._sites


def spec_of(tensor: SparseTensor) -> TensorSpec:
    return tensor._spec


def on_sites(
    sites: Sites, features: Tensor, spec: TensorSpec, inputs: Iterable[SparseTensor] = ()
) -> SparseTensor:
    """A layer's result. It keeps the permutation of an input that has the same sites."""
    result = object.__new__(SparseTensor)
    result._sites, result._features, result._spec = sites, features, spec
    result._order = next((tensor._order for tensor in inputs if tensor._sites is sites), None)
    return result


def _on_host(coords: Tensor | ArrayLike) -> ArrayLike:
    return coords.numpy(force=True) if isinstance(coords, Tensor) else coords


def _checked_shape(coords: Tensor, sites: Sites, shape: ArrayLike | None) -> plain.Shape | None:
    """Check the coordinates by their bounds. Only to word an error are they read on the host."""
    (low, high), axes = sites.bounds, coords.shape[1] - 1
    extent = None if shape is None else plain.grid_shape(shape, axes)
    is_outside = extent and (min(low) < 0 or any(map(operator.ge, high[1:], extent)))
    if is_outside or low[0] < 0 or len(sites) < len(coords):
        plain.SparseTensor(_on_host(coords), np.zeros((len(coords), 1)), shape)
    return extent


def _check(features: Any, rows: int) -> None:
    if not isinstance(features, Tensor) or features.dtype not in FLOAT_TYPES:
        found = features.dtype if isinstance(features, Tensor) else type(features).__name__
        raise SpcliError(
            f"features must be a torch tensor of float32, float16 or bfloat16, and is {found}"
        )
    if features.ndim != 2 or len(features) != rows or features.shape[1] == 0:
        raise SpcliError(f"features has shape {list(features.shape)}, not [{rows}, channels]")


# Gives a layer's parameters by name, once its node says which those are.
Weights = Callable[[Node], Mapping[str, Any]]

_ADD = make_layer("add", "add")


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


def load_weights(source: Weights, node: Node, backend: Backend, device: torch.device) -> Loaded:
    weights = source(node)
    for key, shape in node.parameters.items():
        name, found = f"'{node.name}.{key}'", weights[key]
        if found.shape != shape:
            raise SpcliError(f"{name} is {list(found.shape)}, and this input needs {list(shape)}")
        check_floats(name, found, device)
    return node.layer.load(node, backend, weights, Precision.FP32)


@eager
@one_torch_call
def run_layer(
    layer: Layer, inputs: Sequence[SparseTensor], weights: Weights, undone: Layer | None = None
) -> SparseTensor:
    """Run a layer with gradients.

    For an inverse convolution, `undone` is the earlier layer, and the last input is that layer's.
    """
    if not inputs or not all(isinstance(tensor, SparseTensor) for tensor in inputs):
        found = listing(type(tensor).__qualname__ for tensor in inputs)
        raise SpcliError(f"{layer.name} takes spcli.nn.SparseTensor, and was given {found}")
    device = inputs[0]._features.device
    for tensor in inputs[1:]:
        if (other := tensor.features.device) != device:
            raise SpcliError(f"one input is on {device}, and another on {other}")
    node, backend = _bind(layer, tuple(t._spec for t in inputs), undone), backend_on(device)
    loaded = load_weights(weights, node, backend, device)
    held = [(tensor._sites, backend.working_copy(tensor._features)) for tensor in inputs]
    try:
        sites, features = node.layer.run(node, backend, loaded, held)
    except (SpcliError, MemoryError):
        with located(f"layer '{node.name}'"):
            raise
    warn_of_sites(node, held, len(sites))
    types = [tensor._features.dtype for tensor in inputs[: len(node.sources)]]
    dtype = functools.reduce(torch.promote_types, types)
    if dtype is not torch.float32 and features.dtype is torch.float32:
        features = features.to(dtype)
    return on_sites(sites, features, node.output, inputs)
