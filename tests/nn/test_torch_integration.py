"""What torch's users do with any module, in `spcli.nn` and in spcli's spconv."""

import copy
import pickle
import socket
import sys

import pytest
import torch
from support.three_apis import APIS, Samples, model, step, tensor_of, train_in_a_group
from torch.utils.checkpoint import checkpoint

each_api = pytest.mark.parametrize("api", APIS)


def assert_equal(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert torch.equal(a, b)


def assert_near(found, expected, share):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.float(), b.float(), rtol=0, atol=share * b.abs().max().item())


@each_api
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_used_modules_and_tensors_can_be_copied(api, duplicate):
    module, tensor = model(api), tensor_of(api, 0, 1)
    expected = step(module, tensor)
    assert_equal(step(duplicate(module), duplicate(tensor)), expected)


@each_api
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_modules_and_inputs(api, dtype):
    expected = step(model(api), tensor_of(api, 0))
    found = step(model(api).to(dtype), tensor_of(api, 0, dtype=dtype))
    assert {values.dtype for values in found} == {dtype}
    assert_near(found, expected, 8 * torch.finfo(dtype).eps)


@each_api
def test_autocast_leaves_the_layers_in_float32_and_they_take_its_results(api):
    module, expected = model(api), step(model(api), tensor_of(api, 0))
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal(step(module, tensor_of(api, 0)), expected)
        found = step(module, tensor_of(api, 0, dtype=torch.bfloat16))
    assert [values.dtype for values in found[:2]] == [torch.bfloat16, torch.float32]
    assert_near(found, expected, 8 * torch.finfo(torch.bfloat16).eps)


@each_api
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(api, reentrant):
    module, tensor = model(api), tensor_of(api, 0)
    expected = step(module, tensor)
    module.zero_grad()
    on_sites = tensor.replace_feature if api == "spconv" else tensor.with_features
    features = tensor.features.clone().requires_grad_()
    result = checkpoint(lambda x: module(on_sites(x)).features, features, use_reentrant=reentrant)
    result.sin().sum().backward()
    assert_equal([result, *(parameter.grad for parameter in module.parameters())], expected)


@pytest.mark.slow
@each_api
def test_compiling_around_the_layers(api):
    module, graphs = model(api), []

    def forward(tensor):
        on_sites = tensor.replace_feature if api == "spconv" else tensor.with_features
        result = module(on_sites(tensor.features.tanh() * 2))
        on_sites = result.replace_feature if api == "spconv" else result.with_features
        return on_sites(torch.cos(result.features) + result.dense().sum() * 0.01) + result

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(forward, backend=backend)
    for seed in range(3):
        found = step(module, tensor_of(api, seed), compiled)
        assert_near(found, step(module, tensor_of(api, seed), forward), 1e-4)
    assert any("tanh" in graph for graph in graphs) and any("cos" in graph for graph in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loaders_workers_send_tensors(method):
    samples = Samples()
    expected = [samples[index] for index in range(3)]
    loader = torch.utils.data.DataLoader(
        samples, None, num_workers=2, multiprocessing_context=method, timeout=200
    )
    for found, wanted in zip(loader, expected, strict=True):
        assert_equal(*([each[api].dense() for api in APIS] for each in (found, wanted)))


@pytest.mark.slow
def test_two_processes_train_as_one_batch_does(monkeypatch):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    assert loopback in dict(socket.if_nameindex()).values()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    for api in APIS:
        torch.save(model(api), api)
    torch.multiprocessing.spawn(train_in_a_group, nprocs=2)
    ranks = [torch.load(f"rank{rank}") for rank in range(2)]
    for api in APIS:
        (first, buffers, averaged), (second, _, _) = (rank[api] for rank in ranks)
        together = model(api)
        expected = step(together, tensor_of(api, 0, 1))
        summed = [2 * gradient for gradient in first[1:]]
        assert_near([torch.cat([first[0], second[0]]), *summed], expected, 1e-5)
        assert_near(buffers, together.buffers(), 1e-5)
        alone = [step(model(api), tensor_of(api, rank))[1:] for rank in range(2)]
        assert_near(averaged[1:], [(a + b) / 2 for a, b in zip(*alone, strict=True)], 1e-6)


@each_api
def test_saved_tensors_may_come_back_with_other_strides(api):
    def transposed(values):
        axes = tuple(range(values.ndim))[::-1]
        return values.permute(axes).contiguous().permute(axes)

    expected = step(model(api), tensor_of(api, 0))
    with torch.autograd.graph.saved_tensors_hooks(lambda values: values, transposed):
        assert_near(step(model(api), tensor_of(api, 0)), expected, 1e-5)
