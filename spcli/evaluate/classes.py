"""Which classes a code stands for, in the truth and in a prediction."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from spcli.config.schema import Classes
from spcli.data.asprs import ASPRS_NAMES, GROUND, UNCLASSIFIED, VEGETATION
from spcli.errors import SpcliError, listing, option
from spcli.evaluate.labels import ASPRS, LABEL, LABEL_FIELDS, SPARE_FIELDS, LabelField

Lookup = Callable[[int], tuple[int, ...]]  # From a code to its classes: none, one or several.
_Kinds = tuple[Sequence[str], Sequence[str]]  # For a prediction and for its truth, best first.

_LABEL_FIRST = (LABEL, ASPRS, "class")
_NEVER_CLASSIFIED = 0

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
_KITTI_UNLABELLED = (0, 1)  # Unlabelled and outlier.
_KITTI_OTHER = (52, 99)  # Other structure and other object, which the benchmark does not score.
_KITTI_IDS = {*_KITTI_OTHER, *(code for codes in _SEMANTIC_KITTI.values() for code in codes)}
# For coarser classes, such as those of `street`. The class "other" takes the remaining ids.
_KITTI_GROUPS = {
    "ground": (40, 44, 48, 49, 60, 72),
    "vegetation": (70, 71),
    "vehicle": (10, 13, 16, 18, 20, 252, 256, 257, 258, 259),
}

# The 16 classes of nuScenes-lidarseg's challenge, which predictions number from 1. Each has its
# indices among the 32 classes of the data set's labels.
_NUSCENES = {
    "barrier": (9,),
    "bicycle": (14,),
    "bus": (15, 16),
    "car": (17,),
    "construction_vehicle": (18,),
    "motorcycle": (21,),
    "pedestrian": (2, 3, 4, 6),
    "traffic_cone": (12,),
    "trailer": (22,),
    "truck": (23,),
    "driveable_surface": (24,),
    "other_flat": (25,),
    "sidewalk": (26,),
    "terrain": (27,),
    "manmade": (28,),
    "vegetation": (30,),
}


class ClassMap:
    """Each code is a class. Subclasses merge, name and leave out codes."""

    known_ids: Collection[int] = ()  # All the codes of a data set, scored or not.

    def preferred(self, predicted: Mapping[str, LabelField]) -> _Kinds | None:
        """The kinds of field to look for, given the prediction's. None takes any that both have."""
        return None

    def of_truth(self, field: LabelField) -> Lookup:
        """The classes that each code of the truth allows."""
        return lambda code: (code,)

    def of_prediction(self, field: LabelField) -> Lookup:
        """The classes that each code of a prediction stands for."""
        return self.of_truth(field)

    def name(self, key: int) -> str:
        """The name of a class that a lookup gave."""
        return str(key)


class _Asprs(ClassMap):
    def preferred(self, predicted: Mapping[str, LabelField]) -> _Kinds:
        return LABEL_FIELDS, LABEL_FIELDS

    def of_truth(self, field: LabelField) -> Lookup:
        return lambda code: (VEGETATION[0] if code in VEGETATION else code,)

    def name(self, key: int) -> str:
        return "vegetation" if key in VEGETATION else ASPRS_NAMES.get(key, str(key))


class Ground(_Asprs):
    """Ground against all the rest, as ground filters are scored."""

    def of_truth(self, field: LabelField) -> Lookup:
        return lambda code: (0 if code == GROUND else 1,)

    def name(self, key: int) -> str:
        return ("ground", "other")[key]


