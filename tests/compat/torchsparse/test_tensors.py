"""Operators, the layers without a kernel, datasets' helpers, and torch's habits."""

import copy
import os
import pickle
import sys
import warnings

import numpy as np
import pytest
import torch
from support.scripts import spcli_exec, write_script
from torch.utils.checkpoint import checkpoint

from spcli import SpcliError, SpcliWarning

A, B, C = [0, 5, 0, 0], [0, 1, 0, 0], [1, 0, 0, 0]


def test_tensors_combine_by_coordinate(ts, tensor):
    x, reordered = tensor([A, B], [[1], [2]]), tensor([B, A], [[10], [20]])
    with pytest.warns(SpcliWarning, match="added by coordinate"):
        assert (x + reordered).F.tolist() == [[21], [12]]
    assert (x + tensor([B], [[10]])).F.tolist() == [[1], [12]]
    union = x + tensor([C], [[7]])
    assert union.F.tolist() == [[2], [1], [7]]
    assert torch.equal(union.C, tensor([B, A, C]).C)
    assert ts.cat([x, reordered]).F.tolist() == [[1, 20], [2, 10]]
    with pytest.raises(SpcliError, match="same sites"):
        ts.cat([x, tensor([A, C])])
    with pytest.raises(SpcliError, match="strides"):
        x + tensor([C], stride=2)


def test_dense_has_the_channels_last(ts21, tensor):
    x = tensor([A, C], [[1, 2], [3, 4]], spatial_range=(2, 6, 1, 1))
    expected = torch.zeros(2, 6, 1, 1, 2)
    expected[0, 5, 0, 0], expected[1, 0, 0, 0] = x.F
    assert torch.equal(x.dense(), expected)
    with pytest.raises(SpcliError, match="1 sites lie outside"):
        tensor([A], spatial_range=(1, 5, 1, 1)).dense()


def test_norms_and_pools_take_each_sample_by_itself(ts, tensor):
    x = tensor([A, [2, 0, 0, 0], B], [[-1, 1], [4, 8], [-3, 3]])
    assert ts.nn.GlobalAvgPool()(x).tolist() == [[-2, 2], [0, 0], [4, 8]]
    assert ts.nn.GlobalMaxPool()(x).tolist() == [[-1, 3], [0, 0], [4, 8]]
    expected = torch.tensor([[-1, 1], [-(5**0.5), 5**0.5], [-3, 3]]) / 5**0.5
    torch.testing.assert_close(ts.nn.GroupNorm(1, 2)(x).F, expected)
    assert ts.nn.functional.leaky_relu(x, 0.5, False).F[:, 0].tolist() == [-0.5, 4, -1.5]


def test_quantizing_keeps_each_voxels_first_point(ts):
    points = np.array([[0.9, 0.1, 0.6], [-0.1, 1.2, 0.6], [0.6, 0.4, 0.7]], np.float32)
    quantize = ts.utils.quantize.sparse_quantize
    voxels, first, inverse = quantize(points, 0.5, return_index=True, return_inverse=True)
    moved = [[0, 2, 0], [2, 0, 0]] if ts.__version__ < "2.1" else [[-1, 2, 1], [1, 0, 1]]
    assert (voxels.tolist(), first.tolist(), inverse.tolist()) == (moved, [1, 0], [1, 0, 1])
    with pytest.raises(SpcliError, match="not finite"):
        quantize(points * np.nan)


def test_collating_follows_nested_dicts(ts, tensor):
    def sample(x):
        cloud = ts.SparseTensor(np.full((1, 1), x, np.float32), np.array([[x, 0, 0]], np.int32))
        return {"in": {"cloud": cloud}, "label": np.array([x]), "name": str(x)}

    batch = ts.utils.collate.sparse_collate_fn([sample(5), sample(0)])
    assert torch.equal(batch["in"]["cloud"].C, tensor([A, C]).C)
    assert (batch["label"].tolist(), batch["name"]) == ([[5], [0]], ["5", "0"])


@pytest.fixture
def network(ts, tensor):
    torch.manual_seed(0)
    sites = torch.ones(2, 4, 4, 4).nonzero()[torch.randperm(128)]
    conv = ts.nn.Conv3d
    layers = conv(3, 4), ts.nn.BatchNorm(4), conv(4, 5, 2, 2), conv(5, 2, 2, 2, transposed=True)
    return torch.nn.Sequential(*layers), tensor(sites, torch.randn(128, 3))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_of_a_tensor_can_still_go_back_up(network, clone):
    model, x = network
    coarse = model[:3](x)
    assert torch.equal(clone(model[3])(clone(coarse)).F, model(x).F)


def test_checkpointing_gives_the_same_gradients(network):
    model, x = network
    results = model(x), checkpoint(model, x, use_reentrant=False)
    plain, saved = (torch.autograd.grad(y.F.square().sum(), model.parameters()) for y in results)
    assert all(map(torch.equal, plain, saved))


def test_autocast_and_half_inputs(network):
    model, x = network
    exact = model(x).F
    with torch.autocast("cpu", torch.bfloat16):
        mixing = torch.eye(3)  # Autocast makes its product bfloat16.
        low = model(type(x)(x.F @ mixing, x.C)).F
    low.float().sum().backward()
    assert model[0].kernel.grad.dtype == torch.float32
    half = model.half()(x.half()).F
    assert (low.dtype, half.dtype) == (torch.bfloat16, torch.float16)
    for result in (low, half):
        torch.testing.assert_close(result.float(), exact, atol=0.03, rtol=0)


def test_sync_batch_norm_takes_the_place_of_batch_norm(network):
    model, x = network
    expected = copy.deepcopy(model)(x).F
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(converted[1], torch.nn.SyncBatchNorm)
    torch.testing.assert_close(converted(x).F, expected)


@pytest.mark.slow
def test_torch_compile_works_around_the_layers(ts, network):
    warnings.filterwarnings("ignore", module="torch")  # The compiler warns of its own doings.
    model, x = network
    model[2] = ts.backbones.modules.SparseResBlock(4, 5, 2, stride=2)
    assert torch.equal(torch.compile(model, backend="eager")(x).F, model(x).F)


@pytest.mark.slow
def test_two_processes_train_as_one_does_on_both_samples():
    write_script("""
        import gc, torch, torchsparse
        import torch.distributed as distributed
        import torch.distributed.nn  # If imported later, its default arguments hold the group.
        import torchsparse.nn as spnn

        def gradients(samples, wrap):
            torch.manual_seed(0)
            layers = spnn.Conv3d(2, 3), spnn.BatchNorm(3), spnn.ReLU(), spnn.GlobalAvgPool()
            model, sites = wrap(torch.nn.Sequential(*layers)), torch.ones(2, 3, 3, 3).nonzero()
            feats, own = torch.randn(54, 2), torch.isin(sites[:, 0], torch.tensor(samples))
            sites[:, 0] -= samples[0]
            model(torchsparse.SparseTensor(feats[own], sites[own].int())).square().mean().backward()
            return [parameter.grad for parameter in model.parameters()]

        def in_parallel(model):
            # In this order, since DistributedDataParallel refuses a SyncBatchNorm on the CPU.
            model = torch.nn.parallel.DistributedDataParallel(model)
            return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)

        def work(rank):
            store = distributed.FileStore("store", 2)
            distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
            expected = gradients([0, 1], lambda model: model)
            torch.testing.assert_close(gradients([rank], in_parallel), expected)
            gc.collect()
            distributed.destroy_process_group()  # Joins gloo's threads, which can abort the exit.

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    spcli_exec("script.py", env=os.environ | {"GLOO_SOCKET_IFNAME": loopback})
