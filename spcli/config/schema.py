"""The sections of a config, other than its layers and its voxels."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType, field

from spcli.data.settings import Channels, Count, Length, Settings
from spcli.inputs.grid import ScanKind

FORMAT_VERSION = 1


class General(Settings, frozen=True, kw_only=True):
    """The plain values at the top of a config."""

    weights: str | None = None
    sweeps: Count = 1
    sweep_period: Length | None = None
    expects: ScanKind | None = None


class InputSettings(Settings, frozen=True, kw_only=True):
    channels: Channels | None = None
    axes: Literal[2, 3] | None = None
    shape: Annotated[tuple[Count, ...], Meta(min_length=2, max_length=3)] | None = None


class Naming(Settings, frozen=True, kw_only=True):
    """Another framework's keys for the same network."""

    rename: dict[str, str] = field(default_factory=dict)  # From our names' prefixes to theirs.
    biases: bool = True  # Else its convolutions have none, and ours are zero.


class Checkpoint(Settings, frozen=True, kw_only=True):
    """What a checkpoint's shapes cannot settle."""

    layout: (
        Literal[
            "native", "spconv1", "spconv2", "spconv2.1", "spconv2.1-native", "spconv2.1-hwio",
            "spconv1-permuted", "spconv2-permuted", "torchsparse", "minkowski",
        ]
        | None
    ) = None  # fmt: skip
    axes: Literal["xyz", "xzy", "yxz", "yzx", "zxy", "zyx"] = "xyz"
    prefix: str | None = None
    names: dict[str, Naming] = field(default_factory=dict)
    keep_geometry: bool = False  # Apply a dilation or stride that the checkpoint's library ignored.

    def __repr__(self) -> str:
        """Jobs' manifests hash this text, so `keep_geometry`, which changes no value, stays out."""
        shown = (f"{key}={getattr(self, key)!r}" for key in ("layout", "axes", "prefix", "names"))
        return f"Checkpoint({', '.join(shown)})"


class Classes(Settings, frozen=True, kw_only=True):
    """What the channels of one output stand for."""

    source: str = field(name="from")
    names: tuple[str, ...]
    asprs: tuple[Annotated[int, Meta(ge=0, le=255)], ...] | None = None  # For LAS files.
    ids: tuple[Annotated[int, Meta(ge=0, le=65_535)], ...] | None = None  # For `.label` files.
    asprs_fallback: Annotated[int, Meta(ge=0, le=31)] | None = None  # For old point formats.
    # The codes of labelled files that count as each class. UNSET keeps it out of jobs' hashes.
    truth: tuple[int | tuple[int, ...], ...] | UnsetType | None = UNSET


_Share = Annotated[float, Meta(ge=0, le=1)]


class Training(Settings, frozen=True, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=10_000_000)] = 1000
    batch: Annotated[int, Meta(ge=1, le=1024)] = 2  # Crops in a step.
    voxels: Count = 25_000  # In a crop.
    rate: Length = 6e-3
    decay: _Share = 0.05
    balance: _Share = 0.25  # A class's weight is its rarity to this power.
    turn: bool = True
    tilt: _Share = 0.012  # A deviation, in radians.
    scale: Annotated[float, Meta(ge=0, le=0.9)] = 0.1
    shift: Annotated[float, Meta(ge=0, le=65_536)] = 8  # In voxels.
    thin: Annotated[float, Meta(ge=1e-4, le=1)] = 0.5  # The least share of a crop's points to keep.
