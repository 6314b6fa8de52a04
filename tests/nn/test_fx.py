"""`torch.fx` records the sparse layers as leaves, so a graph gives any input's results."""

import copy

import pytest
import torch
from support.spconv_pair import SHAPE, ours, shuffled
from support.three_apis import model

from spcli import SpcliError, nn
from spcli.compat import torchsparse


class Doubled(ours.SubMConv3d):
    def forward(self, input):
        result = super().forward(input)
        return result.replace_feature(2 * result.features)


def in_spconv():
    hooked = ours.SubMConv3d(4, 4, 3)
    hooked.register_forward_hook(lambda module, inputs, result: result.minus())
    layers = ours.SubMConv3d(3, 4, 3), hooked, Doubled(4, 4, 3), ours.SparseBatchNorm(4)
    module = ours.SparseSequential(*layers, ours.SparseMaxPool3d(2))
    return module, lambda coords, features: ours.SparseConvTensor(features, coords, SHAPE, 2)


def in_torchsparse():
    library = torchsparse.modules("1.4")["torchsparse"]
    module = library.backbones.modules.SparseResBlock(3, 4, 3)
    return module, lambda coords, features: library.SparseTensor(features, coords.roll(-1, 1))


APIS = {
    "modules": lambda: (model("modules"), nn.SparseTensor),
    "network": lambda: (model("network"), nn.SparseTensor),
    "spconv": in_spconv,
    "torchsparse": in_torchsparse,
}


class FromRows(torch.nn.Module):
    def __init__(self, api):
        super().__init__()
        self.layers, self.make = APIS[api]()
        self.attribute = "F" if api == "torchsparse" else "features"

    def forward(self, coords, features):
        return getattr(self.layers(self.make(coords, features)), self.attribute)


@pytest.mark.parametrize("api", APIS)
def test_a_traced_model_gives_the_results_of_new_inputs(api):
    module = FromRows(api).eval()
    traced = copy.deepcopy(torch.fx.symbolic_trace(module))
    leaves = [traced.get_submodule(n.target) for n in traced.graph.nodes if n.op == "call_module"]
    assert any(kind in type(leaves[0]).__name__ for kind in ("Conv", "Network"))
    for given in (shuffled(ours, 1), shuffled(ours, 2, count=99)):
        rows = given.indices, given.features
        assert torch.equal(traced(*rows), module(*rows))


def test_a_layer_alone_is_refused():
    with pytest.raises(SpcliError, match="Put it in a module"):
        torch.fx.symbolic_trace(ours.SubMConv3d(3, 4, 3))
