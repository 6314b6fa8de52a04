"""What scripts for a GPU do. Each function checks one area, and the names of all are printed."""

import io
import pickle
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import spconv.pytorch as spconv
import torch
import torch.distributed.nn  # If imported later, its default arguments hold the process group.
from torch import nn
from torch.cuda import Event

GPU = torch.device("cuda:0")


def moves():
    x = torch.arange(4.0)
    moved = [x.cuda(), x.cuda(1, non_blocking=True), x.to("cuda:1"), x.to(GPU), x.to(0)]
    moved += [x.to(device=GPU), x.pin_memory(), x.cpu(), x.to("cpu"), x.to(x.get_device())]
    moved += [torch.as_tensor(x.numpy(), device="cuda")]
    for each in moved:
        assert each.is_cpu and torch.equal(each, x)
        each += 1  # On a GPU, this leaves x as it is.
    assert x.tolist() == [0, 1, 2, 3] and x.to(x.device) is x
    assert x.to(GPU, torch.int16).dtype == x.to(dtype=torch.int16, device=0).dtype == torch.int16
    assert x.to("meta").is_meta and x.to(torch.float64).dtype == torch.float64
    layer = nn.Linear(2, 3, device="cuda")
    weight = layer.weight
    assert layer.cuda().to(0).to(GPU, torch.float64).to(device="cuda").weight is weight
    assert weight.dtype == torch.float64


def constructors():
    x = torch.ones(2, device="cuda", pin_memory=True)
    made = [torch.tensor([1], device=GPU), torch.zeros_like(x, device=0), x.new_ones(1, device=GPU)]
    made += [torch.fft.fftfreq(4, device=GPU), torch.normal(0, 1, (2,), device=GPU)]
    made += [torch.cuda.FloatTensor(3), x.type(torch.cuda.IntTensor)]
    with torch.device("cuda"):
        made.append(torch.ones(1))
    torch.set_default_device("cuda")
    made.append(nn.Linear(1, 1).weight)
    torch.set_default_device("meta")
    assert torch.ones(1).is_meta
    torch.set_default_device(None)
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert all(each.is_cpu for each in made)
    assert x.type("torch.cuda.LongTensor").dtype == torch.int64 and x.type() == "torch.FloatTensor"
    assert isinstance(x.cuda(), torch.cuda.FloatTensor)
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def random_numbers():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator)
    first = torch.rand(3, generator=generator, device="cuda")
    torch.cuda.manual_seed_all(3)
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng(devices=[0]):
        assert torch.equal(torch.rand(3, device="cuda"), first)
    torch.rand(3)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="cuda"), first)


def checkpoints():
    file = io.BytesIO()
    torch.serialization.register_package(1, lambda _: "cuda:3", lambda *_: None)
    torch.save(torch.arange(3), file)  # Its storage is now tagged as on a GPU.
    assert b"cuda:3" in file.getvalue()
    for place in (None, "cuda", GPU, {"cuda:3": "cuda:0"}, lambda storage, _: storage.cuda(0)):
        assert torch.load(io.BytesIO(file.getvalue()), place).tolist() == [0, 1, 2]


def mixed_precision():
    layer, x = nn.Linear(4, 4).cuda(), torch.ones(100_000, 4)
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(x[:1]).dtype == torch.bfloat16
    with torch.cuda.amp.autocast():
        assert torch.is_autocast_enabled() and layer(x[:1]).dtype == torch.float16
        assert x.half().sum() == 400_000  # As on CUDA, where float16 would overflow.
        with torch.autocast("cuda", enabled=False):
            assert layer(x[:1]).dtype == torch.float32
        loss = layer(x[:1]).softmax(1)[0, 0]
    assert loss.dtype == torch.float32 and not torch.is_autocast_enabled()
    scaler, before = torch.cuda.amp.GradScaler(4.0), layer.bias.clone()
    scaled = scaler.scale(loss)
    scaled.backward()
    scaler.step(torch.optim.Adam(layer.parameters(), fused=True))
    scaler.update()
    assert scaled == 4 * loss and not torch.equal(layer.bias, before)


def streams_and_counters():
    cuda = torch.cuda
    assert cuda.is_available() and cuda.device_count() == 1 and cuda.current_device() == 0
    start, end, stream = Event(enable_timing=True), cuda.Event(True), cuda.Stream()
    cuda.set_device(0)
    start.record()
    with cuda.device(0), cuda.stream(stream), cuda.nvtx.range("step"):
        time.sleep(0.02)
    cuda.current_stream().wait_stream(stream)
    torch.ones(1).record_stream(stream)
    stream.record_event(end).synchronize()
    cuda.synchronize()
    assert start.elapsed_time(end) >= 20
    cuda.profiler.start()
    assert cuda.memory_usage() == 0 and cuda.memory_snapshot() == []
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == cuda.memory.memory_reserved(0) == 0
    assert cuda.mem_get_info()[1] == cuda.get_device_properties(0).total_memory > 0


class Samples:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(index).cuda()


def threads_and_processes():
    results = []
    thread = threading.Thread(target=lambda: results.append(Samples()[1]))
    thread.start()
    thread.join()
    for start in ("fork", "spawn"):
        options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": start}
        results += torch.utils.data.DataLoader(Samples(), **options)
    assert [int(each) for each in results] == [1, 0, 1, 0, 1]
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(1).cuda()"], check=True)


def parallel_models():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(3, 2, device=GPU)
    assert torch.equal(nn.DataParallel(layer, device_ids=[0, 1])(x), layer(x))
    store = Path("store").absolute().as_uri()
    torch.distributed.init_process_group("nccl", store, rank=0, world_size=1)
    nn.parallel.DistributedDataParallel(layer, [0], output_device=0)(x).sum().backward()
    torch.distributed.barrier(device_ids=[0])
    torch.distributed.destroy_process_group()
    assert layer.bias.grad.tolist() == [3, 3]


def shifted(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x).to(x.device) + torch.arange(2, device=x.device) + x.new_ones(1)


def compilers():
    assert torch.jit.script(shifted)(torch.ones(2)).tolist() == [1, 2]
    compiled = torch.compile(lambda x: shifted(x.cuda()), backend="eager")
    assert compiled(torch.ones(2)).tolist() == [1, 2]


def sparse_layers():
    voxelize = spconv.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 9, 1, device=GPU)
    voxels, sites, _ = voxelize(torch.from_numpy(np.eye(3, dtype="f")).cuda())
    x = spconv.SparseConvTensor(voxels[:, 0], nn.functional.pad(sites, (1, 0)), [4, 4, 4], 1)
    assert spconv.SubMConv3d(3, 5, 3).cuda()(x).features.shape == (3, 5)


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*(CUDA is not|accelerator|pin_memory)")
    for name in sys.argv[1:]:
        globals()[name]()
        print(name)
