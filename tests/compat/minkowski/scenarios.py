"""A script on MinkowskiEngine's API, which the tests run on spcli and on the real library.

    python scenarios.py RESULTS.npz NETWORKS

It saves the results of each scenario, and of that many seeded random networks. Rows that
MinkowskiEngine orders by its hash table are sorted first.
"""

import random
import sys

import MinkowskiEngine as ME
import MinkowskiEngine.MinkowskiFunctional as MEF
import numpy as np
import torch
from MinkowskiEngine.MinkowskiOps import cat
from MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck
from MinkowskiEngine.modules.senet_block import SELayer
from MinkowskiSparseTensor import SparseTensor

Quantization = ME.SparseTensorQuantizationMode


def scattered(rows=60, axes=3, channels=3, span=6, samples=2):
    """Features and shuffled coordinates, which include negative ones and duplicates."""
    coords = torch.randint(-span // 2, span // 2 + 1, (rows, 1 + axes), dtype=torch.int32)
    coords[:, 0] = torch.arange(rows) % samples
    return torch.randn(rows, channels, requires_grad=True), coords


def points(rows=80):
    features, coords = scattered(rows, span=2)
    return features, coords + torch.rand(rows, 4) * torch.tensor([0, 1, 1, 1])


def by_site(tensor):
    order = np.lexsort(tensor.C.numpy().T[::-1]).copy()
    return [tensor.C[order], tensor.F[order], tensor.tensor_stride]


def pattern(tensor):
    """A number for each site that does not depend on the order of the rows."""
    return (tensor.C.double() @ torch.arange(1.0, tensor.D + 2).double().sqrt()).sin().float()


def gradients(result, *leaves):
    weights = torch.arange(result.numel()).view(result.shape).cos()
    found = torch.autograd.grad(
        (result * weights).sum(), leaves, retain_graph=True, allow_unused=True
    )
    return [
        torch.cat([each.flatten() for each in part if each is not None])
        for part in (found[:1], found)
    ]


class RandomNetwork:
    """Draws each layer as it runs, since the choices depend on the tensors so far."""

    def __init__(self, seed):
        self.rng, self.modules, self.earlier = random.Random(seed), torch.nn.ModuleList(), []

    def run(self, module, *inputs):
        self.modules.append(module)
        return module(*inputs)

    def steps(self, x, *choices):
        return [self.rng.choice(choices) for _ in range(x.D)]

    def window(self, x, stride):
        is_cross, choice = self.rng.random() < 0.25, self.rng.choice
        sizes = (1, 3, 5) if is_cross else (1, 2, 3, 3, 4) if x.D < 4 else (1, 2, 3)
        region = ME.RegionType.HYPER_CROSS if is_cross else ME.RegionType.HYPER_CUBE
        size, dilation = self.steps(x, *sizes), choice([1, self.steps(x, 1, 2)])
        generator = ME.KernelGenerator(size, stride, dilation, region_type=region, dimension=x.D)
        return {"kernel_generator": generator, "dimension": x.D}

    def weighted(self, kind, x, stride, **more):
        sizes, bias = (x.shape[1], self.rng.randint(2, 5)), self.rng.random() < 0.5
        return self.run(kind(*sizes, bias=bias, **self.window(x, stride), **more), x)

    def up_stride(self, x):
        return [next((s for s in (2, 3) if step % s == 0), 1) for step in x.tensor_stride]

    def same(self, x):
        return self.weighted(ME.MinkowskiConvolution, x, 1)

    def down(self, x):
        return self.weighted(ME.MinkowskiConvolution, x, self.steps(x, 1, 2, 2, 3))

    def expand(self, x):
        stride = self.steps(x, 1, 2)
        window = {"kernel_size": self.steps(x, 2, 3), "stride": stride, "dimension": x.D}
        return self.run(
            ME.MinkowskiConvolution(x.shape[1], 3, expand_coordinates=True, **window), x
        )

    def up(self, x):
        return self.weighted(ME.MinkowskiConvolutionTranspose, x, self.up_stride(x))

    def generate(self, x):
        return self.weighted(ME.MinkowskiGenerativeConvolutionTranspose, x, self.up_stride(x))

    def channelwise(self, x):
        window = self.steps(x, 1, 2, 3), self.steps(x, 1, 2), self.steps(x, 1, 2)
        return self.run(
            ME.MinkowskiChannelwiseConvolution(x.shape[1], *window, True, dimension=x.D), x
        )

    def pool(self, x):
        kind = self.rng.choice([ME.MinkowskiSumPooling, ME.MinkowskiAvgPooling])
        return self.run(kind(-1, **self.window(x, self.steps(x, 1, 2))), x)

    def unpool(self, x):
        return self.run(ME.MinkowskiPoolingTranspose(3, self.up_stride(x), dimension=x.D), x)

    def normalize(self, x):
        return self.run(ME.MinkowskiBatchNorm(x.shape[1], eps=0.01), x) if len(x) > 8 else x

    def activate(self, x):
        return self.run(self.rng.choice([ME.MinkowskiReLU, ME.MinkowskiELU, ME.MinkowskiTanh])(), x)

    def prune(self, x):
        is_kept = pattern(x) > -0.5
        return ME.MinkowskiPruning()(x, is_kept) if is_kept.any() else x

    def join(self, x):
        other = self.rng.choice(self.earlier)
        if other.coordinate_map_key == x.coordinate_map_key:
            return cat(x, other)
        other = self.run(ME.MinkowskiLinear(other.shape[1], x.shape[1]), other)
        return x - other if other.tensor_stride == x.tensor_stride else x

    def __call__(self, x):
        keeping = [self.same, self.down, self.down, self.channelwise, self.pool, self.join]
        keeping += [self.join, self.normalize, self.activate, self.prune]
        growing = [self.up, self.up, self.unpool, self.expand, self.generate]
        for _ in range(7):
            self.earlier.append(x)
            x = self.rng.choice(keeping + growing * (len(x) < 80))(x)
        return x


def random_network(seed):
    axes = [3, 2, 3, 4, 3, 1, 3, 5][seed % 8]
    features, coords = scattered(50, axes, span=[0, 40, 9, 5, 3, 2][axes])
    network = RandomNetwork(seed)
    coords, result, stride = by_site(network(SparseTensor(features, coords)))
    every = len(coords) // 40 + 1  # The gradients depend on the rows that are left out, too.
    sample = [coords[::every], result[::every], len(coords), stride]
    return sample + gradients(result, features, *network.modules.parameters())


def duplicates():
    features, coords = scattered(span=2)
    for mode in ("RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM"):
        x = SparseTensor(features, coords, quantization_mode=getattr(Quantization, mode))
        yield from (x.C, x.F, x.unique_index, x.inverse_mapping, *gradients(x.F, features))
    x = SparseTensor(features, coords)
    sliced = ME.MinkowskiConvolution(3, 2, 3, dimension=3)(x).slice(x)
    yield from (sliced.C, sliced.F)


def pools():
    features, coords = scattered()
    x = SparseTensor(features, coords)
    for kind in (ME.MinkowskiMaxPooling, ME.MinkowskiAvgPooling, ME.MinkowskiSumPooling):
        for size, stride in ((2, 2), (3, 3), (3, 2), (3, 1)):
            pooled = kind(size, stride, dimension=3)(x)
            back = ME.MinkowskiPoolingTranspose(size, stride, dimension=3)(pooled)
            yield from (*by_site(pooled), back.F, gradients(back.F, features)[0])


def samples():
    features, coords = scattered(samples=3)
    x = SparseTensor(features, coords)
    for kind in ("", "Avg", "Sum", "Max"):
        pooled = getattr(ME, f"MinkowskiGlobal{kind}Pooling")()(x)
        yield from (pooled.F, pooled.tensor_stride, *gradients(pooled.F, features))
    for kind in ("", "Addition", "Multiplication", "Concatenation"):
        yield getattr(ME, f"MinkowskiBroadcast{kind}")()(x, pooled).F
    for layer in (ME.MinkowskiInstanceNorm(3), SELayer(3, 1)):
        result = layer(x).F
        yield from (result, *gradients(result, features, *layer.parameters()))
    parts = zip(x.decomposition_permutations, *x.decomposed_coordinates_and_features, strict=True)
    for rows, sites, values in parts:
        yield from (rows.sort().values, sites[rows.argsort()], values[rows.argsort()])


def fields():
    features, coords = points()
    positive = features.exp()  # In MinkowskiEngine's CPU build, MAX_POOL starts from zero.
    for mode in ("RANDOM_SUBSAMPLE", "UNWEIGHTED_AVERAGE", "UNWEIGHTED_SUM", "MAX_POOL"):
        field = ME.TensorField(positive, coords, quantization_mode=getattr(Quantization, mode))
        x = field.sparse()
        yield from (
            x.C,
            x.F,
            field.inverse_mapping(x.coordinate_map_key),
            *gradients(x.F, features),
        )
    field = ME.MinkowskiSinusoidal(3, 4)(ME.TensorField(features, coords))
    yield ME.MinkowskiGlobalMaxPooling()(field).F
    for stride in (1, 2):
        x = ME.MinkowskiConvolution(4, 2, 3, dimension=3)(field.sparse(stride))
        joined = x.cat_slice(field)
        yield from (x.C, x.slice(field).F, joined.C, joined.F, *gradients(joined.F, features))


def interpolation():
    features, coords = points()
    field = ME.TensorField(features, coords)
    splat = field.splat()
    back = splat.interpolate(field).F
    yield from (splat.C, splat.F, back, *gradients(back, features))
    coarse = ME.MinkowskiAvgPooling(2, 2, dimension=3)(splat)
    queries = coords * torch.tensor([1, 2.5, 1, 1])
    result, (_, point_rows), weights = ME.MinkowskiInterpolation(True, True)(coarse, queries)
    yield from (
        result,
        point_rows.sort().values,
        weights.sort().values,
        *gradients(result, features),
    )
    yield coarse.features_at_coordinates(queries)


def unions():
    (a_features, a_coords), (b_features, b_coords) = scattered(40, span=2), scattered(30, span=3)
    a = SparseTensor(a_features, a_coords)
    b = SparseTensor(b_features, b_coords, coordinate_manager=a.coordinate_manager)
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=3)(b)
    for result in (a + b, a - b, a * b, a / b, ME.MinkowskiUnion()(a, b, coarse)):
        yield from by_site(result)
        yield from gradients(by_site(result)[1], a_features, b_features)
    for join in (ME.sum, ME.mean, ME.var, ME.cat):
        yield join(a, MEF.softmax(a, dim=1), a * torch.tensor(2.0)).F


