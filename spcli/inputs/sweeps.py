"""Joining a sweep with the earlier ones, and checking that a model's input was joined."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from spcli.data import affine
from spcli.data.cloud import Fields, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, collecting_warnings, listing, located, option, warn
from spcli.inputs.adjust import transformed_columns
from spcli.inputs.grid import Grid
from spcli.inputs.sources import EarlierSweep, Source
from spcli.io.clouds.parts import Parts

TIME = "time"
MAX_SWEEPS = 256

_SPARE = 4  # Sweeps to keep beyond those in use, since a job reads a few files ahead.
_SHORTEST_PERIOD = 0.005  # In seconds. No lidar sweeps faster.
_SAMPLED_POINTS = 10_000


class RecentSweeps:
    """Reads joined sweeps. It keeps the latest, so that a bag is read once and never backwards.

    `read` reads one sweep. Earlier sweeps lose their points within `vehicle_reach` metres.
    """

    def __init__(self, read: Callable[[Source], PointCloud], vehicle_reach: float) -> None:
        self._read, self._vehicle_reach = read, vehicle_reach
        self._clouds: OrderedDict[object, PointCloud] = OrderedDict()
        self._lock = threading.Lock()

    def joined(self, source: Source) -> PointCloud:
        """The source's points, and then those of its earlier sweeps, moved into its frame."""
        source.require_pose()
        sweeps = source.earlier or ()
        with self._lock:
            with collecting_warnings():  # A sweep warns only when it is the newest.
                oldest_first = [self._recall(sweep.source) for sweep in reversed(sweeps)]
            self._clouds[_key(source)] = newest = self._read(source)
            while len(self._clouds) > len(sweeps) + _SPARE:
                self._clouds.popitem(last=False)
        if newest.details.stamp is None:
            newest.details.stamp = source.stamp
        earlier = list(zip(reversed(oldest_first), sweeps, strict=True))
        return _join(newest, earlier, self._vehicle_reach)

    def _recall(self, source: Source) -> PointCloud:
        if (key := _key(source)) not in self._clouds:
            self._clouds[key] = self._read(source)
        self._clouds.move_to_end(key)
        return self._clouds[key]


def _key(source: Source) -> object:
    with located(source.name):
        status = source.path.stat() if source.path else None
    return source.name, source.frame, status and (status.st_mtime_ns, status.st_size, status.st_ino)


def _join(
    newest: PointCloud, earlier: Sequence[tuple[PointCloud, EarlierSweep]], vehicle_reach: float
) -> PointCloud:
    stored = np.result_type(np.float32, *(newest[axis] for axis in AXIS_NAMES))
    has_times = all(sweep.lag is not None for _, sweep in earlier)
    parts = [with_time(newest, 0) if has_times else newest]
    for cloud, sweep in earlier:
        if not sweep.is_registered:
            cloud = _without_vehicle(cloud, vehicle_reach)
        cloud = placed(cloud, np.reshape(sweep.matrix, (4, 4)))
        cloud = cloud.with_fields(cloud.fields | {a: cloud[a].astype(stored) for a in AXIS_NAMES})
        parts.append(cloud if sweep.lag is None else with_time(cloud, sweep.lag))
    joined = Parts(_with_shared_fields(parts)).whole()
    details = joined.details
    details.own_sweep, details.kept_classes = newest, newest.details.kept_classes
    details.stamp, details.frame_id = newest.details.stamp, newest.details.frame_id
    return joined


def _with_shared_fields(clouds: Sequence[PointCloud]) -> list[PointCloud]:
    """A network must not be given zeros for a field that some sweeps lack."""
    shapes = [{(name, values.shape[1:]) for name, values in c.fields.items()} for c in clouds]
    shared = {name for name, _ in set.intersection(*shapes)}
    return [
        c.with_fields(Fields({n: c.fields[n] for n in c.fields if n in shared})) for c in clouds
    ]


