"""Voxelize point clouds and run sparse convolution networks, with the same bits on every CPU.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spcli.api import Model
    from spcli.compat.capture.hooks import capture
    from spcli.data.cloud import PointCloud
    from spcli.data.tensor import SparseTensor
    from spcli.diff.compare import compare
    from spcli.diff.report import DiffReport
    from spcli.errors import SpcliError, SpcliWarning
    from spcli.inputs.adjust import adjust_cloud
    from spcli.inputs.voxelize import Voxels
    from spcli.io.clouds.readers import read_cloud
    from spcli.io.tensors.results import read_results

__version__ = "0.3.0"
__all__ = [
    "DiffReport",
    "Model",
    "PointCloud",
    "SparseTensor",
    "SpcliError",
    "SpcliWarning",
    "Voxels",
    "adjust_cloud",
    "capture",
    "compare",
    "read_cloud",
    "read_results",
]

# Started in a checkout, Python finds these sources first, and the compiled core is installed apart.
__path__ = pkgutil.extend_path(__path__, __name__)

# Imported on first use, so that `spcli --help` does not wait for NumPy.
_HOMES = {
    "DiffReport": "diff.report",
    "Model": "api",
    "PointCloud": "data.cloud",
    "SparseTensor": "data.tensor",
    "SpcliError": "errors",
    "SpcliWarning": "errors",
    "Voxels": "inputs.voxelize",
    "adjust_cloud": "inputs.adjust",
    "capture": "compat.capture.hooks",
    "compare": "diff.compare",
    "read_cloud": "io.clouds.readers",
    "read_results": "io.tensors.results",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'spcli' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"spcli.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
