"""Which class a code stands for: in the truth, and in a prediction."""

from collections.abc import Sequence

from spcli.config.schema import Classes
from spcli.config.truth import LABEL_FIELDS, truth_codes, written_codes
from spcli.data.asprs import ASPRS_NAMES, VEGETATION
from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, option

NO_CLASS = -(2**63)
_LABEL_FIRST = ("label", "classification", "class")

_Preferred = tuple[Sequence[str], Sequence[str]]

# The benchmark's 19 classes. Ids from 252 on are moving objects.
_SEMANTIC_KITTI = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (20, 13, 16, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
}
_KITTI_UNLABELLED = (0, 1, 52, 99)  # Unlabelled, outlier, other structure and other object.


class ClassMap:
    """Each code is a class of its own. Subclasses merge, name and leave out codes."""

    def fields(self, predicted: PointCloud) -> _Preferred | None:
        """Those to look for in a prediction and in its truth. None prefers one that both have."""
        return None

    def classes_of(self, true: int, predicted: int, fields: Sequence[str]) -> tuple[int, int]:
        """`fields` are the prediction's and the truth's. A true NO_CLASS does not count."""
        return true, predicted

    def name(self, key: int) -> str:
        return str(key)

    def is_foreign(self, code: int) -> bool:
        """Whether the code suggests that a file follows another convention."""
        return False


class _Asprs(ClassMap):
    def fields(self, predicted: PointCloud) -> _Preferred:
        return LABEL_FIELDS, LABEL_FIELDS

    def classes_of(self, true: int, predicted: int, fields: Sequence[str]) -> tuple[int, int]:
        merged = dict.fromkeys(VEGETATION, VEGETATION[0])
        return merged.get(true, true), merged.get(predicted, predicted)

    def name(self, key: int) -> str:
        return "vegetation" if key in VEGETATION else ASPRS_NAMES.get(key, str(key))


class _SemanticKitti(ClassMap):
    def __init__(self) -> None:
        lists = _SEMANTIC_KITTI.values()
        self._index = {code: index for index, codes in enumerate(lists) for code in codes}

    def fields(self, predicted: PointCloud) -> _Preferred:
        return _LABEL_FIRST, _LABEL_FIRST

    def classes_of(self, true: int, predicted: int, fields: Sequence[str]) -> tuple[int, int]:
        return self._index.get(true, NO_CLASS), self._index.get(predicted, NO_CLASS)

    def name(self, key: int) -> str:
        return list(_SEMANTIC_KITTI)[key]

    def is_foreign(self, code: int) -> bool:
        return code not in self._index and code not in _KITTI_UNLABELLED


class _OfConfig(ClassMap):
    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def fields(self, predicted: PointCloud) -> _Preferred:
        """Where classes share an ASPRS code or fall back to one, `run`'s `label` is exact."""
        classes, codes = self._classes, self._classes.asprs or ()
        is_exact = len(set(codes)) == len(classes.names) and classes.asprs_fallback is None
        has_own_label = predicted.field_name("confidence") is not None  # Else it is the input's.
        return (
            _LABEL_FIRST if not codes or (has_own_label and not is_exact) else LABEL_FIELDS,
            LABEL_FIELDS if codes or classes.truth else _LABEL_FIRST,
        )

    def classes_of(self, true: int, predicted: int, fields: Sequence[str]) -> tuple[int, int]:
        """A true code that several classes list stands for any of them."""
        written = written_codes(self._classes, fields[0])
        given = [index for index, code in enumerate(written) if code == predicted]
        given = given or self._listing(predicted, fields[0])
        allowed = self._listing(true, fields[1])
        if right := [index for index in given if index in allowed]:
            return right[0], right[0]
        return next(iter(allowed), NO_CLASS), next(iter(given), NO_CLASS)

    def _listing(self, code: int, field: str) -> list[int]:
        return [i for i, codes in enumerate(truth_codes(self._classes, field)) if code in codes]

    def name(self, key: int) -> str:
        return self._classes.names[key]


def class_map(name: str | None) -> ClassMap:
    """`name` is semantickitti, asprs, or a config with classes."""
    if name is None:
        return ClassMap()
    if known := {"asprs": _Asprs, "semantickitti": _SemanticKitti}.get(name.lower()):
        return known()
    from spcli.interop.configs import load_config

    try:
        classes = load_config(name).classes
    except SpcliError as error:
        also = f"{option('classes')} takes semantickitti, asprs or a config."
        raise SpcliError(error.message, f"{error.hint} {also}".strip()) from None
    if classes is None:
        raise SpcliError(f"{name} has no 'classes' section")
    return _OfConfig(classes)
