"""A config's `boxes` section: which tensors a detector's head gives, and how they become boxes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from spcli.config.document import Section
from spcli.config.schema import convert
from spcli.data.geometry import TensorSpec
from spcli.data.settings import Length, Number, Settings
from spcli.errors import SpcliError, sizes, suggest
from spcli.ops.layer import Node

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
    """A box of a typical size, which stands at every cell in each of its headings."""

    size: tuple[Length, Length, Length]
    bottom: Number
    headings: Annotated[tuple[Number, ...], Meta(min_length=1)] = (0.0, 1.57)
    centered: bool = False  # In each cell's middle. Else anchors span the range, end to end.


class AnchorHead(Selection, frozen=True, kw_only=True):
    """SECOND's head: each cell scores and corrects a fixed set of boxes."""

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
        """The tensors that the head reads, with the channels that each must have."""
        count = sum(len(anchor.headings) for anchor in self.anchors)
        needed = {self.scores: count * len(self.classes), self.residuals: count * RESIDUALS}
        return needed | ({self.directions: count * self.direction_bins} if self.directions else {})


class Group(Settings, frozen=True, kw_only=True):
    """Classes that share a heatmap, and compete in NMS."""

    source: str = field(name="from")  # Its branches are named SOURCE.hm, SOURCE.center and so on.
    classes: ClassNames

    @property
    def heatmap(self) -> str:
        return f"{self.source}.hm"


class CenterHead(Selection, frozen=True, kw_only=True):
    """CenterPoint's and VoxelNeXt's head: each cell scores being the centre of a box."""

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
        """The tensors that the head reads, with the channels that each must have."""
        needed = {}
        for group in self.groups:
            needed[group.heatmap] = len(group.classes)
            needed |= {f"{group.source}.{branch}": BRANCHES[branch] for branch in self.branches}
        return needed


Head = AnchorHead | CenterHead
_HEADS: dict[str, type[Head]] = {"anchors": AnchorHead, "centers": CenterHead}


def read_head(values: Mapping[str, Any], section: Section) -> Head:
    """The head that `values` state. `section` gives the lines for messages."""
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
    """Check the head's tensors. `channels` holds None for a width that is not known yet."""
    for name, needed in head.tensors.items():
        if channels[name] not in (None, needed):
            raise SpcliError(
                f"boxes: '{name}' has {channels[name]} channels, but this head needs {needed}",
                "Change the layer's 'out' together with the classes and anchors.",
            )


def check_graph(head: Head, nodes: Mapping[str, Node], specs: Mapping[str, TensorSpec]) -> None:
    """Check that a detector can run on its grid. `specs` are those of the head's tensors."""
    for node in nodes.values():
        shapes = {spec.shape or (): spec.stride for spec in node.inputs if spec.dense}
        if node.layer.op == "concat" and len(shapes) > 1:
            strides = (each.output.stride[0] for each in nodes.values() if each.output.dense)
            raise SpcliError(
                f"the layer '{node.name}' joins maps of {' and '.join(map(sizes, shapes))} cells, "
                "since the range is no multiple of the network's strides",
                "Make voxelize.range (OpenPCDet's POINT_CLOUD_RANGE) a multiple of "
                f"{max(strides):g} voxels along x and y.",
            )
    check_channels(head, {name: spec.channels for name, spec in specs.items()})
    first = next(iter(specs.values()))
    for name, spec in specs.items():
        if spec.axes != 2 or spec.shape is None:
            raise SpcliError(f"boxes: '{name}' is not a map seen from above", "Drop z with bev.")
        if isinstance(head, AnchorHead) and spec.shape != first.shape:
            raise SpcliError(f"boxes: '{name}' is not on the grid of the scores")
