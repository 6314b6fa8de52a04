"""Groups, listed kernel offsets and one to four axes, against dense grids in torch's float64."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from spcli.backends.compiled import SiteLimitError
from spcli.backends.cpu import CpuBackend, instruction_sets
from spcli.backends.protocol import Activation, Epilogue
from spcli.data.geometry import Geometry
from spcli.data.precision import Precision

SHAPES = [(700,), (31, 26), (11, 9, 8), (7, 6, 5, 4)]
# Input channels, output channels and groups.
CHANNELS = [(5, 3, 1), (6, 9, 3), (19, 19, 19), (3, 6, 3), (4, 2, 2), (144, 144, 144)]


def random_geometry(random, axes):
    def sizes(low, high):
        return tuple(random.integers(low, high + 1, axes).tolist())

    transposed = bool(random.integers(2))
    box = Geometry(
        sizes(1, 3), sizes(1, 2), sizes(0, 1), sizes(1, 2 if axes < 4 else 1), transposed
    )
    if random.integers(3) == 0:
        return box
    listed = random.permutation(cells(box))[:7].tolist()
    return replace(box, offsets=tuple(map(tuple, listed)))


def cells(geometry):
    return list(geometry.offsets or itertools.product(*map(range, geometry.kernel)))


def shifted_grids(grid, geometry):
    """For each kernel offset, the grid [batch, *shape, channels] as the output's cells read it."""
    shape = grid.shape[1:-1]
    for cell in cells(geometry):
        moved = grid
        for axis, size in enumerate(geometry.output_shape(shape)):
            sizes = (size, shape[axis]) if geometry.transposed else (shape[axis], size)
            fine, coarse = torch.arange(sizes[0])[:, None], torch.arange(sizes[1])
            start = cell[axis] * geometry.dilation[axis] - geometry.padding[axis]
            joined = (fine == coarse * geometry.stride[axis] + start).double()
            matrix = joined.T if geometry.transposed else joined
            moved = (moved.movedim(1 + axis, -1) @ matrix).movedim(-1, 1 + axis)
        yield moved


