"""One call of a real library's layer: what it was given, and how to make it again."""

import copy
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from spcli.compat.capture.libraries import SparseLayer, as_sparse
from spcli.data.precision import Precision
from spcli.data.tensor import Array, Shape


@dataclass(frozen=True)
class HostTensor:
    """A library's tensor in NumPy, with the batch first and the rows as they came."""

    coords: Array
    features: Array
    shape: Shape | None

    @classmethod
    def of(cls, tensor: Any) -> "HostTensor":
        sparse = as_sparse(tensor)
        assert sparse is not None
        return cls(sparse.coords, to_host(sparse.features), sparse.shape)

    @property
    def is_consistent(self) -> bool:
        return len(self.coords) == len(self.features)


def features_of(tensor: Any) -> Any:
    """None for anything but a sparse tensor of either library."""
    features = getattr(tensor, "features" if hasattr(tensor, "indice_dict") else "feats", None)
    return features if isinstance(features, torch.Tensor) else None


def to_host(values: torch.Tensor) -> Array:
    return np.array(values.detach().to("cpu", torch.float32).numpy())


@dataclass(frozen=True)
class Call:
    module: Any
    layer: SparseLayer
    given: Any  # The library's own tensors.
    result: Any

    @property
    def is_spconv(self) -> bool:
        return hasattr(self.given, "indice_dict")

    @property
    def is_batch_last(self) -> bool:
        """As in TorchSparse before 2.1."""
        return not self.is_spconv and not hasattr(self.given, "spatial_range")

    @property
    def is_inverse(self) -> bool:
        """Whether it needs what an earlier layer has left in the tensor."""
        return bool(self.layer.settings["op"] == "inverse_conv")

    @property
    def library(self) -> str:
        name = "spconv" if self.is_spconv else "torchsparse"
        return f"{name} {getattr(sys.modules[name], '__version__', '')}".strip()

    @property
    def precision(self) -> Precision:
        features = features_of(self.given), features_of(self.result)
        device = features[0].device.type
        types = {values.dtype for values in features}
        if torch.is_autocast_enabled(device):
            types.add(torch.get_autocast_dtype(device))
        if torch.bfloat16 in types:
            return Precision.BF16
        if torch.float16 in types:
            return Precision.FP16
        return Precision.TF32 if device == "cuda" and self._allows_tf32() else Precision.FP32

    def _allows_tf32(self) -> bool:
        if self.is_spconv:
            own = getattr(sys.modules.get("spconv.constants"), "SPCONV_ALLOW_TF32", False)
        else:
            own = getattr(sys.modules.get("torchsparse.backends"), "allow_tf32", False)
        return bool(own) or torch.backends.cuda.matmul.allow_tf32

    def again(self, sample: int | None = None) -> "Call":
        """On copies, so that the script sees nothing of it. A `sample` is run alone."""
        module = copy.copy(self.module)
        buffers = vars(module)["_buffers"].items()
        vars(module)["_buffers"] = {k: v if v is None else v.clone() for k, v in buffers}
        given = self._copy_of_input(sample)
        device = features_of(given).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return replace(self, given=given, result=module.forward(given))

    def _copy_of_input(self, sample: int | None) -> Any:
        """Without the kernel maps, unless the layer needs them, so that they are built again."""
        given, batch = self.given, -1 if self.is_batch_last else 0
        coords = (given.indices if self.is_spconv else given.C).clone()
        features = features_of(given).clone()
        if sample is not None:
            own = coords[:, batch] == sample
            coords, features = coords[own], features[own]
            coords[:, batch] = 0
        if self.is_spconv:
            made = given.replace_feature(features)
            made.indices, made.benchmark = coords, False
            made.batch_size = given.batch_size if sample is None else 1
            made.indice_dict = dict(given.indice_dict) if self.is_inverse else {}
            return made
        made = copy.copy(given)
        made.C, made.F = coords, features
        if not self.is_batch_last:
            vars(made)["_caches"] = copy.copy(caches_of(given))
        caches = vars(caches_of(made))
        for name in {"cmaps", "kmaps", "hashmaps"} & caches.keys():
            caches[name] = dict(caches[name]) if self.is_inverse else {}
        return made


def caches_of(tensor: Any) -> Any:
    """What holds a TorchSparse tensor's `cmaps` and `kmaps`."""
    return vars(tensor).get("_caches", tensor)
