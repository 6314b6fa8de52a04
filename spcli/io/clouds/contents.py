"""The arguments and the result of every format's reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spcli.data.cloud import CloudDetails, PointCloud
from spcli.data.tensor import Array

Columns = dict[str, Array]
_USUAL_POINT_BYTES = 128


def points_that_fit(usual_points: int, point_bytes: int) -> int:
    """How many points of this width take the memory of so many usual ones. Never more."""
    return max(1, usual_points * _USUAL_POINT_BYTES // max(point_bytes, _USUAL_POINT_BYTES))


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. The first five are `read_cloud`'s arguments."""

    names: Sequence[str] | None = None
    dtype: np.dtype[Any] | None = None
    decimal: str | None = None
    topic: str | None = None
    frame: int | None = None
    at_once: int | None = None  # The most points in a part. None asks for the whole cloud.
    are_units_stated: bool = False  # By the user, so that the file's do not matter.
    exactly: bool = False  # Whether parts have `at_once` points, however wide those are.

    def part_length(self, point_bytes: int) -> int | None:
        """The points in each part but the last, for a format whose points may have any width."""
        if self.at_once is None or self.exactly:
            return self.at_once
        return points_that_fit(self.at_once, point_bytes)


@dataclass(frozen=True)
class Contents:
    """The points of a file, or of one part of it, before the names of its fields are checked."""

    fields: Mapping[str, Array]
    details: CloudDetails = field(default_factory=CloudDetails)
    color_scale: int | None = None  # Set only if the file states it.

    def cloud(self, source: str) -> PointCloud:
        cloud = PointCloud(self.fields, source)
        if self.color_scale and cloud.color_scale:
            cloud.color_scale = self.color_scale
        else:
            self.details.color_scale_inferred = cloud.details.color_scale_inferred
        cloud.details = self.details
        return cloud
