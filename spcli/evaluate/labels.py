"""Finding the classes in a cloud: which field holds them, and which points a model classified."""

import re
from dataclasses import dataclass, replace

import numpy as np

from spcli.data.cloud import Labelling, PointCloud
from spcli.data.tensor import Array, whole_numbers
from spcli.errors import SpcliError, listing, option, warn
from spcli.inputs.adjust import inside_box
from spcli.inputs.features import held_back_points

ASPRS, LABEL = "classification", "label"
LABEL_FIELDS = (ASPRS, LABEL, "class")
NO_CLASS = -(2**31)

# How a point came by its code.
CLASSIFIED = 0
DROPPED = 1  # The model gave no answer, as outside its range.
KEPT = 2  # The model was not asked, and the code is the input's.
KEPT_OR_CLASSIFIED = 3  # The file does not say which.

_UNCLASSIFIED = 1  # The ASPRS code of a dropped point.
_ORIGINAL = "^(original_)*"


@dataclass(frozen=True)
class RunOutput:
    """What shows that `run` labelled a cloud. Older files and some formats have no record."""

    class_field: str
    record: Labelling | None
    has_confidence: bool


@dataclass(frozen=True)
class LabelField:
    """A field with a class code for each point."""

    name: str
    kind: str  # ASPRS or LABEL for a field that `run` wrote, and else the name in lower case.
    first_codes: frozenset[int] = frozenset()  # Those in the cloud's first part.
    has_instances: bool = False  # As the labels of a `.label` file do.
    run: RunOutput | None = None

    def codes(self, cloud: PointCloud) -> Array:
        """The field's values in a part of its cloud."""
        return whole_numbers(cloud[self.name], f"'{self.name}'")

    def origins(self, cloud: PointCloud) -> Array:
        """For each point of a part: CLASSIFIED, DROPPED, KEPT or KEPT_OR_CLASSIFIED."""
        if (run := self.run) is None:
            return np.full(len(cloud), CLASSIFIED, np.uint8)
        kept, record = _kept_points(cloud, run, self.name), run.record
        if run.has_confidence:
            unanswered = cloud["confidence"] == 0
            if record is not None and self.name != run.class_field:
                # A point that keeps its code, such as water, still has the model's label.
                labels = cloud[self.name]
                no_label = labels <= (0 if labels.dtype.kind == "u" else -1)
                unanswered &= no_label | ~_inside(cloud, record)
            return np.select([~unanswered, kept], [CLASSIFIED, KEPT], DROPPED).astype(np.uint8)
        origins = np.where(kept, KEPT, CLASSIFIED).astype(np.uint8)
        if record is not None and self.name.lower() == ASPRS:
            either = np.isin(cloud[self.name], record.codes) & _inside(cloud, record)
            origins[kept & either] = KEPT_OR_CLASSIFIED
        return origins


def label_fields(cloud: PointCloud) -> dict[str, LabelField]:
    """The fields that may hold a cloud's classes, by kind, from its first part.

    For an output of `run` they are only those that it wrote, since it copies all the others.
    """
    record = cloud.details.labelling
    inferred = None if record else _field_before_confidence(cloud)
    if (class_field := record.field if record else inferred) is None:
        return stored_label_fields(cloud)
    class_field = _existing(cloud, class_field)
    label = cloud.field_name(LABEL) if cloud.field_name("confidence") else None
    if record is None and class_field == label and _follows_label(cloud, ASPRS):
        class_field = _existing(cloud, ASPRS)  # LAS has this field first, whenever it was added.
    if label not in (None, class_field) and not _follows_label(cloud, class_field):
        label = None
    has_asprs = bool(record.codes) if record else label not in (None, class_field)
    has_asprs |= record is None and class_field.lower() == ASPRS
    has_confidence = bool(label if has_asprs else cloud.field_name("confidence"))
    names = {ASPRS: class_field, LABEL: label} if has_asprs else {LABEL: class_field}
    run = RunOutput(class_field, record, has_confidence)
    return {kind: replace(_field(cloud, n), kind=kind, run=run) for kind, n in names.items() if n}


