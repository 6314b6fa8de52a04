"""Saves the outputs and gradients of seeded random spconv networks: OUT.npz FIRST_SEED COUNT."""

import random
import sys

import numpy as np
import spconv.pytorch as spconv
import torch
from torch import nn


class Residual(spconv.SparseModule):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        y = self.body(x)
        return y.replace_feature(torch.tanh(y.features + x.features))


class Skip(Residual):
    def forward(self, x):
        y = self.body(x)
        return y.replace_feature(torch.cat([x.features, y.features], dim=1))


class Maker:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.axes, self.keys = self.rng.choice([2, 3, 3]), 0

    def per_axis(self, *choices):
        return [self.rng.choice(choices) for _ in range(self.axes)]

    def layer(self, name, *arguments, **keywords):
        return getattr(spconv, f"{name}{self.axes}d")(*arguments, **keywords)

    def unit(self, name, before, after, *arguments, **keywords):
        normed = self.rng.random() < 0.6
        modules = [self.layer(name, before, after, *arguments, bias=not normed, **keywords)]
        modules += [nn.BatchNorm1d(after, eps=1e-3)] if normed else []
        activation = self.rng.choice([nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.Identity])
        return spconv.SparseSequential(*modules, activation())

    def subm(self, before, after):
        kernel, dilation = self.per_axis(1, 3, 3, 5), self.per_axis(1, 1, 2)
        return self.unit("SubMConv", before, after, kernel, dilation=dilation)

    def window(self):
        return self.per_axis(2, 3), self.per_axis(1, 2, 2), self.per_axis(0, 1)

    def stage(self, before, depth):
        """A module that keeps its input's sites, and its output's channels."""
        kind, after = self.rng.choice(["subm", "residual", "u", "u"]), self.rng.randint(2, 20)
        if kind == "residual":
            return Residual(self.subm(before, before)), before
        if kind == "subm" or depth == 2:
            return self.subm(before, after), after
        self.keys += 1
        key, window = f"key{self.keys}", self.window()
        if self.rng.random() < 0.3:
            down, width = self.layer("SparseMaxPool", *window, indice_key=key), before
        else:
            down, width = self.unit("SparseConv", before, after, *window, indice_key=key), after
        inner, width = self.stage(width, depth + 1)
        up = self.unit("SparseInverseConv", width, after, window[0], key)
        return Skip(spconv.SparseSequential(down, inner, up)), before + after

    def networks(self, channels):
        first, channels = self.stage(channels, 0)
        second, channels = self.stage(channels, 0)
        last = self.unit(
            self.rng.choice(["SparseConv", "SparseConvTranspose"]), channels, 3, *self.window()
        )
        return nn.Sequential(first, second), last


def results(seed):
    torch.manual_seed(seed)
    maker = Maker(seed)
    shape, channels = maker.per_axis(12, 15, 17), maker.rng.randint(1, 6)
    body, head = maker.networks(channels)
    cells = torch.randperm(2 * int(np.prod(shape)))[: 90 * maker.axes]
    indices = torch.stack(torch.unravel_index(cells, (2, *shape)), dim=1).int()
    features = torch.randn(len(cells), channels, requires_grad=True)
    on_rows = body(spconv.SparseConvTensor(features, indices, shape, 2))
    grid = head(on_rows).dense()
    grid.backward(torch.randn(grid.shape))
    both = nn.ModuleList([body, head])
    found = {"indices": on_rows.indices, "rows": on_rows.features, "grid": grid}
    found |= {f"{name}.grad": p.grad for name, p in (("input", features), *both.named_parameters())}
    return {f"{seed}/{name}": values.detach().numpy() for name, values in found.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)  # On more, spconv returns a few wrong rows.
    spconv.ops.get_current_stream = lambda: 0  # Its CPU build asks for one even so.
    first, count = map(int, sys.argv[2:])
    arrays = {key: a for seed in range(first, first + count) for key, a in results(seed).items()}
    np.savez(sys.argv[1], origin=spconv.SubMConv3d.__module__, **arrays)
