"""Two labellings of the same points, class by class."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array, whole_numbers
from spcli.errors import SpcliError, listing, located, option
from spcli.io.clouds.labels import read_labels
from spcli.io.clouds.readers import read_cloud

MAX_CLASSES = 1000
_FIELDS = ("classification", "label", "class")
_SAME_PLACE = 0.011  # A LAS file may have rounded coordinates to the centimetre.


def compare_labels(paths: list[str], fields: list[str], ignored: Collection[int]) -> dict[str, Any]:
    """Points whose class in B is ignored do not count."""
    clouds = [None if path.lower().endswith(".label") else read_cloud(path) for path in paths]
    have = [
        [name for name in _FIELDS if cloud.field_name(name)] if cloud is not None else ["label"]
        for cloud in clouds
    ]
    shared = [name for name in have[0] if name in have[1]]
    names = fields or [next(iter(shared or own), "label") for own in have]
    a, b = (_labels(*side) for side in zip(paths, clouds, (names[0], names[-1]), strict=True))
    if len(a) != len(b):
        raise SpcliError(f"{paths[0]} has {len(a):,} points, but {paths[1]} has {len(b):,}")
    if clouds[0] is not None and clouds[1] is not None:
        apart = np.abs(clouds[0].xyz.astype(np.float64) - clouds[1].xyz).max(axis=1) > _SAME_PLACE
        if apart.any():
            raise SpcliError(
                f"{apart.sum():,} points of {paths[0]} lie elsewhere in {paths[1]}",
                "Both need the same points in the same order.",
            )
    counted = ~np.isin(b, list(ignored))
    codes, index = np.unique(np.concatenate([a[counted], b[counted]]), return_inverse=True)
    if not 0 < len(codes) <= MAX_CLASSES:
        raise SpcliError(
            f"there are {len(codes):,} classes to compare, and the limit is 1 to {MAX_CLASSES:,}"
        )
    pairs = index[: len(index) // 2] * len(codes) + index[len(index) // 2 :]
    confusion = np.bincount(pairs, minlength=len(codes) ** 2).reshape(len(codes), -1)
    both, in_a, in_b = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    iou = both / (in_a + in_b - both)
    columns = {"class": codes, "in_a": in_a, "in_b": in_b, "in_both": both, "iou": iou}
    agrees = both.sum() == len(pairs)
    return {
        "verdict": "identical" if agrees else "mismatch",
        "first_difference": None if agrees else names[0],
        "tensors": [],
        "fields": [names[0], names[-1]],
        "points": len(pairs),
        "accuracy": float(both.sum() / len(pairs)),
        "mean_iou": float(iou.mean()),
        "classes": [{key: v[i].item() for key, v in columns.items()} for i in range(len(codes))],
        "confusion": confusion.tolist(),
    }


def _labels(path: str, cloud: PointCloud | None, name: str) -> Array:
    with located(path):
        if cloud is None:
            return read_labels(Path(path))["instance" if name == "instance" else "label"]
        if cloud.field_name(name) is None:
            raise SpcliError(
                f"there is no field '{name}'. The fields are: {listing(cloud.fields, 60)}",
                f"Name the one with classes: {option('label_field', 'NAME')}.",
            )
        return whole_numbers(cloud[name], f"'{name}'")
