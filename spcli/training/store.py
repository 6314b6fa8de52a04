"""Copying labelled clouds into the store of points on disk, from which any crop can be read."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from spcli.backends.devices import open_device
from spcli.config.config import Config
from spcli.data.asprs import ASPRS_NAMES
from spcli.data.cloud import PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, listing, located, warn
from spcli.evaluate.classes import ConfigClasses, Lookup, refuse_unmatched
from spcli.evaluate.confusion import Tally
from spcli.evaluate.labels import ASPRS, NO_CLASS, named_field, usual_fields
from spcli.inputs.dataset import prepared
from spcli.inputs.features import kept_points
from spcli.inputs.intake import Intake
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source
from spcli.inputs.store import CELL_VOXELS, Block, store_rows
from spcli.inputs.voxelize import PointCounts, Voxels

TARGET = "target class"  # No expression can name a field with a space.
# The length of the parts and the layout of the records enter the hash by which a training resumes.
_POINTS_AT_ONCE = 2_000_000
_MOST_UNMATCHED = 0.5
_MOST_UNMATCHED_ASPRS = 0.9  # Half of an ordinary survey may be overlap or water.


@dataclass
class Labels:
    """The counts of one cloud's labels, without the ignored codes."""

    codes: Sequence[tuple[int, ...]]  # Of each class.
    has_asprs: bool  # Whether both the field and the config use ASPRS codes.
    points: Counter[int] = field(default_factory=Counter)  # By target.
    unmatched: Counter[int] = field(default_factory=Counter)  # By code, where it has no class.
    dropped: Tally = field(default_factory=Tally)  # Labelled points that are in no voxel.


@dataclass(frozen=True)
class StoredCloud:
    """One input, as a block for each of its parts. Cells are numbered across the blocks."""

    blank: PointCloud  # Without points, but with the name and the details that features need.
    blocks: Sequence[Block]
    cells: Array  # [cells, 2]: their centres, in metres.
    points: Array  # In each cell.
    voxels: Array  # In each cell.
    labelled: Array  # The points with a class in each cell.
    labels: Labels

    def read(self, cells: Array) -> Array:
        """The records in the cells with these ascending indices."""
        first, views = 0, []
        for block in self.blocks:
            low, high = cells.searchsorted([first, first + len(block.cells)])
            views += block.slices(cells[low:high] - first)["records"] if high > low else []
            first += len(block.cells)
        return np.concatenate(views)