def given_sites():
    """Results at a caller's own sites, and inputs that are not multiples of their stride."""
    (features, coords), (other_features, other_coords) = scattered(), scattered(30)
    for stride in (1, 2):
        x = SparseTensor(features, coords, stride)
        other = SparseTensor(other_features, other_coords, coordinate_manager=x.coordinate_manager)
        down = ME.MinkowskiConvolution(3, 2, 3, 2, dimension=3)
        up = ME.MinkowskiConvolutionTranspose(3, 2, 3, stride, dimension=3)
        yield from by_site(down(x))
        for layer in (down, up, ME.MinkowskiSumPooling(3, dimension=3)):
            for sites in (other, other.coordinate_map_key, other_coords):
                result = layer(x, sites)
                yield from (result.C, result.F, result.tensor_stride)


def kernel_maps():
    manager = ME.CoordinateManager(D=3, coordinate_map_type=ME.CoordinateMapType.CPU)
    key, rows = manager.insert_and_map(scattered()[1])
    yield from rows
    coarse_key = manager.stride(key, 2)
    fine, coarse = manager.get_coordinates(key), manager.get_coordinates(coarse_key)
    for size, is_pool in ((3, False), (2, True)):
        pairs = manager.kernel_map(key, coarse_key, 2, size, is_pool=is_pool)
        yield sorted(
            [offset, *fine[i].tolist(), *coarse[o].tolist()]
            for offset, pair in pairs.items()
            for i, o in pair.T.tolist()
        )


