"""Where there is a GPU. test_cuda_emulated.py runs these on the emulator too."""

import pytest
from support.diffing import DIFF, OtherEngine
from support.networks import assert_same_bits, load, random_network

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
    cli("check", *DIFF[1:], "--device", "cuda", "--precision", "fp16")
    reports = (cli("run", *DIFF[1:], "--device", name, "--json").json for name in ("cuda", "cpu"))
    on_gpu, on_cpu = ([layer["flops"] for layer in r["files"][0]["layers"]] for r in reports)
    assert on_gpu == on_cpu


@pytest.mark.parametrize("preset", ["second", "centerpoint", "minkunet"])
def test_a_preset_at_full_size(cli, preset):
    for name in ("cuda", "cpu"):
        cli("run", preset, "sample:street", "--device", name, "-o", f"{name}.npz")
    assert cli("compare", "cuda.npz", "cpu.npz", "--json").json["verdict"] == "identical"
    cli("diff", preset, "sample:street", "--device", "cuda", "--precision", "fp16")
