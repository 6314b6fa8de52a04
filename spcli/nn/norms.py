"""The modules that normalize. Their parameters and their state are those of torch's own."""

from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from spcli.backends.protocol import Backend
from spcli.nn.epilogue import Norm
from spcli.nn.functional import norm_of
from spcli.nn.module import SingleInput
from spcli.nn.running import check_weights
from spcli.nn.torch_integration import children_of
from spcli.ops import norms
from spcli.ops.layer import Node


class BatchNorm(SingleInput, torch.nn.BatchNorm1d):  # type: ignore[misc]
    """Torch's, over the sites that are present."""

    def __init__(self, channels: int, eps: float = 1e-5, momentum: float | None = 0.1) -> None:
        torch.nn.BatchNorm1d.__init__(self, channels, eps, momentum)
        self._describe(norms.BatchNorm, eps=eps)

    def load_layer(self, node: Node, backend: Backend, device: torch.device) -> Norm:
        check_weights(node, {key: getattr(self, key) for key in node.parameters}, device)
        return norm_of(self)


class SyncBatchNorm(BatchNorm):
    """In training, it takes its statistics from the sites of all processes.

    It is no subclass of torch's, which DistributedDataParallel refuses on the CPU.
    """

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        *,
        process_group: Any = None,
    ) -> None:
        super().__init__(channels, eps, momentum)
        self.process_group = process_group


class LayerNorm(SingleInput, torch.nn.LayerNorm):  # type: ignore[misc]
    """Over the channels of each site."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        torch.nn.LayerNorm.__init__(self, channels, eps)
        self._describe(norms.LayerNorm, eps=eps)


def _keep_sparse(parent: torch.nn.Module, name: str, added: torch.nn.Module | None) -> None:
    """Where torch's `convert_sync_batchnorm` replaces one of our norms, the new one is ours too."""
    replaced = children_of(parent).get(name)
    if isinstance(replaced, BatchNorm) and type(added) is torch.nn.SyncBatchNorm:
        sparse: Any = added
        sparse.__class__, sparse.layer = SyncBatchNorm, replaced.layer


register_module_module_registration_hook(_keep_sparse)
