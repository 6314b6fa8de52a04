"""A sparse tensor whose features are a torch tensor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spcli.backends.autograd import AutogradBackend
from spcli.backends.bridge import bridge_to
from spcli.backends.sites import Sites
from spcli.data import tensor as plain
from spcli.data.geometry import TensorSpec
from spcli.errors import SpcliError


class SparseTensor:
    """As `spcli.SparseTensor`, with float32 torch features on the CPU or a GPU.

    Rows are sorted by site. Where they already are, `features` is the tensor that was given.
    """

    def __init__(
        self, coords: Tensor | ArrayLike, features: Tensor, shape: ArrayLike | None = None
    ) -> None:
        sites = plain.checked_coords(coords.cpu() if isinstance(coords, Tensor) else coords)
        _check(features, len(sites))
        extent = None if shape is None else plain.checked_shape(shape, sites)
        order = plain.site_order(sites)
        plain.refuse_duplicates(sites[order])
        if (order[1:] < order[:-1]).any():
            sites, features = sites[order], features[torch.from_numpy(order)]
        self._spec = TensorSpec.of_input(features.shape[1], sites.shape[1] - 1, extent)
        self._features, self._sites = features, backend_for(features).load_sites(sites)

    @classmethod
    def _held(cls, sites: Sites, features: Tensor, spec: TensorSpec) -> Self:
        made = cls.__new__(cls)
        made._sites, made._features, made._spec = sites, features, spec
        return made

    @classmethod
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
        sites = backend_for(features).load_sites(np.concatenate(parts))
        return cls._held(sites, features, TensorSpec.of(tensors[0]))

    @cached_property
    def coords(self) -> Tensor:
        return torch.from_numpy(self._coords()).to(self.features.device)

    def _coords(self) -> plain.Array:
        return backend_for(self.features).coords(self._sites)

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def shape(self) -> plain.Shape | None:
        return self._spec.shape

    @property
    def stride(self) -> tuple[float, ...]:
        return self._spec.stride

    @property
    def offset(self) -> tuple[float, ...]:
        return self._spec.offset

    def with_features(self, features: Tensor) -> Self:
        """The same sites with other values, perhaps on another device."""
        _check(features, len(self))
        sites = self._sites
        if features.device != self.features.device:
            sites = backend_for(features).load_sites(self._coords())
        return self._held(sites, features, replace(self._spec, channels=features.shape[1]))

    def to(self, device: torch.device | str) -> Self:
        return self.with_features(self.features.to(device))

    def numpy(self) -> plain.SparseTensor:
        """A copy on the host, without gradients."""
        values = self.features.detach().cpu().numpy().copy()
        return plain.trusted_tensor(self._coords(), values, self.shape, self.stride, self.offset)

    def __len__(self) -> int:
        return len(self._sites)

    def __repr__(self) -> str:
        channels, device = self._spec.channels, self.features.device
        return f"nn.SparseTensor({len(self)} sites, {channels} channels, on {device})"


def backend_for(features: Tensor) -> AutogradBackend:
    return AutogradBackend(bridge_to(features.device))


def _check(features: Any, rows: int) -> None:
    if not isinstance(features, Tensor) or features.dtype != torch.float32:
        found = features.dtype if isinstance(features, Tensor) else type(features).__name__
        raise SpcliError(f"features must be a float32 torch tensor, and is {found}")
    if features.ndim != 2 or len(features) != rows or features.shape[1] == 0:
        raise SpcliError(f"features has shape {list(features.shape)}, not [{rows}, channels]")
