"""A config as one trainable module."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from spcli.backends.devices import open_device
from spcli.data.cloud import PointCloud
from spcli.data.tensor import Array, checked_shape
from spcli.errors import located
from spcli.graph.binding import build_graph
from spcli.graph.weights import checked_weights, layer_weights
from spcli.io.files import PathLike
from spcli.io.weights.files import write_weights
from spcli.model import network
from spcli.nn.parameters import run_graph
from spcli.nn.tensor import SparseTensor
from spcli.ops import norms
from spcli.ops.layer import INPUT, Node
from spcli.preprocess.voxelize import Voxels, voxelize


class Network(torch.nn.Module):
    """Takes the arguments of `spcli.Model.load`. Its parameters have their native names."""

    def __init__(
        self,
        config: PathLike,
        weights: PathLike | None = None,
        *,
        seed: int = 0,
        overrides: Sequence[str] = (),
    ) -> None:
        super().__init__()
        loaded = network.Network.load(config, weights, seed, overrides)
        program = loaded.bind(loaded.stated_input())
        self._config = replace(loaded.config, own_weights=None)
        self._graph = program.graph
        for node in program.graph.nodes.values():
            if node.parameters:
                parent, _, name = f".{node.name}".rpartition(".")
                siblings = self._module_at(parent.split(".")[1:])._modules
                holder = _holder(node, layer_weights(node, program.weights))
                holder._modules.update(getattr(siblings.get(name), "_modules", {}))
                siblings[name] = holder

    def _module_at(self, path: Iterable[str]) -> torch.nn.Module:
        """Not through attributes, since a layer may be called `train` or `type`."""
        module: torch.nn.Module = self
        for name in path:
            if (child := module._modules.get(name)) is None:
                child = module._modules[name] = torch.nn.Module()
            module = child
        return module

    def _holders(self) -> dict[str, torch.nn.Module]:
        nodes = self._graph.nodes.values()
        return {n.name: self._module_at(n.name.split(".")) for n in nodes if n.parameters}

    def voxelize(self, cloud: PointCloud) -> Voxels:
        """On one thread of the CPU, so that it can be used in a data loader's workers."""
        return voxelize(cloud, self._config.grid_for(cloud.source), open_device("cpu", 1))

    def forward(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, SparseTensor]:
        """The config's outputs, and the layers or blocks named in `taps`."""
        spec = network.fit_spec(self._config, tensor._spec)
        if spec.shape is not None and tensor.shape is None:
            checked_shape(spec.shape, tensor._coords())
        graph = self._graph if spec == self._graph.specs[INPUT] else build_graph(self._config, spec)
        layers = {name: self._config.results[name] for name in self._config.select(taps)}
        results = run_graph(graph, self._holders(), {INPUT: tensor}, set(layers.values()))
        return {name: results[layer] for name, layer in layers.items()}

    def save_weights(self, path: PathLike) -> None:
        """As native `.safetensors` or `.npz`, for `spcli run -w`."""
        state = {key: value.cpu().numpy() for key, value in self.state_dict().items()}
        with located(path):
            weights = checked_weights(self._graph, state)
        write_weights(Path(path), weights)


def _holder(node: Node, arrays: Mapping[str, Array]) -> torch.nn.Module:
    values = {key: torch.tensor(array) for key, array in arrays.items()}
    if isinstance(node.layer, norms.BatchNorm):
        norm = torch.nn.BatchNorm1d(node.output.channels, node.layer.eps)
        norm.load_state_dict(values, strict=False)
        return norm
    holder = torch.nn.Module()
    for key, value in values.items():
        holder.register_parameter(key, torch.nn.Parameter(value))
    return holder
