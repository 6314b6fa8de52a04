"""One small network in each of three APIs, for the tests of how they work with torch."""

import gc
import weakref

import torch
import torch.distributed.nn  # If imported later, its default arguments hold the process group.
from torch.nn.parallel import DistributedDataParallel

from spcli import nn
from spcli.compat.spconv import modules
from support.networks import scattered, write_config

spconv = modules()["spconv.pytorch"]
APIS = ("modules", "network", "spconv")
SHAPE = (9, 7, 6)


class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [{"op": "subm_conv", "out": 8, "kernel": 3}, {"op": "batch_norm"}, {"op": "silu"}]
        layers += [{"name": "last", "op": "conv", "out": 5, "kernel": 2, "stride": 2, "bias": True}]
        self.network = nn.Network(write_config(layers, input={"channels": 3, "axes": 3}))

    def forward(self, tensor):
        return self.network(tensor)["last"]


def model(api):
    torch.manual_seed(0)
    if api == "network":
        return Wrapped()
    if api == "modules":
        last = nn.Conv(8, 5, 2, 2, bias=True)
        return torch.nn.Sequential(nn.SubmConv(3, 8, 3), nn.BatchNorm(8), nn.SiLU(), last)
    first, last = spconv.SubMConv3d(3, 8, 3, bias=False), spconv.SparseConv3d(8, 5, 2, 2)
    return spconv.SparseSequential(first, torch.nn.BatchNorm1d(8), torch.nn.SiLU(), last)


def tensor_of(api, *seeds, dtype=torch.float32):
    """A sample for each seed, with unequal sizes, and with its rows in reverse."""
    batch = nn.SparseTensor.batch([scattered(seed, 90 + 40 * seed, SHAPE, 3) for seed in seeds])
    coords, features = batch.coords.flip(0), batch.features.flip(0).to(dtype)
    if api == "spconv":
        return spconv.SparseConvTensor(features, coords, SHAPE, len(seeds))
    return nn.SparseTensor(coords, features, SHAPE)


def step(module, tensor, call=None):
    """The result, and the parameters' gradients."""
    module.zero_grad()
    result = (call or module)(tensor).features
    result.float().sin().sum().backward()
    return [result.detach(), *(parameter.grad for parameter in module.parameters())]


class Samples(torch.utils.data.Dataset):
    """Its workers run a layer, so each tensor that they send has kernel maps."""

    def __init__(self):
        self.modules = {api: model(api).eval() for api in APIS}

    def __len__(self):
        return 3

    @torch.no_grad()
    def __getitem__(self, index):
        return {api: module(tensor_of(api, index)) for api, module in self.modules.items()}


def train_in_a_group(rank):
    """Save what each API gives for this process's sample."""
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore("store", 2), rank=rank, world_size=2
    )
    group = weakref.ref(torch.distributed.group.WORLD)
    torch.save(train_in_parallel(rank), f"rank{rank}")
    gc.collect()
    torch.distributed.destroy_process_group()
    assert group() is None, "gloo's threads are still running, and can abort the exit"


def train_in_parallel(rank):
    found = {}
    for api in APIS:
        plain, synced = (torch.load(api, weights_only=False) for _ in range(2))
        synced, tensor = torch.nn.SyncBatchNorm.convert_sync_batchnorm(synced), tensor_of(api, rank)
        if api == "spconv":  # On the CPU, torch refuses to wrap its own SyncBatchNorm.
            values = step(synced, tensor)
            for gradient in values[1:]:
                torch.distributed.all_reduce(gradient.div_(2))
        else:
            values = step(DistributedDataParallel(synced), tensor)
        plain = DistributedDataParallel(plain, find_unused_parameters=api != "spconv")
        step(plain, tensor)  # A second step fails if the first left any gradient unreduced.
        found[api] = values, list(synced.buffers()), step(plain, tensor)
    return found
