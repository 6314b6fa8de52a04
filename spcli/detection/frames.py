"""Bringing boxes from a model's frame back to that of the input."""

import numpy as np

from spcli.data import affine
from spcli.data.boxes import Boxes
from spcli.data.cloud import Adjustments
from spcli.data.units import Units
from spcli.errors import SpcliError, option, warn

_MOST_TILT = 0.985  # The cosine of about ten degrees.


def in_input_frame(boxes: Boxes, adjustments: Adjustments, units: Units | None) -> Boxes:
    """Undo the conversion to metres, then the recentring, then the transform."""
    back = np.eye(4)
    if units is not None and units.metres is not None:
        back[:3, :3] /= units.metres
    if adjustments.recenter is not None:
        back[:3, 3] = adjustments.recenter
    if adjustments.transform is not None:
        back = affine.compose(_inverse(np.array(adjustments.transform)), back)
    return boxes.transformed(back)


def _inverse(transform: np.ndarray) -> np.ndarray:
    if affine.determinant(transform) == 0:
        raise SpcliError(
            f"{option('transform')} flattens the cloud, so boxes cannot return to its frame"
        )
    inverse = affine.invert(transform)
    up = inverse[:3, 2]
    if abs(up[2]) < _MOST_TILT * affine.lengths(up):
        warn(
            f"{option('transform')} tilts the z axis, and boxes have no roll or pitch. Their "
            "centres and sizes are exact, but each heading is only what is seen along the "
            "input's z. For whole poses, transform the cloud first and detect on the result"
        )
    return inverse
