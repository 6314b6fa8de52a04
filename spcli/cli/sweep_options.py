"""The options that join sweeps, which `run`, `voxelize` and `merge` share."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spcli.errors import SpcliError, located

if TYPE_CHECKING:
    from spcli.inputs.poses import PosedSource, PoseSettings
    from spcli.inputs.reader import CloudReader
    from spcli.inputs.sources import Sources

_LONGEST_PERIOD = 3600


@dataclass(frozen=True)
class SweepOptions:
    sweeps: Annotated[
        int | None, Option(metavar="N", help="Join each sweep with the N - 1 before it.")
    ] = None
    poses: Annotated[
        str | None,
        Option(
            metavar="FILE|TOPIC",
            help="A pose for each sweep, in KITTI's or TUM's form, or a bag's topic of them.",
        ),
    ] = None
    sensor_pose: Annotated[
        str | None,
        Option(
            metavar="POSE",
            help="The sensor's pose on the vehicle: x,y,z,qx,qy,qz,qw, a matrix or a file.",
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
        float | None, Option(metavar="SECONDS", help="Or the time from one sweep to the next.")
    ] = None
    vehicle_reach: Annotated[
        float | None,
        Option(
            metavar="METRES",
            help="Earlier sweeps lose their points this near in x and y.  [default: 1]",
        ),
    ] = None

    def reader(self, reader: "CloudReader") -> "CloudReader":
        """The reader, knowing of the files that these options read."""
        from spcli.inputs.sweeps import MAX_SWEEPS

        if self.sweeps is not None and not 1 <= self.sweeps <= MAX_SWEEPS:
            raise SpcliError(f"--sweeps {self.sweeps} is not a count from 1 to {MAX_SWEEPS}")
        if self.vehicle_reach is not None:
            if self.sweeps is None or not 0 <= self.vehicle_reach < math.inf:
                raise SpcliError("--vehicle-reach is a length of 0 or more, and needs --sweeps")
            reader = replace(reader, vehicle_reach=self.vehicle_reach)
        named = [Path(name) for name in (self.poses, self.sensor_pose, self.times) if name]
        return replace(reader, files=(*reader.files, *filter(os.path.isfile, named)))

    def sources(
        self, reader: "CloudReader", inputs: Sequence[str], output: Path | None
    ) -> "Sources":
        """With --sweeps, each source comes with those before it."""
        from spcli.jobs.manifest import JobOutputs

        is_output = JobOutputs(output).includes
        if self.sweeps is None:
            if self != SweepOptions():
                raise SpcliError("poses and times are for joining sweeps", "Add --sweeps N.")
            return reader.sources(inputs, is_output)
        if self == SweepOptions(sweeps=1):  # There is nothing to move.
            found = reader.sources(inputs, is_output)
            return replace(found, items=[replace(item, earlier=()) for item in found.items])
        from spcli.inputs.poses import with_earlier
        from spcli.inputs.sources import Sources

        every = replace(reader, frame=None).sources(inputs, is_output)
        sequences = self.sequences(reader, every)
        items = [item for sequence in sequences for item in with_earlier(sequence, self.sweeps)]
        if reader.frame is None:
            return replace(every, items=items)
        if not (chosen := [item for item in items if item.frame == reader.frame]):
            raise SpcliError(f"there is no frame {reader.frame}: --frame counts a bag's from 0")
        return Sources(chosen, len(chosen) > 1)

    def sequences(self, reader: "CloudReader", sources: "Sources") -> list[list["PosedSource"]]:
        from spcli.inputs.poses import posed_sequences
        from spcli.io.files import resolved

        own = {resolved(path) for path in reader.files}  # A poses.csv may lie among the sweeps.
        items = [s for s in sources.items if not (s.path and resolved(s.path) in own)]
        return list(posed_sequences(items or sources.items, self._settings(), reader.topic))

    def _settings(self) -> "PoseSettings":
        from spcli.inputs.poses import PoseSettings
        from spcli.io.matrix import read_matrix
        from spcli.io.poses import rigid_pose

        if self.times is not None and self.sweep_period is not None:
            raise SpcliError("give either --times or --sweep-period")
        if self.sweep_period is not None and not 1e-6 <= self.sweep_period <= _LONGEST_PERIOD:
            raise SpcliError(f"--sweep-period {self.sweep_period:g} is not a time between sweeps")
        with located("--sensor-pose"):
            mounting = rigid_pose(read_matrix(self.sensor_pose)) if self.sensor_pose else None
        return PoseSettings(self.poses, mounting, self.world_frame, self.times, self.sweep_period)
