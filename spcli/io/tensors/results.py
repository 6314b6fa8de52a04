"""The results file: named sparse tensors and how they were made, in one `.npz`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from spcli.data.geometry import TensorSpec
from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.errors import SpcliError, listing, located, option, require_version
from spcli.io.arrays import Archive, Streamed, write_npz
from spcli.io.files import PathLike

FORMAT_VERSION = 1
INPUT = "input"


@dataclass(frozen=True)
class Results:
    tensors: dict[str, SparseTensor]
    point_voxel: Array | None  # Each point's row in `input`, or -1.
    meta: dict[str, Any]


# A tensor's coords, its features, and what states the shape, stride and offset of its grid.
TensorArrays = tuple[Array | Streamed, Array | Streamed, SparseTensor | TensorSpec]


def write_results(path: Path, results: Results) -> None:
    tensors = {name: (t.coords, t.features, t) for name, t in results.tensors.items()}
    write_result_arrays(path, tensors, results.point_voxel, results.meta)


def write_result_arrays(
    path: Path,
    tensors: Mapping[str, TensorArrays],
    point_voxel: Array | Streamed | None,
    meta: Mapping[str, Any],
) -> None:
    arrays = {}
    for name, (coords, features, grid) in tensors.items():
        arrays[f"{name}/coords"] = coords
        arrays[f"{name}/features"] = features
        arrays[f"{name}/stride"] = np.array(grid.stride, np.float64)
        arrays[f"{name}/offset"] = np.array(grid.offset, np.float64)
        if grid.shape is not None:
            arrays[f"{name}/shape"] = np.array(grid.shape, np.int32)
    if point_voxel is not None:
        arrays["point_voxel"] = point_voxel
    arrays["meta"] = np.array(json.dumps({"format_version": FORMAT_VERSION, **meta}))
    write_npz(path, arrays)


def read_results(path: PathLike) -> Results:
    """Read a results file that `spcli run` or `spcli voxelize` wrote.

    Args:
        path: The `.npz` file.

    Returns:
        An object with `tensors` (a `SparseTensor` for each name), `point_voxel` (each point's row
        in the tensor `input`, or -1; None if the input was not a cloud) and `meta` (the config,
        weights, device and input that made the results).
    """
    with located(path), Archive(Path(path)) as archive:
        meta = read_meta(archive)
        if not (names := tensor_names(archive)):
            raise SpcliError(f"there are no tensors among its arrays: {listing(archive)}")
        tensors = {name: read_tensor(archive, f"{name}/") for name in names}
        return Results(tensors, archive.get("point_voxel"), meta)


def read_tensor_input(archive: Archive) -> tuple[SparseTensor, Array | None, dict[str, Any]]:
    """A network's input, with the point-to-voxel map and the meta that came with it."""
    meta = read_meta(archive)
    if "coords" in archive:
        return read_tensor(archive, ""), None, meta
    if INPUT not in tensor_names(archive):
        raise SpcliError(
            f"there is no tensor '{INPUT}', only {listing(tensor_names(archive))}",
            f"Write one with `spcli voxelize`, or run with {option('taps', ['input'])}.",
        )
    return read_tensor(archive, f"{INPUT}/"), archive.get("point_voxel"), meta


def tensor_names(arrays: Mapping[str, Array]) -> list[str]:
    return [name.removesuffix("/coords") for name in arrays if name.endswith("/coords")]


def read_meta(archive: Archive) -> dict[str, Any]:
    """How the results were made, or an empty dict for a file that spcli did not write."""
    try:
        meta = json.loads(archive["meta"].item()) if "meta" in archive else {}
    except SpcliError:
        raise
    except (ValueError, TypeError, RecursionError):
        raise SpcliError("'meta' is not JSON") from None
    if not isinstance(meta, dict) or "format_version" not in meta:
        return {}
    require_version(meta["format_version"], FORMAT_VERSION)
    return meta


def read_tensor(archive: Archive, prefix: str) -> SparseTensor:
    if f"{prefix}features" not in archive:
        raise SpcliError(f"there is '{prefix}coords', but no '{prefix}features'")
    coords, features = archive[f"{prefix}coords"], archive[f"{prefix}features"]
    tensor = SparseTensor(coords, features, archive.get(f"{prefix}shape"))
    stride = _read_per_axis(archive, f"{prefix}stride", tensor.axes)
    offset = _read_per_axis(archive, f"{prefix}offset", tensor.axes)
    return trusted_tensor(tensor.coords, tensor.features, tensor.shape, stride, offset)


def _read_per_axis(archive: Archive, name: str, axes: int) -> list[float] | None:
    if name not in archive:
        return None
    values = archive[name]
    are_numbers = values.dtype.kind in "iuf" and np.isfinite(values).all()
    if not are_numbers or values.shape not in ((), (axes,)):
        raise SpcliError(f"'{name}' is not one number for each of {axes} axes")
    return [float(value) for value in np.broadcast_to(values, axes)]


class TensorSizes(TypedDict):
    name: str
    sites: int
    channels: int
    stride: list[float] | None
    shape: list[int] | None


def list_tensors(archive: Archive) -> list[TensorSizes]:
    """Each tensor's sizes, without reading its rows."""
    prefixes = {name: f"{name}/" for name in tensor_names(archive)} or {INPUT: ""}
    listed: list[TensorSizes] = []
    for name, prefix in prefixes.items():
        coords = archive.shape(f"{prefix}coords")
        features = archive.shape(f"{prefix}features") if f"{prefix}features" in archive else ()
        if len(coords) != 2 or len(features) != 2:
            raise SpcliError(f"the tensor '{name}' needs coords and features with a row per site")
        shape = _read_per_axis(archive, f"{prefix}shape", coords[1] - 1)
        stride = _read_per_axis(archive, f"{prefix}stride", coords[1] - 1)
        cells = None if shape is None else [int(size) for size in shape]
        listed.append(
            TensorSizes(
                name=name, sites=coords[0], channels=features[1], stride=stride, shape=cells
            )
        )
    return listed
