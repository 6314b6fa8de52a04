"""Joining clouds in memory."""

from collections.abc import Sequence

from spcli.data.cloud import PointCloud
from spcli.io.clouds.parts import Parts


def concatenate(clouds: Sequence[PointCloud]) -> PointCloud:
    return Parts(clouds).whole()
