"""What the CUDA core offers a library that keeps its own tensors on the GPU, such as torch."""

import ml_dtypes
import numpy as np
import pytest
from support.gpu import EMULATED, counting, emulator_only
from support.networks import scattered

from spcli._core import InputError
from spcli.backends.cuda import Strided
from spcli.backends.devices import gpu_devices, open_device
from spcli.backends.protocol import Activation, Epilogue
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision

pytestmark = pytest.mark.skipif(not gpu_devices(), reason="there is no GPU")

CUBE = Geometry((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1))
TYPES = {Precision.FP32: np.float32, Precision.FP16: np.float16, Precision.BF16: ml_dtypes.bfloat16}


@pytest.fixture
def gpu():
    return open_device("cuda")


@pytest.fixture
def cpu():
    return open_device("cpu")


def on_gpu(gpu, values, precision):
    """The owner of the values' bytes on the GPU, and their address."""
    if precision not in gpu.precisions:
        pytest.skip(f"this GPU has no {precision}")
    data = values.astype(TYPES[precision]).tobytes()
    words = np.frombuffer(data + bytes(-len(data) % 4), np.float32)
    memory = gpu._device.export_features(gpu.load_row(words))
    return memory, memory.address()


def borrowed(gpu, values, precision):
    return gpu.borrow(*on_gpu(gpu, values, precision), *values.shape, precision)


def pairs_on(core, coords, geometry=CUBE):
    sites = core.load_sites(coords)
    return core.kernel_map(sites, sites, geometry)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@pytest.mark.parametrize("rows", [0, 1, 40, 700])
def test_sorting_rows(gpu, cpu, axes, rows):
    def sort(core, coords):
        sites, *numbers = core.sort_sites(core.load_features(coords.view(np.float32)))
        numbers = [each if each is None else core.values(each).tobytes() for each in numbers]
        return core.coords(sites).tolist(), sites.bounds, numbers

    coords = np.random.default_rng(axes).integers(-6, 9, (rows, 1 + axes), np.int32)
    for each in (coords, np.unique(coords, axis=0), np.unique(coords, axis=0).repeat(2, axis=0)):
        assert sort(gpu, each) == sort(cpu, each)


def test_rows_too_far_apart_for_a_key_are_refused(gpu):
    coords = np.int32([[0, -(2**31), -(2**31), 0], [1, 2**31 - 1, 2**31 - 1, 9]])
    with pytest.raises(InputError, match="need 69 bits"):
        gpu.sort_sites(gpu.load_features(coords.view(np.float32)))


def test_sorting_reads_back_once_and_the_coordinates_stay_on_the_device(gpu, monkeypatch):
    emulator_only(monkeypatch)
    coords = gpu.load_features(np.int32([[0, 5, 1], [0, 2, 7], [0, 5, 1]]).view(np.float32))
    with counting() as calls:
        found = gpu.device_coords(gpu.sort_sites(coords)[0])
    assert (calls["download"], calls["synchronize"]) == (1, 1)
    assert gpu.values(found).view(np.int32).tolist() == [[0, 2, 7], [0, 5, 1]]


@pytest.mark.parametrize(("inputs", "outputs"), [(True, True), (True, False), (False, True)])
def test_a_renumbered_map_convolves_rows_in_the_callers_order(gpu, cpu, inputs, outputs):
    rng, tensor = np.random.default_rng(0), scattered(0, 200, (9, 8, 7), 4)
    weight = rng.standard_normal((8, 4, 3, 3, 3), np.float32)
    kernels = (core.load_kernel(weight, None, Precision.FP32) for core in (cpu, gpu))
    expected = cpu.convolve(
        tensor.features, pairs_on(cpu, tensor.coords), next(kernels), Epilogue()
    )
    numbers = np.int32(rng.permutation(len(tensor)))
    given = gpu.load_features(numbers.view(np.float32)[:, None])
    pairs = gpu.renumber_pairs(
        pairs_on(gpu, tensor.coords), given if inputs else None, given if outputs else None
    )
    features = tensor.features[np.argsort(numbers)] if inputs else tensor.features
    found = gpu.values(
        gpu.convolve(gpu.load_features(features), pairs, next(kernels), Epilogue())[-1]
    )
    np.testing.assert_array_equal(found[numbers] if outputs else found, expected[-1])


