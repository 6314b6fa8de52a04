"""The base of the modules that stand for one layer."""

import msgspec
import torch

from spcli.backends.protocol import Backend, Loaded
from spcli.nn.running import load_weights, make_layer, run_layer
from spcli.nn.tensor import SparseTensor
from spcli.ops.layer import Layer, Node


class LayerModule(torch.nn.Module):
    layer: Layer
    _undone: Layer | None = None  # The layer whose window this one goes back through.

    def _describe(self, kind: type[Layer], **settings: object) -> None:
        self.layer = make_layer(kind, type(self).__name__, **settings)

    def load_layer(self, node: Node, backend: Backend, device: torch.device) -> Loaded:
        """Its parameters, ready for one run of its layer."""
        weights = {key: getattr(self, key) for key in node.parameters}
        return load_weights(weights, node, backend, device)

    def _run(self, *tensors: SparseTensor) -> SparseTensor:
        return run_layer(self.layer, tensors, self.load_layer, self._undone)

    def extra_repr(self) -> str:
        settings = msgspec.structs.asdict(self.layer).items()
        return ", ".join(f"{k}={v}" for k, v in settings if k not in ("name", "sources", "undo"))


class SingleInput(LayerModule):
    def forward(self, tensor: SparseTensor) -> SparseTensor:
        return self._run(tensor)
