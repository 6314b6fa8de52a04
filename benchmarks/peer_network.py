"""A spcli model as torch modules around another library's convolutions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import spcli
from spcli.backends.protocol import norm_terms
from spcli.engine.weights import layer_weights
from spcli.model import CompiledModel
from spcli.ops import activations, convolutions, joins, norms
from spcli.ops.layer import Node


class PeerNetwork:
    """As with spcli, a call starts and ends with arrays on the host, and builds every map.

    `fused` is for inference as it is deployed: each batch norm is folded into the layer before it.
    """

    def __init__(
        self,
        model: CompiledModel,
        tensor: spcli.SparseTensor,
        last: str,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        fused: bool = False,
    ) -> None:
        program = model.prepare(tensor)[1]
        nodes = list(program.graph.nodes.values())
        self._nodes = nodes[: list(program.graph.nodes).index(model.config.results[last]) + 1]
        self._device, self._dtype, self._training = device, dtype, False
        self.parameters: dict[str, torch.Tensor] = {}
        arrays = {node.name: layer_weights(node, program.weights) for node in self._nodes}
        self._layers = {node.name: self._layer(node, arrays[node.name]) for node in self._nodes}
        if fused:
            self._fuse(arrays)
        self._last_reader = {name: node.name for node in self._nodes for name in node.sources}
        self._coords = torch.from_numpy(tensor.coords.copy())
        self._features = torch.from_numpy(tensor.features.copy())
        if device != "cpu":
            self._coords, self._features = self._coords.pin_memory(), self._features.pin_memory()
        # spconv needs bounds. A multiple of every stride drops no site.
        self.shape = list(tensor.shape or (tensor.coords[:, 1:].max(axis=0) // 32 + 1) * 32)

    def wrap(self, coords: torch.Tensor, features: torch.Tensor) -> Any:
        """A tensor with `indices`, `features` and `replace_feature`."""
        raise NotImplementedError

    def convolution(self, node: Node, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
        raise NotImplementedError

    def take_relu(self, convolution: Callable[..., Any]) -> bool:
        """Make the convolution apply a ReLU itself, if the library can."""
        return False

    @torch.no_grad()
    def __call__(self) -> tuple[Any, Any]:
        result = self.forward()
        # Torch downloads into pinned memory if it need not wait.
        coords = result.indices.to("cpu", non_blocking=True)
        features = result.features.float().to("cpu", non_blocking=True)
        if self._device != "cpu":
            torch.cuda.synchronize(self._device)
        return coords.numpy(), features.numpy()

    def train(self) -> None:
        """Norms take their statistics from the batch."""
        self._training = True

    def forward(self) -> Any:
        features = self._features.to(self._device, non_blocking=True).to(self._dtype)
        values = {"input": self.wrap(self._coords.to(self._device, non_blocking=True), features)}
        for node in self._nodes:
            values[node.name] = self._layers[node.name](*(values[name] for name in node.sources))
            for name in node.sources:
                if self._last_reader[name] == node.name:
                    del values[name]
        return values[self._nodes[-1].name]

    def _fuse(self, arrays: dict[str, dict[str, Any]]) -> None:
        def only_reader(node: Node) -> Node | None:
            readers = [each for each in self._nodes if node.name in each.sources]
            return readers[0] if len(readers) == 1 else None

        for node in self._nodes:
            norm = only_reader(node) if node.is_weighted else None
            if norm is None or not isinstance(norm.layer, norms.BatchNorm):
                continue
            scale, shift = norm_terms(arrays[norm.name], norm.layer.eps)
            weight, bias = arrays[node.name]["weight"], arrays[node.name].get("bias", 0)
            folded = {"weight": (weight.T * scale).T, "bias": bias * scale + shift}
            self._layers[node.name] = convolution = self._layer(node, folded)
            self._layers[norm.name] = torch.nn.Identity()
            after = only_reader(norm)
            if after and isinstance(after.layer, activations.Relu) and self.take_relu(convolution):
                self._layers[after.name] = torch.nn.Identity()

    def _layer(self, node: Node, arrays: dict[str, Any]) -> Callable[..., Any]:
        weights: dict[str, Any] = {
            key: torch.from_numpy(np.array(values, order="C")).to(self._device, self._dtype)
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
