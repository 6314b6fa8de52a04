"""How `capture` and `exec --shadow` read another library's tensors and modules.

Each library has one adapter, which works on the library's own objects without importing it.
"""

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from spcli.data.geometry import Geometry
from spcli.data.rows import Rows
from spcli.data.tensor import Array, Shape
from spcli.errors import SpcliError
from spcli.interop.conventions import NATIVE, Convention, Kernel

# The module that holds each library's `ADAPTER`.
_HOMES = {
    "spconv": "spcli.compat.spconv.adapter",
    "torchsparse": "spcli.compat.torchsparse.adapter",
    "Minkowski": "spcli.compat.minkowski.adapter",
}


def as_array(tensor: Any) -> Array:
    """A torch tensor as float32 on the host. It may share the tensor's memory."""
    array: Array = tensor.detach().cpu().float().numpy()
    return array


@dataclass(frozen=True)
class SparseLayer:
    """A library's convolution or pool as a config's settings, in the model's order of axes."""

    settings: dict[str, Any]
    key: object = None  # Equal for an inverse convolution and the layer that it undoes.
    weight: Any = None
    bias: Any = None
    convention: Convention = NATIVE
    activation: dict[str, Any] | None = None  # One that the module applies itself.
    is_matrix_product: bool = False  # spconv then skips the activation and `add_input`.
    is_generative: bool = False  # TorchSparse's `generative=True`.
    starts_from_zero: bool = False  # spconv's maximum is never negative.

    @property
    def is_inverse(self) -> bool:
        """Whether the layer needs what an earlier layer has recorded in the tensor."""
        return bool(self.settings["op"] == "inverse_conv")

    def native_weights(self, in_channels: int, out_channels: int) -> dict[str, Array]:
        size, groups = self.settings["kernel"], self.settings.get("groups", 1)
        shape = (len(size),) if np.ndim(size) == 2 else tuple(size)
        is_strided = max(self.settings.get("stride", [1])) > 1
        kernel = Kernel(out_channels, in_channels // groups, shape, is_strided, groups)
        weights = {"weight": self.convention.to_native(as_array(self.weight), kernel)}
        return weights if self.bias is None else weights | {"bias": as_array(self.bias).ravel()}


class Adapter(ABC):
    name: str

    @abstractmethod
    def features(self, tensor: Any) -> Any:
        """The sparse tensor's own torch tensor."""

    @abstractmethod
    def sites(self, tensor: Any) -> tuple[Array, Shape | None]:
        """A copy of the coordinates, batch first and in units of the stride, and the shape."""

    @abstractmethod
    def layer(self, module: Any, tensor: Any) -> SparseLayer | None:
        """What the module does to this input, or None if it is no convolution or pool."""

    def stride(self, tensor: Any) -> Shape:
        """The tensor's stride. It is zero if the library keeps none."""
        return (0,)

    def rows(self, tensor: Any) -> Rows:
        coords, shape = self.sites(tensor)
        if coords.shape[1] not in (3, 4, 5):
            axes = coords.shape[1] - 1
            raise SpcliError(f"a sparse tensor has {axes} axes, and a config takes 2 to 4")
        stride = self.stride(tensor)
        return Rows(coords, as_array(self.features(tensor)), stride if all(stride) else None, shape)

    def version(self, default: str) -> tuple[int, ...]:
        version = getattr(sys.modules.get(self.name), "__version__", default)
        return tuple(int(part) for part in version.split(".")[:2])


class ShadowAdapter(Adapter):
    """What `--shadow` needs in addition, to compute a layer again and to repeat its call."""

    @abstractmethod
    def output_sites(
        self, module: Any, layer: SparseLayer, tensor: Any, sites: Array
    ) -> tuple[Array, Geometry] | None:
        """The layer's sites and window, or None if its settings and the sorted `sites` say all."""

    @abstractmethod
    def copy(self, tensor: Any, sample: int | None, keep_maps: bool) -> Any:
        """A copy that a layer can run on unnoticed. With `sample`, it holds that one alone."""

    @abstractmethod
    def allows_tf32(self) -> bool: ...

    def input_faults(self, tensor: Any) -> dict[str, str]:
        """What the library is known to misread in this input, as causes and their fixes."""
        return {}

    def advice_on_races(self, tensor: Any) -> str:
        return ""


def _library_of(kind: type) -> str | None:
    """A project's own copy of a library counts too, as in `mmcv.ops.spconv`."""
    for package in kind.__module__.split("."):
        # MinkowskiEngine has a top-level module for each class.
        if (
            library := "Minkowski" if package.lower().startswith("minkowski") else package
        ) in _HOMES:
            return library
    return None


def adapter_for(value: object) -> Adapter | None:
    """The adapter of the library that defines this value's class, or one of its bases."""
    kind: type = type(value)
    return _adapter_for_class(kind)


@functools.lru_cache(maxsize=1024)
def _adapter_for_class(kind: type) -> Adapter | None:
    if (library := next(filter(None, map(_library_of, kind.__mro__)), None)) is None:
        return None
    adapter: Adapter = importlib.import_module(_HOMES[library]).ADAPTER
    return adapter


def tensor_adapter(value: object) -> Adapter | None:
    """The adapter for this value, if it is one of a library's sparse tensors."""
    return adapter_for(value) if is_a(value, "SparseConvTensor", "SparseTensor") else None


def layer_of(module: Any, tensor: Any) -> SparseLayer | None:
    """What a module does to this sparse tensor, if it is a library's convolution or pool."""
    adapter = adapter_for(module)
    return None if adapter is None else adapter.layer(module, tensor)


def overridden(module: Any, method: str) -> Any:
    """The function with which a script's subclass replaces a method of the library, or None."""
    home = next((kind for kind in type(module).__mro__ if method in vars(kind)), None)
    return None if home is None or _library_of(home) else vars(home)[method]


def copy_rows(coords: Any, features: Any, batch_column: int, sample: int | None) -> tuple[Any, Any]:
    """Copies of two torch tensors. With `sample`, of only that one's rows, as sample 0."""
    if sample is None:
        return coords.clone(), features.clone()
    selected = coords[:, batch_column] == sample
    coords = coords[selected]
    coords[:, batch_column] = 0
    return coords, features[selected]


def is_a(value: object, *class_names: str) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def window_settings(*values: Any) -> dict[str, Any]:
    """The kernel, which may be a list of offsets, and then the stride, padding and dilation."""
    keys = ("kernel", "stride", "padding", "dilation")
    return {key: np.array(value, int).tolist() for key, value in zip(keys, values, strict=False)}


def group_settings(module: Any) -> dict[str, int]:
    return {"groups": module.groups} if getattr(module, "groups", 1) != 1 else {}
