"""The global settings of TorchSparse 2.1. Most tune its GPU kernels, and do nothing here."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from spcli.errors import SpcliError, warn

Dataflow = Enum("Dataflow", "ImplicitGEMM GatherScatter FetchOnDemand CodedCSR", start=0)
ConvMode = Enum("ConvMode", "mode0 mode1 mode2", start=0)
TensorCacheMode = Enum("TensorCacheMode", "SEPARATE_TENSOR_CACHE GLOBAL_TENSOR_CACHE", start=0)

# The two keys of a config that change results. The first choice is the default.
_MODES = {
    "kmap_mode": ("hashmap_on_the_fly", "hashmap"),
    "downsample_mode": ("spconv", "minkowski"),
}


class AttributeDict(dict[str, Any]):
    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def copy(self) -> "AttributeDict":
        return AttributeDict(self)


@dataclass(eq=False)
class TensorCache:
    cmaps: dict[Any, Any] = field(default_factory=dict)
    kmaps: dict[Any, Any] = field(default_factory=dict)
    hashmaps: dict[Any, Any] = field(default_factory=dict)


class Settings:
    """The global settings. Each getter and setter is TorchSparse's function of that name."""

    def __init__(self) -> None:
        self._default_config = AttributeDict(
            {key: choices[0] for key, choices in _MODES.items()},
            dataflow=Dataflow.ImplicitGEMM,
            ifsort=False,
            split_mask_num=1,
            split_mask_num_bwd=3,
            epsilon=0.0,
            mm_thresh=0,
            FOD_fusion=True,
        )
        self._config: dict[str, Any] | None = None
        self._conv_mode = ConvMode.mode0
        self._unread_modes = {key: choices[0] for key, choices in _MODES.items()}
        self._allows_negatives = False
        self._cache_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
        self._cache: TensorCache | None = None

    def mode(self, key: str, config: dict[str, Any] | None) -> str:
        """The value of a mode in the layer's `config`, or else in the global config."""
        config = config or self._config or self._default_config
        return _checked_mode(key, config.get(key, self._default_config[key]))

    def new_cache(self) -> TensorCache:
        if self._cache_mode is TensorCacheMode.SEPARATE_TENSOR_CACHE:
            return TensorCache()
        self._cache = self._cache or TensorCache()
        return self._cache

    def get_default_conv_config(self, conv_mode: Any = None, training: bool = False) -> Any:
        """The default itself, so that a change to it takes effect, as in TorchSparse."""
        return self._default_config

    def get_global_conv_config(self) -> dict[str, Any] | None:
        return self._config

    def set_global_conv_config(self, conv_config: dict[str, Any]) -> None:
        for key, value in self._default_config.items():
            conv_config.setdefault(key, value)
        self._config = conv_config

    def clear_global_conv_config(self) -> None:
        self._config = None

    def get_conv_mode(self) -> ConvMode:
        return self._conv_mode

    def set_conv_mode(self, conv_mode: int | ConvMode) -> None:
        self._conv_mode = ConvMode(conv_mode)

    def get_kmap_mode(self) -> str:
        return self._unread_modes["kmap_mode"]

    def set_kmap_mode(self, kmap_mode: str) -> None:
        self._set_unread_mode("kmap_mode", kmap_mode)

    def get_downsample_mode(self) -> str:
        return self._unread_modes["downsample_mode"]

    def set_downsample_mode(self, downsample_mode: str) -> None:
        self._set_unread_mode("downsample_mode", downsample_mode)

    def _set_unread_mode(self, key: str, mode: str) -> None:
        self._unread_modes[key] = _checked_mode(key, mode)
        if mode != self.mode(key, None):
            warn(
                f"set_{key} has no effect in the source of TorchSparse 2.1, nor here. To choose "
                f"the mode, write: F.conv_config.get_default_conv_config().{key} = {mode!r}"
            )

    def get_allow_negative_coordinates(self) -> bool:
        return self._allows_negatives

    def set_allow_negative_coordinates(self, allow_negative_coordinates: bool) -> None:
        self._allows_negatives = allow_negative_coordinates

    def get_tensor_cache_mode(self) -> TensorCacheMode:
        return self._cache_mode

    def set_tensor_cache_mode(self, mode: TensorCacheMode) -> None:
        self._cache_mode = TensorCacheMode(mode)

    def get_global_tensor_cache(self) -> TensorCache | None:
        return self._cache

    def set_global_tensor_cache(self, tensor_cache: TensorCache | None) -> None:
        self._cache = tensor_cache

    def clear_global_tensor_cache(self) -> None:
        self._cache = None


def _checked_mode(key: str, mode: str) -> str:
    if mode not in _MODES[key]:
        raise SpcliError(f"{key}={mode!r} is not supported", f"Use {' or '.join(_MODES[key])}.")
    return mode


SETTINGS = Settings()
