"""Where there is a GPU. test_cuda_emulated.py runs these on the emulator too."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.diffing import DIFF, LAYERS, OtherEngine
from support.networks import assert_same_bits, load, random_network, scattered, write_config

from spcli import nn
from spcli.backends.bridge import CudaBridge
from spcli.backends.devices import gpu_devices
from spcli.diff import sides

pytestmark = [
    pytest.mark.skipif(not gpu_devices(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::spcli.SpcliWarning"),
]


@pytest.mark.parametrize("seed", range(400, 425))
def test_a_random_network_has_the_cpus_bits(seed):
    layers, tensor = random_network(seed)
    on_gpu, on_cpu = (load(layers, device=name).run(tensor, ["all"]) for name in ("cuda", "cpu"))
    assert_same_bits(on_gpu, on_cpu)


def test_the_commands(cli, monkeypatch):
    OtherEngine()
    monkeypatch.setattr(sides, "gpu_devices", gpu_devices)
    report = cli(*DIFF, "--json").json
    assert (report["verdict"], report["against"]) == ("identical", "cuda:0, fp32")
    assert (
        cli(*DIFF, "--device", "cuda", "--precision", "fp16", "--json").json["verdict"]
        == "rounding"
    )
    assert cli(*DIFF, "--grad", "--json").json["verdict"] == "identical"
    cli("check", *DIFF[1:], "--device", "cuda", "--precision", "fp16")
    reports = (cli("run", *DIFF[1:], "--device", name, "--json").json for name in ("cuda", "cpu"))
    on_gpu, on_cpu = ([layer["flops"] for layer in r["files"][0]["layers"]] for r in reports)
    assert on_gpu == on_cpu


def trained_once(place):
    network = nn.Network(write_config(LAYERS, input={"channels": 3, "axes": 3})).to(place)
    tensor = nn.SparseTensor.batch([scattered(0, 700, (12, 11, 10), 3)], place)
    scores = network(tensor)["head"].features
    scores.backward(scores.detach())
    found = [scores.detach(), *(p.grad for p in network.parameters()), *network.buffers()]
    return [values.cpu().numpy().tobytes() for values in found]


def test_torch_modules_have_the_cpus_bits(monkeypatch):
    expected = trained_once("cpu")
    if "EMULATOR_ORDER" in os.environ:  # Its memory is the host's, so torch needs no GPU.
        bridge = CudaBridge(0, 0)

        def shared(lent, device):
            interface = lent.__cuda_array_interface__ | {"version": 3}
            return torch.from_numpy(
                np.asarray(SimpleNamespace(__array_interface__=interface, o=lent))
            )

        monkeypatch.setattr("spcli.backends.autograd.bridge_to", lambda _: bridge)
        monkeypatch.setattr(torch, "as_tensor", shared)
        assert trained_once("cpu") == expected
    elif torch.cuda.is_available():
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                assert trained_once("cuda") == expected
    else:
        pytest.skip("this torch has no CUDA")


@pytest.mark.parametrize("preset", ["second", "centerpoint", "minkunet"])
def test_a_preset_at_full_size(cli, preset):
    for name in ("cuda", "cpu"):
        cli("run", preset, "sample:street", "--device", name, "-o", f"{name}.npz")
    assert cli("compare", "cuda.npz", "cpu.npz", "--json").json["verdict"] == "identical"
    cli("diff", preset, "sample:street", "--device", "cuda", "--precision", "fp16")
