import json
import math
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.detectors import box, small_detector
from support.jobs import terrain

import spcli

CUTOFFS = [
    {"classes": ["car", "bus"], "min_score": 0.3, "nms_iou": 0.2, "max_boxes": 9},
    {"classes": ["cone"], "min_score": 0.3, "nms_iou": 0.2, "max_boxes": 2},
]
CAR, FAR = box(score=0.8), box("bus", 0.5, (20, 5, 0), heading=1)


def stored(boxes, runners_up=()):
    return {"boxes": boxes, "cutoffs": CUTOFFS, "runners_up": list(runners_up)}


def counts(a, b, **options):
    """The verdict, and the counts that are not zero. Swapping the sides changes no verdict."""
    report = spcli.compare(a, b, **options)
    assert spcli.compare(b, a, **options).verdict == report.verdict
    (frame,) = report.details["boxes"]
    return report.verdict, {key: count for key, count in frame.items() if key != "name" and count}


def test_rows_and_whole_turns_do_not_matter():
    assert counts([CAR, FAR], [FAR, CAR]) == ("identical", {"agreeing": 2})
    moved = CAR | {"score": 0.80002, "center": [1e-4, 0, 0], "heading": math.tau + 1e-5}
    assert counts([CAR, FAR], [FAR, moved]) == ("rounding", {"agreeing": 2})


@pytest.mark.parametrize(
    "change",
    [
        {"class": "bus"},
        {"score": 0.801},
        {"center": [0.01, 0, 0]},
        {"center": [0, 0, 0.01]},
        {"size": [4, 2, 1.51]},
        {"heading": math.pi},
        {"center": [0.3, 0, 0], "score": 0.800001},
    ],
)
@pytest.mark.parametrize("wrap", [list, stored])
def test_a_changed_value_is_a_real_difference(change, wrap):
    a, b = wrap([CAR, FAR]), wrap([FAR, CAR | change])
    assert counts(a, b) == ("mismatch", {"agreeing": 1, "changed": 1})
    assert next(iter(change)) in spcli.compare(a, b)["boxes"].remarks[0]


def test_a_missing_box_or_velocity_is_a_real_difference():
    assert counts(stored([CAR, FAR]), stored([CAR])) == ("mismatch", {"agreeing": 1, "only_a": 1})
    assert counts([CAR], [CAR | {"velocity": [0, 0]}]) == ("mismatch", {"changed": 1})
    assert counts([CAR], []) == ("mismatch", {"only_a": 1})


def shifted_for(iou):
    return box(score=0.6, center=(4 * (1 - iou) / (1 + iou), 0, 0))


def cones(*scores):
    return [box("cone", score, (1000 * score % 1 * 1e3, 30, 0), (0.3, 0.3, 1)) for score in scores]


@pytest.mark.parametrize(
    ("tied", "not_tied", "other"),
    [
        ([CAR, FAR | {"score": 0.30003}], [CAR, FAR | {"score": 0.302}], [CAR]),
        ([CAR, shifted_for(0.1999)], [CAR, shifted_for(0.19)], [CAR]),
        (cones(0.9, 0.50002), cones(0.9, 0.5102), cones(0.9, 0.50001)),
    ],
)
def test_a_box_at_a_cutoff_is_a_near_tie(tied, not_tied, other):
    verdict, found = counts(stored(tied), stored(other))
    assert verdict == "rounding" and found["near_ties"]
    assert counts(stored(not_tied), stored(other))[0] == "mismatch"


def test_a_runner_up_explains_a_swap_and_what_follows_from_it():
    rival, behind = box("bus", 0.79999, (1, 0, 0)), box(score=0.4, center=(3.2, 0, 0))
    a, b = stored([CAR, behind], runners_up=[rival]), [rival]
    assert counts(a, b) == ("rounding", {"near_ties": 3})
    assert counts(stored([CAR, behind]), b)[0] == "mismatch"


