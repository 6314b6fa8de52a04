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

pytestmark = [pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"), pytest.mark.slow]

SOURCES = Path(__file__).parents[2] / "csrc"
PRECISIONS = {"f32": 0, "f16": 1, "bf16": 2}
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
    # The taps are common, absent, rare and everywhere, so that blocks, warps and groups skip some.
    present = rng.random((ROWS, TAPS)) < [0.5, 0, 0.04, 1]
    entries = np.int32(rng.integers(1, INPUT_ROWS + 1, (ROWS, TAPS)) * present)
    masks, order = np.uint32(present @ (1 << np.arange(TAPS))), np.uint32(rng.permutation(ROWS))
    packed = weights.reshape(TAPS, chunks, per_chunk, width).transpose(0, 1, 3, 2)

    memory = Memory()

    def place(*arrays):
        return [memory.add(each.tobytes()) for each in arrays]

    # Product and FusedEpilogue, of csrc/cuda/kernels.
    view = struct.pack("QQQqii", *place(entries, order, masks), ROWS, TAPS, 0)
    product = view + struct.pack("QQii", *place(features, packed), chunks, width)
    low = "f16" if precision == "f32" else precision
    rows = place(residual, np.ones((ROWS, outs), np.float32), np.ones((ROWS, outs), np.uint16))
    epilogue = struct.pack("QQQ", *place(bias, scale, shift))
    epilogue += b"".join(struct.pack("Qi4x", address, 0) for address in rows)
    epilogue += struct.pack("ifI4x", PRECISIONS[low], 0, outs // 4)
    kernel = Kernel(text)
    for index in np.ndindex(2, 2):
        Block(kernel, memory, [product, epilogue], 128, index).run()

    sums = np.zeros((ROWS, outs), np.float32)
    padded = np.float32([np.zeros(ins), *features])
    for tap, channel in np.ndindex(TAPS, ins):
        values = padded[entries[:, tap], channel, None]
        sums = fma(values, np.float32(weights[tap, channel, :outs]), sums)
    expected = np.maximum(fma(sums + bias, scale, shift) + residual, 0)
    found, rounded = (
        np.frombuffer(memory.bytes, kind, ROWS * outs, address).reshape(ROWS, outs)
        for kind, address in ((np.float32, rows[1]), (LOW_TYPES[low], rows[2]))
    )
    return found, rounded, expected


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


def test_those_are_all_the_kernels():
    assert sum("convolve_tile" in name for name in compiled(80)) == 3 * 4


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


def test_reading_a_copy_too_soon_is_caught():
    text = kernel_text(80, "f16", 16)
    with pytest.raises(AssertionError, match="nan location"):
        check(text.replace("cp.async.wait_group 1", "cp.async.wait_group 2"), "f16", 16)
