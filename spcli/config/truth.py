"""Which codes of a labelled file stand for which of a config's classes."""

from spcli.config.schema import Classes
from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, listing, option

LABEL_FIELDS = ("classification", "label", "class")


def label_field_of(cloud: PointCloud, stated: str | None = None) -> str:
    """A LAS file always has a classification, so one of only zeros gives way to another field."""
    present = [
        key for name in ([stated] if stated else LABEL_FIELDS) if (key := cloud.field_name(name))
    ]
    if not present:
        raise SpcliError(
            f"there is no field '{stated or LABEL_FIELDS[0]}'. "
            f"The fields are: {listing(cloud.fields, 60)}",
            f"Name the one with classes: {option('label_field', 'NAME')}.",
        )
    return next((key for key in present if cloud[key].any()), present[0])


def truth_codes(classes: Classes, field: str) -> list[tuple[int, ...]]:
    """For each class, its codes. Unless the config lists them, they are those that `run` writes."""
    if classes.truth:
        return [codes if isinstance(codes, tuple) else (codes,) for codes in classes.truth]
    return [(code,) for code in written_codes(classes, field)]


def written_codes(classes: Classes, field: str) -> tuple[int, ...]:
    """The code that `run` writes to this field for each class."""
    asprs = classes.asprs if field.lower() == "classification" else None
    return asprs or classes.ids or tuple(range(len(classes.names)))