def dense():
    features, coords = scattered(20, axes=2)
    x = ME.MinkowskiSumPooling(2, 2, dimension=2)(SparseTensor(features, coords))
    lowest = torch.IntTensor([-4, -6])
    yield from x.dense(min_coordinate=lowest)
    yield from x.dense(torch.Size([3, 1, 9, 10]), lowest, contract_stride=False)
    grid, *others = SparseTensor(features, coords + torch.IntTensor([0, 5, 4])).dense()
    yield from (grid, *others, *gradients(grid, features))
    for made in (
        ME.to_sparse(grid),
        ME.to_sparse(grid, "BXXC"),
        ME.MinkowskiToSparseTensor()(grid),
    ):
        yield from (made.C, made.F)
    matrix, *others = x.sparse()
    yield from (matrix.to_dense(), *others)


def blocks():
    """Their state has the same names and shapes, and a seed gives the same values."""
    shortcut = ME.MinkowskiConvolution(3, 8, 1, 2, bias=True, dimension=3)
    model = torch.nn.Sequential(
        BasicBlock(3, 3, dilation=2, dimension=3),
        Bottleneck(3, 2, 2, downsample=shortcut, dimension=3),
        ME.MinkowskiPReLU(8),
        ME.MinkowskiConvolutionTranspose(8, 2, 2, 2, dimension=3),
        ME.MinkowskiLinear(2, 4),
    )
    for kernel, mode in ((model[0].conv1.kernel, "fan_in"), (model[1].conv1.kernel, "fan_out")):
        ME.utils.kaiming_normal_(kernel, mode=mode, nonlinearity="relu")
    features, coords = scattered(150)
    result = model(SparseTensor(features, coords)).F
    yield from (result, *gradients(result, features, *model.parameters()))
    model = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model).eval()
    yield model(SparseTensor(features, coords)).F
    yield list(model.state_dict())
    yield from model.state_dict().values()


