"""Voxelizing a cloud for a model, and checking that the model was trained on such clouds.

Where the result is sure to be wrong, trained weights refuse the cloud. A suspicion is a warning.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located, option, warn
from spcli.inputs.dataset import Dataset, prepared
from spcli.inputs.footprint import density
from spcli.inputs.grid import Grid, Limits, ScanKind
from spcli.inputs.levelling import Levelling, in_metres, levelling_of
from spcli.inputs.sweeps import check_sweeps
from spcli.inputs.voxelize import FATES, PointCounts, RawVoxels, Voxelizer, Voxels, voxels_of

_SAMPLES, _SAMPLES_FOR_KIND, _FEWEST_POINTS_TO_JUDGE = 2000, 15_000, 1000
_THINNING = 3  # A power of two would meet only a few of a spinning lidar's beams.
_MOST_OUTLYING = 0.01  # The share of points whose feature may be far outside its range.
_MOST_CLAMPED = 0.5
_RETURNS = "return_number", "number_of_returns"
_MOST_UNFINISHED = 0.9  # Among trees, over half of the returns can be followed by another.
_FEW_KEPT = 0.4  # A range that looks only forwards drops half of a sweep by design.
_SPARSEST_SURVEY, _DENSEST_SURVEY = 0.1, 20_000  # Points in a square metre.
_NEARLY_ALL_ISOLATED, _FEWEST_VOXELS_TO_JUDGE, _FEWEST_VOXELS_TO_REFUSE = 0.9, 50, 10_000
_HEIGHT_IN_WIDTHS = 10  # Metres over degrees give hundreds, and a small object about 1.
# The share of the points that lies in the fullest tenth of the occupied cells.
_SWEEP_CROWDING, _SURVEY_CROWDING = 0.47, 0.42
_WIDEST_SWEEP, _NARROWEST_SURVEY = 150, 15  # Metres from the middle, for nine tenths of the points.
_KINDS = {"sweep": "a spinning lidar's sweep", "survey": "an airborne survey"}
_PRESETS = {"sweep": "street", "survey": "airborne"}


@dataclass
class Intake:
    """Voxelizes one cloud, whole or in consecutive parts, and then checks it.

    The checks use an even sample of the points, which is the same however the cloud is split.
    """

    grid: Grid
    dataset: Dataset | None = None
    sweeps: int = 1
    expects: ScanKind | None = None
    strict: bool = False  # Whether the weights are trained, and the input is not trusted.
    levelling: Levelling | None = None  # Else the first points decide. A mosaic shares one.

    _source: str = ""
    _states_units: bool = False
    _points: int = 0
    _step: int = 1
    _unfinished_pulses: int = 0  # The points whose return number says that later returns follow.
    _sample: Array | None = None  # Its rows: x, y, z in metres, 1 if kept, and the features.

    def voxelize(self, cloud: PointCloud, device: Voxelizer) -> Voxels:
        """All the steps for a whole cloud."""
        voxels, raw, _ = self.add(cloud, device)
        self.check_points(voxels.counts)
        self.check_spacing(len(voxels.tensor), raw.isolated_share)
        return voxels

    def add(
        self, part: PointCloud, device: Voxelizer, grid: Grid | None = None
    ) -> tuple[Voxels, RawVoxels, PointCloud]:
        """The voxels of the next adjusted part, and the part as the network sees it, in metres.

        `grid` replaces the model's for this call, such as by one without caps.
        """
        part = prepared(part, self.dataset, trusted=not self.strict)
        if self._sample is None:
            self._source, self._states_units = part.source, part.units is not None
            _check_vertical_unit(part)
            if self.strict:
                check_sweeps(part, self.sweeps, self.grid)
        with located(part.source):
            self.levelling = self.levelling or levelling_of(part)
            part = in_metres(part, self.levelling)
            voxels, raw, features = voxels_of(part, grid or self.grid, device)
        if {*_RETURNS} <= {*self.grid.optional_fields} and all(map(part.field_like, _RETURNS)):
            number, count = (part[name] for name in _RETURNS)
            self._unfinished_pulses += int(np.count_nonzero((number > 0) & (number < count)))
        is_judged = any(feature.expect for feature in self.grid.features)
        self._add_to_sample(part, features if is_judged else [], voxels.point_voxel)
        return voxels, raw, part

    def _add_to_sample(self, part: PointCloud, features: list[Array], point_voxel: Array) -> None:
        sample = np.empty((4 + len(features), 0)) if self._sample is None else self._sample
        most = _SAMPLES_FOR_KIND if self.expects else _SAMPLES
        while (self._points + len(part)) / self._step > most:
            sample, self._step = sample[:, ::_THINNING], self._step * _THINNING
        rows = slice(-self._points % self._step, None, self._step)
        columns = [*(part[axis][rows] for axis in AXIS_NAMES), point_voxel[rows] >= 0]
        added = np.array([*columns, *(column[rows] for column in features)], float)
        self._sample = np.hstack([sample, added]) if self._points else added
        self._points += len(part)

    def check_points(self, counts: PointCounts) -> set[str]:
        """The checks that may refuse the cloud, once all its parts are added.

        Returns the features that were accepted although they are far outside their range.
        """
        assert self._sample is not None
        xyz, is_kept, features = self._sample[:3].T, self._sample[3] == 1, self._sample[4:]
        self._check_dropped_points(counts, xyz)
        self._check_returns()
        if (limits := self.grid.settings.limits) and limits.clamp is not False and is_kept.any():
            self._check_limits(xyz[is_kept], limits)
        rows = features.compress(is_kept, axis=1).T
        return check_features(self._source, self.grid, rows, self.strict)

    def _check_dropped_points(self, counts: PointCounts, xyz: Array) -> None:
        if counts.total == 0:
            warn(f"{self._source}: the cloud has no points, so every tensor is empty")
            return
        # What the user cropped away is no surprise, unless it is everything.
        candidates = counts.total - counts.cropped - counts.held_back
        if counts.kept and counts.kept >= _FEW_KEPT * candidates:
            return
        dropped = {fate: n for fate, n in asdict(counts).items() if fate != "kept" and n}
        causes = ", ".join(f"{count:,} {FATES[fate]}" for fate, count in dropped.items())
        problem = (
            f"{self._source}: {'most' if counts.kept else 'all'} points were dropped, "
            f"{counts.total - counts.kept:,} of {counts.total:,}: {causes}"
        )
        xyz = xyz[np.isfinite(xyz).all(axis=1)]
        if not (len(xyz) and (counts.out_of_range or counts.cropped)):
            warn(problem)
            return
        about, is_elsewhere = "about " if self._step > 1 else "", False
        problem += f". The cloud spans {about}{_numbers([*xyz.min(axis=0), *xyz.max(axis=0)])}"
        if counts.out_of_range and (bounds := self.grid.settings.range):
            problem += f" and the range is {_numbers(bounds)}"
            # Points that only miss the range, such as those behind the car, are in the right frame.
            is_far = _is_far(xyz[:, : self.grid.axes], *np.reshape(bounds, (2, -1))[:, :3])
            is_elsewhere = counts.kept == 0 and bool(is_far.any(axis=1).all())
        _refuse_or_warn(self.strict and is_elsewhere, problem, _move_it())

    def _check_returns(self) -> None:
        """A model that reads return numbers takes ground to be the last return of its pulse."""
        share = self._unfinished_pulses / max(self._points, _FEWEST_POINTS_TO_JUDGE)
        if share > _MOST_UNFINISHED:
            _refuse_or_warn(
                self.strict,
                f"{self._source}: by their return numbers, {share:.0%} of the points are not the "
                "last return of their pulse, but every pulse has a last return",
                f"{option('fields', {'number_of_returns': '0'})} ignores the return numbers",
            )

    def _check_limits(self, xyz: Array, limits: Limits) -> None:
        """Clamping a cloud that lies elsewhere would flatten it onto the sides of the box."""
        beyond = ((xyz < limits.min) | (xyz > limits.max)).any(axis=1).mean()
        if beyond > _MOST_CLAMPED:
            _refuse_or_warn(
                self.strict,
                f"{self._source}: about {beyond:.0%} of the points lie beyond the config's limits, "
                f"{_numbers(limits.min + limits.max)}, and are clamped onto them",
                _move_it(),
            )

    def check_spacing(self, voxels: int, isolated: float) -> None:
        """Check for wrong units, or the wrong kind of scan. `isolated` is a share of the voxels."""
        assert self._sample is not None
        xy = self._sample[:2].compress(np.isfinite(self._sample[:2]).all(axis=0), axis=1).T
        kind, expects = self.expects and _scan_kind(xy), self.expects
        units = (
            f"Are the units wrong? State them with {option('units')}, or scale them with "
            f"{option('transform')}. `spcli info` suggests a voxel size"
        )
        are_isolated = voxels >= _FEWEST_VOXELS_TO_JUDGE and isolated >= _NEARLY_ALL_ISOLATED
        step, is_survey = 1 + len(xy) // _SAMPLES, "survey" in (expects, kind)
        in_sample = density(xy[::step]) if is_survey or are_isolated else None
        per_metre = (in_sample or 0) * step * self._step
        may_refuse = self.strict and not self._states_units
        width = max(_spread(axis) for axis in xy[::step].T)
        if voxels and len(xy) >= _FEWEST_POINTS_TO_JUDGE and width < min(self.grid.size[:2]):
            is_tall = _spread(self._sample[2]) > _HEIGHT_IN_WIDTHS * width
            _refuse_or_warn(
                may_refuse and (is_tall or expects == "survey"),
                f"{self._source}: along x and y, nearly all points lie within one voxel's width",
                "If those are longitude and latitude, reproject the cloud to metres first. "
                f"State any other unit with {option('units')}",
            )
        # The voxels of a sparse survey are isolated in any units, so there its density decides.
        elif are_isolated and (per_metre < _SPARSEST_SURVEY or not is_survey):
            is_sure = per_metre < _SPARSEST_SURVEY and voxels >= _FEWEST_VOXELS_TO_REFUSE
            problem = f"about {isolated:.0%} of the voxels are isolated, with no neighbour"
            _refuse_or_warn(may_refuse and is_sure, f"{self._source}: {problem}", units)
        elif is_survey and per_metre > _DENSEST_SURVEY:
            problem = f"{per_metre:,.0f} points in a square metre are no airborne survey"
            _refuse_or_warn(may_refuse and expects == "survey", f"{self._source}: {problem}", units)
        elif expects and kind and kind != expects:
            warn(
                f"{self._source}: it looks like {_KINDS[kind]}, and the model expects "
                f"{_KINDS[expects]}. The preset '{_PRESETS[kind]}' is made for such clouds"
            )


def _spread(values: Array) -> float:
    """The span of the middle nine tenths of the distinct values. Infinity if they are constant."""
    ordered = np.sort(values[np.isfinite(values)])
    distinct = np.append(ordered[:1], ordered[1:][ordered[1:] > ordered[:-1]])  # Zeros count once.
    cut = len(distinct) // 20
    return float(distinct[-1 - cut]) - float(distinct[cut]) if len(distinct) > 1 else np.inf


def _scan_kind(xy: Array) -> ScanKind | None:
    """A sweep crowds around its sensor, and a survey covers its ground evenly."""
    if len(xy) < _FEWEST_POINTS_TO_JUDGE:
        return None
    x, y = ((axis - np.sort(axis)[len(xy) // 2]).clip(-1e30, 1e30) for axis in xy.T)
    if (reach := np.sqrt(np.sort(x * x + y * y)[len(xy) * 9 // 10])) == 0:
        return None
    column, row = np.floor(np.array([x, y]) / (reach / 6)).clip(-(2**30), 2**30).astype(np.int64)
    counts = np.sort(np.unique((column << 32) + row, return_counts=True)[1])
    crowding = counts[len(counts) * 9 // 10 :].sum() / len(xy)
    if crowding > _SWEEP_CROWDING and reach < _WIDEST_SWEEP:
        return "sweep"
    return "survey" if crowding < _SURVEY_CROWDING and reach > _NARROWEST_SURVEY else None


def _is_far(values: Array, low: Any, high: Any) -> Array:
    """Whether each value is outside a range by more than the range's width."""
    return np.asarray((values < 2 * low - high) | (values > 2 * high - low))


