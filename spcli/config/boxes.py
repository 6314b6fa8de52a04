"""A config's `boxes` section: which tensors a detector's head gives, and how they become boxes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from spcli.config.checking import convert
from spcli.config.document import Section
from spcli.data.settings import Length, Number, Settings
from spcli.errors import SpcliError, suggest

MAX_CANDIDATES = 100_000

Share = Annotated[float, Meta(ge=0, le=1)]
BoxCount = Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)]
ClassNames = Annotated[tuple[str, ...], Meta(min_length=1)]

RESIDUALS = 7  # An anchor is corrected in x, y, z, length, width, height and heading.
BRANCHES = {"center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}  # With their channels.


class Selection(Settings, frozen=True, kw_only=True):
    """Which boxes are kept. A head with several groups applies it to each group alone."""

    min_score: Share = 0.1
    max_candidates: BoxCount = 4096  # Only so many of the best scores are decoded.
    center_range: tuple[Number, Number, Number, Number, Number, Number] | None = None
    nms_candidates: BoxCount | None = None  # Of those in range, only so many enter NMS.
    nms_iou: Share
    max_boxes: BoxCount = 500


class Anchor(Settings, frozen=True, kw_only=True):
    size: tuple[Length, Length, Length]
    bottom: Number
    headings: Annotated[tuple[Number, ...], Meta(min_length=1)] = (0.0, 1.57)
    centered: bool = False  # It stands in each cell's middle. Else anchors span the whole range.


class AnchorHead(Selection, frozen=True, kw_only=True):
    """SECOND's: each cell scores and corrects a fixed set of boxes."""

    head: Literal["anchors"]
    classes: ClassNames
    anchors: Annotated[tuple[Anchor, ...], Meta(min_length=1)]
    scores: str
    residuals: str
    directions: str | None = None
    direction_bins: Annotated[int, Meta(ge=1, le=360)] = 2
    direction_offset: Number = 0.78539
    direction_limit_offset: Number = 0.0

    @property
    def tensors(self) -> dict[str, int]:
        """Those that it reads, with the channels that each must have."""
        count = sum(len(anchor.headings) for anchor in self.anchors)
        needed = {self.scores: count * len(self.classes), self.residuals: count * RESIDUALS}
        return needed | ({self.directions: count * self.direction_bins} if self.directions else {})


class Group(Settings, frozen=True, kw_only=True):
    source: str = field(name="from")  # Its branches are named SOURCE.hm, SOURCE.center and so on.
    classes: ClassNames

    @property
    def heatmap(self) -> str:
        return f"{self.source}.hm"


class CenterHead(Selection, frozen=True, kw_only=True):
    """CenterPoint's and VoxelNeXt's: each cell scores being the centre of a box."""

    head: Literal["centers"]
    groups: Annotated[tuple[Group, ...], Meta(min_length=1)]
    velocity: bool = False

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group.classes)

    @property
    def branches(self) -> list[str]:
        return [branch for branch in BRANCHES if branch != "vel" or self.velocity]

    @property
    def tensors(self) -> dict[str, int]:
        """Those that it reads, with the channels that each must have."""
        needed = {}
        for group in self.groups:
            needed[group.heatmap] = len(group.classes)
            needed |= {f"{group.source}.{branch}": BRANCHES[branch] for branch in self.branches}
        return needed


Head = AnchorHead | CenterHead
_HEADS: dict[str, type[Head]] = {"anchors": AnchorHead, "centers": CenterHead}


def read_head(values: Mapping[str, Any], section: Section) -> Head:
    if (kind := str(values.get("head"))) not in _HEADS:
        raise SpcliError(
            f"{section.place('head')}: boxes: 'head' must say how the boxes are decoded",
            suggest(kind, _HEADS, "heads"),
        )
    head: Head = convert(_HEADS[kind], values, section, "boxes")
    limits = head.center_range
    if limits and any(low > high for low, high in zip(limits[:3], limits[3:], strict=True)):
        raise SpcliError(
            f"{section.place('center_range')}: boxes: 'center_range' has a minimum above a maximum",
            "Give xmin, ymin, zmin, xmax, ymax, zmax.",
        )
    return head


def check_channels(head: Head, channels: Mapping[str, int | None]) -> None:
    """`channels` holds None for a tensor whose width is not known yet."""
    for name, needed in head.tensors.items():
        if channels[name] not in (None, needed):
            raise SpcliError(
                f"boxes: '{name}' has {channels[name]} channels, but this head needs {needed}",
                "Change the layer's 'out' together with the classes and anchors.",
            )
