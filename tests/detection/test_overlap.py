import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from support.detectors import box, random_boxes

from spcli.data.boxes import Boxes
from spcli.detection.overlap import Footprints, suppress


def rectangle(record):
    (x, y, _), (length, width, _), turn = record["center"], record["size"], record["heading"]
    corners = [(a * length / 2, b * width / 2) for a, b in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
    sin, cos = math.sin(turn), math.cos(turn)
    return [(Fraction(x + a * cos - b * sin), Fraction(y + a * sin + b * cos)) for a, b in corners]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def area(polygon):
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in edges(polygon)) / 2


def exact_iou(first, second):
    """Sutherland and Hodgman's clipping, in rational numbers."""
    shared = a = rectangle(first)
    for start, end in edges(b := rectangle(second)):
        clipped = []
        for p, q in edges(shared):
            left_p, left_q = (area([start, end, point]) for point in (p, q))
            clipped += [p] if left_p >= 0 else []
            if left_p * left_q < 0:
                share = left_p / (left_p - left_q)
                clipped.append(tuple(u + share * (v - u) for u, v in zip(p, q, strict=True)))
        shared = clipped
    return float(area(shared) / (area(a) + area(b) - area(shared)))


def iou_table(boxes):
    rows = np.arange(len(boxes))
    return Footprints(boxes).iou_table(rows, rows)


def on_a_lattice():
    """They share edges and corners, contain each other, and are turned by right angles."""
    places, sizes = [(0, 0, 0), (1, 0, 9), (2, 1, 0)], [(2, 2, 1), (4, 2, 1)]
    options = itertools.product(places, sizes, [0, math.pi / 2, 1e-9])
    return Boxes.from_records([box(center=c, size=s, heading=h) for c, s, h in options])


@pytest.mark.parametrize("boxes", [random_boxes(0, 18, spread=2), on_a_lattice()])
def test_overlaps_are_those_of_exact_clipping(boxes):
    table, records = iou_table(boxes), boxes.records()
    for i, j in itertools.combinations_with_replacement(range(len(boxes)), 2):
        assert [table[i, j], table[j, i]] == pytest.approx(
            [exact_iou(records[i], records[j])] * 2, abs=1e-12
        )


def test_hand_computed_overlaps():
    square = box(size=(2, 2, 1))
    others = [
        square | {"heading": math.pi / 4},
        square | {"center": [2, 0, 0]},
        box(size=(0, 0, 0)),
    ]
    assert iou_table(Boxes.from_records([square, *others]))[0].tolist() == [
        1,
        pytest.approx(math.sqrt(0.5)),  # An octagon.
        0,
        0,
    ]


@pytest.mark.parametrize(("max_iou", "max_boxes"), [(0, 500), (0.2, 500), (0.5, 110), (0.01, 3)])
def test_only_a_kept_box_drops_others(max_iou, max_boxes):
    boxes, kept = random_boxes(1, 300, spread=12), []
    for row, overlaps in enumerate(iou_table(boxes)):
        if not (overlaps[kept] > max_iou).any():
            kept.append(row)
    assert suppress(boxes, max_iou, max_boxes).tolist() == kept[:max_boxes]


def test_an_overlap_of_exactly_the_threshold_is_kept():
    boxes = Boxes.from_records([box(size=(4, 2, 1)), box(size=(2, 2, 1))])
    assert [suppress(boxes, limit, 9).tolist() for limit in (0.5, 0.4999)] == [[0, 1], [0]]