def check_features(source: str, grid: Grid, features: Array, strict: bool) -> set[str]:
    """Check rows of features against their expected ranges, and return those far outside."""
    sample, outlying = features[:: 1 + len(features) // _SAMPLES], set()
    for feature, expression, values in zip(grid.features, grid.expressions, sample.T, strict=False):
        if feature.expect is None:
            continue
        low, high = feature.expect
        is_far = _is_far(values, low, high)
        if grid.settings.reduce == "sum":  # A point is only a part of its voxel's sum.
            is_far &= (values < min(low, 0)) | (values > max(high, 0))
        if np.count_nonzero(is_far) > _MOST_OUTLYING * len(values):
            fix = _feature_fix(next(iter(expression.names), "NAME"), float(values.max()), high)
            _refuse_or_warn(
                strict,
                f"{source}: the feature '{feature.field}' runs from about {values.min():.4g} to "
                f"{values.max():.4g}, far outside the range {low:g} to {high:g} that the config "
                "expects",
                f"Bring it there, for example with {fix}",
            )
            outlying.add(feature.field)
    return outlying


def _feature_fix(name: str, largest: float, expected: float) -> str:
    if name in tuple(AXIS_NAMES):
        return f"{option('recenter', True)}, or {option('units')} if it is not in metres"
    if name == "time":
        return f"{option('fields', {name: '0'})} for a single sweep"
    full_scale = next((top for top in (255, 65_535) if largest <= top), largest)
    divisor = f"{full_scale / expected:.6g}" if 0 < expected < largest else "SCALE"
    return option("fields", {name: f"{name}/{divisor}"})


def _check_vertical_unit(cloud: PointCloud) -> None:
    """Headers often claim metres for heights that are in feet, like x and y. Only a user knows."""
    units = cloud.units
    if cloud.details.units is not None or units is None or units.metres is None:
        return
    if 0.3 < units.metres[0] < 0.31 and units.metres[2] == 1:
        foot = "ft" if abs(units.metres[0] - 0.3048) < 1e-8 else "us-ft"
        warn(
            f"{cloud.source}: its header has x and y in feet, but z in metres. If z is in feet "
            f"too, pass {option('units', foot)}; {option('units', f'{foot},m')} confirms the header"
        )


def _refuse_or_warn(strict: bool, problem: str, fix: str) -> None:
    if strict:
        raise SpcliError(problem, f"{fix}. To run it as it is, pass {option('trust_input', True)}.")
    warn(f"{problem}. {fix}")


def _move_it() -> str:
    return f"{option('recenter', True)} or {option('transform')} moves the cloud"


def _numbers(values: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:.7g}' for value in values)}]"
