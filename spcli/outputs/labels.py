"""A labelled cloud: the input's points, with a network's classes or values as new fields."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from spcli.config.config import Config
from spcli.data.asprs import GROUND, UNCLASSIFIED
from spcli.data.cloud import Labelling, LasLayout, PointCloud, plain_name
from spcli.data.tensor import AXIS_NAMES, Array, SparseTensor, unique_rows
from spcli.errors import SpcliError, listing, option, warn
from spcli.inputs.adjust import inside_box
from spcli.inputs.features import kept_points, plain_column
from spcli.inputs.levelling import Levelling, in_metres
from spcli.inputs.sweeps import own_sweep
from spcli.inputs.voxelize import Voxels
from spcli.outputs.ground import ConsistentGround
from spcli.outputs.height import HEIGHT, STATED_GROUND, HeightAboveGround
from spcli.outputs.kind import ClassTally, PointOutput, PointPass

_LAST_LEGACY_CODE = 31  # In LAS point formats 0 to 5.
_STANDARD_CLASS_FIELDS = ("classification", "user_data", "point_source_id")
_LEAST_CONFIDENCE = 1e-6  # A confidence of 0 marks a class that is not the model's.
_NO_LABEL = 65_535  # In a `.label` file, where the config gives no ids and so 0 is a class.


@dataclass(frozen=True)
class Delivery:
    """Which points and fields of a labelled cloud may change, and its LAS layout."""

    adds_fields: bool = True  # Else only the classes are written, and the old ones are not kept.
    box: tuple[float, ...] | None = None  # Points outside it keep their values.
    layout: LasLayout = field(default_factory=LasLayout)
    relabels_all: bool = False  # Else a class that the model cannot give, such as water, stays.
    adds_height: bool = False  # Whether each point gets its height above the ground.


@dataclass(frozen=True)
class LabelledCloud(PointOutput):
    """Each point gets its class and a confidence, or else the channels that were asked for."""

    config: Config
    channels: Sequence[str] = ()  # Each NAME, or NAME:0,3.
    label_field: str | None = None
    delivery: Delivery = Delivery()

    def __post_init__(self) -> None:
        if self.channels and self.label_field:
            raise SpcliError(
                f"{option('label_field')} is for classes, and {option('channels')} writes none"
            )
        if str(self.label_field).lower() in (*AXIS_NAMES, "confidence"):
            raise SpcliError(f"{option('label_field')} cannot be '{self.label_field}'")
        is_standard = not self.channels and self._class_field.lower() in _STANDARD_CLASS_FIELDS
        if not self.delivery.layout.has_extra_bytes and not is_standard:
            raise SpcliError(
                f"{option('extra_fields', 'none')} would leave out the results",
                f"Write classes to a standard field: {option('label_field', 'classification')}.",
            )
        if self.delivery.adds_height and not (self._has_ground and self.delivery.adds_fields):
            raise SpcliError(
                f"{option('height_above_ground', True)} adds a field to a cloud with ASPRS classes",
                f"It needs a model with the code 2 under classes.asprs, and neither "
                f"{option('channels')} nor {option('extra_fields')}.",
            )
        self.config.select(self.tensors())

    @property
    def _has_ground(self) -> bool:
        return GROUND in self._asprs and not self.channels

    @property
    def passes(self) -> Sequence[PointPass]:
        classes, grid, passes = self.config.classes, self.config.grid, list[PointPass]()
        if classes and grid and classes.consistent_ground and self._has_ground and grid.axes > 2:
            passes.append(ConsistentGround(grid.size, self._class_field, self._recoded))
        if grid and self.delivery.adds_height:
            passes.append(HeightAboveGround(grid.size, self._class_field))
        return passes

    def point_inputs(self, cloud: PointCloud, levelling: Levelling | None) -> dict[str, Array]:
        if not self.delivery.adds_height:
            return {}
        metric, stated = in_metres(cloud, levelling), np.full(len(cloud), -1, np.int8)
        if (before := self._classes_before(cloud)) is not None:
            stays = _keeps_ground(cloud) | self._staying_points(cloud, before)
            stated[stays] = before[stays] == GROUND
        return {axis: metric[axis] for axis in AXIS_NAMES} | {STATED_GROUND: stated}

    def _recoded(
        self, values: Mapping[str, Array], points: Array, codes: Array
    ) -> dict[str, Array]:
        """The values in which these points of the ground have other codes.

        A code that the model lacks becomes 1. The confidence is that the point is not ground.
        """
        other = self._asprs.index(UNCLASSIFIED) if UNCLASSIFIED in self._asprs else -1
        class_of_code = np.full(256, other)
        class_of_code[list(self._asprs)[::-1]] = np.arange(len(self._asprs))[::-1]
        best, doubt = class_of_code[codes], 1 - values["confidence"][points]
        changes = self._class_fields(best, "")
        changes["confidence"] = np.maximum(doubt, _LEAST_CONFIDENCE) * (best >= 0)
        recoded = {name: values[name].copy() for name in changes}
        for name, column in changes.items():
            recoded[name][points] = column
        return recoded

    @property
    def holds_classes(self) -> bool:
        return not self.channels

    @property
    def _asprs(self) -> tuple[int, ...]:
        return (self.config.classes and self.config.classes.asprs) or ()

    @property
    def _class_field(self) -> str:
        return self.label_field or ("classification" if self._asprs else "label")

    def tensors(self, has_points: bool = True) -> list[str]:
        classes = self.config.classes
        chosen = [_parse(choice)[0] for choice in self.channels]
        return chosen or [classes.source if classes else self.config.outputs[-1]]

    def settings(self) -> object:
        return self.channels, self.label_field, astuple(self.delivery)

    def contents(self, report: Mapping[str, Any]) -> str:
        return listing(self.tensors(), 8) if self.channels else "the points with their classes"

    def point_values(
        self, voxels: Voxels, tensors: Mapping[str, SparseTensor], target: Path
    ) -> dict[str, Array]:
        suffix = target.suffix.lower()
        if suffix == ".label" and (self.channels or self.label_field or self.delivery.adds_height):
            raise SpcliError(f"{target}: a .label file holds only classes")
        added: dict[str, Array] = {}
        for name, indices in map(_parse, self.channels):
            added |= _channels(name, tensors[name], indices, voxels)
        added = added or self._classes(tensors[self.tensors()[0]], voxels, suffix)
        if self.delivery.adds_height:
            added[HEIGHT] = np.full(len(voxels.point_voxel), np.nan, np.float32)
        return added

    def values_per_point(self, channels: int) -> int:
        return channels if self.channels else 3 + 8 * self.delivery.adds_height

    def apply(
        self, cloud: PointCloud, values: dict[str, Array], target: Path, tally: ClassTally
    ) -> PointCloud:
        suffix, cloud = target.suffix.lower(), own_sweep(cloud)
        added = {name: column[: len(cloud)] for name, column in values.items()}
        if HEIGHT in added and cloud.units and cloud.units.metres:
            added[HEIGHT] = added[HEIGHT] / np.float32(cloud.units.metres[2])
        if suffix in (".las", ".laz"):
            if not cloud.finite.all():
                raise SpcliError(
                    f"{target}: LAS cannot hold this cloud's points without finite coordinates",
                    "Write .ply, .pcd or .parquet, or convert the cloud first, to leave them out.",
                )
            if self._has_legacy_format(cloud):
                added = self._with_legacy_codes(added, target)
        if self.delivery.box is not None:
            added = self._only_inside_box(cloud, added, suffix)
        if suffix == ".label":
            tally.update(self.tally(added))
            return cloud.with_fields({a: cloud[a] for a in AXIS_NAMES} | {"label": added["label"]})
        if not self.channels:
            added = self._kept_classes(cloud, added)
            tally.update(self.tally(added))
            if not self.delivery.adds_fields:
                added = {self._class_field: added[self._class_field]}
        labelled = cloud.with_fields(cloud.fields | self._with_originals(cloud, added))
        labelled.details.las_layout = self.delivery.layout
        if self.channels:  # An empty field says that no class here is a prediction.
            labelled.details.labelling = cloud.details.labelling or Labelling("")
        else:
            kept, box = cloud.details.kept_classes or (), self.delivery.box
            labelled.details.labelling = Labelling(self._class_field, self._asprs, kept, box)
        return labelled

    def _classes_before(self, cloud: PointCloud) -> Array | None:
        """The file's ASPRS codes, if it has any and the results replace them."""
        replaces = plain_name(self._class_field) == "classification"
        return plain_column(cloud, "classification") if replaces else None

    def _staying_points(self, cloud: PointCloud, before: Array) -> Array:
        """A mask of the points that keep the file's class."""
        kept = np.zeros(len(cloud), bool) if (marked := kept_points(cloud)) is None else marked
        if not self.delivery.relabels_all and cloud.details.kept_classes is not None:
            kept |= (before > UNCLASSIFIED) & ~np.isin(before, self._codes())
        return kept

    def _kept_classes(self, cloud: PointCloud, added: dict[str, Array]) -> dict[str, Array]:
        """The results with the file's class put back wherever it stays, at a confidence of 0."""
        if (before := self._classes_before(cloud)) is None:
            return added
        name, kept = self._class_field, self._staying_points(cloud, before)
        if self._has_ground and _keeps_ground(cloud):  # A checked ground gains no point.
            further = (added[name] == GROUND) & ~kept
            added = added | self._recoded(added, further, np.full(further.sum(), UNCLASSIFIED))
        return added | {
            name: np.where(kept, before, added[name]),
            "confidence": np.where(kept, np.float32(0), added["confidence"]),
        }

    def tally(self, values: Mapping[str, Array]) -> ClassTally:
        """Count `point_values`. Points that the model did not classify have no confidence."""
        if (classes := self.config.classes) is None:
            return ClassTally()
        confidence = values["confidence"]
        labels = values["label" if self._asprs else self._class_field][confidence > 0]
        ids = classes.ids or range(len(classes.names))
        name_of = dict(zip(ids, classes.names, strict=True))
        counts = np.bincount(np.maximum(labels, 0).astype(np.intp), minlength=max(ids) + 1)
        points = Counter({name: int(counts[code]) for code, name in name_of.items()})
        return ClassTally(points, int(np.rint(confidence * 1e6).sum(dtype=np.float64)))

    def _codes(self) -> Sequence[int]:
        """All the codes that the model can write to its field of classes."""
        if (classes := self.config.classes) is None:
            return range(256)
        if classes.asprs is None:
            return classes.ids or range(len(classes.names))
        return [*classes.asprs, classes.asprs_fallback or UNCLASSIFIED]

    def _with_originals(self, cloud: PointCloud, added: dict[str, Array]) -> dict[str, Array]:
        """The results under the cloud's spellings, and each field they replace as `original_NAME`.

        On an earlier output, the first run's originals stay, and its results are just replaced.
        """
        earlier, fields = _earlier_results(cloud, self._class_field), {}
        for name, column in added.items():
            key = cloud.field_name(name) or name
            if key in cloud.fields and self.delivery.adds_fields and name.lower() not in earlier:
                original = f"original_{key}"
                while original in cloud.fields:
                    original = f"original_{original}"
                fields[original] = cloud.fields[key]
            fields[key] = column
        return fields

    def _has_legacy_format(self, cloud: PointCloud) -> bool:
        if (version := self.delivery.layout.version) is not None:
            return version < "1.4"
        return cloud.details.las is not None and cloud.details.las.header.point_format.id < 6

    def _only_inside_box(
        self, cloud: PointCloud, added: dict[str, Array], suffix: str
    ) -> dict[str, Array]:
        """Outside the box each field keeps its value, or else gets that of a dropped point."""
        inside, none = inside_box(cloud.fields, np.array(self.delivery.box)), np.full(1, -1)
        dropped = self._class_fields(none, suffix) | {"confidence": np.zeros(1, np.float32)}
        before = {
            name: cloud[name] if cloud.field_name(name) else dropped.get(name, np.float32(np.nan))
            for name in added
        }
        return {name: np.where(inside, column, before[name]) for name, column in added.items()}

    def _with_legacy_codes(self, added: dict[str, Array], target: Path) -> dict[str, Array]:
        """Unless the config names a fallback, the writer refuses a code that does not fit."""
        fallback = self.config.classes.asprs_fallback if self.config.classes else None
        codes = added.get("classification")
        if fallback is None or codes is None or not (high := codes > _LAST_LEGACY_CODE).any():
            return added
        if not self.delivery.adds_fields:  # Else the field `label` tells these points apart.
            warn(
                f"{target}: its point format has no classes above {_LAST_LEGACY_CODE}, so such "
                f"points get the config's asprs_fallback, {fallback}"
            )
        return added | {"classification": np.where(high, np.uint8(fallback), codes)}

    def _classes(self, scores: SparseTensor, voxels: Voxels, suffix: str) -> dict[str, Array]:
        classes, name = self.config.classes, self.tensors()[0]
        if classes is None and scores.stride != voxels.tensor.stride:
            raise SpcliError(
                f"{self.config.source} names no classes, and '{name}' is not on the input's grid",
                f"Choose values with {option('channels', 'NAME:0,1,2')}, "
                "or write results to an .npz.",
            )
        if classes is not None and len(classes.names) != scores.channels:
            raise SpcliError(
                f"'{name}' has {scores.channels} channels for {len(classes.names)} classes"
            )
        rows, values = rows_of_points(scores, voxels), scores.features
        best = values.argmax(axis=1)
        top = np.take_along_axis(values, best[:, None], axis=1)[:, 0]
        best[~np.isfinite(top)] = -1
        # The last entry serves the points that have no row.
        fields = self._class_fields(np.append(best, -1), suffix)
        last = next((la for la in self.config.layers if la.name == self.config.results[name]), None)
        confidence = top if last and last.gives_probabilities else _softmax_of(top, values)
        fields["confidence"] = np.append(np.where(best < 0, 0, confidence), 0).astype(np.float32)
        return {name: column.take(rows) for name, column in fields.items()}

    def _class_fields(self, best: Array, suffix: str) -> dict[str, Array]:
        """The fields for `best`: each row's highest channel, or -1 for no class."""
        classes = self.config.classes
        label: Array = best.astype(np.int32)
        if classes is not None and classes.ids is not None:
            label = np.array([*classes.ids, 0], np.uint16)[best]
        elif suffix == ".label":
            label = np.where(best < 0, _NO_LABEL, best)
        if not self._asprs:
            return {self._class_field: label}
        codes = np.array([*self._asprs, UNCLASSIFIED], np.uint8)[best]
        return {"label": label, self._class_field: codes}