def test_without_records_a_rare_swap_of_unlike_boxes_is_a_tie_and_a_common_one_is_not():
    def row(count, **change):
        first = [box(score=0.5 + n / 100, center=(9 * n, 0, 0)) for n in range(count)]
        shift = {"size": [4.3, 2, 1.5]}
        return first, [
            b | shift | {"score": b["score"] + 1e-5, "center": [b["center"][0], 0.3, 0]}
            for b in first
        ]

    assert counts(*row(1))[0] == "rounding"
    assert counts(*row(3))[0] == "mismatch"


def test_a_declared_precision_widens_the_tolerance():
    coarse = [CAR | {"score": 0.802}]
    assert counts([CAR], coarse, their_precision="fp16")[0] == "rounding"
    assert counts([CAR], {"boxes": coarse, "precision": "bf16"})[0] == "rounding"


@pytest.mark.parametrize(
    ("head", "layer", "channels"),
    [("centers", "b.hm.2", (0, 1)), ("anchors", "cls.2", (4, 5)), ("anchors", "dir.2", (4, 5))],
)
def test_real_runs_that_break_a_tie_differently_agree(cli, head, layer, channels):
    """Two channels are made equal, and then each run favours one by a rounding's worth."""
    config, _ = small_detector(head, max_candidates=2000), terrain(0, 600).tofile("scan.bin")
    spcli.Model.load(config).save_weights("seeded.npz")
    for name, nudge in (("a", 1e-5), ("b", -1e-5), ("c", -0.01), ("d", 0.01)):
        weights = dict(np.load("seeded.npz"))
        for key in ("weight", "bias"):
            weights[f"{layer}.{key}"][channels[1]] = weights[f"{layer}.{key}"][channels[0]]
        weights[f"{layer}.bias"][channels[1]] += nudge
        np.savez("nudged.npz", **weights)
        cli("run", config, "scan.bin", "-w", "nudged.npz", "-o", f"{name}.json")
    assert "Near tie" in cli("compare", "a.json", "b.json").out
    assert "real difference" in cli("compare", "c.json", "d.json", code=1).out


def test_folders_are_compared_frame_by_frame(cli):
    Path("a").mkdir()
    for name in ("0", "1"):
        Path(f"a/{name}.json").write_text(json.dumps(stored([CAR])))
    shutil.copytree("a", "b")
    assert cli("compare", "a", "b", "--json").json["verdict"] == "identical"
    Path("b/1.json").unlink()
    assert "B lacks this frame" in cli("compare", "a", "b", code=1).out
    np.savez("other.npz", coords=[[0, 1, 1]], features=[[1.0]])
    cli.refuses("compare", "a/0.json", "other.npz", says=["other.npz", "holds no boxes"])
    cli.refuses("compare", "a", "b", "--their-axes", "zyx", says=["only --their-precision"])


PRECISIONS = ["fp32", "tf32", "fp16", "bf16", "int8"]


def street(count, lowest=0.3, highest=0.9):
    """Cars and cones that do not overlap."""
    rng = np.random.default_rng(count)
    return [
        box("cone", score, (9 * n, 30, 0), (0.5, 0.5, 1))
        if n % 3 == 2
        else box("car", score, (9 * n, 0, 0), heading=rng.uniform(-3, 3))
        for n, score in enumerate(rng.uniform(lowest, highest, count).tolist())
    ]


def cars(boxes, change):
    return [b | change(b) if b["class"] == "car" else b for b in boxes]


def turned(angle):
    return lambda boxes: cars(boxes, lambda b: {"heading": b["heading"] + angle})


