"""The global settings of TorchSparse 2.1. Most tune its GPU kernels, and do nothing here."""

from dataclasses import dataclass, field
from enum import Enum
from functools import partial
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


def _default_config() -> AttributeDict:
    tuning: dict[str, Any] = {
        "dataflow": Dataflow.ImplicitGEMM,
        "ifsort": False,
        "FOD_fusion": True,
    }
    tuning |= {"split_mask_num": 1, "split_mask_num_bwd": 3, "epsilon": 0.0, "mm_thresh": 0}
    return AttributeDict({key: choices[0] for key, choices in _MODES.items()}, **tuning)


@dataclass
class Settings:
    """The global settings. Each setter is TorchSparse's function of that name."""

    default_conv_config: AttributeDict = field(default_factory=_default_config)
    global_conv_config: dict[str, Any] | None = None
    conv_mode: ConvMode = ConvMode.mode0
    kmap_mode: str = _MODES["kmap_mode"][0]  # No layer reads this or the next.
    downsample_mode: str = _MODES["downsample_mode"][0]
    allow_negative_coordinates: bool = False
    tensor_cache_mode: TensorCacheMode = TensorCacheMode.SEPARATE_TENSOR_CACHE
    global_tensor_cache: TensorCache | None = None
    has_shown_batch_first: bool = False  # spcli's own: some input could only be meant for 2.1.

    def mode(self, key: str, config: dict[str, Any] | None) -> str:
        """The value of a mode in the layer's `config`, or else in the global config."""
        config = config or self.global_conv_config or self.default_conv_config
        return _checked_mode(key, config.get(key, self.default_conv_config[key]))

    def new_cache(self) -> TensorCache:
        if self.tensor_cache_mode is TensorCacheMode.SEPARATE_TENSOR_CACHE:
            return TensorCache()
        self.global_tensor_cache = self.global_tensor_cache or TensorCache()
        return self.global_tensor_cache

    def get_default_conv_config(self, conv_mode: Any = None, training: bool = False) -> Any:
        """The default itself, so that a change to it takes effect, as in TorchSparse."""
        return self.default_conv_config

    def set_global_conv_config(self, conv_config: dict[str, Any]) -> None:
        conv_config.update(self.default_conv_config | conv_config)
        self.global_conv_config = conv_config

    def set_conv_mode(self, conv_mode: int | ConvMode) -> None:
        self.conv_mode = ConvMode(conv_mode)

    def set_kmap_mode(self, kmap_mode: str) -> None:
        self._set_unread_mode("kmap_mode", kmap_mode)

    def set_downsample_mode(self, downsample_mode: str) -> None:
        self._set_unread_mode("downsample_mode", downsample_mode)

    def _set_unread_mode(self, key: str, mode: str) -> None:
        setattr(self, key, _checked_mode(key, mode))
        if mode != self.mode(key, None):
            warn(
                f"set_{key} has no effect in the source of TorchSparse 2.1, nor here. To choose "
                f"the mode, write: F.conv_config.get_default_conv_config().{key} = {mode!r}"
            )

    def set_allow_negative_coordinates(self, allow_negative_coordinates: bool) -> None:
        self.allow_negative_coordinates = allow_negative_coordinates

    def set_tensor_cache_mode(self, mode: TensorCacheMode) -> None:
        self.tensor_cache_mode = TensorCacheMode(mode)

    def set_global_tensor_cache(self, tensor_cache: TensorCache | None) -> None:
        self.global_tensor_cache = tensor_cache


def _checked_mode(key: str, mode: str) -> str:
    if mode not in _MODES[key]:
        raise SpcliError(f"{key}={mode!r} is not supported", f"Use {' or '.join(_MODES[key])}.")
    return mode


SETTINGS = Settings()


def accessors(*names: str) -> dict[str, object]:
    """TorchSparse's functions that get, set and clear these settings."""
    functions: dict[str, object] = {}
    for name in names:
        functions[f"get_{name}"] = partial(getattr, SETTINGS, name)
        if name.startswith("global_"):
            functions[f"clear_{name}"] = partial(setattr, SETTINGS, name, None)
        methods = (key for key in (f"get_{name}", f"set_{name}") if hasattr(SETTINGS, key))
        functions |= {key: getattr(SETTINGS, key) for key in methods}
    return functions
