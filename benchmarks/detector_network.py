"""A detector as OpenPCDet runs it: spconv's backbone, then torch's dense layers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import spcli
from spcli.engine.weights import layer_weights
from spcli.model import CompiledModel
from spcli.ops.layer import Node

Layer = Callable[..., Any]


class DetectorNetwork:
    """A call goes from voxels to the head's maps, and decodes no boxes."""

    def __init__(self, spconv: Any, model: CompiledModel, tensor: spcli.SparseTensor) -> None:
        program, self._spconv = model.prepare(tensor)[1], spconv
        self._nodes = list(program.graph.nodes.values())
        self._outputs = {name: model.config.results[name] for name in model.config.outputs}
        self._last_reader = {name: node.name for node in self._nodes for name in node.sources}
        self._shape = list(tensor.shape or ())
        self._coords = torch.from_numpy(tensor.coords.copy())
        self._features = torch.from_numpy(tensor.features.copy())
        self._layers = []
        for node in self._nodes:
            arrays = layer_weights(node, program.weights).items()
            weights = {key: torch.from_numpy(np.array(values)) for key, values in arrays}
            is_dense = node.inputs[0].dense
            self._layers.append(_dense(node, weights) if is_dense else self._sparse(node, weights))

    @torch.no_grad()
    def __call__(self) -> dict[str, Any]:
        given = self._spconv.SparseConvTensor(self._features, self._coords, self._shape, 1)
        values = {"input": given}
        for node, layer in zip(self._nodes, self._layers, strict=True):
            values[node.name] = layer(*(values[name] for name in node.sources))
            for name in node.sources:
                if self._last_reader[name] == node.name:
                    del values[name]
        return {name: values[layer] for name, layer in self._outputs.items()}

    def _sparse(self, node: Node, weights: dict[str, Any]) -> Layer:
        layer: Any = node.layer
        shape = list(node.output.shape or ())
        match layer.op:
            case "subm_conv" | "conv":
                return self._convolution(node, weights)
            case "batch_norm":
                return lambda x: x.replace_feature(
                    functional.batch_norm(x.features, eps=layer.eps, **weights)
                )
            case "relu":
                return lambda x: x.replace_feature(x.features.relu_())
            case "add" if len(node.sources) == 2:
                return lambda a, b: a.replace_feature(a.features + b.features)
            case "add":  # VoxelNeXt stacks the rows, and the bev after it sums those that repeat.
                return lambda *parts: self._tensor(
                    torch.cat([x.features for x in parts]),
                    torch.cat([x.indices for x in parts]),
                    shape,
                )
            case "rescale":
                factors = torch.tensor([1, *[layer.factor] * 3], dtype=torch.int32)
                return lambda x: self._tensor(x.features, x.indices * factors, shape)
            case "bev" if layer.reduce == "sum":
                return lambda x: self._summed_columns(x, shape)
            case "bev":
                return lambda x: x.dense().permute(0, 1, 4, 2, 3).flatten(1, 2).contiguous()
            case "densify":
                return lambda image: image
        raise NotImplementedError(layer.op)

    def _tensor(self, features: torch.Tensor, coords: torch.Tensor, shape: list[int]) -> Any:
        return self._spconv.SparseConvTensor(features, coords, shape, 1)

    def _summed_columns(self, x: Any, shape: list[int]) -> Any:
        cells, rows = torch.unique(x.indices[:, :3], dim=0, return_inverse=True)
        sums = x.features.new_zeros(len(cells), x.features.shape[1])
        return self._tensor(sums.index_add_(0, rows, x.features), cells, shape)

    def _convolution(self, node: Node, weights: dict[str, Any]) -> Layer:
        assert node.geometry is not None
        weight, geometry, axes = weights["weight"], node.geometry, node.output.axes
        sizes, bias = (weight.shape[1], weight.shape[0], geometry.kernel), "bias" in weights
        if node.layer.op == "subm_conv":
            key = f"{node.output.stride}{geometry.kernel}"
            module = getattr(self._spconv, f"SubMConv{axes}d")(*sizes, bias=bias, indice_key=key)
        else:
            kind = getattr(self._spconv, f"SparseConv{axes}d")
            module = kind(*sizes, geometry.stride, geometry.padding, bias=bias)
        # spconv reads a 1x1 kernel's memory as [in, out], whatever its shape says.
        stored = weight.flatten(1).T if geometry.volume == 1 else weight.movedim(1, -1)
        module.load_state_dict(weights | {"weight": stored.reshape(module.weight.shape)})
        trained: Layer = module.train()  # In eval() the CPU build refuses a bias.
        return trained


def _dense(node: Node, weights: dict[str, Any]) -> Layer:
    layer: Any = node.layer
    geometry: Any = node.geometry
    match layer.op:
        case "subm_conv" | "conv":
            return lambda x: functional.conv2d(
                x, stride=geometry.stride, padding=geometry.padding, **weights
            )
        case "conv_transpose":
            weight = weights["weight"].transpose(0, 1).contiguous()
            return lambda x: functional.conv_transpose2d(x, weight, stride=geometry.stride)
        case "batch_norm":
            return lambda x: functional.batch_norm(x, eps=layer.eps, **weights)
        case "relu":
            return torch.relu_
        case "concat":
            return lambda *parts: torch.cat(parts, dim=1)
    raise NotImplementedError(layer.op)


def as_rows(result: Any) -> tuple[Any, Any]:
    """The sites and the rows of an image or of a sparse tensor."""
    if not isinstance(result, torch.Tensor):
        return result.indices.numpy(), result.features.numpy()
    cells = np.indices((1, *result.shape[2:])).reshape(3, -1).T
    return cells, result[0].flatten(1).T.numpy()
