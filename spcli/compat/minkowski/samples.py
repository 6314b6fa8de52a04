"""The layers that work on each sample of a batch: global pools, broadcasts and instance norms."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from spcli.compat.minkowski.convolution import MinkowskiModuleBase
from spcli.compat.minkowski.maps import CoordinateMap, take_rows
from spcli.compat.minkowski.settings import BroadcastMode, PoolingMode, reduction_of
from spcli.compat.minkowski.tensor import BaseTensor, SparseTensor
from spcli.compat.stand_ins import UnsupportedError
from spcli.nn.torch_integration import eager, fx_leaf


def pool_samples(sites: CoordinateMap, features: Tensor, reduce: str) -> Tensor:
    """One row for each sample. A sample without sites gets zeros."""

    def pool(rows: Tensor) -> Tensor:
        if not len(rows) or reduce == "sum":
            return rows.sum(dim=0)
        return rows.mean(dim=0) if reduce == "mean" else rows.max(dim=0).values

    return (
        torch.stack([pool(rows) for rows in sites.split(features)]) if sites.samples else features
    )


def spread_samples(sites: CoordinateMap, pooled_sites: CoordinateMap, pooled: Tensor) -> Tensor:
    """For each site, its sample's row of `pooled`, or zeros if that has none."""
    pooled_sites.check_rows(pooled)
    row_of = {batch: row for row, batch in enumerate(pooled_sites.coords[:, 0].tolist())}
    rows = sites.sample_of_row.new_tensor([row_of.get(batch, -1) for batch in sites.samples])
    return take_rows(pooled, rows).index_select(0, sites.sample_of_row)


def normalize_samples(sites: CoordinateMap, features: Tensor, eps: float = 1e-8) -> Tensor:
    def normalize(rows: Tensor) -> Tensor:
        centred = rows - rows.mean(dim=0)
        return centred * (centred.square().mean(dim=0) + eps).rsqrt()

    return (
        sites.join([normalize(rows) for rows in sites.split(features)]) if len(sites) else features
    )


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Its result has tensor stride 0, and its rows are in the order of the batch indices."""

    pooling_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: Any = None) -> None:
        super().__init__()
        if mode is not None:
            self.pooling_mode = PoolingMode(mode)

    @fx_leaf
    @eager
    def forward(self, input: BaseTensor, coordinates: None = None) -> SparseTensor:
        if coordinates is not None:
            raise UnsupportedError("a global pool onto given coordinates is not supported by spcli")
        manager, sites = input.coordinate_manager, input.sites
        pooled = pool_samples(sites, input.F, reduction_of(self.pooling_mode))
        return SparseTensor(pooled, None, 1, manager.origin_of(sites), manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    pooling_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Each site gets its sample's row of `input_glob`. Subclasses join that with its own row."""

    @fx_leaf
    @eager
    def forward(self, input: BaseTensor, input_glob: SparseTensor) -> Any:
        spread = spread_samples(input.sites, input_glob.sites, input_glob.F)
        return input.with_features(self._join(input.F, spread))

    def _join(self, own: Tensor, spread: Tensor) -> Tensor:
        return spread


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    operation_type = BroadcastMode.ELEMENTWISE_ADDITON

    def _join(self, own: Tensor, spread: Tensor) -> Tensor:
        return own + spread


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    operation_type = BroadcastMode.ELEMENTWISE_MULTIPLICATION

    def _join(self, own: Tensor, spread: Tensor) -> Tensor:
        return own * spread


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _join(self, own: Tensor, spread: Tensor) -> Tensor:
        return torch.cat([own, spread], dim=1)


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    eps: ClassVar[float] = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = Parameter(torch.ones(1, num_features))
        self.bias = Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    @fx_leaf
    @eager
    def forward(self, input: BaseTensor) -> Any:
        normalized = normalize_samples(input.sites, input.F, self.eps)
        return input.with_features(torch.addcmul(self.bias, normalized, self.weight))


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6
