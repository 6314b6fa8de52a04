"""Groups, listed offsets and four axes in each API, against sums over a dict of sites."""

import itertools

import pytest
import torch
from support.spconv_pair import assert_close, ours, shuffled

from spcli import nn
from spcli.compat import torchsparse
from spcli.nn import functional

SHAPE = [6, 4, 8, 4]
OFFSETS = [[0, 1, 0, -1], [0, 0, 0, 0], [-2, 0, 1, 0], [1, 1, 0, 1]]
INPUTS, OUTPUTS = 6, 12


def by_definition(source, features, target, weight, offsets, stride, transposed=False):
    """`weight` is [out, in / groups, offsets]. fine = coarse * stride + offset."""
    fine, coarse = (target, source) if transposed else (source, target)
    row_at = {tuple(site): row for row, site in enumerate(fine.tolist())}
    groups, result = features.shape[1] // weight.shape[1], 0
    for matrix, offset in zip(weight.unbind(2), offsets, strict=True):
        joined = torch.zeros(len(coarse), len(fine))
        reached = coarse * torch.tensor([1] + [stride] * len(offset)) + torch.tensor([0, *offset])
        for row, site in enumerate(reached.tolist()):
            if tuple(site) in row_at:
                joined[row, row_at[tuple(site)]] = 1
        mixed = features @ torch.block_diag(*matrix.chunk(groups)).T
        result = result + (joined.T if transposed else joined) @ mixed
    return result


# Each runs a layer, and then one that leads back to the input's sites. It returns the coordinates
# and features after each, and each layer's weight as [out, in / groups, offsets].


def in_nn(given, kernel, stride, groups):
    padding = [size // 2 for size in kernel] if isinstance(kernel, tuple) else 0
    down = nn.SubmConv(INPUTS, OUTPUTS, kernel, groups=groups)
    if stride > 1:
        down = nn.Conv(INPUTS, OUTPUTS, kernel, stride, padding, groups=groups)
    up = nn.InverseConv(OUTPUTS, INPUTS, down, groups=groups)
    fine = nn.SparseTensor(given.indices, given.features)
    back = up(coarse := down(fine), fine)
    window = {"kernel": kernel, "stride": stride, "padding": padding, "groups": groups}
    assert torch.equal(
        functional.inverse_conv(coarse, fine, up.weight, **window).features, back.features
    )
    if stride > 1:
        assert torch.equal(functional.conv(fine, down.weight, **window).features, coarse.features)
    return [
        (x.coords, x.features, m.weight, m.weight.flatten(2))
        for x, m in ((coarse, down), (back, up))
    ]


def in_spconv(given, kernel, stride, groups):
    axes = len(given.spatial_shape)
    subm, conv, inverse = (
        getattr(ours, f"{name}{axes}d") for name in ("SubMConv", "SparseConv", "SparseInverseConv")
    )
    padding = [size // 2 for size in kernel] if isinstance(kernel, tuple) else 0
    settings = {"groups": groups, "bias": False, "indice_key": "key"}
    down = conv(INPUTS, OUTPUTS, kernel, stride, padding, **settings)
    up = inverse(OUTPUTS, INPUTS, kernel, **settings)
    layers = [down, up] if stride > 1 else [subm(INPUTS, OUTPUTS, kernel, **settings)]
    tensors = itertools.accumulate(layers, lambda x, layer: layer(x), initial=given)
    return [
        (x.indices, x.features, m.weight, m.weight.flatten(1, -2).transpose(1, 2))
        for x, m in zip(list(tensors)[1:], layers, strict=True)
    ]


def in_torchsparse(version):
    def run(given, kernel, stride, groups):
        library, axes = torchsparse.modules(version)["torchsparse"], len(given.spatial_shape)
        conv, roll = getattr(library.nn, f"Conv{axes}d"), int(version == "1.4")
        settings = {"kernel_size": kernel, "stride": stride, "groups": groups}
        if version == "2.1" and isinstance(kernel, tuple):
            settings["padding"] = tuple(size // 2 for size in kernel)
        extent = {} if roll else {"spatial_range": (2, *given.spatial_shape)}
        x, found = library.SparseTensor(given.features, given.indices.roll(-roll, 1), **extent), []
        for layer in (
            conv(INPUTS, OUTPUTS, **settings),
            conv(OUTPUTS, INPUTS, transposed=True, **settings),
        ):
            x, weight = layer(x), layer.kernel
            if isinstance(kernel, tuple):  # An odd box is stored with its first axis fastest.
                weight = weight.unflatten(0, kernel[::-1]).permute(*range(axes)[::-1], -2, -1)
            coords = x.C.roll(1, 1) // torch.tensor([1, *x.s]) if roll else x.C
            found.append((coords, x.F, layer.kernel, weight.flatten(0, -3).permute(2, 1, 0)))
        return found

    return run


APIS = {"nn": in_nn, "spconv": in_spconv} | {v: in_torchsparse(v) for v in ("1.4", "2.1")}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("axes", "is_listed", "groups"),
    [(3, False, 2), (3, False, 6), (3, True, 1), (4, False, 1), (4, True, 3)],
)
@pytest.mark.filterwarnings("ignore:a strided Conv3d gave")
def test_values_and_gradients(api, axes, is_listed, groups, stride):
    torch.manual_seed(0)
    given = shuffled(ours, channels=INPUTS, count=200, shape=SHAPE[:axes])
    kernel = offsets = [offset[:axes] for offset in OFFSETS]
    if not is_listed:
        kernel = (3, 3, 5, 3)[:axes]
        offsets = list(itertools.product(*(range(-(size // 2), size // 2 + 1) for size in kernel)))
    source, expected, learnt = given.indices, given.features, [given.features]
    for step, (target, found, stored, weight) in enumerate(
        APIS[api](given, kernel, stride, groups)
    ):
        expected = by_definition(source, expected, target, weight, offsets, stride, step == 1)
        assert expected.any()
        assert_close(found, expected)
        source, learnt = target, [*learnt, stored]
    slope = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, learnt, slope) for each in (found, expected))
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.filterwarnings("ignore:the coordinates have duplicate sites")
def test_groups_in_spconv_are_separate_layers_even_on_duplicate_sites(kernel):
    given, layer = shuffled(ours, channels=4), ours.SubMConv3d(4, 6, kernel, groups=2)
    given.indices[:9] = given.indices[-9:]
    parts = []
    for features, weight, bias in zip(
        given.features.chunk(2, 1), layer.weight.chunk(2), layer.bias.chunk(2), strict=True
    ):
        part = ours.SubMConv3d(2, 3, kernel)
        # spconv reads the memory of a 1x1 weight as [in, out].
        weight = weight.view(3, 2).T.reshape(weight.shape) if kernel == 1 else weight
        part.load_state_dict({"weight": weight, "bias": bias})
        parts.append(part(given.replace_feature(features)).features)
    assert_close(layer(given).features, torch.cat(parts, 1))
