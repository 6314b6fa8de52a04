"""`MinkowskiEngine.utils`: quantizing points, batching samples, and tools for models."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from spcli.compat.minkowski.maps import first_seen, floor_to_int
from spcli.data.tensor import Array
from spcli.errors import SpcliError, warn

_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3


def _as_tensor(values: Any) -> Tensor:
    """Torch cannot view every array: some are read-only, or have negative strides."""
    return (
        values
        if isinstance(values, Tensor)
        else torch.from_numpy(np.require(values, None, ["C", "W"]))
    )


def fnv_hash_vec(arr: Array) -> Array:
    keys = np.full(len(arr), _FNV_OFFSET, np.uint64)
    for column in arr.astype(np.uint64).T:
        keys = keys * np.uint64(_FNV_PRIME) ^ column
    return keys


def ravel_hash_vec(arr: Array) -> Array:
    keys = np.zeros(len(arr), np.uint64)
    for column in (arr - arr.min(axis=0)).astype(np.uint64).T:
        keys = keys * (column.max() + np.uint64(1)) + column
    return keys


def unique_coordinate_map(coordinates: Tensor, tensor_stride: object = 1) -> tuple[Tensor, Tensor]:
    """The first row at each site, and the site of each row. No column need be a batch index."""
    return first_seen(torch.nn.functional.pad(floor_to_int(coordinates), (1, 0)))


def quantize(coords: Any) -> tuple[Any, ...]:
    """As `unique_coordinate_map`, with arrays for an array."""
    maps = unique_coordinate_map(_as_tensor(coords))
    return maps if isinstance(coords, Tensor) else tuple(each.int().numpy() for each in maps)


def quantize_label(coords: Any, labels: Any, ignore_label: int) -> tuple[Any, ...]:
    """As `quantize`, and the label of each site's first row, or `ignore_label`."""
    first_rows, site_of_row = unique_coordinate_map(_as_tensor(coords))
    labels = _as_tensor(labels).to(first_rows).reshape(len(site_of_row))
    kept = labels[first_rows]
    is_disputed = (labels != kept[site_of_row]) & (kept[site_of_row] != ignore_label)
    # MinkowskiEngine takes a disputed site's number for a row, and marks the site of that row.
    kept[site_of_row[site_of_row[is_disputed]]] = ignore_label
    results = first_rows, site_of_row, kept
    return results if isinstance(coords, Tensor) else tuple(each.int().numpy() for each in results)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keep the first point of each voxel: its voxel, features, label, index and the inverse map.

    Voxels and maps are torch tensors, unless the input is an array with labels.
    """
    lengths = {len(each) for each in (coordinates, features, labels) if each is not None}
    if coordinates.ndim != 2 or len(lengths) > 1:
        raise SpcliError("coordinates must be [N, axes], and features and labels need N rows")
    is_array = isinstance(coordinates, np.ndarray)
    if quantization_size is not None:
        size = quantization_size
        if not np.isscalar(size):
            size = (
                np.array(size)
                if is_array
                else torch.as_tensor(size, dtype=torch.float32, device=coordinates.device)
            )
        if not (np.isscalar(size) and size == 1):  # In float32, large integers would be rounded.
            coordinates = coordinates / size
    voxels: Any = floor_to_int(_as_tensor(coordinates))
    if labels is None:
        voxels = voxels.to(device)
        (first_rows, site_of_row), kept_labels = unique_coordinate_map(voxels), []
        if return_maps_only:
            return (first_rows, site_of_row) if return_inverse else first_rows
    else:
        voxels = voxels.numpy() if is_array else voxels
        first_rows, site_of_row, *kept_labels = quantize_label(voxels, labels, ignore_label)
    rows = _as_tensor(first_rows).numpy(force=True)
    results = [each[rows] for each in (voxels, features) if each is not None]
    results += kept_labels + [first_rows] * return_index + [site_of_row] * return_inverse
    return tuple(results) if len(results) > 1 else results[0]


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    """Each sample's coordinates after its batch index, rounded down for an integer type."""
    parts = []
    for batch, sample in enumerate(map(_as_tensor, coords)):
        if sample.ndim != 2:
            raise SpcliError(f"sample {batch} has coordinates {list(sample.shape)}, not [N, axes]")
        sample = sample if dtype.is_floating_point else floor_to_int(sample)
        parts.append(
            torch.nn.functional.pad(sample.to(device or "cpu", dtype), (1, 0), value=batch)
        )
    return torch.cat(parts)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """One batch of coordinates, features and any labels. Labels that are not arrays stay a list."""
    if device is None and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), torch.cat(list(map(_as_tensor, feats)))
    if len(batch[0]) != len(batch[1]):
        raise SpcliError(f"{len(batch[0]):,} coordinates have {len(batch[1]):,} rows of features")
    if labels is None:
        return batch
    are_arrays = isinstance(labels[0], Tensor | np.ndarray)
    return *batch, torch.cat(list(map(_as_tensor, labels))) if are_arrays else list(labels)