class ConfigClasses(ClassMap):
    """The classes of a config, by their index."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._truth = [c if isinstance(c, tuple) else (c,) for c in classes.truth or ()]

    def preferred(self, predicted: Mapping[str, LabelField]) -> _Kinds:
        """`run`'s `label` is preferred where it says more than the ASPRS codes: where classes
        share a code, or where points kept a true code that the model cannot give.
        """
        classes, codes = self._classes, self._classes.asprs or ()
        run = predicted[LABEL].run if LABEL in predicted else None
        loses_classes = len(set(codes)) < len(classes.names) or classes.asprs_fallback is not None
        keeps_codes = any(code not in codes for listed in self._truth for code in listed)
        if run is not None and run.codes:
            needs_label = run.codes == codes and (loses_classes or keeps_codes)
        else:
            needs_label = run is not None and loses_classes
        return (
            _LABEL_FIRST if not codes or needs_label else LABEL_FIELDS,
            LABEL_FIELDS if codes or classes.truth else _LABEL_FIRST,
        )

    def truth_codes(self, field: LabelField) -> list[tuple[int, ...]]:
        """Each class's codes in the truth: `classes.truth`, or else those that `run` writes."""
        return self._truth or self._kitti_ids(field) or self._written_codes(field)

    def of_truth(self, field: LabelField) -> Lookup:
        classes = _by_code(self.truth_codes(field))
        return lambda code: classes.get(code, ())

    def of_prediction(self, field: LabelField) -> Lookup:
        codes = self._classes.asprs or ()
        if codes and field.kind in SPARE_FIELDS and field.first_codes <= {*codes, UNCLASSIFIED}:
            field = replace(field, kind=ASPRS)  # `run` writes them there, and its record is lost.
        classes = _by_code(self.truth_codes(field)) | _by_code(self._written_codes(field))
        return lambda code: classes.get(code, ())

    def name(self, key: int) -> str:
        return self._classes.names[key]

    def _written_codes(self, field: LabelField) -> list[tuple[int, ...]]:
        asprs = self._classes.asprs if field.kind == ASPRS else None
        return [(code,) for code in asprs or self._classes.ids or range(len(self._classes.names))]

    def _kitti_ids(self, field: LabelField) -> list[tuple[int, ...]]:
        """If the field holds SemanticKITTI's ids, those that the classes' names stand for."""
        names, known = self._classes.names, _SEMANTIC_KITTI | _KITTI_GROUPS
        if field.kind == ASPRS or self._classes.ids or not set(names) <= {*known, "other"}:
            return []
        labelled = field.first_codes - set(_KITTI_UNLABELLED)
        is_blank = field.has_instances and field.first_codes == {_NEVER_CLASSIFIED}
        if not is_blank and not (labelled <= _KITTI_IDS and max(labelled, default=0) >= len(names)):
            return []
        finer = {code for name in names for code in _SEMANTIC_KITTI.get(name, ())}
        ids = {n: {*known[n]} - finer | {*_SEMANTIC_KITTI.get(n, ())} for n in names if n in known}
        rest = _KITTI_IDS.difference(*ids.values())
        return [tuple(sorted(ids.get(name, rest))) for name in names]


class _Benchmark(ConfigClasses):
    """A data set's classes, with their codes in the truth and their `ids` in a prediction."""

    def __init__(self, truth: dict[str, tuple[int, ...]], ids: list[int], known: set[int]) -> None:
        codes = tuple(truth.values())
        super().__init__(Classes(source="", names=tuple(truth), ids=tuple(ids), truth=codes))
        self.known_ids = known

    def preferred(self, predicted: Mapping[str, LabelField]) -> _Kinds:
        return _LABEL_FIRST, _LABEL_FIRST


def _by_code(codes_of_classes: Sequence[Sequence[int]]) -> dict[int, tuple[int, ...]]:
    classes: dict[int, tuple[int, ...]] = {}
    for index, codes in enumerate(codes_of_classes):
        for code in set(codes):
            classes[code] = (*classes.get(code, ()), index)
    return classes


def class_map(name: str | None) -> ClassMap:
    """The classes that `--classes` names: asprs, ground, semantickitti, nuscenes or a config."""
    if name is None:
        return ClassMap()
    match name.lower():
        case "asprs":
            return _Asprs()
        case "ground":
            return Ground()
        case "semantickitti":
            firsts = [codes[0] for codes in _SEMANTIC_KITTI.values()]
            return _Benchmark(_SEMANTIC_KITTI, firsts, {*_KITTI_IDS, *_KITTI_UNLABELLED})
        case "nuscenes":
            return _Benchmark(_NUSCENES, list(range(1, 1 + len(_NUSCENES))), set(range(32)))
    from spcli.interop.configs import load_config

    try:
        classes = load_config(name).classes
    except SpcliError as error:
        also = f"{option('classes')} takes asprs, ground, semantickitti, nuscenes or a config."
        raise SpcliError(error.message, f"{error.hint} {also}".strip()) from None
    if classes is None:
        raise SpcliError(f"{name} has no 'classes' section")
    return ConfigClasses(classes)


def refuse_unmatched(
    what: str, unmatched: Mapping[int, int], matched: int, most: float, fix: str
) -> None:
    """Refuse labels that seem to follow another convention than the classes.

    Args:
        what: The labels, for the message.
        unmatched: The points of each code that matches no class. Code 0 is taken as unlabelled.
        matched: The points whose code does match a class.
        most: The largest share of unmatched points to accept.
        fix: What to do if the codes were meant to match.
    """
    counts = {code: n for code, n in unmatched.items() if code != _NEVER_CLASSIFIED}
    if (points := sum(counts.values())) > most * (points + matched):
        codes = sorted(counts, key=lambda code: -counts[code])
        raise SpcliError(
            f"{points / (points + matched):.1%} of the points of {what} have a code that matches "
            f"no class: {listing(codes, 8)}",
            f"{fix} If these points are meant to be left out, pass {option('ignore', codes[:8])}.",
        )
