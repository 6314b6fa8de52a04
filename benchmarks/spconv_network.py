"""A spcli model as an ordinary spconv model, with maps shared as spconv's users share them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import spconv.pytorch as spconv
import torch

import spcli
from spcli.model import schema
from spcli.model.graph import Node
from spcli.model.weights import layer_weights


class SpconvNetwork:
    def __init__(self, model: spcli.Model, tensor: spcli.SparseTensor, last: str) -> None:
        program = model._prepare(tensor)[1]
        nodes = list(program.graph.nodes.values())
        self._nodes = nodes[: list(program.graph.nodes).index(model._config.results[last]) + 1]
        self._layers = [_layer(node, layer_weights(node, program.weights)) for node in self._nodes]
        self._last_reader = {name: node.name for node in self._nodes for name in node.sources}
        self._coords = torch.from_numpy(tensor.coords.copy())
        self._features = torch.from_numpy(tensor.features.copy())
        # spconv needs bounds. A multiple of every stride drops no site.
        self._shape = list(tensor.shape or (tensor.coords[:, 1:].max(axis=0) // 32 + 1) * 32)

    @torch.no_grad()
    def __call__(self) -> Any:
        values = {"input": spconv.SparseConvTensor(self._features, self._coords, self._shape, 1)}
        for node, layer in zip(self._nodes, self._layers, strict=True):
            values[node.name] = layer(*(values[name] for name in node.sources))
            for name in node.sources:
                if self._last_reader[name] == node.name:
                    del values[name]
        return values[self._nodes[-1].name]


def _layer(node: Node, arrays: dict[str, Any]) -> Callable[..., Any]:
    weights: dict[str, Any] = {
        key: torch.from_numpy(np.array(values)) for key, values in arrays.items()
    }
    functional = torch.nn.functional
    match node.layer:
        case schema.Linear():
            return lambda x: x.replace_feature(functional.linear(x.features, **weights))
        case schema.Weighted():
            return _convolution(node, weights)
        case schema.BatchNorm(eps=eps):
            return lambda x: x.replace_feature(
                functional.batch_norm(x.features, eps=eps, **weights)
            )
        case schema.Relu():
            return lambda x: x.replace_feature(x.features.relu_())
        case schema.Add():
            return lambda a, b: a.replace_feature(a.features + b.features)
        case schema.Concat():
            return lambda a, b: a.replace_feature(torch.cat([a.features, b.features], dim=1))
    raise NotImplementedError(node.layer.op)


def _convolution(node: Node, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
    assert node.geometry is not None
    weight, geometry = weights["weight"], node.geometry
    sizes = (weight.shape[1], weight.shape[0], geometry.kernel)
    bias = "bias" in weights
    match node.layer:
        case schema.SubmConv():
            key = f"{node.output.stride}{geometry.kernel}"
            module = spconv.SubMConv3d(*sizes, bias=bias, indice_key=key)
        case schema.InverseConv(undo=undo):
            module = spconv.SparseInverseConv3d(*sizes, bias=bias, indice_key=undo)
        case _:
            module = spconv.SparseConv3d(
                *sizes, geometry.stride, geometry.padding, bias=bias, indice_key=node.name
            )
    # spconv reads a 1x1x1 kernel's memory as [in, out], whatever its shape says.
    stored = weight.flatten(1).T if geometry.taps == 1 else weight.movedim(1, -1)
    module.load_state_dict(weights | {"weight": stored.reshape(module.weight.shape)})
    trained: Callable[..., Any] = module.train()  # In eval() the CPU build refuses a bias.
    return trained
