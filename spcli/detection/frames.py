"""Bringing boxes from a model's frame back to that of the input."""

from dataclasses import replace

import numpy as np

from spcli.data import affine
from spcli.data.boxes import Detections
from spcli.data.cloud import Adjustments, PointCloud
from spcli.data.tensor import Array
from spcli.data.units import Units
from spcli.errors import SpcliError, option, warn

_MOST_TILT = 0.985  # The cosine of about ten degrees.


def in_cloud_frame(found: Detections, cloud: PointCloud) -> Detections:
    """In the frame that the cloud had before it was adjusted, and with its stamp."""
    stamped = replace(found, stamp=cloud.details.stamp, frame_id=cloud.details.frame_id)
    return in_input_frame(stamped, cloud.details.adjustments, cloud.units)


def in_input_frame(found: Detections, adjustments: Adjustments, units: Units | None) -> Detections:
    """Undo the conversion to metres, then the recentring, then the transform."""
    back = np.eye(4)
    if units is not None and units.metres is not None:
        back[:3, :3] /= units.metres
    if adjustments.recenter is not None:
        back[:3, 3] = adjustments.recenter
    if adjustments.transform is not None:
        back = affine.compose(_inverse(np.array(adjustments.transform)), back)
    runners_up = found.runners_up and found.runners_up.transformed(back)
    return replace(found, boxes=found.boxes.transformed(back), runners_up=runners_up)


def _inverse(transform: Array) -> Array:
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
