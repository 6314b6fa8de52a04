"""Choosing the kind of output from the target's extension."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spcli.config.config import Config
from spcli.errors import SpcliError, option
from spcli.model import Network
from spcli.outputs.kind import OutputKind
from spcli.outputs.labels import Delivery, LabelledCloud
from spcli.outputs.tensors import Tensors
from spcli.outputs.thinned import ThinnedCloud

if TYPE_CHECKING:
    from spcli.outputs.boxes import BoxFile


def kind_for_run(
    network: Network,
    suffix: str,
    taps: Sequence[str] = (),
    channels: Sequence[str] = (),
    label_field: str | None = None,
    delivery: Delivery | None = None,
) -> OutputKind:
    """The output of `run` to a file with this suffix. Options that do not suit it are refused."""
    config, delivery, labels = network.config, delivery or Delivery(), bool(channels or label_field)
    gives_boxes = suffix == ".json" or (config.boxes is not None and not labels)
    if delivery != Delivery() and (suffix == ".npz" or gives_boxes):
        raise SpcliError(
            f"{option('extra_fields')}, {option('relabel_box')}, {option('relabel_all')} and "
            f"{option('height_above_ground', True)} need a labelled cloud to write, "
            f"such as {option('output', 'out.laz')}"
        )
    if suffix == ".npz":
        if channels or label_field:
            raise SpcliError(
                f"{option('channels')} and {option('label_field')} need a cloud to write, "
                f"such as {option('output', 'out.laz')}"
            )
        return Tensors(config, taps)
    if taps:
        raise SpcliError(
            f"{option('taps')} is for an .npz",
            f"{option('channels', 'NAME')} puts a layer on the points.",
        )
    boxes = _box_file(config, suffix, labels) if gives_boxes else None
    kind = boxes or LabelledCloud(config, channels, label_field, delivery)
    if not channels:
        network.require_weights("boxes" if boxes else "classes")
    if suffix != ".mcap":
        return kind
    from spcli.outputs.bag import LabelledBag

    return LabelledBag(kind)


def _box_file(config: Config, suffix: str, labels: bool) -> "BoxFile | None":
    """None if the file cannot hold boxes, and the config has classes to write in their place."""
    from spcli.io.boxes import SUFFIXES  # Other runs start faster without the detectors.
    from spcli.outputs.boxes import BoxFile

    if suffix in (*SUFFIXES, ".mcap") or (suffix == ".txt" and config.classes is None):
        if labels:
            raise SpcliError(f"{option('channels')} and {option('label_field')} are not for boxes")
        return BoxFile(config)
    if config.classes is None:
        raise SpcliError(
            f"{config.source} gives boxes, which a {suffix} file cannot hold",
            "Write .json, .csv, KITTI's .txt or .mcap, or put a layer on the points with "
            f"{option('channels')}.",
        )
    return None


def kind_for_voxelize(config: Config, suffix: str) -> OutputKind:
    return Tensors(config) if suffix == ".npz" else ThinnedCloud()