FAULTS = {
    "none": lambda boxes: [],
    "half": lambda boxes: sorted(boxes, key=lambda b: b["score"])[len(boxes) // 2 :],
    "no cars": lambda boxes: [b for b in boxes if b["class"] != "car"],
    "turned by 20": turned(math.radians(20)),
    "turned by 90": turned(math.pi / 2),
    "reversed": turned(math.pi),
    "one turned": lambda boxes: turned(math.pi / 2)(boxes[:1]) + boxes[1:],
    "wrong sign": lambda boxes: cars(boxes, lambda b: {"heading": -b["heading"]}),
    "moved": lambda boxes: cars(boxes, lambda b: {"center": [b["center"][0], 0.3, 0]}),
    "moved away": lambda boxes: cars(boxes, lambda b: {"center": [b["center"][0], 9, 0]}),
    "no size": lambda boxes: cars(boxes, lambda b: {"size": [0, 0, 0]}),
    "other class": lambda boxes: cars(boxes, lambda b: {"class": "bus"}),
    "twice": lambda boxes: boxes + boxes,
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("highest", [0.9, 0.3001])  # At 0.3001, every box is at the cutoff.
def test_broken_boxes_are_a_mismatch_in_every_precision(precision, highest):
    right = street(134, highest=highest)
    cutoffs = [{**group, "max_boxes": 500} for group in CUTOFFS]
    # A neighbouring cell has nearly the same box, as in a trained detector.
    neighbours = [b | {"center": [b["center"][0] + 1e-5, *b["center"][1:]]} for b in right]
    for name, fault in FAULTS.items():
        a, b = (
            {"boxes": boxes, "cutoffs": cutoffs, "runners_up": neighbours, "precision": precision}
            for boxes in (right, fault(right))
        )
        assert counts(a, b)[0] == "mismatch", name


@pytest.mark.parametrize(
    ("scores", "others", "precision", "verdict"),
    [
        ([0.2], 9, "int8", "rounding"),
        ([0.4], 9, "int8", "mismatch"),
        ([0.2, 0.2], 9, "int8", "mismatch"),
        ([0.2], 3, "int8", "mismatch"),
        ([0.2], 9, "bf16", "mismatch"),
    ],
)
def test_only_one_weak_box_among_many_may_turn_in_int8(scores, others, precision, verdict):
    weak = [box(score=score, center=(9 * n, -9, 0)) for n, score in enumerate(scores)]
    a, b = (street(others) + boxes for boxes in (weak, turned(math.pi / 2)(weak)))
    assert counts(a, b, their_precision=precision)[0] == verdict


@pytest.mark.parametrize(("larger", "verdict"), [(5, "rounding"), (6, "mismatch")])
def test_a_class_is_shifted_if_clearly_more_than_half_of_it_is(larger, verdict):
    a = [box(center=(9 * n, 0, 0)) for n in range(8)]
    b = [each | {"size": [4.1, 2, 1.5]} for each in a[:larger]] + a[larger:]
    assert counts(a, b, their_precision="int8")[0] == verdict


def test_ties_in_each_frame_do_not_add_up_to_a_whole_sequence(cli):
    for side, boxes in (("a", [CAR | {"score": 0.301}]), ("b", [])):
        Path(side).mkdir()
        for frame in range(6):
            Path(f"{side}/{frame}.json").write_text(json.dumps(stored(boxes)))
    cli("compare", "a/0.json", "b/0.json", "--their-precision", "int8")
    assert "6 boxes" in cli("compare", "a", "b", "--their-precision", "int8", code=1).out


@pytest.mark.parametrize("head", ["centers", "anchors"])
def test_real_runs_in_low_precisions_agree(cli, head):
    terrain(0, 600).tofile("scan.bin")
    given = small_detector(head), "scan.bin"
    cli("quantize", *given, "--seed", 0, "-o", "q.npz")
    for precision in ("fp32", "fp16", "bf16", "int8"):
        cli("run", *given, "-w", "q.npz", "--precision", precision, "-o", f"{precision}.json")
        verdict = cli("compare", "fp32.json", f"{precision}.json", "--json").json["verdict"]
        assert verdict == ("identical" if precision == "fp32" else "rounding")


@pytest.mark.slow
@pytest.mark.parametrize(("angle", "verdict"), [(0, "identical"), (1, "mismatch")])
def test_a_pile_of_boxes_takes_linear_memory(angle, verdict):
    scores = np.random.default_rng(0).uniform(0.5, 0.5001, 2500).tolist()
    pile = [box(score=score, center=(score, 0, 0)) for score in scores]
    tracemalloc.start()
    found = spcli.compare(pile, turned(angle)(pile[::-1])).verdict
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == verdict
    assert peak < 8 * len(pile) ** 2  # One table of float64.
