"""The options that join sweeps, which `run`, `voxelize`, `quantize` and `merge` share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from spcli.config.config import Config
    from spcli.inputs.poses import SweepSettings
    from spcli.inputs.reader import CloudReader
    from spcli.inputs.sources import Sources


@dataclass(frozen=True)
class SweepOptions:
    sweeps: Annotated[
        int | None, Option(metavar="N", help="Join each sweep with the N - 1 before it.")
    ] = None
    poses: Annotated[
        str | None,
        Option(
            metavar="FILE|TOPIC",
            help="A file of poses in KITTI's or TUM's form, or a bag's topic of poses.",
        ),
    ] = None
    sensor_pose: Annotated[
        str | None,
        Option(
            metavar="POSE",
            help="The sensor's pose on the vehicle: x,y,z,qx,qy,qz,qw, a matrix, or calib.txt.",
        ),
    ] = None
    world_frame: Annotated[
        str | None,
        Option(metavar="NAME", help="The fixed frame of /tf.  [default: odom, or else the root]"),
    ] = None
    times: Annotated[
        Path | None, Option(metavar="FILE", help="A time in seconds for each sweep.")
    ] = None
    sweep_period: Annotated[
        float | None,
        Option(metavar="SECONDS", help="The time between sweeps, in place of --times."),
    ] = None
    max_pose_gap: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Poses further apart are not interpolated.  [default: 1.5]"),
    ] = None
    vehicle_reach: Annotated[
        float | None,
        Option(
            metavar="METRES",
            help="Earlier sweeps lose their points this near in x and y.  [default: 1]",
        ),
    ] = None

    def settings(self) -> "SweepSettings":
        from spcli.inputs.poses import SweepSettings

        return SweepSettings(**vars(self))

    def reader(self, reader: "CloudReader") -> "CloudReader":
        reach = self.settings().vehicle_reach
        return reader if reach is None else replace(reader, vehicle_reach=reach)

    def sources(
        self,
        reader: "CloudReader",
        inputs: Sequence[str],
        output: Path | None,
        config: "Config | None" = None,
    ) -> "Sources":
        """The inputs, less the job's earlier outputs. `config` is that of the model to run."""
        from spcli.inputs.poses import sweep_sources
        from spcli.jobs.manifest import JobOutputs

        is_output = JobOutputs(output, inputs).includes
        return sweep_sources(reader, inputs, is_output, self.settings(), config)