def _keeps_ground(cloud: PointCloud) -> bool:
    return GROUND in (cloud.details.kept_classes or ())


def _softmax_of(top: Array, scores: Array) -> Array:
    """The probability of each row's highest score."""
    top = top.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(1 / sum(np.exp(channel - top) for channel in scores.T))


def _earlier_results(cloud: PointCloud, class_field: str) -> set[str]:
    """The fields that an earlier run wrote, or whose originals it saved. Names are lower case."""
    if "confidence" not in cloud.fields:
        return set()
    saved = {n.removeprefix("original_").lower() for n in cloud.fields if n.startswith("original_")}
    if (record := cloud.details.labelling) and record.field:
        return {
            record.field.lower(),
            "confidence",
            HEIGHT,
            *(["label"] if record.codes else []),
            *saved,
        }
    # Some formats have no place for the record.
    return {"label", "confidence", *saved} if class_field.lower() in saved else set()


def _parse(choice: str) -> tuple[str, list[int] | None]:
    found = re.fullmatch(r"(.+):([0-9]{1,9}(?:,[0-9]{1,9})*)", choice)
    return (found[1], [int(index) for index in found[2].split(",")]) if found else (choice, None)


def _channels(
    name: str, tensor: SparseTensor, indices: list[int] | None, voxels: Voxels
) -> dict[str, Array]:
    if max(indices or [0]) >= tensor.channels:
        raise SpcliError(
            f"{option('channels')}: '{name}' has the channels 0 to {tensor.channels - 1}"
        )
    rows, missing = rows_of_points(tensor, voxels), np.float32(np.nan)
    chosen = indices or range(tensor.channels)
    return {f"{name}_{c}": np.append(tensor.features[:, c], missing)[rows] for c in chosen}


def rows_of_points(tensor: SparseTensor, voxels: Voxels) -> Array:
    """For each point, the row of the site whose centre is nearest to its voxel's, or -1."""
    cells = voxels.tensor.coords[:, : 1 + tensor.axes]
    is_on_input_grid = set(tensor.stride) == {1} and not any(tensor.offset)
    if is_on_input_grid and np.array_equal(cells, tensor.coords):
        return voxels.point_voxel
    nearest = np.ceil((cells - [0, *tensor.offset]) / [1, *tensor.stride] - 0.5).astype(np.int64)
    sites, place = unique_rows(np.concatenate([tensor.coords, nearest]))
    row_at = np.full(len(sites), -1)
    row_at[place[: len(tensor)]] = np.arange(len(tensor))
    rows: Array = np.append(row_at[place[len(tensor) :]], -1)[voxels.point_voxel]
    return rows
