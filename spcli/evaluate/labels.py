"""Finding the classes in a cloud: which field holds them, and which points a model classified."""

import re
from dataclasses import dataclass, replace

import numpy as np

from spcli.data.asprs import UNCLASSIFIED
from spcli.data.cloud import Labelling, PointCloud, plain_name
from spcli.data.tensor import Array, whole_numbers
from spcli.errors import SpcliError, listing, option, warn
from spcli.inputs.adjust import inside_box
from spcli.inputs.features import held_back_points

ASPRS, LABEL = "classification", "label"
LABEL_FIELDS = (ASPRS, LABEL, "class")
SPARE_FIELDS = ("user_data", "point_source_id")  # LAS's other fields that `run` can write to.
NO_CLASS = -(2**31)

# The origin of a point's code.
CLASSIFIED = 0
DROPPED = 1  # The model gave no answer, as outside its range.
KEPT = 2  # The model was not asked, and the code is the input's.
KEPT_OR_CLASSIFIED = 3  # The file does not say which.


@dataclass(frozen=True)
class LabelField:
    """A field with a class code for each point."""

    name: str
    kind: str  # ASPRS or LABEL for a field that `run` wrote, and else the name in lower case.
    first_codes: frozenset[int]  # Those in the cloud's first part, unless the field is ASPRS.
    has_instances: bool  # As the labels of a `.label` file do.
    run: Labelling | None = None  # If `run` wrote the field. Where it is inferred, it has no codes.
    has_confidence: bool = False  # Whether `confidence` is from the same run.

    def codes(self, part: PointCloud) -> Array:
        """The field's values in a part of its cloud."""
        return whole_numbers(part[self.name], f"'{self.name}'")

    def origins(self, part: PointCloud) -> Array:
        """For each point of a part: CLASSIFIED, DROPPED, KEPT or KEPT_OR_CLASSIFIED."""
        if (run := self.run) is None:
            return np.full(len(part), CLASSIFIED, np.uint8)
        codes, kept = part[self.name], _kept_points(part, run)
        outside = np.False_ if run.box is None else ~inside_box(part.fields, np.array(run.box))
        model_codes = run.codes if self.name.lower() == ASPRS else ()
        if model_codes:
            kept |= ~np.isin(codes, [*model_codes, UNCLASSIFIED])
        if not self.has_confidence:
            either = kept & np.isin(codes, model_codes)
            return np.select([outside, either, kept], [KEPT, KEPT_OR_CLASSIFIED, KEPT], CLASSIFIED)
        answered = part["confidence"] != 0
        if run.codes and self.name != run.field:
            # A point that keeps its ASPRS code, such as water, still has the model's `label`.
            answered |= ~outside & (codes > (0 if codes.dtype.kind == "u" else -1))
        return np.select([answered, kept | outside], [CLASSIFIED, KEPT], DROPPED)


def _kept_points(part: PointCloud, run: Labelling) -> Array:
    """The points that `run` held back from the model, or that still have their original code."""
    held_back = held_back_points(part)
    kept = np.zeros(len(part), bool) if held_back is None else held_back
    for name in () if run.codes else (run.field, LABEL):
        if original := part.field_name(f"original_{name}"):
            kept |= part[name] == part[original]
    if run.field == ASPRS and not run.codes and part.field_name("confidence"):
        # The input's classes in another spelling were not replaced, so they have no `original_`.
        for name in part.fields:
            if name != ASPRS and plain_name(name) == ASPRS:
                kept |= part[ASPRS] == part[name]
    if run.kept and part.field_name(ASPRS):
        kept |= np.isin(part[ASPRS], run.kept)
    return kept


def label_fields(cloud: PointCloud) -> dict[str, LabelField]:
    """The fields that may hold a cloud's classes, by kind, from its first part.

    For an output of `run` they are only those that it wrote, since it copies all the others.
    """
    record = cloud.details.labelling
    name = record.field if record else _field_before_confidence(cloud)
    if not name:
        return usual_fields(cloud)
    name, has_confidence = named_field(cloud, name).name, bool(cloud.field_name("confidence"))
    label = cloud.field_name(LABEL) if has_confidence else None
    if record is None and name == label and _follows_label(cloud, ASPRS):
        name = named_field(cloud, ASPRS).name  # LAS has this field first, whenever it was added.
    if label and label != name and not _follows_label(cloud, name):
        label = None
    if record.codes if record else name.lower() == ASPRS or label not in (None, name):
        names, has_confidence = {ASPRS: name, LABEL: label}, label is not None
    else:
        names = {LABEL: name}
    run = replace(record, field=name) if record else Labelling(name)
    return {
        kind: replace(named_field(cloud, each), kind=kind, run=run, has_confidence=has_confidence)
        for kind, each in names.items()
        if each
    }


def usual_fields(cloud: PointCloud) -> dict[str, LabelField]:
    """The fields with a usual name, by kind. LAS always has a classification, so one that is all
    zeros gives way to the others.
    """
    kinds = [kind for kind in LABEL_FIELDS if cloud.field_like(kind)]
    if len(kinds) > 1 and ASPRS in kinds and not cloud[ASPRS].any():
        kinds.remove(ASPRS)
    return {kind: named_field(cloud, kind) for kind in kinds}


def named_field(cloud: PointCloud, name: str) -> LabelField:
    """The field of this name, in any program's spelling."""
    if (found := cloud.field_like(name)) is None:
        raise SpcliError(
            f"there is no field '{name}'. The fields are: {listing(cloud.fields, 60)}",
            f"Name the one with classes: {option('label_field', 'NAME')}.",
        )
    kind = next((k for k in LABEL_FIELDS if k == plain_name(found)), found.lower())
    codes = frozenset(() if kind == ASPRS else np.unique(cloud[found]).tolist())
    return LabelField(found, kind, codes, cloud.field_name("instance") is not None)


def may_be_classes(cloud: PointCloud, name: str) -> bool:
    """Whether a field holds integers, and has no other standard meaning."""
    las = cloud.details.las
    is_standard = las and name in las.header.point_format.standard_dimension_names
    if is_standard or name.lower() in ("intensity", "instance", "ring", "r", "g", "b"):
        return False
    return cloud.fields[name].ndim == 1 and cloud[name].dtype.kind in "iu"


def _field_before_confidence(cloud: PointCloud) -> str | None:
    """Infer the field that `run` wrote, for older files and for formats without its record.

    `run` appends its class field and then `confidence`, or their originals if they existed.
    """
    if not cloud.field_name("confidence"):
        return None
    names = [re.sub("^(original_)*", "", name) for name in cloud.fields]
    before = [names[index - 1] for index, name in enumerate(names) if name == "confidence"]
    name = cloud.field_name(before[-1]) if before else None
    if name is None or name.lower() in (ASPRS, LABEL):
        return name
    is_integer = cloud.fields[name].ndim == 1 and cloud[name].dtype.kind in "iu"
    if is_integer and cloud.field_name(LABEL) and _follows_label(cloud, name):
        return name
    if not may_be_classes(cloud, name):
        return None
    if usual_fields(cloud):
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
