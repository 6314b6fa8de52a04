"""`SparseSequential`, the joins, which go by coordinate, and spconv's other small modules."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Self

from spcli.compat.rows import RowIndex
from spcli.compat.spconv.conv import FORWARD, SparseConvolution, call_with_epilogue
from spcli.compat.spconv.tensor import SparseConvTensor, add_on_union
from spcli.compat.spconv.windows import SparseModule
from spcli.errors import SpcliError
from spcli.nn.torch_integration import children_of, eager, fx_leaf


class SparseSequential(SparseModule):
    """Passes torch's modules the features. A convolution fuses with a norm and ReLU after it."""

    def __init__(self, *args: Any, **kwargs: torch.nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in (*(args[0].items() if is_named else enumerate(args)), *kwargs.items()):
            self._add_new(str(name), module)

    def _add_new(self, name: str, module: torch.nn.Module) -> None:
        if name in self._modules:
            raise SpcliError(f"SparseSequential has a module named '{name}' already")
        self.add_module(name, module)

    def add(self, module: torch.nn.Module, name: str | None = None) -> None:
        if name is None:
            self._add_new(str(len(self)), module)
        else:
            self.add_module(name, module)

    def __getitem__(self, idx: int) -> torch.nn.Module:
        return list(children_of(self).values())[idx]

    def __len__(self) -> int:
        return len(self._modules)

    def forward(self, input: Any) -> Any:
        waiting: list[Any] = list(self._modules.values())
        while waiting:
            module = waiting.pop(0)
            if type(module).forward is FORWARD:
                input = call_with_epilogue(module, input, waiting)
            elif is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.indices.shape[0]:
                input = input.replace_feature(module(input.features))
        return input


def is_spconv_module(module: object) -> bool:
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


def is_sparse_conv(module: object) -> bool:
    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: torch.nn.Module) -> None:
    """In spconv the names label its kernel timer, which spcli does not have."""


class _OnFeatures:
    @fx_leaf
    def forward(self, input: Any) -> Any:
        dense = super().forward  # type: ignore[misc]
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(dense(input.features))
        return dense(input)


class SparseBatchNorm(_OnFeatures, torch.nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, torch.nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, torch.nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, torch.nn.Identity):
    pass


class Identity(torch.nn.Identity):
    pass


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> torch.Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: Any) -> Any:
        x.grid = None
        return x


class RemoveDuplicate(SparseModule):
    """Keeps the first row of each site."""

    @fx_leaf
    @eager
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return x.select_by_index(RowIndex.unique(x.indices)[0].sort().values)


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return functools.reduce(operator.add, input)


class AddTableMisaligned(SparseModule):
    @fx_leaf
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return add_on_union(*input)


class JoinTable(SparseModule):
    @fx_leaf
    @eager
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        parts = []
        for tensor in input:
            if (part := input[0].features_of(tensor)) is None:
                raise SpcliError(
                    f"JoinTable needs equal sites, but one tensor has {len(input[0].indices):,} "
                    f"and another has {len(tensor.indices):,} that are not the same"
                )
            parts.append(part)
        return input[0].replace_feature(torch.cat(parts, dim=1))


class ConcatTable(SparseModule):
    """Passes one input to each of its modules, and lists their results."""

    def add(self, module: torch.nn.Module) -> Self:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