def batch_sparse_collate(
    data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """As `sparse_collate`, from a list of samples."""
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


@dataclass
class SparseCollation:
    """A `collate_fn` that leaves out the samples past `limit_numpoints`, if that is positive."""

    limit_numpoints: int = -1
    dtype: torch.dtype = torch.int32
    device: Any = None

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        limit, totals = self.limit_numpoints, itertools.accumulate(len(s[0]) for s in list_data)
        kept = sum(limit <= 0 or total <= limit for total in totals)
        if kept == 0:
            raise SpcliError(f"not even one sample fits in limit_numpoints={limit}")
        if kept < len(list_data):
            warn(f"only {kept} of {len(list_data)} samples fit in limit_numpoints={limit}")
        return batch_sparse_collate(list_data[:kept], self.dtype, self.device)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """For a weight [offsets, in, out]. As in MinkowskiEngine, a matrix is read as [out, in]."""
    if mode.lower() not in ("fan_in", "fan_out"):
        raise SpcliError(f"mode='{mode}' is neither fan_in nor fan_out")
    fan_out, fan_in = tensor.shape[:2]
    if tensor.ndim > 2:
        fan_in, fan_out = (len(tensor) * channels for channels in tensor.shape[1:3])
    fan = fan_in if mode.lower() == "fan_in" else fan_out
    gain = torch.nn.init.calculate_gain(nonlinearity, a)
    return torch.nn.init.normal_(tensor, 0, gain / fan**0.5)


def summary(model: Module, summary_input: Any) -> tuple[int, int]:
    """Print each module's call. Return the number of parameters used, and of trainable ones."""
    calls: list[tuple[str, Any, list[Tensor]]] = []

    def record(module: Module, inputs: object, result: Any) -> None:
        shape = list(getattr(result, "shape", ()))
        calls.append((type(module).__name__, shape, list(module.parameters(recurse=False))))

    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.nn.Sequential):
                hooks.enter_context(module.register_forward_hook(record))
        model(summary_input)
    lines = [f"{'Layer':<40}{'Output shape':>20}{'Parameters':>14}"]
    lines += [f"{n:<40}{shape!s:>20}{sum(map(torch.numel, own)):>14,}" for n, shape, own in calls]
    used = [parameter for *_, own in calls for parameter in own]
    total = sum(parameter.numel() for parameter in used)
    trainable = sum(parameter.numel() for parameter in used if parameter.requires_grad)
    lines += [f"Total params: {total:,}", f"Trainable params: {trainable:,}"]
    sys.stdout.write("\n".join(lines) + "\n")
    return total, trainable


def gradcheck(func: Any, inputs: Any, **settings: Any) -> bool:
    """Torch's `gradcheck`, for one of MinkowskiEngine's function classes."""
    return torch.autograd.gradcheck(func.apply, inputs, **settings)
