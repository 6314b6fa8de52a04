"""A spcli model as torch modules around another library's convolutions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import spcli
from spcli.engine.weights import layer_weights
from spcli.model import CompiledModel
from spcli.ops import activations, convolutions, joins, norms
from spcli.ops.layer import Node


class PeerNetwork:
    """As with spcli, a call starts and ends with arrays on the host, and builds every map."""

    def __init__(
        self,
        model: CompiledModel,
        tensor: spcli.SparseTensor,
        last: str,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        program = model.prepare(tensor)[1]
        nodes = list(program.graph.nodes.values())
        self._nodes = nodes[: list(program.graph.nodes).index(model.config.results[last]) + 1]
        self._device, self._dtype, self._training = device, dtype, False
        self.parameters: dict[str, torch.Tensor] = {}
        self._layers = [self._layer(n, layer_weights(n, program.weights)) for n in self._nodes]
        self._last_reader = {name: node.name for node in self._nodes for name in node.sources}
        self._coords = torch.from_numpy(tensor.coords.copy())
        self._features = torch.from_numpy(tensor.features.copy())
        # spconv needs bounds. A multiple of every stride drops no site.
        self.shape = list(tensor.shape or (tensor.coords[:, 1:].max(axis=0) // 32 + 1) * 32)

    def wrap(self, coords: torch.Tensor, features: torch.Tensor) -> Any:
        """A tensor with `indices`, `features` and `replace_feature`."""
        raise NotImplementedError

    def convolution(self, node: Node, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
        raise NotImplementedError

    @torch.no_grad()
    def __call__(self) -> tuple[Any, Any]:
        result = self.forward()
        return result.indices.cpu().numpy(), result.features.float().cpu().numpy()

    def train(self) -> None:
        """Norms take their statistics from the batch."""
        self._training = True

    def forward(self) -> Any:
        features = self._features.to(self._device, self._dtype)
        values = {"input": self.wrap(self._coords.to(self._device), features)}
        for node, layer in zip(self._nodes, self._layers, strict=True):
            values[node.name] = layer(*(values[name] for name in node.sources))
            for name in node.sources:
                if self._last_reader[name] == node.name:
                    del values[name]
        return values[self._nodes[-1].name]

    def _layer(self, node: Node, arrays: dict[str, Any]) -> Callable[..., Any]:
        weights: dict[str, Any] = {
            key: torch.from_numpy(np.array(values)).to(self._device, self._dtype)
            for key, values in arrays.items()
        }
        for key in weights.keys() & {"weight", "bias"}:
            self.parameters[f"{node.name}.{key}"] = weights[key].requires_grad_()
        functional = torch.nn.functional
        match node.layer:
            case convolutions.Linear():
                return lambda x: x.replace_feature(functional.linear(x.features, **weights))
            case convolutions.Weighted():
                return self.convolution(node, weights)
            case norms.BatchNorm(eps=eps):
                return lambda x: x.replace_feature(
                    functional.batch_norm(x.features, eps=eps, training=self._training, **weights)
                )
            case activations.Relu():
                return lambda x: x.replace_feature(x.features.relu_())
            case joins.Add():
                return lambda a, b: a.replace_feature(a.features + b.features)
            case joins.Concat():
                return lambda a, b: a.replace_feature(torch.cat([a.features, b.features], dim=1))
        raise NotImplementedError(node.layer.op)
