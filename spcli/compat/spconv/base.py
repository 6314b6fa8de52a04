"""The base of spconv's modules, and of their classes for each number of axes."""

from typing import Any

import torch


class SparseModule(torch.nn.Module):
    """In a `SparseSequential`, a subclass is given the sparse tensor, and not its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def for_each_ndim(namespace: dict[str, Any], **bases: type) -> dict[str, type]:
    """Add `NAME1d` to `NAME4d` to a module's namespace, where pickle looks for them."""
    classes = {
        f"{name}{ndim}d": type(
            f"{name}{ndim}d", (base,), {"ndim": ndim, "__module__": namespace["__name__"]}
        )
        for name, base in bases.items()
        for ndim in (1, 2, 3, 4)
    }
    namespace.update(classes)
    return classes
