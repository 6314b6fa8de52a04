"""Which kind of output an extension stands for."""

from collections.abc import Sequence

from spcli.config.config import Config
from spcli.errors import SpcliError, option
from spcli.io.clouds import writers
from spcli.outputs.kind import OutputKind
from spcli.outputs.labels import LabelledCloud
from spcli.outputs.tensors import Tensors
from spcli.outputs.thinned import ThinnedCloud

DEFAULT_SUFFIX = ".npz"
SEQUENCE_SUFFIXES: tuple[str, ...] = ()  # One such file takes all the inputs of a job.
VOXELIZE_SUFFIXES = writers.SUFFIXES
RUN_SUFFIXES = (*writers.SUFFIXES, *SEQUENCE_SUFFIXES)


def kind_for_run(
    config: Config,
    suffix: str,
    taps: Sequence[str] = (),
    channels: Sequence[str] = (),
    label_field: str | None = None,
) -> OutputKind:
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
    return LabelledCloud(config, channels, label_field)


def kind_for_voxelize(config: Config, suffix: str) -> OutputKind:
    return Tensors(config) if suffix == ".npz" else ThinnedCloud()
