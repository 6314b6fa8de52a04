"""ROS's tree of coordinate frames, whose poses change with time."""

from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from spcli.data import affine
from spcli.data.elementary import atan2, sin_cos
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located
from spcli.io.poses import SECOND, rigid_pose

# A recording starts and ends its topics at slightly different times.
_MOST_EXTRAPOLATED = SECOND // 4


class Track:
    """One frame's poses in its parent. Each is x y z qx qy qz qw."""

    def __init__(self, name: str, parent: str, is_static: bool = False) -> None:
        self.name, self.parent, self.is_static = name, parent, is_static
        self._stamps, self._poses = array("q"), array("d")

    def add(self, stamp: int, pose: Sequence[float]) -> None:
        self._stamps.append(stamp)
        self._poses.extend(pose)

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        stamps, rows = np.unique(self._stamps, return_index=True)
        return stamps, np.reshape(self._poses, (-1, 7))[rows]

    @cached_property
    def is_fixed(self) -> bool:
        """ROS 1 repeats a fixed mounting on /tf itself."""
        return self.is_static or bool((self._sorted[1] == self._sorted[1][0]).all())

    def at(self, stamp: int) -> Array:
        with located(f"the pose of '{self.name}' in '{self.parent}'"):
            if self.is_fixed:
                return rigid_pose(np.array(self._poses[-7:]))
            stamps, poses = self._sorted
            if not stamps[0] - _MOST_EXTRAPOLATED <= stamp <= stamps[-1] + _MOST_EXTRAPOLATED:
                raise SpcliError(
                    f"it is known from {stamps[0] / SECOND:.3f} s to {stamps[-1] / SECOND:.3f} s, "
                    f"but a sweep is stamped {stamp / SECOND:.3f} s",
                    "Cut the bag to the time that has poses, or give them in a file.",
                )
            after = min(int(np.searchsorted(stamps, stamp)), len(stamps) - 1)
            if stamps[after] == stamp:
                return rigid_pose(poses[after])
            after = max(after, 1)
            share = (stamp - int(stamps[after - 1])) / int(stamps[after] - stamps[after - 1])
            return rigid_pose(_between(poses[after - 1], poses[after], share))


def _between(start: Array, end: Array, share: float) -> Array:
    """As tf does: along a line, and turning at a constant rate."""
    a, b = start[3:], end[3:]
    b = -b if affine.lengths(a - b) > affine.lengths(a + b) else b  # Both are the same rotation.
    angle = 2 * atan2(affine.lengths(a - b), affine.lengths(a + b))
    sines = sin_cos(np.array([1 - share, share, 1]) * angle)[0]
    quaternion = (a * sines[0] + b * sines[1]) / sines[2] if angle else a
    return np.concatenate([start[:3] + (end[:3] - start[:3]) * share, quaternion])


class FrameTree:
    def __init__(self) -> None:
        self._tracks: dict[str, dict[str, Track]] = {}  # By frame, then by parent.

    def track(self, name: str, parent: str, is_static: bool) -> Track:
        parents = self._tracks.setdefault(name, {})
        if parent not in parents:
            parents[parent] = Track(name, parent, is_static)
        return parents[parent]

    def ancestry(self, name: str) -> list[str]:
        """The frame, its parent and so on, up to a root."""
        names = [name]
        while parents := list(self._tracks.get(names[-1], ())):
            if len(parents) > 1 or parents[0] in names:
                raise SpcliError(
                    f"the frames are no tree: '{names[-1]}' hangs from {' and '.join(parents)}"
                )
            names.append(parents[0])
        return names

    def path(self, name: str, target: str) -> tuple[list[Track], list[Track]] | None:
        """From each frame up to the nearest one that they share, if there is one."""
        ours, theirs = self.ancestry(name), self.ancestry(target)
        shared = next((frame for frame in ours if frame in theirs), None)
        if shared is None:
            return None
        up, down = (
            [self._tracks[names[i]][names[i + 1]] for i in range(names.index(shared))]
            for names in (ours, theirs)
        )
        return up, down


def pose_along(path: tuple[list[Track], list[Track]], stamp: int) -> Array:
    ends = []
    for tracks in path:
        pose = np.eye(4)
        for track in tracks:
            pose = affine.compose(track.at(stamp), pose)
        ends.append(pose)
    return affine.compose(affine.invert(ends[1]), ends[0])