@dataclass
class Store:
    """The clouds of one training. A point's target is the index of a set of classes, or -1.

    A code that several classes list has them all in its set, and means any of them.
    """

    folder: Path
    config: Config
    reader: CloudReader
    label_field: str | None
    ignored: Collection[int]  # True codes that are left out.
    strict: bool  # Whether an input that the starting weights were not trained for is refused.

    def __post_init__(self) -> None:
        assert self.config.classes is not None
        self._classes, self._grid = self.config.classes, self.config.grid_for("the training data")
        self.sets: list[tuple[int, ...]] = [(index,) for index in range(len(self._classes.names))]
        self.digest = hashlib.sha256()
        self.outlying: set[str] = set()  # The features that are far outside their `expect`.
        self._fields = list(dict.fromkeys([*AXIS_NAMES, *self._grid.field_names]))
        positions = {*AXIS_NAMES, *self._grid.axis_fields}
        kinds = [(name, "f8" if name in positions else "f4") for name in self._fields]
        self._record = np.dtype([*kinds, (TARGET, "i4")])

    def add(self, source: Source) -> StoredCloud:
        """Read a cloud in parts, check it as `run` would, and store its voxels' points."""
        parts = self.reader.parts(source, exactly=_POINTS_AT_ONCE)
        first, classes = next(parts), ConfigClasses(self._classes)
        with located(source.name):
            name = self.label_field or next(iter(usual_fields(first)), ASPRS)
            true_field = named_field(first, name)
        has_asprs = true_field.kind == ASPRS and self._classes.asprs is not None
        labels = Labels(classes.truth_codes(true_field), has_asprs)
        lookup = classes.of_truth(true_field)
        intake = Intake(self._grid, sweeps=self.config.sweeps, strict=self.strict)
        blocks, cells, counts = [], [np.empty((0, 5))], []
        for part in chain([first], parts):
            part = prepared(part, self.config.dataset, trusted=not self.strict)
            voxels, _, metric = intake.add(part, open_device())
            counts.append(astuple(voxels.counts))
            records = np.zeros(len(part), self._record)
            with located(source.name):
                for name in self._fields:
                    if metric.field_like(name) or name not in self._grid.optional_fields:
                        records[name] = metric[name]
                codes = true_field.codes(part)
            records[TARGET] = self._targets(part, codes, voxels, lookup, labels)
            if len(voxels.tensor):
                coords, columns = voxels.tensor.coords, {"records": records}
                blocks.append(block := store_rows(self.folder, coords, voxels.point_voxel, columns))
                self.digest.update(block.columns["records"].open().data)
                cells.append(_cell_table(block, voxels))
        self.outlying |= intake.check_points(PointCounts(*np.sum(counts, axis=0).tolist()))
        table = np.concatenate(cells)
        points, voxel_counts, labelled = table[:, 2:].astype(int).T
        blank = PointCloud(dict.fromkeys(AXIS_NAMES, np.empty(0)), source.name)
        blank.color_scale, blank.details.adjustments = first.color_scale, first.details.adjustments
        blank.details.kept_classes = None  # Noise and withheld points are not stored.
        return StoredCloud(blank, blocks, table[:, :2], points, voxel_counts, labelled, labels)

    def _targets(
        self, part: PointCloud, codes: Array, voxels: Voxels, lookup: Lookup, labels: Labels
    ) -> Array:
        """Each point's target. The points are also counted in `labels`."""
        has_voxel, targets = voxels.point_voxel >= 0, np.full(len(part), -1, np.int32)
        is_wanted, kept = ~np.isin(codes, [*self.ignored]), kept_points(part)
        is_wanted &= True if kept is None else ~kept
        for code, points in _counts(codes[has_voxel & is_wanted]):
            if not (members := lookup(code)):
                labels.unmatched[code] += points
                continue
            if members not in self.sets:
                self.sets.append(members)
            targets[(codes == code) & is_wanted] = target = self.sets.index(members)
            labels.points[target] += points
        # Cropped points are not the model's to classify. The others are misses.
        is_wanted &= True if part.details.selected is None else part.details.selected
        for code, points in _counts(codes[~has_voxel & is_wanted]):
            if members := lookup(code):
                labels.dropped[members[0], NO_CLASS] += points
        return targets


def _counts(codes: Array) -> Iterator[tuple[int, int]]:
    distinct, counts = np.unique(codes, return_counts=True)
    return zip(distinct.tolist(), counts.tolist(), strict=True)


def _cell_table(block: Block, voxels: Voxels) -> Array:
    """For each cell: its centre's x and y, and its counts of points, voxels and labelled points."""
    edge, starts = CELL_VOXELS * np.array(voxels.size[:2]), block.starts.open()
    centres = np.array(voxels.origin[:2]) + (block.cells.open() + 0.5) * edge
    labelled = np.add.reduceat(block.columns["records"].open()[TARGET] >= 0, starts[:-1])
    return np.column_stack([centres, np.diff(starts), block.voxels.open(), labelled])


def check_labels(what: str, clouds: Sequence[StoredCloud]) -> None:
    """Refuse data whose codes mostly match no class, and warn of single clouds like that.

    `what` is "training" or "validation".
    """
    labels = [cloud.labels for cloud in clouds]
    codes = listing(map(list, labels[0].codes))
    fix = f"List each class's codes under classes.truth. They are now {codes}."
    if not (matched := sum(each.points.total() for each in labels)):
        raise SpcliError(f"no point of the {what} data has the code of a class", fix)
    unmatched, unknown = Counter[int](), Counter[int]()
    for each in labels:
        unmatched.update(each.unmatched)
        standard = ASPRS_NAMES if each.has_asprs else {}
        unknown.update({code: n for code, n in each.unmatched.items() if code not in standard})
    refuse_unmatched(f"the {what} data", unknown, matched, _MOST_UNMATCHED, fix)
    refuse_unmatched(f"the {what} data", unmatched, matched, _MOST_UNMATCHED_ASPRS, fix)
    for cloud in clouds:
        name = cloud.blank.source
        others = {code: n for code, n in cloud.labels.unmatched.items() if code != 0}
        if not cloud.labels.points:
            warn(f"{name}: no point in a voxel has a class's code, so it is left out")
        elif sum(others.values()) > _MOST_UNMATCHED_ASPRS * cloud.points.sum():
            warn(f"{name}: nearly all its codes match no class: {listing(sorted(others), 8)}")