def stored_label_fields(cloud: PointCloud) -> dict[str, LabelField]:
    """The fields with a usual name, by kind. LAS always has a classification, so one that is all
    zeros gives way to the others.
    """
    present = {kind: name for kind in LABEL_FIELDS if (name := cloud.field_name(kind))}
    if len(present) > 1 and ASPRS in present and not cloud[ASPRS].any():
        del present[ASPRS]
    return {kind: _field(cloud, name) for kind, name in present.items()}


def named_field(cloud: PointCloud, name: str, usual: dict[str, LabelField]) -> LabelField:
    """The field that the user named. `usual` is what `label_fields` found in the cloud."""
    name = _existing(cloud, name)
    return next((field for field in usual.values() if field.name == name), _field(cloud, name))


def _existing(cloud: PointCloud, name: str) -> str:
    if (found := cloud.field_name(name)) is None:
        raise SpcliError(
            f"there is no field '{name}'. The fields are: {listing(cloud.fields, 60)}",
            f"Name the one with classes: {option('label_field', 'NAME')}.",
        )
    return found


def _field(cloud: PointCloud, name: str) -> LabelField:
    codes = frozenset(() if name.lower() == ASPRS else np.unique(cloud[name]).tolist())
    return LabelField(name, name.lower(), codes, cloud.field_name("instance") is not None)


def _field_before_confidence(cloud: PointCloud) -> str | None:
    """`run` appends its class field and then `confidence`, or their originals if they existed."""
    names = list(cloud.fields)
    places = [i for i, name in enumerate(names) if re.fullmatch(f"{_ORIGINAL}confidence", name)]
    if not places or not cloud.field_name("confidence"):
        return None
    name = cloud.field_name(re.sub(_ORIGINAL, "", names[places[-1] - 1]))
    if name is None or name.lower() in (ASPRS, LABEL):
        return name
    if cloud.fields[name].ndim != 1 or cloud[name].dtype.kind not in "iu":
        return None
    if cloud.field_name(LABEL) and _follows_label(cloud, name):
        return name
    las = cloud.details.las
    is_standard = las and name not in las.header.point_format.extra_dimension_names
    if is_standard or name.lower() in ("intensity", "instance", "ring", "r", "g", "b"):
        return None
    if stored_label_fields(cloud):
        warn(
            f"{cloud.source}: '{name}' is taken for the classes, since it comes with 'confidence'. "
            f"{option('label_field')} names another field"
        )
    return name


def _follows_label(cloud: PointCloud, name: str) -> bool:
    """Whether the field has one code for each `label`, wherever there is a confidence."""
    if cloud.field_name(name) is None or not cloud[name].any():
        return False
    answered = cloud["confidence"] > 0
    labels, codes = cloud[LABEL][answered], cloud[name][answered]
    _, first, place = np.unique(labels, return_index=True, return_inverse=True)
    return bool(np.array_equal(codes[first][place], codes))


def _kept_points(cloud: PointCloud, run: RunOutput, field: str) -> Array:
    """The points whose value in `field` `run` would not have taken from the model."""
    record, held_back = run.record, held_back_points(cloud)
    kept = np.zeros(len(cloud), bool) if held_back is None else held_back
    if record is None or not record.codes:
        for name in (run.class_field, LABEL):
            if original := cloud.field_name(f"original_{name}"):
                kept = kept | (cloud[name] == cloud[original])
    if record is None:
        return kept
    if cloud.field_name(ASPRS):
        kept = kept | np.isin(cloud[ASPRS], record.kept)
        if field.lower() == ASPRS and record.codes:
            kept |= ~np.isin(cloud[ASPRS], [*record.codes, _UNCLASSIFIED])
    return np.asarray(kept | ~_inside(cloud, record))


def _inside(cloud: PointCloud, record: Labelling) -> Array:
    if record.box is None:
        return np.ones(len(cloud), bool)
    return inside_box(cloud.fields, np.array(record.box))
