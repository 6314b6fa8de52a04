"""Which kind of output an extension stands for."""

from collections.abc import Sequence

from spcli.config.config import Config
from spcli.errors import SpcliError, option
from spcli.io import boxes
from spcli.io.clouds import formats
from spcli.outputs.bag import LabelledBag
from spcli.outputs.boxes import BoxFile
from spcli.outputs.kind import OutputKind
from spcli.outputs.labels import Delivery, LabelledCloud
from spcli.outputs.tensors import Tensors
from spcli.outputs.thinned import ThinnedCloud

DEFAULT_SUFFIX = ".npz"
SEQUENCE_SUFFIXES = (".mcap",)  # One such file takes all the inputs of a job.
VOXELIZE_SUFFIXES = formats.SUFFIXES
RUN_SUFFIXES = (*formats.SUFFIXES, ".json", *SEQUENCE_SUFFIXES)


def kind_for_run(
    config: Config,
    suffix: str,
    taps: Sequence[str] = (),
    channels: Sequence[str] = (),
    label_field: str | None = None,
    delivery: Delivery | None = None,
) -> OutputKind:
    delivery, labels = delivery or Delivery(), bool(channels or label_field)
    gives_boxes = suffix == ".json" or (config.boxes is not None and not labels)
    if delivery != Delivery() and (suffix == ".npz" or gives_boxes):
        raise SpcliError(
            f"{option('extra_fields')} and {option('relabel_box')} need a labelled cloud to write, "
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
    if gives_boxes and suffix in (*boxes.SUFFIXES, *SEQUENCE_SUFFIXES):
        if labels:
            raise SpcliError(f"{option('channels')} and {option('label_field')} are not for boxes")
        kind: BoxFile | LabelledCloud = BoxFile(config)
    elif gives_boxes and config.classes is None:
        raise SpcliError(
            f"{config.source} gives boxes, which a {suffix} file cannot hold",
            f"Write .json, .csv or .mcap, or put a layer on the points with {option('channels')}.",
        )
    else:
        kind = LabelledCloud(config, channels, label_field, delivery)
    return LabelledBag(kind) if suffix in SEQUENCE_SUFFIXES else kind


def kind_for_voxelize(config: Config, suffix: str) -> OutputKind:
    return Tensors(config) if suffix == ".npz" else ThinnedCloud()
