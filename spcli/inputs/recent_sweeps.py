"""Reading a sweep together with those before it, and each of them from its file only once."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.errors import collecting_warnings, located
from spcli.inputs.sources import Source
from spcli.inputs.sweeps import join_sweeps

_SPARE = 4  # A job reads a few files ahead.


class RecentSweeps:
    """Besides saving work, it lets a bag be read from start to end without going back."""

    def __init__(self, read: Callable[[Source], PointCloud], vehicle_reach: float) -> None:
        self._read, self._vehicle_reach = read, vehicle_reach
        self._clouds: OrderedDict[object, PointCloud] = OrderedDict()
        self._lock = threading.Lock()

    def joined(self, source: Source) -> PointCloud:
        sweeps = source.earlier or ()
        with self._lock:
            with collecting_warnings():  # Each sweep gives its warnings at its own turn.
                oldest_first = [self._recall(sweep.source) for sweep in reversed(sweeps)]
            self._clouds[_key(source)] = own = self._read(source)
            while len(self._clouds) > len(sweeps) + _SPARE:
                self._clouds.popitem(last=False)
        if own.details.stamp is None:
            own.details.stamp = source.stamp
        earlier = [
            (cloud, np.reshape(sweep.matrix, (4, 4)), sweep.lag)
            for cloud, sweep in zip(reversed(oldest_first), sweeps, strict=True)
        ]
        return join_sweeps(own, earlier, self._vehicle_reach)

    def _recall(self, source: Source) -> PointCloud:
        if (key := _key(source)) not in self._clouds:
            self._clouds[key] = self._read(source)
        self._clouds.move_to_end(key)
        return self._clouds[key]


def _key(source: Source) -> object:
    with located(source.name):
        status = source.path.stat() if source.path else None
    return source.name, source.frame, status and (status.st_mtime_ns, status.st_size, status.st_ino)
