"""Scripts and `spcli.nn` on the CUDA core: on a GPU, or on the emulator, with the host's memory."""

from functools import partial

import pytest
import torch
from support import three_apis
from support.gpu import EMULATED, counting, emulator_only, torch_gpu
from support.networks import write_config
from support.spconv_pair import assert_close, ours, shuffled

from spcli import nn
from spcli.backends.devices import gpu_devices
from spcli.compat import torchsparse

pytestmark = [
    pytest.mark.skipif(not gpu_devices(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::spcli.SpcliWarning"),
]
HALVES = torch.float16, torch.bfloat16


def given(device, channels=3, dtype=torch.float32):
    tensor = shuffled(ours, channels=channels)
    features = tensor.features.detach().to(device, dtype).requires_grad_()
    return ours.SparseConvTensor(features, tensor.indices.to(device), tensor.spatial_shape, 2)


def mixed_layers():
    torch.manual_seed(0)
    module = ours.SparseSequential(
        *(ours.SubMConv3d(3, 8, 3), torch.nn.BatchNorm1d(8), ours.SubMConv3d(8, 6, 1)),
        *(
            ours.SparseConv3d(6, 6, 3, 2, indice_key="key"),
            torch.nn.BatchNorm1d(6),
            torch.nn.ReLU(),
        ),
        *(
            ours.SubMConv3d(6, 6, 3, groups=6),
            ours.SubMConv3d(6, 4, [[0, 0, 1], [-1, 0, 0]], groups=2),
        ),
        *(ours.SparseInverseConv3d(4, 4, 3, "key"), ours.SparseMaxPool3d(2)),
    )
    for norm in (module[1], module[4]):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data.uniform_(0.2, 2)
    return module


def outcome(module, tensor):
    """The sites and features, and the gradients if they are enabled."""
    result = module(tensor)
    found = [result.indices, result.features]
    if torch.is_grad_enabled():
        result.features.mul_(1).backward(result.features.detach())  # In place, as a ReLU may be.
        found += [tensor.features.grad, *(parameter.grad for parameter in module.parameters())]
    return [values.detach().cpu() for values in found]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_float32_has_the_cpus_bits(mode, monkeypatch):
    if mode is not torch.enable_grad and "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("torch's batch norm rounds otherwise without an FMA")

    def bits_on(device):
        module = mixed_layers().to(device).train(mode is torch.enable_grad)
        with mode():
            return [values.numpy().tobytes() for values in outcome(module, given(device))]

    assert bits_on("cpu") == bits_on(torch_gpu(monkeypatch))


@pytest.mark.parametrize("rows", [0, 2, 1300])
@pytest.mark.parametrize("mode", ["training", "averaging", "frozen"])
def test_a_batch_norm_has_the_cpus_bits(rows, mode, monkeypatch):
    def bits_on(device):
        torch.manual_seed(0)
        norm = nn.BatchNorm(5)
        norm.momentum = None if mode == "averaging" else 0.3
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data.uniform_(0.2, 2)
        features = torch.randn(rows, 5) * torch.tensor([1, 0, 1e-3, 7, 1]) + torch.tensor(
            [0, 0.1, 1e3, -3, 9]
        )
        features, gradient = features.to(device).requires_grad_(), torch.randn(rows, 5).to(device)
        tensor = nn.SparseTensor(torch.arange(rows)[:, None] * torch.tensor([0, 1, 0]), features)
        result = norm.to(device).train(mode != "frozen")(tensor).features
        result.backward(gradient)
        found = result, features.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()
        return [values.numpy(force=True).tobytes() for values in found]

    assert bits_on("cpu") == bits_on(torch_gpu(monkeypatch))


def half_layers():
    torch.manual_seed(0)
    return ours.SparseSequential(ours.SubMConv3d(5, 16, 3), ours.SparseConv3d(16, 7, 2, 2))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_runs_on_the_tensor_cores_both_ways(dtype, autocast, monkeypatch):
    expected = outcome(half_layers(), given("cpu", 5))
    device, stored = torch_gpu(monkeypatch), torch.float32 if autocast else dtype
    if not EMULATED and dtype is torch.bfloat16 and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no bf16 tensor cores")
    core, borrowed = nn.autograd.backend_on(torch.device(device)).bridge.core, []

    def noting(call, features, *rest):
        borrowed.append(features.stored()[1])
        return call(features, *rest)

    for name in ("convolve", "weight_gradient"):
        monkeypatch.setattr(core, name, partial(noting, getattr(core, name)))
    with torch.autocast(device, dtype, enabled=autocast):
        found = outcome(half_layers().to(device, stored), given(device, 5, stored))
    assert borrowed == ["fp16" if dtype is torch.float16 else "bf16"] * 6
    assert [values.dtype for values in found[1:]] == [dtype] + [stored] * 5
    for values, wanted in zip(found[1:], expected[1:], strict=True):
        assert_close(values.float(), wanted, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("api", three_apis.APIS)
def test_a_half_precision_model_trains(api, monkeypatch):
    expected = three_apis.step(three_apis.model(api), three_apis.tensor_of(api, 0))
    device, tensor = torch_gpu(monkeypatch), three_apis.tensor_of(api, 0, dtype=torch.float16)
    if api == "spconv":
        tensor.features, tensor.indices = tensor.features.to(device), tensor.indices.to(device)
    module = three_apis.model(api).to(device, torch.float16)
    found = three_apis.step(module, tensor if api == "spconv" else tensor.to(device))
    assert {values.dtype for values in found} == {torch.float16}
    for values, wanted in zip(found, expected, strict=True):
        assert_close(values.float().cpu(), wanted, 8 * torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("channels", [3, 4], ids=["packed", "in place"])
@torch.no_grad()
def test_parameters_that_change_unseen_by_torch_are_used(channels, monkeypatch):
    device = torch_gpu(monkeypatch)
    layers = ours.SubMConv3d(channels, 8, 3), torch.nn.BatchNorm1d(8)
    module, tensor = ours.SparseSequential(*layers).to(device).eval(), given(device, channels)
    for values in (*module.parameters(), module[1].running_mean, module[1].running_var):
        before = module(tensor).features
        values.data.add_(0.5)
        assert not torch.equal(module(tensor).features, before)
        assert_close(module(tensor).features, module[1](module[0](tensor).features))


def test_indices_that_change_under_inference_mode_are_noticed(monkeypatch):
    device = torch_gpu(monkeypatch)
    layer = ours.SubMConv3d(3, 3, 3).to(device)
    with torch.inference_mode():
        first = given(device)
        first.spatial_shape = [30, 30, 30]
        for tensor in (layer(first), first):
            layer(tensor)
            tensor.indices[:, 1:] *= 2
            alone = tensor.features @ layer.weight[:, 1, 1, 1].T + layer.bias
            assert_close(layer(tensor).features, alone)


def spconv_block(dtype):
    layers = ours.SubMConv3d(16, 16, 3), torch.nn.BatchNorm1d(16), torch.nn.ReLU()
    return ours.SparseSequential(*layers).to(dtype).eval(), given("cpu", 16, dtype)


def network_block(dtype, memory_format=torch.channels_last_3d):
    layers = [{"op": "subm_conv", "out": 16, "kernel": 3}, {"op": "batch_norm"}]
    config = write_config(
        [*layers, {"name": "last", "op": "relu"}], input={"channels": 16, "axes": 3}
    )
    network, x = (
        nn.Network(config).to(dtype, memory_format=memory_format).eval(),
        given("cpu", 16, dtype),
    )
    return lambda tensor: network(tensor)["last"], nn.SparseTensor(x.indices, x.features)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("dtype", "operations"), [(torch.float32, 2), (torch.float16, 3)])
@pytest.mark.parametrize(
    ("block", "packs"),
    [
        (spconv_block, 0),
        (network_block, 0),
        (partial(network_block, memory_format=torch.contiguous_format), 1),
    ],
)
def test_a_convolution_with_its_norm_and_relu_is_one_launch(
    block, packs, mode, dtype, operations, monkeypatch
):
    emulator_only(monkeypatch)
    torch_gpu(monkeypatch)
    # Layers are not fused under a dispatch mode, such as the one that counts.
    monkeypatch.setattr("spcli.compat.spconv.epilogue._count_dispatch_modes", int)
    module, tensor = block(dtype)
    with mode():
        tensor = module(tensor)
        with counting() as counts:
            module(tensor)
    issued = counts["torch"] - counts["aten.detach.default"]  # The counting mode adds those.
    assert (counts["launch"], issued) == (1 + packs, operations + packs), counts
    assert not any(counts[call] for call in ("upload", "download", "synchronize", "memset"))


def test_a_training_step_leaves_torch_only_the_count_of_batches_to_compute(monkeypatch):
    emulator_only(monkeypatch)
    torch_gpu(monkeypatch)
    module = torch.nn.Sequential(nn.SubmConv(3, 8, 3), nn.BatchNorm(8), nn.ReLU())
    x = given("cpu")
    tensor = nn.SparseTensor(x.indices, x.features.detach())
    gradient = torch.ones(len(tensor), 8)
    with counting() as counts:
        module(tensor).features.backward(gradient)
    operations = {name.split(".")[1] for name in counts if name.startswith("aten.")}
    views = {"as_strided", "detach", "resize_", "select", "transpose", "view", "_unsafe_view"}
    assert operations - views == {"full", "add_"}  # The emulator's allocations are `full`.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_heights_that_the_host_finds_return_to_the_gpu(dtype, monkeypatch):
    layers = [{"name": "heights", "op": "height_above_floor", "widths": [1, 3]}]
    layers += [{"name": "last", "op": "concat", "from": ["input", "heights"]}]
    network = nn.Network(write_config(layers, input={"channels": 3, "axes": 3}))

    def run(device):
        x = given(device, 3, dtype)
        return network(nn.SparseTensor(x.indices, x.features))["last"].features

    expected, device = run("cpu"), torch_gpu(monkeypatch)
    with counting() as counts:
        found = run(device)
    assert found.device.type == device
    assert torch.equal(found.cpu(), expected)
    assert not EMULATED or counts["upload"] == 2  # The other is for sorting the rows.


def torchsparse_chain(version):
    library = torchsparse.modules(version)["torchsparse"]
    settings = [{}, {}, {}, {"kernel_size": 2, "stride": 2}, {}, {}]
    module = torch.nn.Sequential(*(library.nn.Conv3d(3, 3, **each) for each in settings))

    def run(tensor):
        coords = tensor.indices if version == "2.1" else tensor.indices.roll(-1, 1)
        extent = {"spatial_range": (2, *tensor.spatial_shape)} if version == "2.1" else {}
        return module(library.SparseTensor(tensor.features, coords, **extent))

    return run


def spconv_chain():
    layers = [ours.SubMConv3d(3, 3, 3) for _ in range(5)]
    return ours.SparseSequential(*layers[:3], ours.SparseConv3d(3, 3, 2, 2), *layers[3:])


def nn_chain():
    layers = [nn.SubmConv(3, 3, 3) for _ in range(5)]
    module = torch.nn.Sequential(*layers[:3], nn.Conv(3, 3, 2, 2), *layers[3:])
    return lambda x: module(nn.SparseTensor(x.indices.long(), x.features, x.spatial_shape)).coords


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("api", ["spconv", "nn", "1.4", "2.1"])
def test_each_new_set_of_sites_is_read_back_once(api, mode, monkeypatch):
    emulator_only(monkeypatch)
    device = torch_gpu(monkeypatch)
    run = {"spconv": spconv_chain, "nn": nn_chain}.get(api, lambda: torchsparse_chain(api))()
    with mode():
        tensor = given(device)
        for reader in ("numpy", "tolist", "item", "equal", "__bool__", "__int__"):
            monkeypatch.setattr(torch.Tensor, reader, None)
        monkeypatch.setattr(torch, "equal", None)
        with counting() as counts:
            run(tensor)
    assert counts["download"] == counts["synchronize"] == 2, counts