class Case:
    def __init__(self, seed, channels):
        self.random = random = np.random.default_rng(seed)
        self.core = core = CpuBackend(instruction_sets()[seed // 4 % len(instruction_sets())], 2)
        shape = SHAPES[seed % 4]
        self.geometry = geometry = random_geometry(random, len(shape))
        present = torch.from_numpy(random.random((2, *shape)) < 0.4)
        self.features = self.values(int(present.sum()), channels)
        self.leaf = torch.tensor(self.features, dtype=torch.float64, requires_grad=True)
        grid = self.leaf.new_zeros(*present.shape, channels).index_put((present,), self.leaf)
        masks = torch.stack(list(shifted_grids(present[..., None].double(), geometry)))
        reached = masks.any(dim=0)[..., 0].bool()
        self.has_input = masks[:, reached].bool()
        self.windows = torch.stack([each[reached] for each in shifted_grids(grid, geometry)])
        source = core.load_sites(present.nonzero().int().contiguous().numpy())
        target = core.output_sites(source, geometry, geometry.output_shape(shape))
        np.testing.assert_array_equal(core.coords(target), reached.nonzero())
        self.pairs = core.kernel_map(source, target, geometry)

    def values(self, *shape):
        return self.random.standard_normal(shape, np.float32)


def assert_close(found, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize(("ins", "outs", "groups"), CHANNELS)
@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_and_its_gradients(seed, ins, outs, groups):
    case = Case(seed + 12 * groups, ins)
    core, volume, rows = case.core, case.geometry.volume, case.windows.shape[1]
    weight, bias = case.values(outs, ins // groups, volume), case.values(outs)
    residual, gradient = case.values(rows, outs), case.values(rows, outs)
    leaf = torch.tensor(weight, dtype=torch.float64, requires_grad=True)
    operands = case.windows.unflatten(2, (groups, -1)), leaf.unflatten(0, (groups, -1))
    summed = torch.einsum("krgi,goik->rgo", *operands).flatten(1) + torch.from_numpy(bias)
    summed.backward(torch.from_numpy(gradient))

    kernel = core.load_kernel(weight, bias, Precision.FP32, groups)
    epilogue = Epilogue(None, residual, Activation("relu"), keep=(True, False, False))
    stages = core.convolve(case.features, case.pairs, kernel, epilogue)
    assert_close(stages[0], summed)
    assert_close(stages[-1], (summed + torch.from_numpy(residual)).relu())

    turned = weight.reshape(groups, outs // groups, -1, volume).swapaxes(1, 2)
    kernel = core.load_kernel(turned.reshape(ins, -1, volume), None, Precision.FP32, groups)
    assert_close(
        core.convolve(gradient, case.pairs.reversed, kernel, Epilogue())[-1], case.leaf.grad
    )
    flat = core.weight_gradient(case.features, gradient, case.pairs, groups)
    by_weight = flat.reshape(outs // groups, groups, -1).swapaxes(0, 1).reshape(weight.shape)
    assert_close(by_weight, leaf.grad)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "max_from_zero"])
@pytest.mark.parametrize("seed", range(12))
def test_a_pool_and_its_gradient(seed, reduce):
    case = Case(seed, channels=[3, 37, 80][seed % 3])
    largest = case.windows.masked_fill(~case.has_input, -math.inf).amax(dim=0)
    expected = {
        "sum": case.windows.sum(dim=0),
        "mean": case.windows.sum(dim=0) / case.has_input.sum(dim=0),
        "max": largest,
        "max_from_zero": largest.relu(),
    }[reduce]
    gradient = case.values(*expected.shape)
    expected.backward(torch.from_numpy(gradient))
    assert_close(case.core.pool(case.features, case.pairs, reduce), expected)
    assert_close(
        case.core.pool_gradient(gradient, case.features, case.pairs, reduce), case.leaf.grad
    )


@pytest.fixture
def core():
    return CpuBackend(instruction_sets()[0], 2)


def line(core, *cells):
    return core.load_sites(np.array([[0, cell] for cell in cells], np.int32))


@pytest.mark.parametrize(("reduce", "expected"), [("max", [5, 0, 0]), ("max_from_zero", [5, 5, 0])])
def test_who_gets_the_gradient_of_tied_maxima(core, reduce, expected):
    pairs = core.kernel_map(line(core, 0, 1, 2), line(core, 0), Geometry((3,), (3,), (0,), (1,)))
    features, gradient = np.float32([[2], [2], [1]]), np.float32([[5]])
    assert core.pool_gradient(gradient, features, pairs, reduce).ravel().tolist() == expected


def test_signed_offsets_may_be_far_apart_and_keep_their_order(core):
    far = 10**9
    sites, geometry = line(core, -far, 0, 1), Geometry.of_offsets([[1], [-far], [0]], (1,), (1,))
    kernel = core.load_kernel(np.float32([[[100, 10, 1]]]), None, Precision.FP32)
    pairs = core.kernel_map(sites, sites, geometry)
    result = core.convolve(np.float32([[1], [2], [3]]), pairs, kernel, Epilogue())[-1]
    assert result.ravel().tolist() == [1, 312, 3]


def test_the_limit_on_sites_counts_all_listed_offsets_together(core):
    geometry = Geometry.of_offsets([[0], [5]], (1,), (1,))
    with pytest.raises(SiteLimitError, match="more than 3 sites"):
        core.output_sites(line(core, 0, 1), geometry, None, limit=3)


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@pytest.mark.parametrize("rows", [40, 30_000])
def test_sorting_finds_the_duplicates_and_the_bounds(core, axes, rows):
    coords = np.random.default_rng(axes).integers(-6, 9, (rows, 1 + axes), np.int32)
    unique, first, inverse = np.unique(coords, True, True, axis=0)
    sites, first_rows, site_of_row = core.sort_sites(coords.view(np.float32))
    np.testing.assert_array_equal(core.coords(sites), unique)
    np.testing.assert_array_equal(first_rows.view(np.int32).ravel(), first)
    np.testing.assert_array_equal(site_of_row.view(np.int32).ravel(), inverse.ravel())
    assert sites.bounds == (tuple(coords.min(axis=0)), tuple(coords.max(axis=0)))
    assert core.sort_sites(unique.view(np.float32))[1:] == (None, None)


def test_regions_are_recorded_as_they_would_be_cut_for_more_threads():
    def tasks(threads):
        core = CpuBackend(instruction_sets()[0], threads)
        pairs, features = core.identity_pairs(1024), np.ones((1024, 64), np.float32)
        kernel = core.load_kernel(np.ones((64, 64, 1), np.float32), None, Precision.FP32)
        regions = core.record_regions(lambda: core.convolve(features, pairs, kernel, Epilogue()))
        start, end, durations = regions[-1]
        assert 0 < sum(durations) <= end - start
        return len(durations)

    assert tasks(1) == 2 < tasks(16)


@pytest.mark.parametrize("seed", range(16))
def test_every_instruction_set_finds_the_same_pairs(seed):
    """Clusters of sites with wide gaps between them, in keys of up to all 63 bits."""
    random = np.random.default_rng(seed)
    geometry = random_geometry(random, 3)
    corners = random.integers(0, 2 ** [3, 9, 21][seed % 3] - 7, (200, 1, 3))
    cells = (corners + random.integers(0, 7, (200, 40, 3)) * [1, 1, seed % 4 > 0]).reshape(-1, 3)
    coords = np.unique(np.pad(cells, ((0, 0), (1, 0))), axis=0).astype(np.int32)
    weight = random.standard_normal((1, 1, geometry.volume), np.float32)
    results = []
    for name in instruction_sets():
        core = CpuBackend(name, 2)
        source, kernel = core.load_sites(coords), core.load_kernel(weight, None, Precision.FP32)
        strides = np.int32([1, *geometry.stride])
        scaled = coords * strides if geometry.transposed else coords // strides
        targets = source, core.load_sites(np.unique(scaled[:: 1 + seed % 5 * 20] % 2**21, axis=0))
        features = np.arange(len(coords), dtype=np.float32)[:, None]
        for target in targets:
            pairs = core.kernel_map(source, target, geometry)
            results.append(core.convolve(features, pairs, kernel, Epilogue())[-1].tobytes())
    assert results == results[:2] * len(instruction_sets())
