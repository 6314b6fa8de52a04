"""Points that stay out of the voxels and keep their class: noise, and those marked withheld."""

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array

NOISE_CLASSES = (7, 18)  # Low and high noise, in ASPRS's codes.


def held_back_points(cloud: PointCloud) -> Array | None:
    """A mask of them, or None if there is no such point."""
    if (further := cloud.details.kept_classes) is None:
        return None
    withheld, classes = (_column(cloud, name) for name in ("withheld", "classification"))
    # Outside LAS and what was converted from it, the codes 7 and 18 may mean anything.
    has_asprs_codes = cloud.details.las is not None or withheld is not None
    codes = {*further, *NOISE_CLASSES} if has_asprs_codes else set(further)
    masks = [] if classes is None else [classes == code for code in codes]
    if withheld is not None:
        masks.append(withheld != 0)
    held: Array = np.logical_or.reduce(masks)
    return held if held.any() else None


def _column(cloud: PointCloud, name: str) -> Array | None:
    key = cloud.field_name(name)
    return cloud.fields[key] if key is not None and cloud.fields[key].ndim == 1 else None
