"""A spcli model as an ordinary spconv model, with maps shared as spconv's users share them."""

from collections.abc import Callable
from typing import Any

import torch
from peer_network import PeerNetwork

from spcli.ops import convolutions
from spcli.ops.layer import Node


class SpconvNetwork(PeerNetwork):
    """`library` is `spconv.pytorch`, or a module with its interface."""

    def __init__(self, library: Any, *arguments: Any) -> None:
        self._library = library
        super().__init__(*arguments)

    def wrap(self, coords: torch.Tensor, features: torch.Tensor) -> Any:
        return self._library.SparseConvTensor(features, coords, self.shape, 1)

    def convolution(self, node: Node, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
        return _convolution(self._library, node, weights)

    def take_relu(self, convolution: Any) -> bool:
        is_spconv = (
            isinstance(convolution, torch.nn.Module) and self._library.__name__ == "spconv.pytorch"
        )
        if not is_spconv or convolution.training or convolution.conv1x1:
            return False
        convolution.act_type = type(convolution.act_type).ReLU
        return True


def _convolution(spconv: Any, node: Node, weights: dict[str, torch.Tensor]) -> Callable[..., Any]:
    assert node.geometry is not None
    weight, geometry = weights["weight"], node.geometry
    sizes = (weight.shape[1], weight.shape[0], geometry.kernel)
    bias = "bias" in weights
    match node.layer:
        case convolutions.SubmConv():
            key = f"{node.output.stride}{geometry.kernel}"
            module = spconv.SubMConv3d(*sizes, bias=bias, indice_key=key)
        case convolutions.InverseConv(undo=undo):
            module = spconv.SparseInverseConv3d(*sizes, bias=bias, indice_key=undo)
        case _:
            module = spconv.SparseConv3d(
                *sizes, geometry.stride, geometry.padding, bias=bias, indice_key=node.name
            )
    # spconv reads a 1x1x1 kernel's memory as [in, out], whatever its shape says.
    stored = weight.flatten(1).T if geometry.volume == 1 else weight.movedim(1, -1)
    module.to(weight).load_state_dict(weights | {"weight": stored.reshape(module.weight.shape)})
    # In eval() the CPU build refuses a bias.
    trained: Callable[..., Any] = module.train(not weight.is_cuda)
    return trained
