"""`capture` on spcli's MinkowskiEngine, and `--shadow` on the real one where it is installed."""

import json
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch
from support.capturing import DIFF, assert_draft_runs, drafted_ops
from support.scripts import spcli_exec, write_script

import spcli
from spcli.errors import SpcliWarning


def captured_ops(model, input):
    with torch.no_grad(), spcli.capture(model.eval(), "dump.npz"):
        model(input)
    return drafted_ops()


@pytest.mark.parametrize("axes", [2, 3, 4])
def test_a_u_net_is_drafted(me, tensor, axes):
    from MinkowskiEngine.modules.resnet_block import BasicBlock

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            cross = me.KernelGenerator(3, region_type=me.RegionType.HYPER_CROSS, dimension=axes)
            self.stem = me.MinkowskiConvolution(3, 4, kernel_generator=cross, dimension=axes)
            self.inner = torch.nn.Sequential(
                me.MinkowskiConvolution(4, 5, [2, 3, 1, 2][:axes], 2, bias=True, dimension=axes),
                BasicBlock(5, 5, dimension=axes),
                me.MinkowskiChannelwiseConvolution(5, [3, 2, 3, 1][:axes], dimension=axes),
                me.MinkowskiConvolutionTranspose(5, 2, [2, 3, 1, 2][:axes], 2, dimension=axes),
            )
            self.pool = me.MinkowskiMaxPooling(3, 3, dimension=axes)
            self.head = me.MinkowskiLinear(6, 2)

        def forward(self, x):
            x = self.stem(x)
            return self.head(self.pool(me.cat(self.inner(x), x)))

    model = Network()
    ops = captured_ops(model, tensor(axes))
    assert ops[-5:] == ["subm_conv", "inverse_conv", "concat", "max_pool", "linear"]
    assert_draft_runs(model)


def test_a_gate_and_a_pooled_head_are_drafted(me, tensor):
    from MinkowskiEngine.modules.senet_block import SELayer

    model = torch.nn.Sequential(
        me.MinkowskiConvolution(3, 4, 3, dimension=3),
        SELayer(4, 2),
        me.MinkowskiGlobalMaxPooling(),
        me.MinkowskiLinear(4, 2),
    )
    assert captured_ops(model, tensor())[-3:] == ["multiply", "global_pool", "linear"]
    assert_draft_runs(model)


def test_a_returned_field_is_its_voxels_layer_unless_its_points_are_changed(me, tensor):
    class Network(torch.nn.Sequential):
        def forward(self, field):
            return self[1](self[0](field.sparse()).slice(field))

    x, layer = tensor(), me.MinkowskiConvolution(3, 4, 2, 2, dimension=3)
    field = me.TensorField(x.F, x.C)
    assert captured_ops(Network(layer, torch.nn.Identity()), field) == ["conv"]
    with pytest.warns(SpcliWarning, match="could not be traced: .*linear"):
        assert captured_ops(Network(layer, me.MinkowskiLinear(4, 2)), field) == ["conv", "untraced"]


@pytest.mark.parametrize("kernel", [1, [3, 2, 1]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_groups_are_a_block_diagonal_kernel(me, tensor, kernel, dtype):
    first = me.MinkowskiConvolution(3, 4, 3, dimension=3)
    grouped = me.MinkowskiConvolution(4, 6, kernel, 2, groups=2, dimension=3)
    model = torch.nn.Sequential(first, grouped)
    assert captured_ops(model, tensor()) == ["subm_conv", "conv"]
    assert_draft_runs(model)
    whole, x = me.MinkowskiConvolution(4, 6, kernel, 2, dimension=3), first(tensor())
    whole.kernel.data = torch.stack([torch.block_diag(*k.chunk(2, 1)) for k in grouped.kernel])
    x = x.with_features(x.F.to(dtype))
    found, expected = (layer.to(dtype)(x).F for layer in (grouped, whole))
    torch.testing.assert_close(found, expected)
    slopes = (torch.autograd.grad(y.sin().sum(), x.F)[0] for y in (found, expected))
    torch.testing.assert_close(*slopes)


def test_sums_are_drafted_as_channelwise_convolutions(me, tensor, cli):
    model = torch.nn.Sequential(
        me.MinkowskiSumPooling(2, 2, dimension=3),
        me.MinkowskiPoolingTranspose(2, 2, dimension=3),
        me.MinkowskiGenerativeConvolutionTranspose(3, 2, 3, dimension=3),
    )
    assert captured_ops(model, tensor()) == ["conv", "inverse_conv", "conv_transpose"]
    assert cli(*DIFF).code == 0


@pytest.mark.slow
@pytest.mark.skipif(not PathFinder.find_spec("MinkowskiEngine"), reason="it is not installed")
def test_shadow_finds_the_one_faulty_layer():
    source = """
    import torch
    import MinkowskiEngine as ME

    class Faulty(ME.MinkowskiConvolution):
        def forward(self, x):
            return super().forward(x) * torch.tensor(1.01)

    torch.manual_seed(0)
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    model = torch.nn.Sequential(
        ME.MinkowskiConvolution(3, 4, kernel_generator=cross, dimension=3),
        ME.MinkowskiConvolution(4, 5, [2, 3, 2], 2, bias=True, dimension=3),
        ME.MinkowskiMaxPooling(3, 3, dimension=3),
        ME.MinkowskiPoolingTranspose(3, 3, dimension=3),
        Faulty(5, 5, 3, dimension=3),
        ME.MinkowskiChannelwiseConvolution(5, 3, dimension=3),
        ME.MinkowskiGenerativeConvolutionTranspose(5, 2, 2, 2, dimension=3),
        ME.MinkowskiConvolutionTranspose(2, 2, 3, dimension=3),
        ME.MinkowskiConvolution(2, 3, 1, dimension=3),
    )
    sites = (torch.rand(2, 9, 10, 11) < 0.2).nonzero().int() - torch.IntTensor([0, 4, 4, 4])
    model(ME.SparseTensor(torch.randn(len(sites), 3), sites.contiguous()))
    """
    spcli_exec("--shadow", "--report", "r.json", write_script(source), code=1)
    layers = json.loads(Path("r.json").read_text())["tensors"]
    assert [layer["verdict"] == "mismatch" for layer in layers] == [n == 4 for n in range(9)]
