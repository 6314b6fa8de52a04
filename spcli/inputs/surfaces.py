"""Normals and outliers, from Open3D, which is optional: it is large and needs system libraries."""

from typing import Any

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError, option

NEIGHBOURS = 20
OUTLIER_DEVIATIONS = 2.0


def open3d(purpose: str) -> Any:
    """Import Open3D, or refuse with a message that says what `purpose` needs."""
    try:
        import open3d
    except (ImportError, OSError) as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "open3d"
        cause = "is not installed" if absent else f"does not load: {error}"
        raise SpcliError(
            f"{purpose} needs Open3D, which {cause}",
            "Install spcli's extra 'open3d'. "
            "On Debian it needs libgl1, libegl1, libgomp1 and libusb-1.0-0.",
        ) from None
    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    return open3d


def _centred(library: Any, xyz: Array) -> Any:
    """An Open3D cloud around the origin, since covariances of survey coordinates would cancel."""
    points = np.ascontiguousarray(xyz - np.median(xyz, axis=0), np.float64)
    return library.geometry.PointCloud(library.utility.Vector3dVector(points))


def inliers(xyz: Array) -> Array:
    """A mask of the points whose mean distance to their neighbours is not unusually large."""
    library = open3d(option("remove_outliers", True))
    kept = np.full(len(xyz), len(xyz) <= NEIGHBOURS)
    if len(xyz) > NEIGHBOURS:
        _, rows = _centred(library, xyz).remove_statistical_outlier(NEIGHBOURS, OUTLIER_DEVIATIONS)
        kept[rows] = True
    return kept


def normals(xyz: Array) -> Array:
    """Unit normals, facing the origin if it is near the cloud, as a sensor is, and else up."""
    library = open3d(option("normals", True))
    if len(xyz) == 0:
        return xyz
    cloud = _centred(library, xyz)
    cloud.estimate_normals(library.geometry.KDTreeSearchParamKNN(NEIGHBOURS))
    found = np.array(cloud.normals)
    near = np.abs(np.median(xyz, axis=0)).max() <= 2 * np.ptp(xyz, axis=0).max()
    facing = (found * -xyz).sum(axis=1) if near else found[:, 2]
    return np.where(facing[:, None] < 0, -found, found)
