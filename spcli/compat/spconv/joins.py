"""spconv's ways of joining tensors. All go by coordinate."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Self

from spcli.compat.spconv.base import SparseModule
from spcli.compat.spconv.tensor import SparseConvTensor, add_on_union
from spcli.errors import SpcliError
from spcli.nn.torch_integration import eager


@eager
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    return add_on_union(*tens)


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return functools.reduce(operator.add, input)


class AddTableMisaligned(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class JoinTable(SparseModule):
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
    """Gives one input to each of its modules, and lists their results."""

    def add(self, module: torch.nn.Module) -> Self:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
