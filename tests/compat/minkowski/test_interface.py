"""What `scenarios.py` cannot compare: where MinkowskiEngine crashes, refusals, torch's tools."""

import copy
import importlib
import pickle
import sys

import pytest
import torch
from torch.testing import assert_close

from spcli.errors import SpcliError


def line(me, *rows, **more):
    """A tensor of one axis and one channel, from rows of (batch, x, value)."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 3)
    return me.SparseTensor(table[:, 2:], table[:, :2], **more)


def values(tensor):
    return tensor.F.flatten().tolist()


def test_each_way_to_import_a_name_gives_one_object(me, monkeypatch):
    for path in ("MinkowskiOps", "MinkowskiEngine.MinkowskiOps"):
        module = importlib.import_module(path)
        assert (module.cat, module.SparseTensor) == (me.cat, me.SparseTensor)
    importlib.import_module("MinkowskiEngine.MinkowskiConvolution")
    assert issubclass(me.MinkowskiConvolution, torch.nn.Module)
    assert importlib.import_module("MinkowskiEngineBackend._C").RegionType(1).name == "HYPER_CROSS"
    for name in ("utils", "utils.gradcheck"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    assert importlib.import_module("utils.gradcheck").gradcheck is me.utils.gradcheck.gradcheck


def test_what_is_lacking_imports_and_fails_on_use(me):
    from MinkowskiEngine.utils.coords import get_coords_map

    with pytest.raises(NotImplementedError, match="get_coords_map is not supported"):
        get_coords_map(None, None)
    assert not hasattr(me, "MinkowskiDepthwiseConvolution")  # Only a fork has it.


def test_summary_counts_the_parameters_of_each_call(me, tensor, capsys):
    model = torch.nn.Sequential(
        me.MinkowskiConvolution(3, 2, 3, bias=True, dimension=3), me.MinkowskiLinear(2, 5)
    )
    model[1].requires_grad_(False)
    assert me.utils.summary(model, x := tensor()) == (164 + 15, 164)
    assert f"MinkowskiConvolution [{len(x)}, 2] 164" in " ".join(capsys.readouterr().out.split())


def test_a_scripts_own_layer_can_be_made_from_the_kernel_map(me, tensor):
    x, layer = tensor(), me.MinkowskiChannelwiseConvolution(3, [3, 2, 1], dimension=3)
    key, window = x.coordinate_map_key, layer.kernel_generator
    region, offsets, volume = window.get_kernel(x.tensor_stride, False)
    pairs = x.coordinate_manager.kernel_map(key, key, 1, window.kernel_size, 1, region, offsets)
    result = torch.zeros_like(x.F)
    for offset in range(volume):
        inputs, outputs = pairs[offset].long()
        result[outputs] += x.F[inputs] * layer.kernel[offset]
    assert_close(result, layer(x).F)


def test_custom_offsets_count_in_steps_of_the_tensor_stride(me):
    offsets = torch.IntTensor([[2], [-1]])
    window = me.KernelGenerator(
        region_type=me.RegionType.CUSTOM, region_offsets=offsets, dimension=1
    )
    layer = me.MinkowskiConvolution(1, 1, kernel_generator=window, dimension=1)
    layer.load_state_dict({"kernel": torch.tensor([10.0, 100]).view(2, 1, 1)})
    assert values(layer(line(me, (0, 4, 3), (0, 0, 1), (0, 2, 2), tensor_stride=2))) == [
        200,
        30,
        100,
    ]


def test_a_sample_keeps_its_place_when_it_is_pruned_away(me):
    x = line(me, (2, 0, 5), (0, 0, -1), (0, 1, -3), (3, 0, 7))
    kept = me.MinkowskiPruning()(x, torch.tensor([True, True, True, False]))
    assert [len(part) for part in kept.decomposed_features] == [2, 0, 1, 0]
    pooled = me.MinkowskiGlobalMaxPooling()(kept)
    assert (pooled.C[:, 0].tolist(), values(pooled)) == ([0, 2, 3], [-1, 5, 0])
    assert values(me.MinkowskiBroadcastAddition()(kept, pooled)) == [10, -2, -4]
    assert values(me.MinkowskiStableInstanceNorm(1)(kept)) == pytest.approx([0, 1, -1], abs=1e-5)


def test_a_tensor_without_sites_passes_through_every_layer(me, tensor):
    x = tensor()
    empty = me.MinkowskiPruning()(x, torch.zeros(len(x), dtype=torch.bool))
    layers = torch.nn.Sequential(
        me.MinkowskiConvolution(3, 4, 3, 2, dimension=3),
        me.MinkowskiInstanceNorm(4),
        me.MinkowskiMaxPooling(2, 2, dimension=3),
        me.MinkowskiChannelwiseConvolution(4, 3, dimension=3),
        me.MinkowskiGenerativeConvolutionTranspose(4, 2, 2, 2, dimension=3),
        me.MinkowskiConvolution(2, 5, 1, dimension=3),
    )
    for given in (empty, me.SparseTensor(torch.zeros(0, 3), torch.zeros(0, 4))):
        result = layers(given)
        assert (result.C.shape, result.F.shape) == ((0, 4), (0, 5))
        assert not result.features_at_coordinates(torch.zeros(2, 4)).any()
        result.F.sum().backward()
        assert not layers[0].kernel.grad.any()


def test_a_field_is_sliced_at_any_stride(me):
    coords = torch.tensor([[0, 3.5], [0, -0.5], [0, 2.2], [0, 0.1], [0, 3.9]])
    field = me.TensorField(torch.tensor([[-1.0], [-2], [-4], [-8], [-3]]), coords)
    x = field.sparse()
    coarse = me.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert values(coarse.slice(field)) == [-6, -2, -6, -8, -6]
    assert values(me.MinkowskiGlobalSumPooling()(x).slice(field)) == [-16] * 5
    assert values(field * field + field) == [0, 2, 12, 56, 6]

    kept = me.MinkowskiPruning()(x, x.C[:, 1] >= 2)
    assert values(kept.slice(field)) == [-2, 0, -4, 0, -2]
    modes = me.SparseTensorQuantizationMode
    for mode, expected in ((modes.UNWEIGHTED_SUM, -4), (modes.MAX_POOL, -1), (modes(0), -1)):
        assert values(field.sparse(1, kept.coordinate_map_key, mode)) == [expected, -4]


def test_coordinates_are_copied_both_ways(me):
    coords = torch.IntTensor([[0, 0], [0, 1]])
    x = me.SparseTensor(torch.ones(2, 1), coords)
    coords[1, 1] = x.C[1, 1] = 9
    pooled = me.MinkowskiSumPooling(3, dimension=1)(x)
    assert (pooled.C.tolist(), values(pooled)) == ([[0, 0], [0, 1]], [2, 2])


def test_tensors_can_share_a_manager_by_default(me):
    modes = me.SparseTensorOperationMode
    me.set_sparse_tensor_operation_mode(modes.SHARE_COORDINATE_MANAGER)
    try:
        assert values(line(me, (0, 0, 1), (0, 1, 2)) + line(me, (0, 1, 5))) == [1, 7]
    finally:
        me.set_sparse_tensor_operation_mode(modes.SEPARATE_COORDINATE_MANAGER)
        me.clear_global_coordinate_manager()


REFUSED = {
    "different coordinate managers": lambda me, x: x + line(me, (0, 0, 1)),
    "same coordinate map key": lambda me, x: me.cat(
        x, me.MinkowskiAvgPooling(2, 2, dimension=1)(x)
    ),
    "takes 2 channels": lambda me, x: me.MinkowskiConvolution(2, 2, 3, dimension=1)(x),
    "has dimension=3": lambda me, x: me.MinkowskiConvolution(1, 2, 3, dimension=3)(x),
    "not a multiple": lambda me, x: me.MinkowskiConvolutionTranspose(1, 2, 2, 2, dimension=1)(x),
    "must be positive": lambda me, x: me.MinkowskiConvolution(1, 2, dimension=1),
    "one bool for each": lambda me, x: me.MinkowskiPruning()(x, torch.ones(2)),
    "no site below": lambda me, x: x.dense(),
    "beyond int32": lambda me, x: line(me, (0, float("nan"), 1)),
    "duplicate sites": lambda me, x: line(
        me, (0, 0, 1), (0, 0, 2), quantization_mode=me.SparseTensorQuantizationMode.NO_QUANTIZATION
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(me, message):
    with pytest.raises(SpcliError, match=message):
        REFUSED[message](me, line(me, (0, -1, 1), (0, 2, 2)))


def small_network(me, axes=3):
    cross = me.KernelGenerator(3, region_type=me.RegionType.HYPER_CROSS, dimension=axes)
    return torch.nn.Sequential(
        me.MinkowskiConvolution(3, 4, [2, 3, 1, 2][:axes], 2, bias=True, dimension=axes),
        me.MinkowskiBatchNorm(4),
        me.MinkowskiTanh(),
        me.MinkowskiChannelwiseConvolution(4, kernel_generator=cross, dimension=axes),
        me.MinkowskiMaxPooling(3, dimension=axes),
        me.MinkowskiConvolutionTranspose(4, 2, 3, 2, dimension=axes),
        me.MinkowskiConvolution(2, 3, 1, dimension=axes),
    )


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_float64_agrees_with_the_core(me, tensor, axes):
    x, model = tensor(axes), small_network(me, axes)
    expected = model(x).F
    assert_close(model.double()(x.double()).F, expected.double(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("axes", [3, 4])
def test_sites_too_far_apart_for_the_cores_keys(me, tensor, axes):
    x, model = tensor(axes), small_network(me, axes).eval()
    model.append(me.MinkowskiGenerativeConvolutionTranspose(3, 2, 2, dimension=axes))
    near, shift = model(x), torch.IntTensor([0, *[2**30] * axes])
    both = model(me.SparseTensor(x.F.repeat(2, 1), torch.cat([x.C, x.C + shift])))
    is_far = both.C[:, 1] > 2**29
    for rows, coords in ((~is_far, near.C), (is_far, near.C + shift)):
        assert torch.equal(both.C[rows], coords)
        assert_close(both.F[rows], near.F)


def test_a_function_class_passes_gradcheck(me, tensor):
    from MinkowskiEngine.utils.gradcheck import gradcheck

    x, out_key = tensor(1, 2, torch.float64), me.CoordinateMapKey(2)
    layer = me.MinkowskiConvolution(2, 3, 3, 2, dimension=1).double()
    settings = layer.kernel_generator, None, x.coordinate_map_key, out_key, x.coordinate_manager
    assert gradcheck(
        me.MinkowskiConvolutionFunction, (x.F.requires_grad_(), layer.kernel, *settings)
    )
    assert out_key == layer(x).coordinate_map_key


def test_models_and_tensors_can_be_copied_and_pickled(me, tensor):
    x, model = tensor(), small_network(me)
    expected = model(x).F
    for copied_model, copied in (copy.deepcopy((model, x)), pickle.loads(pickle.dumps((model, x)))):
        assert torch.equal(copied_model(copied).F, expected)


def test_fx_traces_each_layer_as_a_leaf(me, tensor):
    x, model = tensor(), small_network(me).eval()
    traced = torch.fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes].count("call_module") == len(model)
    assert torch.equal(traced(x).F, model(x).F)


def test_fx_traces_joins_gates_and_new_tensors(me, tensor):
    from MinkowskiEngine.modules.senet_block import SEBasicBlock

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.norm = SEBasicBlock(3, 3, reduction=1), me.MinkowskiInstanceNorm(6)
            self.prune, self.unite = me.MinkowskiPruning(), me.MinkowskiUnion()

        def forward(self, features, coords):
            field = me.TensorField(features, coords)
            x = field.sparse()
            x = self.norm(me.cat(x, self.block(x)))
            return self.unite(self.prune(x, x.F[:, 0] > 0), x).slice(field).F

    x, model = tensor(), Network().eval()
    assert torch.equal(torch.fx.symbolic_trace(model)(x.F, x.C), model(x.F, x.C))
