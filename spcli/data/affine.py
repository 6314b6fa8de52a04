"""4x4 transforms with the same bits on every machine, which BLAS and LAPACK do not give."""

from collections.abc import Iterable

import numpy as np

from spcli.data.tensor import Array


def turned_columns(matrix: Array, columns: Iterable[Array]) -> Array:
    """[3, N]: the x, y and z of vectors through the matrix's linear part, in float64."""
    x, y, z = (np.asarray(column, np.float64) for column in columns)
    result = np.empty((3, len(x)))
    with np.errstate(all="ignore"):
        for row, (a, b, c) in zip(result, matrix[:3, :3], strict=True):
            np.add(x * a + y * b, z * c, out=row)
    return result


def turned(matrix: Array, vectors: Array) -> Array:
    """As `turned_columns`, for [N, 3] vectors."""
    return turned_columns(matrix, np.asarray(vectors).T).T


def moved(matrix: Array, points: Array) -> Array:
    """[N, 3] points through the whole transform, in float64."""
    return np.asarray(turned(matrix, points) + matrix[:3, 3])


def compose(outer: Array, inner: Array) -> Array:
    """The transform that applies `inner` first."""
    product = np.eye(4)
    product[:3] = turned(outer, inner[:3].T).T
    product[:3, 3] += outer[:3, 3]
    return product


def determinant(matrix: Array) -> float:
    x, y, z = matrix[0, :3] * np.cross(matrix[1, :3], matrix[2, :3])
    return float(x + y + z)


def cofactors(matrix: Array) -> Array:
    linear = matrix[:3, :3]
    return np.asarray(np.cross(np.roll(linear, -1, axis=0), np.roll(linear, -2, axis=0)))


def invert(matrix: Array) -> Array:
    inverse = np.eye(4)
    inverse[:3, :3] = cofactors(matrix).T / determinant(matrix)
    inverse[:3, 3] = -turned(inverse, matrix[None, :3, 3])[0]
    return inverse


def lengths(vectors: Array) -> Array:
    return np.asarray(np.sqrt(sum(column * column for column in vectors.T)))


def from_quaternion(position: Array, quaternion: Array) -> Array:
    """The quaternion is x, y, z, w, of any length but zero."""
    x, y, z, w = quaternion / lengths(quaternion)
    matrix = np.eye(4)
    matrix[:3, :3] = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    matrix[:3, 3] = position
    return matrix


def to_quaternions(matrices: Array) -> Array:
    """[N, 4]: the x, y, z, w of the rotations of [N, 4, 4] rigid transforms."""
    m = matrices[:, :3, :3]
    trace = (m[:, 0, 0] + m[:, 1, 1] + m[:, 2, 2])[:, None, None]
    twist = (m - m.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0], None]
    # Each row is a multiple of the quaternion. That with the largest diagonal is the most exact.
    rows = np.block(
        [[m + m.swapaxes(1, 2) + (1 - trace) * np.eye(3), twist], [twist.swapaxes(1, 2), 1 + trace]]
    )
    best = rows[np.arange(len(m)), rows.diagonal(0, 1, 2).argmax(axis=1)]
    return np.asarray(best / lengths(best)[:, None])
