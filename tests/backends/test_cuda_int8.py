"""int8 on a GPU, against the CPU and NumPy's integers. It runs on the emulator too."""

import numpy as np
import pytest
from support.diffing import save_input
from support.int8 import with_ranges
from support.int8_chain import finish, random_codes, random_residual, random_terms, to_codes
from support.networks import (
    assert_same_bits,
    load,
    random_network,
    scattered,
    weights_of,
    write_config,
)

import spcli
from spcli.backends.devices import gpu_devices, open_device
from spcli.data.geometry import Geometry

pytestmark = [
    pytest.mark.skipif(not gpu_devices(), reason="there is no GPU"),
    pytest.mark.filterwarnings("ignore::spcli.SpcliWarning"),
]

CROSS = Geometry((3, 2), (1, 1), (1, 0), (1, 1))
POINT = Geometry((1, 1), (1, 1), (0, 0), (1, 1))


class Core:
    """A device's int8 operations, between NumPy arrays of codes or of floats."""

    def __init__(self, name):
        self.backend = open_device(name)
        self.device = self.backend._device

    def load(self, array):
        values = self.backend.load_features(np.float32(array))
        return self.device.quantize(values, 1) if array.dtype == np.int8 else values

    def codes(self, words, channels):
        return np.int8(self.backend.values(self.device.dequantize(words, channels, 1)))

    def pack(self, weights):
        """From [out, in, taps]."""
        flat = self.backend.load_features(np.float32(weights.reshape(len(weights), -1)))
        return self.device.pack_weights(flat, weights.shape[2], "int8")

    def convolve(self, coords, geometry, codes, weights, terms, residual, step, relu, factor):
        sites = self.backend.load_sites(coords)
        pairs = self.backend.kernel_map(sites, sites, geometry)
        residual = None if residual is None else self.load(residual)
        steps = self.load(terms), residual, step or 0, relu, factor
        result = self.device.convolve_int8(self.load(codes), pairs.map, self.pack(weights), *steps)
        return self.codes(result, len(weights)) if factor else self.backend.values(result)


@pytest.fixture
def cores():
    return Core("cuda"), Core("cpu")


def exact_sums(coords, geometry, codes, weights):
    rows = {tuple(cell): row for row, cell in enumerate(coords.tolist())}
    padded = np.int64([*codes, np.zeros(codes.shape[1])])
    sums = np.zeros((len(coords), len(weights)), np.int64)
    for tap, offset in enumerate(np.ndindex(geometry.kernel)):
        cells = coords + np.r_[0, np.subtract(offset, geometry.padding)]
        sums += padded[[rows.get(tuple(cell), -1) for cell in cells.tolist()]] @ weights[..., tap].T
    return sums