def utilities():
    features, coords = (each.detach() for each in points())
    labels, xyz = torch.randint(-1, 3, (len(coords),), dtype=torch.int32), coords[:, 1:] * 0.7
    maps = {"return_index": True, "return_inverse": True}
    for arrays in ((xyz, features, labels), (xyz.numpy(), features.numpy(), labels.numpy())):
        for size in (None, 0.6, [0.5, 1, 2]):
            for given in (arrays[:2], (*arrays, -1)):
                results = ME.utils.sparse_quantize(*given, quantization_size=size, **maps)
                yield from (*results, [f"{type(each).__name__} {each.dtype}" for each in results])
        yield ME.utils.sparse_quantize(arrays[0], return_maps_only=True)
        halves = [tuple(each[part] for each in arrays) for part in (slice(30), slice(30, None))]
        yield from ME.utils.batch_sparse_collate(halves)
        yield from ME.utils.SparseCollation(dtype=torch.float32)(halves)
        yield ME.utils.batched_coordinates([half[0] for half in halves])
    voxels = np.floor(xyz.numpy() * 9).astype(np.int32)
    yield from (ME.utils.fnv_hash_vec(voxels), ME.utils.ravel_hash_vec(voxels))


SCENARIOS = [
    blocks, dense, duplicates, fields, given_sites, interpolation, kernel_maps, pools, samples,
    unions, utilities,
]  # fmt: skip


def main(path, networks):
    runs = [(each.__name__, 0, each) for each in SCENARIOS]
    runs += [(f"network{n}", n, lambda n=n: random_network(n)) for n in range(networks)]
    saved = {}
    for name, seed, run in runs:
        torch.manual_seed(seed)
        for index, value in enumerate(run()):
            is_tensor = isinstance(value, torch.Tensor)
            saved[f"{name}/{index}"] = (
                value.numpy(force=True).copy() if is_tensor else np.array(value)
            )
    np.savez_compressed(path, **saved)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1], int(sys.argv[2]))
