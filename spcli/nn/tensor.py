"""A sparse tensor whose features are a torch tensor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import Self

from spcli.backends.sites import Sites
from spcli.data import tensor as plain
from spcli.data.geometry import TensorSpec
from spcli.errors import SpcliError
from spcli.nn.autograd import backend_on
from spcli.nn.torch_integration import FLOAT_TYPES, eager


# DistributedDataParallel looks for a module's results in dataclasses, and in no other objects.
@dataclass(init=False, repr=False, eq=False)
class SparseTensor:
    """As `spcli.SparseTensor`, with torch's features on the CPU or a GPU.

    Rows are sorted by site. Where they already are, `features` is the tensor that was given.
    """

    _features: Tensor

    @eager
    def __init__(
        self, coords: Tensor | ArrayLike, features: Tensor, shape: ArrayLike | None = None
    ) -> None:
        sites = plain.checked_coords(coords.cpu() if isinstance(coords, Tensor) else coords)
        _check(features, len(sites))
        extent = None if shape is None else plain.checked_shape(shape, sites)
        order = plain.site_order(sites)
        plain.refuse_duplicates(sites[order])
        self._order = None
        if (order[1:] < order[:-1]).any():
            self._order = torch.from_numpy(order)
            sites, features = sites[order], features[self._order]
        self._spec = TensorSpec.of_input(features.shape[1], sites.shape[1] - 1, extent)
        self._features, self._sites = features, backend_on(features.device).load_sites(sites)

    @classmethod
    def on_sites(
        cls, sites: Sites, features: Tensor, spec: TensorSpec, inputs: Iterable[Self] = ()
    ) -> Self:
        """A layer's result. It keeps the permutation of an input that has the same sites."""
        made: Self = cls.__new__(cls)
        made._sites, made._features, made._spec = sites, features, spec
        made._order = next((given.order for given in inputs if given.sites is sites), None)
        return made

    @classmethod
    @eager
    def batch(
        cls, tensors: Sequence[plain.SparseTensor], device: torch.device | str = "cpu"
    ) -> Self:
        """Each of spcli's own tensors becomes the next sample. Rows keep their order."""
        if len({TensorSpec.of(tensor) for tensor in tensors}) != 1:
            raise SpcliError("a batch needs one or more tensors with the same channels and grid")
        parts, first = [], 0
        for tensor in tensors:
            parts.append(tensor.coords + np.array([first] + [0] * tensor.axes, np.int32))
            first += int(tensor.coords[:, 0].max(initial=0)) + 1
        features = torch.from_numpy(np.concatenate([t.features for t in tensors])).to(device)
        sites = backend_on(features.device).load_sites(np.concatenate(parts))
        return cls.on_sites(sites, features, TensorSpec.of(tensors[0]))

    @cached_property
    def coords(self) -> Tensor:
        return torch.from_numpy(self._host_coords()).to(self.features.device)

    @eager
    def _host_coords(self) -> plain.Array:
        return backend_on(self.features.device).coords(self._sites)

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def sites(self) -> Sites:
        """The sites as the core holds them, with their cached kernel maps."""
        return self._sites

    @property
    def spec(self) -> TensorSpec:
        return self._spec

    @property
    def shape(self) -> plain.Shape | None:
        return self._spec.shape

    @property
    def stride(self) -> tuple[float, ...]:
        return self._spec.stride

    @property
    def offset(self) -> tuple[float, ...]:
        return self._spec.offset

    @property
    def order(self) -> Tensor | None:
        """`permutation` on the host, or None where no row was moved."""
        return self._order

    @property
    def permutation(self) -> Tensor:
        """Row i is row `permutation[i]` of the rows given, also after layers that keep them."""
        order = torch.arange(len(self)) if self._order is None else self._order
        return order.to(self.features.device)

    @eager
    def with_features(self, features: Tensor) -> Self:
        """The same sites with other values, perhaps on another device."""
        _check(features, len(self))
        sites, spec = self._sites, replace(self._spec, channels=features.shape[1])
        if features.device != self.features.device:
            sites = backend_on(features.device).load_sites(self._host_coords())
        made: Self = self.on_sites(sites, features, spec)
        made._order = self._order
        return made

    def to(self, device: torch.device | str) -> Self:
        return self.with_features(self.features.to(device))

    def dense(self, batch_size: int | None = None) -> Tensor:
        """[batch, channels, *shape], with zeros where there is no site."""
        if self.shape is None:
            raise SpcliError("dense() needs a bounded grid", "Give the tensor a shape.")
        samples = int(self.coords[-1, 0]) + 1 if len(self) else 0
        if batch_size is not None and batch_size < samples:
            raise SpcliError(f"batch_size is {batch_size}, but the tensor has {samples} samples")
        grid = self.features.new_zeros(batch_size or samples, self._spec.channels, *self.shape)
        grid.movedim(1, -1)[tuple(self.coords.long().T)] = self.features
        return grid

    def numpy(self) -> plain.SparseTensor:
        """A float32 copy on the host, without gradients."""
        values = self.features.detach().to("cpu", torch.float32, copy=True).contiguous().numpy()
        coords = self._host_coords()
        return plain.trusted_tensor(coords, values, self.shape, self.stride, self.offset)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        """By coordinate, on the union of the sites."""
        from spcli.nn import functional  # It imports this module.

        return functional.add(self, other) if isinstance(other, SparseTensor) else NotImplemented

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


def _check(features: Any, rows: int) -> None:
    if not isinstance(features, Tensor) or features.dtype not in FLOAT_TYPES:
        found = features.dtype if isinstance(features, Tensor) else type(features).__name__
        raise SpcliError(
            f"features must be a torch tensor of float32, float16 or bfloat16, and is {found}"
        )
    if features.ndim != 2 or len(features) != rows or features.shape[1] == 0:
        raise SpcliError(f"features has shape {list(features.shape)}, not [{rows}, channels]")
