"""What TorchSparse offers to a dataset: quantizing points, and batching samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spcli.compat.torchsparse import v14, v21
from spcli.compat.torchsparse.tensor import BaseTensor
from spcli.data.tensor import INT32_MAX, Array, group_rows
from spcli.errors import SpcliError


def sparse_quantize_v21(
    coords: ArrayLike,
    voxel_size: float | Sequence[float] = 1,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
) -> Any:
    """The sorted voxels, then if asked each voxel's first point and each point's voxel."""
    cells = np.floor(np.asarray(coords) / np.broadcast_to(voxel_size, 3))
    if not (np.abs(cells) <= INT32_MAX).all():
        raise SpcliError("sparse_quantize was given points that are not finite, or beyond int32")
    cells = cells.astype(np.int32)
    first, inverse = group_rows(cells)
    asked = [first] * return_index + [inverse] * return_inverse
    return [cells[first], *asked] if asked else cells[first]


def sparse_quantize_v14(coords: ArrayLike, voxel_size: Any = 1, **returns: bool) -> Any:
    """As in 2.1, but each axis is then moved to start at zero."""
    result = sparse_quantize_v21(coords, voxel_size, **returns)
    voxels: Array = result[0] if isinstance(result, list) else result
    voxels -= voxels.min(axis=0, initial=INT32_MAX)
    return result


def sparse_collate(inputs: Sequence[BaseTensor]) -> BaseTensor:
    first, coords = inputs[0], []
    for sample, tensor in enumerate(inputs):
        if tensor.stride != first.stride:
            raise SpcliError(f"strides {first.stride} and {tensor.stride} cannot be batched")
        tensor.coords, tensor.feats = _as_tensor(tensor.coords), _as_tensor(tensor.feats)
        batch = tensor.coords.new_full((len(tensor.coords), 1), sample, dtype=torch.int32)
        columns = [tensor.coords, batch] if first.batch_column else [batch, tensor.coords]
        coords.append(torch.cat(columns, dim=1))
    kind = v14.SparseTensor if first.batch_column else v21.SparseTensor
    # Without its batch column, a sample on four axes was taken to have three.
    stride = first.stride if len(set(first.stride)) > 1 else first.stride[0]
    return kind(torch.cat([tensor.feats for tensor in inputs]), torch.cat(coords), stride)


def _as_tensor(values: Tensor | Array) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def sparse_collate_fn(inputs: list[Any]) -> Any:
    if not isinstance(inputs[0], dict):
        return inputs
    return {key: _collate([sample[key] for sample in inputs]) for key in inputs[0]}


def _collate(values: list[Any]) -> Any:
    if isinstance(values[0], Tensor | np.ndarray):
        return torch.stack([_as_tensor(value) for value in values])
    collate = sparse_collate if isinstance(values[0], BaseTensor) else sparse_collate_fn
    return collate(values)


def make_tensor(x: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    return x + -x % divisor
