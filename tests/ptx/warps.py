"""What a warp's threads do together, after the PTX ISA. Arrays are [thread, ...]."""

import ml_dtypes
import numpy as np

LOW_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}

# The ISA's groupID and threadID_in_group, for each lane.
GROUP, MEMBER = np.arange(32)[:, None] >> 2, np.arange(32)[:, None] % 4


def pack(kind, *values):
    """cvt: of two values, the first goes to the upper half."""
    halves = [each.astype(LOW_TYPES[kind]).view(np.uint16).astype(np.uint32) for each in values]
    return halves[0] << 16 | halves[1] if len(halves) == 2 else halves[0]


def shuffle(mode, values, operand):
    threads = np.arange(len(values))
    lanes = {"idx": operand, "bfly": threads ^ operand}[mode] % 32
    return values[threads // 32 * 32 + lanes]


def ballot(votes):
    return (votes.reshape(-1, 32).astype(np.int64) << np.arange(32)).sum(axis=1).repeat(32)


def load_matrices(lines, transposed):
    """ldmatrix.x4: lanes 8m to 8m + 7 name the rows of matrix m, and four lanes share each row."""
    matrices = lines.view(np.uint16).reshape(-1, 4, 8, 8)  # [warp, matrix, row, column]
    pairs = (matrices.swapaxes(2, 3) if transposed else matrices).copy().view(np.uint32)
    return pairs[:, np.arange(4), GROUP, MEMBER].reshape(-1, 4)


def multiply(kind, a, b, c):
    """mma.m16n8k16 or m16n8k8, as in the ISA's "Matrix Fragments for mma.m16n8k16"."""
    a, b = (each.view(LOW_TYPES[kind]).reshape(-1, 32, 2 * each.shape[1]) for each in (a, b))
    left, right = np.zeros((len(a), 16, 16)), np.zeros((len(a), 16, 8))
    i = np.arange(a.shape[2])
    left[:, GROUP + 8 * (i % 4 >= 2), MEMBER * 2 + (i & 1) + 8 * (i >= 4)] = a
    i = np.arange(b.shape[2])
    right[:, MEMBER * 2 + (i & 1) + 8 * (i >= 2), GROUP] = b
    i = np.arange(4)
    products = (left @ right)[:, GROUP + 8 * (i >= 2), MEMBER * 2 + (i & 1)]
    return c.view(np.float32) + products.reshape(-1, 4)


def multiply_codes(a, b, c):
    """mma.m16n8k32 or m8n8k16 of .s8, as in the ISA's "Matrix Fragments" for each."""
    a, b = (each.view(np.int8).reshape(-1, 32, 4 * each.shape[1]) for each in (a, b))
    left, right = np.zeros((len(a), 16, 32), int), np.zeros((len(a), 32, 8), int)
    i = np.arange(a.shape[2])
    left[:, GROUP + 8 * (i % 8 >= 4), MEMBER * 4 + (i & 3) + 16 * (i >= 8)] = a
    i = np.arange(b.shape[2])
    right[:, MEMBER * 4 + (i & 3) + 16 * (i >= 4), GROUP] = b
    i = np.arange(c.shape[1])
    products = (left @ right)[:, GROUP + 8 * (i >= 2), MEMBER * 2 + (i & 1)]
    return c.view(np.int32) + products.reshape(c.shape)
