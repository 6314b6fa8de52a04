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
ROWS, INPUT_ROWS, TAPS = 150, 40, 4


@functools.cache
def compiled(architecture):
    flags = "-std=c++17 -O3 --fmad=false --extended-lambda --expt-relaxed-constexpr -ptx"
    source = SOURCES / "cuda/convolution.cu"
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
    """Two by two blocks on a random map. `weights` is [tap, in, out]."""

    def __init__(self, rng, features, weights):
        # The taps are common, absent, rare and everywhere, so blocks, warps and groups skip some.
        present = rng.random((ROWS, TAPS)) < [0.5, 0, 0.04, 1]
        self.entries = np.int32(rng.integers(1, INPUT_ROWS + 1, (ROWS, TAPS)) * present)
        masks, order = np.uint32(present @ (1 << np.arange(TAPS))), np.uint32(rng.permutation(ROWS))
        chunks, width = features[0].nbytes // 16, weights.shape[2]
        packed = weights.reshape(TAPS, chunks, -1, width).transpose(0, 1, 3, 2)
        self._memory = Memory()
        # Product, of csrc/cuda/kernels.
        view = struct.pack("QQQqii", *self.place(self.entries, order, masks), ROWS, TAPS, 0)
        self._product = view + struct.pack("QQii", *self.place(features, packed), chunks, width)

    def place(self, *arrays):
        return [self._memory.add(each.tobytes()) for each in arrays]

    def run(self, text, epilogue):
        kernel = Kernel(text)
        for index in np.ndindex(2, 2):
            Block(kernel, self._memory, [self._product, epilogue], 128, index).run()

    def rows(self, address, dtype, channels):
        return np.frombuffer(self._memory.bytes, dtype, ROWS * channels, address).reshape(ROWS, -1)


def convolve(text, precision, columns):
    """What the kernel stores as float32 and rounded, and what the chain gives."""
    rng = np.random.default_rng(columns)
    dtype = LOW_TYPES.get(precision, np.float32)
    per_chunk, chunks = 16 // np.dtype(dtype).itemsize, 6
    ins, width = chunks * per_chunk, 2 * columns
    outs = width - 4

    def draw(*shape):
        return rng.standard_normal(shape, np.float32)

    features, weights = draw(INPUT_ROWS, ins).astype(dtype), draw(TAPS, ins, width).astype(dtype)
    bias, scale, shift, residual = draw(outs), draw(outs), draw(outs), draw(ROWS, outs)
    residual[3, 5] = -np.nan
    launch = Launch(rng, features, weights)

    # FusedEpilogue, of csrc/cuda/kernels.
    low = "f16" if precision == "f32" else precision
    rows = launch.place(residual, np.ones_like(residual), np.ones((ROWS, outs), np.uint16))
    epilogue = struct.pack("QQQ", *launch.place(bias, scale, shift))
    epilogue += b"".join(struct.pack("Qi4x", address, 0) for address in rows)
    epilogue += struct.pack("ifI4x", PRECISIONS[low], 0, outs // 4)
    launch.run(text, epilogue)

    sums = np.zeros((ROWS, outs), np.float32)
    padded = np.float32([np.zeros(ins), *features])
    for tap, channel in np.ndindex(TAPS, ins):
        values = padded[launch.entries[:, tap], channel, None]
        sums = fma(values, np.float32(weights[tap, channel, :outs]), sums)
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


@pytest.mark.parametrize("columns", [16, 32, 48, 64])
@pytest.mark.parametrize(
    ("architecture", "precision"),
    [(80, "f32"), (80, "f16"), (80, "bf16"), (75, "f32"), (75, "f16")],
)
def test_a_kernel_computes_the_convolution(architecture, precision, columns):
    check(kernel_text(architecture, precision, columns), precision, columns)


def check_int8(text, columns, step, relu, factor):
    rng = np.random.default_rng(columns)
    ins, outs = 7 * 16, 2 * columns - 5  # The last step has three chunks.
    features, weights = random_codes(rng, INPUT_ROWS, ins), random_codes(rng, TAPS, ins, outs + 5)
    launch = Launch(rng, features, weights)
    gathered = np.int64([np.zeros(ins), *features])[launch.entries]
    sums = np.tensordot(gathered, weights[..., :outs], 2)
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
    launch.run(text, struct.pack("Q Qqf4x f4x Qqf4x q", *steps))
    found = launch.rows(written[0], expected.dtype, expected.shape[1])
    np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("architecture", [75, 80])
@pytest.mark.parametrize(
    ("columns", "step", "relu", "factor"),
    [(16, 0, False, 41.3), (32, 0.0137, False, 0), (48, None, True, 41.3), (64, 0, True, 0)],
)
def test_an_int8_kernel_has_the_chains_bits(architecture, columns, step, relu, factor):
    text = kernel_text(architecture, "s8", columns)
    check_int8(text, columns, step, relu, factor)
    # The assembler may fuse a product and a sum unless they name their rounding.
    assert not re.search(r"\b(mul|add)\.f32", text)


def test_those_are_all_the_kernels():
    assert sum("convolve_tile" in name for name in compiled(80)) == 4 * 4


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
