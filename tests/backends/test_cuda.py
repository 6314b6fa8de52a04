"""Where there is a GPU. test_cuda_emulated.py runs these on the emulator too."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.diffing import DIFF, LAYERS, OtherEngine
from support.gpu import EMULATED, torch_gpu
from support.networks import assert_same_bits, load, random_network, scattered, write_config

from spcli import nn
from spcli.backends.compiled import SiteLimitError
from spcli.backends.devices import gpu_devices, open_device
from spcli.backends.protocol import Activation, Epilogue
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision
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


@pytest.mark.parametrize("seed", range(60))
def test_sites_and_maps_of_a_random_geometry(seed):
    rng = np.random.default_rng(seed)
    axes = (2, 3, 2, 3, 1, 3, 4, 3, 2, 4)[seed % 10]
    drawn = (tuple(rng.integers(*span, axes).tolist()) for span in ((1, 5), (1, 4), (0, 3), (1, 4)))
    geometry = Geometry(*drawn, transposed=seed % 3 == 0)
    if seed % 10 == 1:  # So many kernel offsets that the sites are sorted instead.
        geometry = Geometry((4, 5, 3), (4, 6, 3), (1, 0, 0), (1, 1, 1))
    if seed % 5 == 3 or seed % 20 == 6:
        listed = rng.permutation(list(np.ndindex(geometry.kernel)))[:6].tolist()
        geometry = replace(geometry, offsets=tuple(map(tuple, listed)))
    shape = (9, 14, 6, 5)[:axes] if seed % 4 == 0 else None
    rows = [1, 32, 150 if axes < 4 else 9][seed // 3 % 3]
    cells = rng.integers((0, -4, -4, -4, -1), (2, 9, 13, 4, 2), (rows, 5))[:, : 1 + axes]
    coords = np.int32(np.unique(cells, axis=0))
    values = rng.standard_normal((len(coords), 1), np.float32)

    def through(core):
        sites, features = core.load_sites(coords), core.load_features(values)
        reached = core.output_sites(sites, geometry, shape)
        pairs = core.kernel_map(sites, reached, geometry)
        there = core.pool(features, pairs, "sum")
        back = core.pool(there, pairs.reversed, "sum")
        return [each.tobytes() for each in (core.coords(reached), *map(core.values, (there, back)))]

    assert through(open_device("cuda")) == through(open_device("cpu"))


def test_too_many_sites_are_refused():
    core = open_device("cuda")
    spread = Geometry((3, 3), (3, 3), (0, 0), (1, 1), transposed=True)
    sites = core.load_sites(np.int32([[0, 0, 0], [0, 5, 5]]))
    with pytest.raises(SiteLimitError):
        core.output_sites(sites, spread, None, limit=17)
    assert len(core.output_sites(sites, spread, None, limit=18)) == 18


CUBE = Geometry((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1))


def two_convolutions(core, channels, precision, read_as):
    """Of small integers, whose sums are exact in any order and any precision."""
    rng = np.random.default_rng(channels)
    sites = core.load_sites(scattered(channels, 150, (9, 8, 7), 1).coords)
    pairs = core.kernel_map(sites, sites, CUBE)

    def integers(*shape):
        return np.float32(rng.integers(-1, 2, shape))

    first = core.load_kernel(integers(channels, 7, 3, 3, 3), integers(channels), precision)
    second = core.load_kernel(integers(5, channels, 3, 3, 3), None, precision)
    norm = [core.load_row(integers(channels)) for _ in range(2)]
    residual = core.load_features(integers(len(sites), channels))
    epilogue = Epilogue(norm, residual, Activation("relu"), read_as=frozenset(read_as))
    between = core.convolve(core.load_features(integers(len(sites), 7)), pairs, first, epilogue)[-1]
    return between, core.values(core.convolve(between, pairs, second, Epilogue())[-1])


@pytest.mark.parametrize("precision", [Precision.FP32, Precision.FP16, Precision.BF16])
@pytest.mark.parametrize("channels", [16, 20, 32, 48, 64, 80, 128])
def test_every_tile_width_with_its_fused_epilogue(channels, precision):
    gpu, cpu = open_device("cuda"), open_device("cpu")
    if precision not in gpu.precisions:
        pytest.skip(f"this GPU has no {precision}")
    gpu.narrow_tiles(False)
    arguments = channels, precision, {Precision.FP32, precision}
    (between, found), expected = (two_convolutions(core, *arguments) for core in (gpu, cpu))
    np.testing.assert_array_equal(gpu.values(between), expected[0])
    np.testing.assert_array_equal(found, expected[1])


@pytest.mark.parametrize(("ins", "outs", "groups"), [(19, 19, 19), (3, 6, 3), (6, 9, 3)])
def test_groups_and_their_weight_gradient(ins, outs, groups):
    def through(core):
        rng, tensor = np.random.default_rng(0), scattered(0, 400, (9, 8, 9), ins)
        sites, features = core.load_sites(tensor.coords), core.load_features(tensor.features)
        pairs = core.kernel_map(sites, sites, Geometry((1, 3, 2), (1, 1, 1), (0, 1, 0), (1, 1, 1)))
        weight, bias = rng.standard_normal((outs, ins // groups, 6)), rng.standard_normal(outs)
        other = core.load_features(rng.standard_normal((len(sites), outs)))
        epilogue = Epilogue(None, other, Activation("silu"), keep=(True, False, False))
        kernel = core.load_kernel(weight, bias, Precision.FP32, groups)
        summed, _, _, result = core.convolve(features, pairs, kernel, epilogue)
        found = summed, result, core.weight_gradient(features, other, pairs, groups)
        return [core.values(each).tobytes() for each in found]

    assert through(open_device("cuda")) == through(open_device("cpu"))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "max_from_zero"])
def test_a_global_pool_in_parts_has_the_bits_of_one_pass(reduce):
    rng = np.random.default_rng(0)
    coords = np.int32([[sample, i] for sample, n in enumerate((900, 3, 600)) for i in range(n)])
    values = np.float32(rng.standard_normal((len(coords), 7)))
    values[:, 1] = values[:, 1].round()  # Ties.
    values[:, 2] = -np.abs(values[:, 2])
    values[[5, 800], 3] = 1e18, -1e18  # One pass loses what lies between, and parts would not.
    values[[300, 400, 700, 1200], [4, 5, 6, 6]] = np.nan, np.inf, -np.inf, np.inf
    gradient = rng.standard_normal((3, 7))

    def through(core):
        sites, features = core.load_sites(coords), core.load_features(values)
        pooled = core.pool_samples(sites, features, reduce)[1]
        spread = core.pool_samples_gradient(core.load_features(gradient), sites, features, reduce)
        return [core.values(each).tobytes() for each in (pooled, spread)]

    assert through(open_device("cuda")) == through(open_device("cpu"))


def test_no_float32_copy_is_stored_that_nothing_reads():
    gpu, arguments = open_device("cuda"), (32, Precision.FP16, {Precision.FP16})
    between, found = two_convolutions(gpu, *arguments)
    np.testing.assert_array_equal(found, two_convolutions(open_device("cpu"), *arguments)[1])
    with pytest.raises(ValueError, match="not kept as float32"):
        gpu.values(between)


def test_rows_are_ordered_so_that_absent_offsets_are_skipped():
    core = open_device("cuda")
    # Two thirds of the sites are pairs along y, and between them lie lone ones.
    cells = [[0, 3 * x, y, 0] for x in range(1504) for y in (0, 1, 5)]
    sites = core.load_sites(np.int32(cells))
    pairs = core.kernel_map(sites, sites, CUBE)
    kernel = core.load_kernel(np.ones((48, 16, 3, 3, 3), np.float32), None, Precision.FP16)
    assert core.count_pairs(pairs) == 1504 * 5
    # In their own order, every group of eight rows would have all three offsets: 1.8x the work.
    assert 1 <= core.count_executed(pairs, kernel) / (1504 * 5 * 48 * 16) < 1.02


def test_two_threads_share_one_device():
    tensors = [scattered(seed, 200, (9, 8, 7), 90) for seed in range(6)]
    layers = [{"op": "conv", "out": 4, "kernel": 2, "stride": 2}]
    on_gpu, on_cpu = (load(layers, device=name) for name in ("cuda", "cpu"))
    on_gpu.run(tensors[0])
    with ThreadPoolExecutor(2) as pool:
        for tensor, found in zip(tensors, pool.map(on_gpu.run, tensors), strict=True):
            assert_same_bits(found, on_cpu.run(tensor))


def test_results_that_stay_on_the_device():
    if not EMULATED and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    core, tensor = open_device("cuda"), scattered(0, 50, (9, 8), 3)
    start = core.record_event()
    exported = core.export(core.load_sites(tensor.coords), core.load_features(tensor.features))
    assert core.milliseconds_between(start, core.record_event()) > 0
    for array, expected in zip(exported, (tensor.coords, tensor.features), strict=True):
        if EMULATED:
            interface = array.__cuda_array_interface__ | {"version": 3}
            found = np.asarray(SimpleNamespace(__array_interface__=interface))
        else:
            found = torch.as_tensor(array, device="cuda").cpu().numpy()
        np.testing.assert_array_equal(found, expected, strict=True)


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
    assert trained_once(torch_gpu(monkeypatch)) == expected
    if not EMULATED:
        with torch.cuda.stream(torch.cuda.Stream()):
            assert trained_once("cuda") == expected


@pytest.mark.parametrize("preset", ["second", "centerpoint", "minkunet"])
def test_a_preset_at_full_size(cli, preset):
    for name in ("cuda", "cpu"):
        cli("run", preset, "sample:street", "--device", name, "-o", f"{name}.npz")
    assert cli("compare", "cuda.npz", "cpu.npz", "--json").json["verdict"] == "identical"
    cli("diff", preset, "sample:street", "--device", "cuda", "--precision", "fp16")