def _without_vehicle(cloud: PointCloud, reach: float) -> PointCloud:
    """Points on the vehicle move with the sensor, so in earlier sweeps they would leave a trail."""
    x, y, _ = _metres(cloud)
    return cloud.take(~((np.abs(cloud["x"]) < reach / x) & (np.abs(cloud["y"]) < reach / y)))


def placed(cloud: PointCloud, pose: Array) -> PointCloud:
    """The cloud moved by a pose whose translation is in metres. It keeps its units."""
    if (pose == np.eye(4)).all():
        return cloud
    scale = np.diag([*_metres(cloud), 1.0])
    matrix = affine.compose(affine.invert(scale), affine.compose(pose, scale))
    moved = cloud.with_fields(cloud.fields | transformed_columns(cloud.fields, matrix))
    moved.details.crs, moved.details.units = None, cloud.units
    return moved


def _metres(cloud: PointCloud) -> tuple[float, float, float]:
    if cloud.units is None:
        return 1.0, 1.0, 1.0
    if cloud.units.metres is None:
        raise SpcliError(f"{cloud.source}: its coordinates are in degrees, which no pose can move")
    return cloud.units.metres


def with_time(cloud: PointCloud, seconds: float) -> PointCloud:
    """The cloud with `seconds` as every point's `time`, in place of any field of that name."""
    name = cloud.field_name(TIME)
    fields = {key: values for key, values in cloud.fields.items() if key != name}
    return cloud.with_fields(fields | {TIME: np.full(len(cloud), seconds, np.float32)})


def own_sweep(cloud: PointCloud) -> PointCloud:
    """The newest sweep of a joined cloud, as it was read. Any other cloud is returned as it is."""
    return cloud if cloud.details.own_sweep is None else cloud.details.own_sweep


def reads_time(grid: Grid) -> bool:
    """Whether any of a config's features is computed from the field `time`."""
    return any(TIME in expression.names for expression in grid.expressions)


def check_sweeps(cloud: PointCloud, sweeps: int, grid: Grid) -> None:
    """Refuse a `time` that is not each sweep's age, for a model that was trained on `sweeps`."""
    if sweeps == 1 or len(cloud) == 0 or not reads_time(grid):
        return
    if cloud.details.own_sweep is not None and TIME not in cloud.details.adjustments.fields:
        return
    trained = f"the model was trained on {sweeps} joined sweeps"
    join = f"Join them with {option('sweeps', sweeps)} and {option('poses')}"
    fix = f"{join}, or run on this one alone with {option('fields', {TIME: '0'})}."
    if cloud.field_name(TIME) is None:
        raise SpcliError(
            f"{cloud.source}: there is no field '{TIME}' with each sweep's age, and {trained}",
            f"{fix} Its fields are: {listing(cloud.fields)}.",
        )
    if problem := _why_no_ages(cloud[TIME], sweeps, grid):
        raise SpcliError(
            f"{cloud.source}: '{TIME}' {problem}, but {trained}, and takes it for each sweep's "
            "age in seconds",
            f"{fix} To run it as it is, pass {option('trust_input', True)}.",
        )
    if not cloud[TIME].any():
        warn(f"{cloud.source}: this is a single sweep, and {trained}. {join}")


def _why_no_ages(times: Array, sweeps: int, grid: Grid) -> str | None:
    times = times[np.isfinite(times)].astype(np.float64)
    ages = np.unique(times[:: 1 + len(times) // _SAMPLED_POINTS])
    if len(ages) == 0:
        return "is not finite"
    is_dense = len(ages) > sweeps and np.ptp(ages) < _SHORTEST_PERIOD * (len(ages) - 1)
    if len(ages) > MAX_SWEEPS or is_dense:
        return "differs from point to point, as within a single sweep"
    if (nearest := np.abs(times).min()) > _SHORTEST_PERIOD:
        return f"is never nearer to 0 than {nearest:.6g}"
    ranges = [f.expect for f in grid.features if f.field == TIME and f.scale > 0 and f.expect]
    if ages[0] < -_SHORTEST_PERIOD and any(low >= 0 for low, _ in ranges):
        return f"is negative, down to {ages[0]:.6g}"
    return None
