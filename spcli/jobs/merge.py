"""Several clouds as one, in the world frame of their poses."""

from collections.abc import Sequence

from spcli.data.cloud import PointCloud
from spcli.inputs.poses import PosedSource
from spcli.inputs.reader import CloudReader
from spcli.inputs.sweeps import TIME, concatenate, placed, with_time
from spcli.io.poses import SECOND
from spcli.jobs import memory


def merged(reader: CloudReader, posed: Sequence[PosedSource]) -> PointCloud:
    """Clouds with stamps and no `time` of their own get one: the seconds before the newest."""
    newest = max((each.stamp for each in posed if each.stamp is not None), default=0)
    clouds, needed, room = [], 0, memory.working_memory(None)
    for each in posed:
        cloud = placed(reader.read_as_it_is(each.source), each.pose)
        if each.stamp is not None and cloud.field_name(TIME) is None:
            cloud = with_time(cloud, (newest - each.stamp) / SECOND)
        clouds.append(cloud)
        needed += memory.cloud_bytes(cloud, is_written=True)
        memory.require(f"merging the first {len(clouds):,} clouds", needed, room)
    return concatenate(clouds)