@pytest.mark.parametrize("stored_as", TYPES)
@pytest.mark.parametrize(("outs", "activation"), [(8, "relu"), (7, "gelu")])
@pytest.mark.parametrize("rounds_as_torch", [False, True])
def test_a_layer_is_packed_from_where_it_lies(
    gpu, cpu, stored_as, outs, activation, rounds_as_torch
):
    rng, tensor = np.random.default_rng(outs), scattered(0, 60, (5, 4, 6), 5)

    def draw(*shape):
        return np.float32(rng.standard_normal(shape).astype(TYPES[stored_as]))

    weight, terms = draw(outs, 27, 5), draw(5, outs)
    weight[0, :, 0], terms[4] = 2.0**-20, np.abs(terms[4])  # The first is a denormal in fp16.
    bias, gain, centre, mean, variance = terms
    if rounds_as_torch:
        scale = 1 / np.sqrt(variance + np.float32(1e-3)) * gain
    else:
        scale = gain / np.sqrt(np.float64(variance) + 1e-3)
    norm = cpu.load_row(scale), cpu.load_row(centre - np.float64(mean) * scale)
    kernel = cpu.load_kernel(weight[:, ::-1].swapaxes(1, 2), bias, Precision.FP32)
    epilogue = Epilogue(norm, activation=Activation(activation))
    expected = cpu.convolve(tensor.features, pairs_on(cpu, tensor.coords), kernel, epilogue)[-1]

    size = np.dtype(TYPES[stored_as]).itemsize
    (held, at), (owner, first) = (on_gpu(gpu, each, stored_as) for each in (weight, terms.T))
    mirrored = Strided(held, at + 26 * 5 * size, stored_as, (27 * 5, 1, -5))
    bias, *norm = (Strided(owner, first + index * size, stored_as, (5,)) for index in range(5))
    kernel = gpu.pack_layer(
        mirrored, (outs, 5, 27), Precision.FP32, bias, norm, 1e-3, rounds_as_torch
    )
    del held, owner, mirrored, bias, norm  # The kernel keeps what it reads alive.
    operands = gpu.load_features(tensor.features), pairs_on(gpu, tensor.coords), kernel
    found = gpu.convolve(*operands, epilogue._replace(norm=None))[-1]
    np.testing.assert_array_equal(gpu.values(found), expected)


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize(
    ("ins", "outs", "skipped", "packs"),
    [(16, 5, 0, 0), (48, 70, 0, 0), (16, 8, 2, 1), (6, 8, 0, 1)],
)
def test_a_weight_in_spconvs_layout_is_read_in_place(
    gpu, cpu, precision, ins, outs, skipped, packs
):
    """Unless it is misaligned or needs padding. Small integers have exact sums."""
    rng, coords = np.random.default_rng(ins), scattered(0, 60, (5, 4, 6), 1).coords
    features, weight = (
        np.float32(rng.integers(-3, 4, (*s, ins))) for s in ([len(coords)], [outs, 27])
    )
    owner, at = on_gpu(gpu, np.append(np.zeros(skipped), weight), precision)
    at += skipped * np.dtype(TYPES[precision]).itemsize
    with counting() as calls:
        kernel = gpu.pack_layer(
            Strided(owner, at, precision, (27 * ins, 1, ins)), (outs, ins, 27), precision
        )
    assert not EMULATED or calls["launch"] == packs
    del owner
    found = gpu.convolve(gpu.load_features(features), pairs_on(gpu, coords), kernel, Epilogue())
    kernel = cpu.load_kernel(weight.swapaxes(1, 2), None, Precision.FP32)
    expected = cpu.convolve(features, pairs_on(cpu, coords), kernel, Epilogue())
    np.testing.assert_array_equal(gpu.values(found[-1]), expected[-1])


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.BF16])
@pytest.mark.parametrize(
    ("rows", "ins", "outs", "kernel"), [(150, 5, 32, 3), (90, 80, 67, 1), (2300, 16, 3, 1)]
)
def test_half_rows_on_the_tensor_cores(gpu, cpu, precision, rows, ins, outs, kernel):
    """Of small integers, whose sums are exact in any order and any precision."""
    rng, coords = np.random.default_rng(ins), scattered(0, rows, (rows // 20, 30, 9), 1).coords
    geometry = Geometry((1, kernel, 2), (1, 1, 1), (0, kernel // 2, 1), (1, 1, 1))
    shapes = (len(coords), ins), (len(coords), outs), (outs, ins, geometry.volume)
    features, gradient, weight = (np.float32(rng.integers(-3, 4, shape)) for shape in shapes)

    def results(core, features, gradient):
        pairs, packed = pairs_on(core, coords, geometry), core.load_kernel(weight, None, precision)
        summed = core.convolve(features, pairs, packed, Epilogue())[-1]
        return core.values(summed), core.values(core.weight_gradient(features, gradient, pairs))

    found = results(gpu, *(borrowed(gpu, each, precision) for each in (features, gradient)))
    np.testing.assert_equal(found, results(cpu, features, gradient))
