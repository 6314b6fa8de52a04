"""Each convolution kernel's compiled PTX, inline assembly included, in an interpreter."""

import functools
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ptx.interpreter import Block, Kernel, Memory, read_kernels
from ptx.warps import LOW_TYPES
from support.int8_chain import finish, random_codes, random_residual, random_terms

pytestmark = [pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"), pytest.mark.slow]

SOURCES = Path(__file__).parents[2] / "csrc"
PRECISIONS = {"f32": 0, "f16": 1, "bf16": 2, "s8": 3}
TYPES = {"f32": np.float32, **LOW_TYPES}
ROWS, INPUT_ROWS, VOLUME = 150, 40, 4


@functools.cache
def compiled(architecture, file="convolution.cu"):
    flags = "-std=c++17 -O3 --fmad=false --extended-lambda --expt-relaxed-constexpr -ptx"
    source = SOURCES / "cuda" / file
    command = ["nvcc", *flags.split(), f"-arch=sm_{architecture}", f"-I{SOURCES}", source]
    subprocess.run([*command, "-o", "kernels.ptx"], check=True)
    return read_kernels(Path("kernels.ptx").read_text())


def kernel_text(architecture, precision, columns):
    sums = "Fp32SumsI" if precision == "f32" else f"PrecisionE{PRECISIONS[precision]}E"
    (text,) = (t for name, t in compiled(architecture).items() if f"{sums}Li{columns}E" in name)
    return text


def fma(a, b, c):
    return np.float32(np.float64(a) * b + c)


class Launch:
    """A kernel's launch on a random map."""

    def __init__(self, rng):
        # The offsets are common, absent, rare and everywhere, so blocks, warps and groups skip.
        present = rng.random((ROWS, VOLUME)) < [0.5, 0, 0.04, 1]
        self.entries = np.int32(rng.integers(1, INPUT_ROWS + 1, (ROWS, VOLUME)) * present)
        masks = np.uint32(present @ (1 << np.arange(VOLUME)))
        self.memory = Memory()
        arrays = self.place(self.entries, np.uint32(rng.permutation(ROWS)), masks)
        self.view = struct.pack("QQQqii", *arrays, ROWS, VOLUME, 0)  # MapView.

    def place(self, *arrays):
        return [self.memory.add(each.tobytes()) for each in arrays]

    def gathered(self, features):
        """As [row, kernel offset, channel], with zeros for absent neighbours."""
        return np.pad(np.float64(features), [(1, 0), (0, 0)])[self.entries]

    def run(self, text, grid, *arguments):
        kernel = Kernel(text)
        for index in np.ndindex(grid):
            Block(kernel, self.memory, arguments, 128, index).run()

    def run_tiles(self, text, features, weights, epilogue):
        """Two by two blocks. `weights` is [kernel offset, in, out]."""
        chunks, outs, packed = (
            features[0].nbytes // 16,
            weights.shape[2],
            weights.transpose(2, 0, 1),
        )
        # Product, of csrc/cuda/kernels.
        product = self.view + struct.pack("QQii", *self.place(features, packed), chunks, outs)
        self.run(text, (2, 2, 1), product, epilogue)

    def rows(self, address, dtype, channels):
        return np.frombuffer(self.memory.bytes, dtype, ROWS * channels, address).reshape(ROWS, -1)


def layer_terms(launch, terms, stored_as, arithmetic):
    """LayerTerms, of csrc/cuda, and the bias, scale and shift that it stands for."""
    terms = np.stack([*terms[:4], 1 + np.abs(terms[4])], axis=1).astype(TYPES[stored_as])
    (first,), eps = launch.place(terms), 1e-3
    addresses = first + terms.itemsize * np.arange(5)
    bias, gain, centre, mean, variance = np.float32(terms.T)
    if arithmetic is None:
        addresses[3:], scale, shift = 0, gain, centre
    elif arithmetic is np.float32:
        scale = 1 / np.sqrt(variance + np.float32(eps)) * gain
        shift = fma(-mean, scale, centre)
    else:
        exact = gain / np.sqrt(np.float64(variance) + eps)
        scale, shift = np.float32(exact), np.float32(centre - mean * exact)
    strided = (struct.pack("Qi4xq16x", at, PRECISIONS[stored_as], 5) for at in addresses)
    return (
        b"".join(strided) + struct.pack("d?7x", eps, arithmetic is np.float32),
        bias,
        scale,
        shift,
    )


# For each width of tile: how its norm is stored, and in what its scale and shift are found.
NORMS = {
    16: ("f32", None),
    32: ("f16", np.float32),
    48: ("bf16", np.float64),
    64: ("f32", np.float32),
    128: ("f32", np.float64),
}


def convolve(text, precision, columns):
    """What the kernel stores as float32 and rounded, and what the chain gives."""
    rng, dtype = np.random.default_rng(columns), TYPES[precision]
    ins, outs = 6 * 16 // np.dtype(dtype).itemsize, 2 * columns - 4

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    features, weights = draw(INPUT_ROWS, ins).astype(dtype), draw(VOLUME, ins, outs).astype(dtype)
    residual = draw(ROWS, outs)
    residual[3, 5] = -np.nan
    launch = Launch(rng)

    # FusedEpilogue, of csrc/cuda/kernels.
    low = "f16" if precision == "f32" else precision
    rows = launch.place(residual, np.ones_like(residual), np.ones((ROWS, outs), np.uint16))
    epilogue, bias, scale, shift = layer_terms(launch, draw(5, outs), *NORMS[columns])
    epilogue += b"".join(struct.pack("Qi4x", address, 0) for address in rows)
    epilogue += struct.pack("ifII", PRECISIONS[low], 0, outs // 4, outs)
    launch.run_tiles(text, features, weights, epilogue)

    sums = np.zeros((ROWS, outs), np.float32)
    gathered = launch.gathered(features)
    for offset, channel in np.ndindex(VOLUME, ins):
        values = gathered[:, offset, channel, None]
        sums = fma(values, np.float32(weights[offset, channel]), sums)
    expected = np.maximum(fma(sums + bias, scale, shift) + residual, 0)
    found = launch.rows(rows[1], np.float32, outs)
    return found, launch.rows(rows[2], LOW_TYPES[low], outs), expected


def check(text, precision, columns):
    found, rounded, expected = convolve(text, precision, columns)
    assert found.view(np.uint32)[3, 5] == 0x7FC00000
    if precision == "f32":
        np.testing.assert_array_equal(found, expected)
    else:  # Tensor cores add in another order.
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(np.float32(rounded), np.float32(found.astype(rounded.dtype)))


TENSOR_CORES = [(80, "f16"), (80, "bf16"), (75, "f16")]


@pytest.mark.parametrize(
    ("architecture", "precision", "columns"),
    [(*each, columns) for each in TENSOR_CORES for columns in (16, 32, 48, 64, 128)]
    + [(architecture, "f32", columns) for architecture in (75, 80) for columns in (16, 32, 48, 64)],
)
def test_a_kernel_computes_the_convolution(architecture, precision, columns):
    check(kernel_text(architecture, precision, columns), precision, columns)


def check_int8(text, columns, step, relu, factor):
    rng = np.random.default_rng(columns)
    ins, outs = 7 * 16, 2 * columns - 5  # The last step has three chunks.
    features, weights = random_codes(rng, INPUT_ROWS, ins), random_codes(rng, VOLUME, ins, outs)
    launch = Launch(rng)
    sums = np.tensordot(np.int64(launch.gathered(features)), weights, 2)
    terms, residual = random_terms(rng, sums), random_residual(rng, sums.shape, step)

    def padded(rows):
        return np.pad(rows, [(0, 0), (0, 5 if rows.dtype == np.int8 else 0)])

    def int8_rows(rows, scale):
        return (0, 0, 0) if rows is None else (*launch.place(rows), rows[0].nbytes // 4, scale)

    expected = padded(finish(sums, terms, residual, step, relu, factor))
    read = int8_rows(None if residual is None else padded(residual), step)
    written = int8_rows(np.ones_like(expected), factor)
    # Int8Epilogue, of csrc/common/int8.hpp.
    steps = *launch.place(terms), *read, 0 if relu else -np.inf, *written, outs
    launch.run_tiles(text, features, weights, struct.pack("Q Qqf4x f4x Qqf4x q", *steps))
    found = launch.rows(written[0], expected.dtype, expected.shape[1])
    np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("architecture", [75, 80])
@pytest.mark.parametrize(
    ("columns", "step", "relu", "factor"),
    [
        (16, 0, False, 41.3),
        (32, 0.0137, False, 0),
        (48, None, True, 41.3),
        (64, 0, True, 0),
        (128, 0.0137, True, 41.3),
    ],
)
def test_an_int8_kernel_has_the_chains_bits(architecture, columns, step, relu, factor):
    text = kernel_text(architecture, "s8", columns)
    check_int8(text, columns, step, relu, factor)
    # The assembler may fuse a product and a sum unless they name their rounding.
    assert not re.search(r"\b(mul|add)\.f32", text)


def test_those_are_all_the_kernels():
    assert sum("convolve_tile" in name for name in compiled(80)) == 4 + 3 * 5


def test_two_blocks_fit_the_64_kb_of_a_multiprocessor_on_sm_75():
    kernels = compiled(75) | compiled(75, "gradients.cu")
    assert max(sum(Kernel(text).shared.values()) for text in kernels.values()) == 32 << 10


@pytest.mark.parametrize("architecture", [75, 80])
def test_the_depthwise_kernel_has_the_chains_bits(architecture):
    (text,) = (t for name, t in compiled(architecture).items() if "convolve_channels" in name)
    rng, channels = np.random.default_rng(0), 3
    shapes = (INPUT_ROWS, channels), (channels, VOLUME), (3, channels), (ROWS, channels)
    features, weights, terms, residual = (rng.standard_normal(s, np.float32) for s in shapes)
    launch = Launch(rng)
    bias, scale, shift, added, result = launch.place(*terms, residual, np.ones_like(residual))
    # ValueEpilogue, of csrc/cuda/kernels, with a ReLU.
    steps = bias, 0, scale, shift, 0, added, 0, 1, result, channels
    operands = (struct.pack("Q", each) for each in launch.place(features, weights))
    launch.run(text, (4, 1, 1), launch.view, *operands, struct.pack("7Q i12x Qq 16x", *steps))
    sums = np.zeros_like(residual)
    for offset in range(VOLUME):
        sums = fma(launch.gathered(features)[:, offset], weights[:, offset], sums)
    expected = np.maximum(fma(sums + terms[0], *terms[1:]) + residual, 0)
    np.testing.assert_array_equal(launch.rows(result, np.float32, channels), expected)


def check_weight_gradient(text, precision):
    rng, ins, outs = np.random.default_rng(0), 43, 70
    features = rng.standard_normal((INPUT_ROWS, 48)).astype(LOW_TYPES[precision])
    gradient = rng.standard_normal((ROWS, 80)).astype(LOW_TYPES[precision])
    launch = Launch(rng)
    left, right, partials = launch.place(features, gradient, np.ones((VOLUME, ins, outs), "f4"))
    # OuterProducts, of csrc/cuda/kernels.
    job = struct.pack("Qii Qii Qq", left, 6, ins, right, 10, outs, partials, 0)
    launch.run(text, (VOLUME, 1, 2), launch.view + job)
    expected = np.einsum("rki,ro->kio", launch.gathered(features), np.float64(gradient))
    found = np.frombuffer(launch.memory.bytes, np.float32, VOLUME * ins * outs, partials)
    np.testing.assert_allclose(found, expected[:, :ins, :outs].ravel(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "precision"), TENSOR_CORES)
def test_the_weight_gradient_on_the_tensor_cores(architecture, precision):
    wanted = f"sum_outer_productsILNS_9PrecisionE{PRECISIONS[precision]}E"
    (text,) = (t for name, t in compiled(architecture, "gradients.cu").items() if wanted in name)
    check_weight_gradient(text, precision)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check_weight_gradient(text.replace(".trans", ""), precision)


@pytest.mark.parametrize(
    "registers",
    [
        r"(mma\.sync.*?\}, \{%r\d+, )(%r\d+), (%r\d+)",
        r"(mma\.sync.*?\}, \{.*?\}, \{)(%r\d+), (%r\d+)",
        r"(ldmatrix.*?\{)(%r\d+), (%r\d+)",
        r"(cvt\.rn\.f16x2\.f32 %r\d+, )(%\w+), (%\w+)",
    ],
    ids=["weights", "inputs", "ldmatrix", "rounding"],
)
def test_two_swapped_registers_are_caught(registers):
    text = kernel_text(80, "f16", 16)
    swapped = re.sub(registers, r"\1\3, \2", text, count=1)
    assert swapped != text
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check(swapped, "f16", 16)


@pytest.mark.parametrize(
    ("architecture", "registers"),
    [
        (80, r"(mma\.sync.*?\}, \{%r\d+, )(%r\d+), (%r\d+)"),
        (75, r"(mma\.sync.*?\{)(%r\d+), (%r\d+)"),
    ],
    ids=["weights", "sums"],
)
def test_two_swapped_int8_registers_are_caught(architecture, registers):
    swapped = re.sub(registers, r"\1\3, \2", kernel_text(architecture, "s8", 16), count=1)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check_int8(swapped, 16, None, False, 0)


def test_reading_a_copy_too_soon_is_caught():
    text = kernel_text(80, "f16", 16)
    with pytest.raises(AssertionError, match="nan location"):
        check(text.replace("cp.async.wait_group 1", "cp.async.wait_group 2"), "f16", 16)
