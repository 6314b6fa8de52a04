"""The functions with which point-voxel networks go from points to voxels and back."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from spcli.compat.torchsparse.tensor import Steps, make_ntuple
from spcli.errors import SpcliError

_FNV_BASIS, _FNV_PRIME = 14695981039346656037 - 2**64, 1099511628211
_ROWS_PER_BLOCK = 128  # GPUHashTable pads its answers to whole blocks.


def get_kernel_offsets(
    size: Steps, stride: Steps = 1, dilation: Steps = 1, device: torch.device | str = "cpu"
) -> Tensor:
    sizes = make_ntuple(size, 3)
    per_axis = zip(sizes, make_ntuple(stride, 3), make_ntuple(dilation, 3), strict=True)
    x, y, z = ([(index - (k - 1) // 2) * s * d for index in range(k)] for k, s, d in per_axis)
    if math.prod(sizes) % 2:
        offsets = [offset[::-1] for offset in itertools.product(z, y, x)]
    else:
        offsets = list(itertools.product(x, y, z))
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def _fnv(coords: Tensor, offsets: Tensor | None, batch_column: int) -> Tensor:
    """Hashes as [sites] or [offsets, sites]. Scripts sort by them, so they equal TorchSparse's."""
    if coords.ndim != 2 or coords.shape[1] != 4 or coords.is_floating_point():
        raise SpcliError(
            f"coords must be integers of shape [sites, 4], and is {coords.dtype} of shape "
            f"{list(coords.shape)}"
        )
    if offsets is not None:
        coords = coords + pad(offsets, (0, 1) if batch_column else (1, 0))[:, None]
    hashes = torch.full(coords.shape[:-1], _FNV_BASIS, device=coords.device)
    for column in coords.unbind(-1):
        hashes = (hashes ^ (column.long() & 0xFFFF_FFFF)) * _FNV_PRIME
    return hashes


def sphash_v14(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    hashes = _fnv(coords, offsets, batch_column=3)
    return (hashes >> 60 & 0xF) ^ (hashes & 2**60 - 1)


def sphash_v21(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    return _fnv(coords, offsets, batch_column=0)


def sphashquery(queries: Tensor, references: Tensor) -> Tensor:
    """For each query, the first row of `references` that equals it, or -1."""
    if len(references) == 0:
        return torch.full_like(queries, -1)
    known, rows = references.sort(stable=True)
    places = torch.searchsorted(known, queries.contiguous()).clamp(max=len(known) - 1)
    return torch.where(known[places] == queries, rows[places], -1)


def spcount(coords: Tensor, num: int) -> Tensor:
    """How many points each of `num` voxels has. `coords` gives each point's voxel, or -1."""
    voxels = coords.flatten()
    return voxels[(voxels >= 0) & (voxels < num)].bincount(minlength=int(num)).int()


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


# embedding_bag sums in a fixed order on every device, which index_add does not on a GPU.


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """The mean of each voxel's points. `coords` gives each point's voxel, or -1."""
    voxels, points = coords.flatten().long().sort(stable=True)
    starts = torch.searchsorted(voxels, torch.arange(len(counts) + 1, device=voxels.device))
    points = points[starts[0] : starts[-1]]
    sums = embedding_bag(points, _wide(feats), starts[:-1] - starts[0], mode="sum")
    return torch.where(counts[:, None] > 0, sums / counts[:, None].clamp(min=1), 0).to(feats.dtype)


def spdevoxelize(feats: Tensor, coords: Tensor, weights: Tensor) -> Tensor:
    """For each point, the weighted sum of the eight voxels in its row of `coords`, or -1."""
    if coords.shape != weights.shape or coords.shape[1:] != (8,):
        raise SpcliError(
            f"coords and weights must both be [points, 8], and are {list(coords.shape)} and "
            f"{list(weights.shape)}"
        )
    table = pad(_wide(feats), (0, 0, 1, 0))  # An absent voxel reads the row of zeros.
    rows, shares = (coords.long() + 1).clamp(min=0), weights.detach().to(table.dtype)
    return embedding_bag(rows, table, per_sample_weights=shares, mode="sum").to(feats.dtype)


@torch.no_grad()
def calc_ti_weights_v21(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """[points, 8]: trilinear weights, scaled to sum to one over the corners that are present."""
    if idx_query.shape != (len(coords), 8):
        raise SpcliError(
            "idx_query must be [8, points] in TorchSparse 1.4 and [points, 8] in 2.1",
            "The script may have been written for the other version.",
        )
    points = coords[:, :3]
    low = torch.floor(points / scale) * scale
    x, y, z = torch.stack([(low + scale).float() - points, points - low.float()], 2).unbind(1)
    weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)
    weights = (weights / scale**3).masked_fill(idx_query == -1, 0)
    return weights / (weights.sum(dim=1, keepdim=True) + 1e-8)


def calc_ti_weights_v14(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """As in 2.1, but transposed: [8, points]."""
    return calc_ti_weights_v21(coords, idx_query.T, scale).T.contiguous()


class GPUHashTable:
    """TorchSparse 2.1's hash table, on any device. A look-up gives the row plus one, or zero.

    Its two tensors hold the hashes and those values, in the order of insertion.
    """

    def __init__(self, keys: Tensor | int, vals: Tensor | None = None) -> None:
        self._keys = torch.zeros(keys, dtype=torch.int64) if isinstance(keys, int) else keys
        self._vals = torch.zeros_like(self._keys, dtype=torch.int32) if vals is None else vals

    def insert_vals(self, keys: Tensor) -> None:
        used = int(self._vals.count_nonzero())
        if used + len(keys) > len(self._keys):
            raise SpcliError(
                f"a table of {len(self._keys):,} cannot hold {used + len(keys):,} keys"
            )
        self._keys[used : used + len(keys)] = keys
        self._vals[used : used + len(keys)] = torch.arange(1, len(keys) + 1)

    def lookup_vals(self, keys: Tensor) -> Tensor:
        used = self._vals > 0
        places = sphashquery(keys, self._keys[used].to(keys.device))
        answers = pad(self._vals[used].to(keys.device), (1, 0))[places + 1]
        filler = answers.new_zeros(-len(keys) % _ROWS_PER_BLOCK, *keys.shape[1:])
        return torch.cat([answers, filler])

    def insert_coords(self, coords: Tensor) -> None:
        """Here and in `lookup_coords`, the batch is the last column."""
        self.insert_vals(_fnv(coords, None, batch_column=3))

    def lookup_coords(
        self, coords: Tensor, kernel_sizes: Tensor, strides: Tensor, kernel_volume: int
    ) -> Tensor:
        offsets = get_kernel_offsets(kernel_sizes, device=coords.device)
        return self.lookup_vals(_fnv(coords * pad(strides, (0, 1), value=1), offsets, 3).T)