def assert_same_bytes(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


def check_convolution(cores, sites, ins, outs, step, relu, factor):
    rng = np.random.default_rng([ins, outs])
    coords = scattered(ins, sites, (23, 17), 1).coords
    codes, weights = random_codes(rng, len(coords), ins), random_codes(rng, outs, ins, 6)
    sums = exact_sums(coords, CROSS, codes, weights)
    steps = random_terms(rng, sums), random_residual(rng, sums.shape, step), step, relu, factor
    for core in cores:
        found = core.convolve(coords, CROSS, codes, weights, *steps)
        assert_same_bytes(found, finish(sums, *steps))


@pytest.mark.parametrize("factor", [0, 41.3])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("step", [None, 0, 0.0137])
def test_every_residual_and_result(cores, step, relu, factor):
    check_convolution(cores, 60, 5, 19, step, relu, factor)


# Rows of one to seven chunks, in blocks of every width, and padding wider than a row of codes.
@pytest.mark.parametrize(
    ("ins", "outs"), [(1, 1), (16, 32), (17, 47), (48, 64), (64, 3), (70, 65), (99, 16), (33, 125)]
)
def test_every_tile_width(cores, ins, outs):
    cores[0].backend.narrow_tiles(False)
    check_convolution(cores, 200, ins, outs, 0.0137, False, 41.3)
    check_convolution(cores, 20, ins, outs, 0, True, 0)


def test_sums_beyond_float32_do_not_saturate_or_round_early(cores):
    coords, ins = np.int32([[0, 0, 0], [0, 4, 4]]), 2101
    codes = np.int8([[127], [-127]]).repeat(ins, 1)
    weights = np.full((3, ins, 1), 127, np.int8)
    weights[1, 1050:], weights[2, 0] = -127, 126  # The second's sum grows, and then cancels.
    terms = np.float32([1, 0, 1, 0])[:, None].repeat(3, 1)
    expected = np.float32(np.outer([127, -127], [127 * ins, -127, 127 * ins - 1]))
    for core in cores:
        found = core.convolve(coords, POINT, codes, weights, terms, None, 0, False, 0)
        assert_same_bytes(found, expected)


@pytest.mark.parametrize("channels", [1, 7, 16, 18])
def test_quantizing_and_back(cores, channels):
    odd = [np.nan, -np.nan, np.inf, -np.inf, 3e38, -0.0, 1e-40]
    values = np.resize(np.float32([*odd, *np.arange(-260, 261) / 8]), (530, channels))  # With ties.
    expected = to_codes(values, 4) * np.float32(0.3)
    for core in cores:
        words = core.device.quantize(core.load(values), 4)
        found = core.backend.values(core.device.dequantize(words, channels, 0.3))
        assert_same_bytes(found, expected)


@pytest.mark.parametrize("channels", [[5], [16, 32], [3, 18, 1], [15, 2]])
def test_concatenation(cores, channels):
    rng = np.random.default_rng(channels)
    parts = [random_codes(rng, 9, count) for count in channels]
    for core in cores:
        words = core.device.concatenate_codes(list(map(core.load, parts)), channels)
        assert_same_bytes(core.codes(words, sum(channels)), np.hstack(parts))


def test_no_rows(cores):
    gpu, codes = cores[0], np.zeros((0, 5), np.int8)
    operands = codes, np.ones((3, 5, 6), np.int8), np.ones((4, 3), np.float32), codes[:, :3]
    assert gpu.convolve(np.zeros((0, 3), np.int32), CROSS, *operands, 1, True, 1).shape == (0, 3)
    assert gpu.codes(gpu.device.concatenate_codes([gpu.load(codes)] * 2, [5, 5]), 10).size == 0


def test_operands_of_the_wrong_kind_are_refused(cores):
    gpu, coords = cores[0], np.int32([[0, 0, 0]])
    codes, terms = np.ones((1, 20), np.int8), np.ones((4, 20), np.float32)
    weights = np.ones((20, 20, 1), np.int8)
    for features, residual, step in ((np.float32(codes), None, 0), (codes, codes, 0)):
        with pytest.raises(ValueError, match="wrong shape"):
            gpu.convolve(coords, POINT, features, weights, terms, residual, step, False, 0)
    with pytest.raises(ValueError, match="could overflow"):
        gpu.pack(np.ones((1, 5000, 27), np.int8))


def assert_the_cpus_bits(tensor, *tap_lists):
    """Without taps, tensors stay codes. Taps make floats of them, and split fused steps."""
    on_gpu, on_cpu = (
        spcli.Model.load("net.yaml", "q.npz", device=name, precision="int8")
        for name in ("cuda", "cpu")
    )
    for taps in tap_lists:
        assert_same_bits(on_gpu.run(tensor, taps), on_cpu.run(tensor, taps))


@pytest.mark.parametrize("seed", range(400, 408))
def test_a_random_network(seed):
    layers, tensor = random_network(seed)
    model, rng = load(layers), np.random.default_rng(seed)
    tensors = model.run(tensor, ["all", "input"])
    weights = with_ranges(layers, weights_of(model), tensors, rng)
    np.savez("q.npz", **weights, spcli_format_version=1)
    assert_the_cpus_bits(tensor, [], ["all"])


def test_a_unet_that_is_calibrated_on_the_gpu(cli):
    layers = [
        {"name": "stem", "op": "subm_conv", "out": 16, "kernel": 3},
        {"name": "inner", "op": "subm_conv", "out": 16, "kernel": 3, "bias": True},
        {"name": "norm", "op": "batch_norm"},
        {"op": "add", "from": ["norm", "stem"]},
        {"name": "skip", "op": "relu"},
        {"name": "down", "op": "conv", "out": 18, "kernel": 2, "stride": 2},
        {"name": "up", "op": "inverse_conv", "out": 7, "kernel": 2, "undo": "down"},
        {"name": "joined", "op": "concat", "from": ["up", "skip"]},
        {"op": "linear", "out": 5},
    ]
    tensor = scattered(4, 300, (8, 6, 6), 3, batch=2)
    save_input(tensor)
    cli(
        "quantize", write_config(layers), "in.npz", "--seed", "0", "--device", "cuda", "-o", "q.npz"
    )
    assert_the_cpus_bits(tensor, [], ["norm", "joined"])


def test_a_preset_at_full_size(cli):
    cli(
        "quantize", "centerpoint", "sample:street", "--seed", "0", "--device", "cuda", "-o", "q.npz"
    )
    run = "run", "centerpoint", "sample:street", "-w", "q.npz", "--precision", "int8"
    for name in ("cuda", "cpu"):
        cli(*run, "--device", name, "-o", f"{name}.npz")
    assert cli("compare", "cuda.npz", "cpu.npz", "--json").json["verdict"] == "identical"
