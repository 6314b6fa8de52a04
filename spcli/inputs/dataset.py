"""A config's `dataset` section: what the loader of the training data did to each point."""

from pathlib import Path

import numpy as np

from spcli.data.cloud import PointCloud
from spcli.data.elementary import sigmoid
from spcli.data.settings import Number, Settings
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located, option
from spcli.inputs.features import as_float
from spcli.inputs.levelling import in_metres
from spcli.io.kitti import in_camera_view

_SATURATED = 3  # Beyond it, tanh is within 0.005 of 1.


class Dataset(Settings, frozen=True, kw_only=True):
    """The steps apply in this order, just before voxelizing."""

    columns: tuple[str, ...] = ()  # The names of the columns of a table that has no header.
    camera_view: bool = False  # Only the points in the image of KITTI's left camera are used.
    tanh: tuple[str, ...] = ()  # The fields that are replaced by their tanh.
    shift: tuple[Number, Number, Number] | None = None  # Added to points, and taken off boxes.


def prepared(cloud: PointCloud, dataset: Dataset | None, trusted: bool = False) -> PointCloud:
    """The cloud, or a part of one, as the training data's loader would give it to the network.

    With `trusted`, a field that saturates tanh is accepted.
    """
    if dataset is None:
        return cloud
    with located(cloud.source):
        cloud = _with_column_names(cloud, dataset.columns)
        if dataset.camera_view:
            cloud.details.selected = _in_camera_view(cloud)
        changed = {cloud.field_name(n) or n: _tanh(cloud[n], n, trusted) for n in dataset.tanh}
        if dataset.shift is not None:
            metres = (cloud.units and cloud.units.metres) or (1, 1, 1)
            for axis, shift, unit in zip(AXIS_NAMES, dataset.shift, metres, strict=True):
                values = as_float(cloud[axis])  # float32 stays float32, as in OpenPCDet.
                changed[axis] = values + values.dtype.type(shift / unit)
    return cloud.with_fields(cloud.fields | changed)


def _with_column_names(cloud: PointCloud, names: tuple[str, ...]) -> PointCloud:
    """Readers call the unnamed columns `column3`, `column4` and so on."""
    named = {
        name: cloud[f"column{index}"]
        for index, name in enumerate(names)
        if f"column{index}" in cloud.fields and cloud.field_name(name) is None
    }
    return cloud.with_fields(cloud.fields | named)


def _in_camera_view(cloud: PointCloud) -> Array:
    visible = in_camera_view(Path(cloud.source), in_metres(cloud).xyz)
    if visible is None or cloud.details.adjustments.moves_points:
        raise SpcliError(
            "the model takes only the points in the camera's view (FOV_POINTS_ONLY), and that "
            "needs an unmoved scan with KITTI's ../calib/NAME.txt or ../calib.txt",
            f"To use all points, pass {option('overrides', ['dataset.camera_view=false'])}.",
        )
    return visible if cloud.details.selected is None else visible & cloud.details.selected


def _tanh(values: Array, name: str, trusted: bool) -> Array:
    if not trusted and 2 * np.count_nonzero(values > _SATURATED) > len(values):
        raise SpcliError(
            f"most values of '{name}' are over {_SATURATED}, and the model takes their tanh, "
            "which makes them all 1",
            f"Scale them, for example with {option('fields', {name: f'{name}/255'})}, "
            f"or insist with {option('trust_input', True)}.",
        )
    return np.asarray(2 * sigmoid(2 * values.astype(np.float64)) - 1)
