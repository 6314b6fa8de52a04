"""Single layers that are drawn from a seed, each through every interface that has it.

A call starts from arrays, and so builds its kernel map. Every weight has one value, so that the
libraries' layouts do not matter and their results can be compared.
"""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sides import Call, Case, Library, Peer, Setup, if_installed

LAYERS = 27
KINDS = (
    *("subm_conv", "conv", "conv_transpose", "conv and inverse_conv", "depthwise", "cross"),
    *("max_pool", "avg_pool", "subm_conv"),
)
CHANNELS = 1, 3, 4, 5, 8, 16, 19, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512
WEIGHT = 1 / 16  # Long sums of one value round with a bias, unless it is a power of two.
# Larger layers take the peers many seconds, or gigabytes.
_MOST_LOOKUPS, _MOST_VALUES, _MOST_PRODUCTS = 3e7, 2e7, 1e10

Forward = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # From coordinates and features.
Built = tuple[torch.nn.Module, Forward]


@dataclass(frozen=True)
class Layer:
    kind: str
    kernel: int
    axes: int
    ins: int
    outs: int
    sites: int  # About as many.
    samples: int
    scene: str
    order: str

    def __str__(self) -> str:
        return (
            f"{self.kind} {self.kernel}^{self.axes}, {self.ins} to {self.outs} channels, "
            f"{self.sites:,} {self.order} sites in {self.samples} {self.scene}"
        )

    @property
    def keeps_sites(self) -> bool:
        return self.kind in ("subm_conv", "depthwise", "cross")

    @property
    def window(self) -> dict[str, int]:
        """Of the layers that change the sites."""
        return {"stride": 2, "padding": (self.kernel - 1) // 2}

    @property
    def offsets(self) -> list[list[int]]:
        """Of a cross."""
        steps = [step for step in range(-(self.kernel // 2), self.kernel // 2 + 1) if step]
        arms = np.einsum("s,ab->sab", steps, np.eye(self.axes, dtype=int)).reshape(-1, self.axes)
        return [[0] * self.axes, *arms.tolist()]


def draw(kind: str, rng: np.random.Generator, scale: float) -> Layer:
    while True:
        kernels = {"subm_conv": (1, 3, 3, 3, 5, 7), "depthwise": (3, 5, 7), "cross": (3, 5)}
        kernel, axes = int(rng.choice(kernels.get(kind, (2, 3)))), int(rng.choice([2, 3, 3, 3, 4]))
        ins, outs = map(int, rng.choice(CHANNELS, 2))
        is_channelwise = kind == "depthwise" or kind.endswith("pool")
        outs = ins if is_channelwise else outs
        sites = round(10 ** rng.uniform(2, 2 + 4 * scale**0.25))
        made = sites * (kernel**axes if kind == "conv_transpose" else 1)
        lookups = sites * (kernel * axes if kind == "cross" else kernel**axes)
        products = lookups * ins * (1 if is_channelwise else outs)
        fits = max(sites * ins, made * outs, kernel**axes * ins * outs) < _MOST_VALUES * scale**0.5
        if fits and lookups < _MOST_LOOKUPS and products < _MOST_PRODUCTS:
            samples = min(int(rng.choice([1, 1, 2, 8, 64])), sites // 50)
            scene, order = rng.choice(["rooms", "sweeps"]), rng.choice(["sorted", "shuffled"])
            return Layer(kind, kernel, axes, ins, outs, sites, samples, str(scene), str(order))


def inputs(layer: Layer) -> tuple[torch.Tensor, torch.Tensor]:
    """Walls and floors, or the rings of a lidar. A fourth axis has four moments."""
    rng, count = np.random.default_rng(layer.sites), 4 * layer.sites
    side = math.sqrt(layer.sites / layer.samples / (4 if layer.axes == 4 else 1))
    if layer.scene == "rooms":
        points = rng.uniform(0, side / (1 if layer.axes == 2 else 2.3), (count, 3))
        points[np.arange(count), rng.integers(3, size=count)] = rng.choice([0, side / 3], count)
    else:
        angle, ring = (
            rng.uniform(0, 2 * np.pi, count),
            rng.integers(1, 2 + int(side / 4), size=count),
        )
        radius = 5 * ring * (1 + 0.05 * np.sin(7 * angle))
        points = np.c_[radius * np.cos(angle), radius * np.sin(angle), 3 * np.sin(angle + ring)]
    moments, batch = rng.integers(4, size=count), rng.integers(layer.samples, size=count)
    cells = np.c_[batch, points - points.min(axis=0), moments][:, : 1 + layer.axes].astype(np.int32)
    shape = cells.max(axis=0) + 1
    keys = np.unique(np.ravel_multi_index(tuple(cells.T), shape))
    keys = rng.permutation(keys) if layer.order == "shuffled" else keys
    coords = np.stack(np.unravel_index(keys, shape), axis=1).astype(np.int32)
    features = rng.standard_normal((len(coords), layer.ins), np.float32)
    return torch.from_numpy(coords), torch.from_numpy(features)


def grid_of(coords: torch.Tensor) -> list[int]:
    """spconv needs bounds. These leave room for every window."""
    return [int(top) + 4 for top in coords[:, 1:].amax(dim=0)]


def config_layers(layer: Layer) -> list[dict[str, Any]]:
    first: dict[str, Any] = {"name": "first", "op": layer.kind.split()[0], "kernel": layer.kernel}
    first |= {"op": "subm_conv"} if layer.keeps_sites else layer.window
    first |= {} if layer.kind.endswith("pool") else {"out": layer.outs}
    first |= {"groups": layer.ins} if layer.kind == "depthwise" else {}
    first |= {"kernel": layer.offsets} if layer.kind == "cross" else {}
    back = {"op": "inverse_conv", "undo": "first", "out": layer.ins}
    return [first, back] if "inverse" in layer.kind else [first]


def in_a_config(layer: Layer, grid: list[int]) -> Built:
    import spcli
    from spcli import nn

    threads = torch.get_num_threads()
    stated = {"channels": layer.ins, "axes": layer.axes, "shape": grid}
    with tempfile.TemporaryDirectory() as folder:
        config, weights = Path(folder, "layer.yaml"), Path(folder, "weights.npz")
        config.write_text(json.dumps({"input": stated, "layers": config_layers(layer)}))
        network = nn.Network(config)
        fill(network)
        network.save_weights(weights)
        has_weights = not layer.kind.endswith("pool")
        model = spcli.Model.load(config, weights if has_weights else None, threads=threads)

    def forward(coords: torch.Tensor, features: torch.Tensor) -> Any:
        if features.requires_grad:
            (result,) = network(nn.SparseTensor(coords, features, grid)).values()
        else:
            (result,) = model.run(
                spcli.SparseTensor(coords.numpy(), features.numpy(), grid)
            ).values()
        return result.features

    return network, forward


def in_nn(layer: Layer, grid: list[int]) -> Built:
    from spcli import nn

    settings = config_layers(layer)[0]
    kinds: dict[str, Any] = {
        "subm_conv": partial(nn.SubmConv, layer.ins, layer.outs, axes=layer.axes),
        "conv": partial(nn.Conv, layer.ins, layer.outs, axes=layer.axes),
        "conv_transpose": partial(nn.ConvTranspose, layer.ins, layer.outs, axes=layer.axes),
        "max_pool": nn.MaxPool,
        "avg_pool": nn.AvgPool,
    }
    kind = kinds[settings["op"]]
    first = kind(**{k: v for k, v in settings.items() if k not in ("name", "op", "out")})
    modules = torch.nn.ModuleList([first])
    if "inverse" in layer.kind:
        modules.append(nn.InverseConv(layer.outs, layer.ins, undo=first))

    def forward(coords: torch.Tensor, features: torch.Tensor) -> Any:
        result = first(fine := nn.SparseTensor(coords, features, grid))
        return (modules[1](result, fine) if len(modules) > 1 else result).features

    return modules, forward


def in_spconv(layer: Layer, grid: list[int]) -> Built:
    spconv: Any = import_module("spconv.pytorch")
    spconv.ops.get_current_stream = lambda: 0  # Its CPU build asks for one even so.
    sizes, window = (layer.ins, layer.outs, layer.kernel), layer.window

    def named(name: str) -> Any:
        return getattr(spconv, f"{name}{layer.axes}d")

    if layer.kind == "subm_conv":
        modules = [named("SubMConv")(*sizes, bias=False)]
    elif layer.kind == "max_pool":
        modules = [named("SparseMaxPool")(layer.kernel, **window)]
    elif layer.kind == "conv_transpose":
        modules = [named("SparseConvTranspose")(*sizes, **window, bias=False)]
    else:
        modules = [named("SparseConv")(*sizes, **window, bias=False, indice_key="key")]
    if "inverse" in layer.kind:
        back = layer.outs, layer.ins, layer.kernel
        modules.append(named("SparseInverseConv")(*back, "key", bias=False))
    network = spconv.SparseSequential(*modules)
    return (
        network,
        lambda c, f: network(spconv.SparseConvTensor(f, c, grid, layer.samples)).features,
    )


def in_torchsparse(layer: Layer, grid: list[int]) -> Built:
    torchsparse, nn = import_module("torchsparse"), import_module("torchsparse.nn")
    stride = 1 if layer.keeps_sites else 2
    network = torch.nn.Sequential(nn.Conv3d(layer.ins, layer.outs, layer.kernel, stride))
    if "inverse" in layer.kind:
        network.append(nn.Conv3d(layer.outs, layer.ins, layer.kernel, stride, transposed=True))
    bounds = layer.samples, *grid
    return network, lambda c, f: network(torchsparse.SparseTensor(f, c, spatial_range=bounds)).F


def in_minkowski(layer: Layer, grid: list[int]) -> Built:
    me = import_module("MinkowskiEngine")
    stride, channels = 1 if layer.keeps_sites else 2, (layer.ins, layer.outs)
    window = {"kernel_size": layer.kernel, "stride": stride, "dimension": layer.axes}
    if layer.kind == "cross":
        region = me.KernelGenerator(**window, region_type=me.RegionType.HYPER_CROSS)
        window = {"kernel_generator": region, "dimension": layer.axes}
    kinds = {
        "max_pool": me.MinkowskiMaxPooling,
        "avg_pool": me.MinkowskiAvgPooling,
        "depthwise": partial(me.MinkowskiChannelwiseConvolution, layer.ins),
        "conv_transpose": partial(me.MinkowskiGenerativeConvolutionTranspose, *channels),
    }
    first = kinds.get(layer.kind, partial(me.MinkowskiConvolution, *channels))(**window)
    network = torch.nn.Sequential(first)
    if "inverse" in layer.kind:
        network.append(me.MinkowskiConvolutionTranspose(*channels[::-1], **window))
    step = 2 if layer.kind == "conv_transpose" else 1
    scale = torch.tensor([1, *[step] * layer.axes], dtype=torch.int32)
    return network, lambda c, f: network(me.SparseTensor(f, c * scale, tensor_stride=step)).F


def has(build: Callable[..., Built], layer: Layer) -> bool:
    """Whether an interface has the layer, with the output sites that the others give it."""
    has_same_sites = layer.keeps_sites or layer.kernel == 2
    if build is in_spconv:  # Its CPU build has no average pool.
        return layer.kind not in ("depthwise", "cross", "avg_pool")
    if build is in_torchsparse:
        kinds = "subm_conv", "conv", "conv and inverse_conv"
        return has_same_sites and layer.axes == 3 and layer.kind in kinds
    return has_same_sites or build is not in_minkowski


def fill(network: torch.nn.Module) -> None:
    for parameter in network.parameters():
        torch.nn.init.constant_(parameter, WEIGHT)


def prepare(build: Callable[..., Any], layer: Layer, with_gradients: bool) -> Callable[[], Any]:
    coords, features = inputs(layer)
    if layer.kind == "max_pool":
        features = features.abs()  # spconv's maximum starts from zero.
    network, forward = build(layer, grid_of(coords))
    fill(network)
    network.train(with_gradients)

    @torch.no_grad()
    def infer() -> Any:
        return forward(coords.clone(), features)

    def differentiate() -> Any:
        network.zero_grad()
        result = forward(coords.clone(), given := features.detach().requires_grad_())
        result.backward(torch.ones_like(result))
        return given.grad

    return differentiate if with_gradients else infer


INTERFACES = {
    "A config": in_a_config,
    "`spcli.nn`": in_nn,
    "spconv's API": in_spconv,
    "TorchSparse's API": in_torchsparse,
    "MinkowskiEngine's API": in_minkowski,
}
# TorchSparse has no wheel, and its CPU build is several times slower than either of these.
PEERS = {"spconv": in_spconv, "MinkowskiEngine": in_minkowski}


def layers(setup: Setup) -> Iterator[Case]:
    rng, count = np.random.default_rng(setup.seed), LAYERS if setup.scale == 1 else len(KINDS)
    for layer in (draw(KINDS[i % len(KINDS)], rng, setup.scale) for i in range(count)):
        # A 1x1 kernel is torch's own matrix product in each peer.
        least = {"depthwise": 4}.get(layer.kind, 1.2 if layer.kernel == 1 else 2)
        for direction in ("forwards", "with gradients"):
            call = partial(partial, prepare, layer=layer, with_gradients=direction != "forwards")
            ours = {
                name: Call(call(build), Library(stands_in=True))
                for name, build in INTERFACES.items()
                if has(build, layer)
            }
            peers = [
                peer
                for name, build in PEERS.items()
                if has(build, layer)
                for peer in if_installed(name, Peer(name, Call(call(build)), least))
            ]
            yield Case(f"{layer}, {direction}", ours, peers)
