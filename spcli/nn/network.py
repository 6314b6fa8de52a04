"""A config as one trainable module."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from spcli import model
from spcli.backends.devices import open_device
from spcli.data.cloud import PointCloud
from spcli.data.precision import Precision
from spcli.data.tensor import Array, checked_shape
from spcli.engine.binding import Graph, build_graph
from spcli.engine.executor import Run
from spcli.engine.fusion import plan_steps
from spcli.engine.plan import needed_steps, plan_run
from spcli.engine.weights import checked_weights, layer_weights
from spcli.errors import located
from spcli.inputs.voxelize import Voxels, voxelize
from spcli.io.files import PathLike
from spcli.io.weights.files import write_weights
from spcli.nn.autograd import backend_on
from spcli.nn.module import LayerModule
from spcli.nn.norms import BatchNorm
from spcli.nn.tensor import SparseTensor
from spcli.nn.torch_integration import children_of, eager, is_observed
from spcli.ops.layer import INPUT, Layer, Node

Tensors = MutableMapping[str, SparseTensor]


class Network(torch.nn.Module):
    """Takes the arguments of `spcli.Model.load`. Its parameters have their native names.

    Each layer and each block is a child module. They run fused unless one of them has a hook,
    and give the same bits either way.
    """

    def __init__(
        self,
        config: PathLike,
        weights: PathLike | None = None,
        *,
        seed: int = 0,
        overrides: Sequence[str] = (),
    ) -> None:
        super().__init__()
        loaded = model.Network.load(config, weights, seed, overrides)
        bound = loaded.bind(loaded.stated_input())
        self._config, self._graph = replace(loaded.config, own_weights=None), bound.graph
        for node in bound.graph.nodes.values():
            *path, name = node.name.split(".")
            siblings = children_of(self)
            for part in path:
                siblings = children_of(siblings.setdefault(part, Block()))
            module = _module_for(node, bound.graph, layer_weights(node, bound.weights))
            if name in siblings:  # Earlier layers have this one's name as their prefix.
                children_of(module).update(children_of(siblings[name]))
            siblings[name] = module

    def voxelize(self, cloud: PointCloud) -> Voxels:
        """On one thread of the CPU, so that it can be used in a data loader's workers."""
        return voxelize(cloud, self._config.grid_for(cloud.source), open_device("cpu", 1))

    @eager
    def forward(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, SparseTensor]:
        """The config's outputs, and the layers or blocks named in `taps`."""
        spec = model.fit_spec(self._config, tensor.spec)
        if spec.shape is not None and tensor.shape is None:
            checked_shape(spec.shape, tensor.coords.cpu().numpy())
        graph = self._graph if spec == self._graph.specs[INPUT] else build_graph(self._config, spec)
        layers = {name: self._config.results[name] for name in self._config.select(taps)}
        given = SparseTensor.on_sites(tensor.sites, tensor.features.float(), spec, [tensor])
        wanted, tensors = set(layers.values()), {INPUT: given}
        if any(is_observed(module) for module in self.modules() if module is not self):
            steps = needed_steps([(node,) for node in graph.nodes.values()], wanted)
            self._call_children([node for (node,) in steps], 1, tensors)
        else:
            tensors |= self._run_fused(graph, given, wanted)
        return {name: _as_type(tensors[layer], tensor) for name, layer in layers.items()}

    def save_weights(self, path: PathLike) -> None:
        """As native `.safetensors` or `.npz`, for `spcli run -w`."""
        state = {key: value.float().cpu().numpy() for key, value in self.state_dict().items()}
        with located(path):
            weights = checked_weights(self._graph, state)
        write_weights(Path(path), weights)

    def _child(self, path: str) -> Any:
        module: torch.nn.Module = self
        for name in path.split("."):
            module = children_of(module)[name]
        return module

    def _run_fused(self, graph: Graph, given: SparseTensor, wanted: set[str]) -> Tensors:
        device = given.features.device
        backend, steps = backend_on(device), needed_steps(plan_steps(graph), wanted)
        nodes = (node for step in steps for node in step)
        loaded = {n.name: self._child(n.name).load_layer(n, backend, device) for n in nodes}
        plan = plan_run(steps, loaded, wanted, graph.precisions(Precision.FP32))
        results = Run(backend, loaded).execute(plan, {INPUT: (given.sites, given.features)})
        return {
            name: SparseTensor.on_sites(*held, graph.specs[name], [given]) for name, held in results
        }

    def _call_children(self, nodes: Sequence[Node], depth: int, tensors: Tensors) -> None:
        """Call the modules at this depth that hold these layers, and add the results."""
        for path, group in groupby(nodes, lambda node: ".".join(node.name.split(".")[:depth])):
            module, members = self._child(path), list(group)
            if isinstance(module, Block):
                self._call_block(path, members, depth, tensors)
                continue
            for node in members:
                inputs = (tensors[name] for name in node.reads)
                tensors[node.name] = self._child(node.name)(*inputs)

    def _call_block(self, path: str, nodes: Sequence[Node], depth: int, tensors: Tensors) -> None:
        """A block's inputs are the tensors that its layers read from outside it."""
        own = [node.name for node in nodes]
        reads = list(dict.fromkeys(name for n in nodes for name in n.reads if name not in own))
        result = self._config.results[path] if self._config.results.get(path) in own else own[-1]

        def run(*inputs: SparseTensor) -> SparseTensor:
            given = dict(zip(reads, inputs, strict=True))
            self._call_children(nodes, depth + 1, ChainMap(made, given))
            return made[result]

        made: Tensors = {}
        made[result] = self._child(path)(*(tensors[name] for name in reads), run=run)
        tensors.update(made)


class Block(torch.nn.Module):
    """Holds the layers whose names have one prefix. Its network wires them, and passes `run`."""

    def forward(self, *inputs: SparseTensor, run: Callable[..., SparseTensor]) -> SparseTensor:
        return run(*inputs)


class ConfiguredLayer(LayerModule):
    """Any layer of a config, with its parameters."""

    def __init__(
        self, layer: Layer, undone: Layer | None, weights: Mapping[str, torch.Tensor]
    ) -> None:
        super().__init__()
        self.layer, self._undone = layer, undone
        for key, values in weights.items():
            self.register_parameter(key, torch.nn.Parameter(values))

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        return self._run(*inputs)

    def extra_repr(self) -> str:
        return f"{self.layer.op} {super().extra_repr()}".strip()


def _module_for(node: Node, graph: Graph, arrays: Mapping[str, Array]) -> LayerModule:
    layer: Any = node.layer
    weights = {key: torch.tensor(array) for key, array in arrays.items()}
    if "running_mean" in weights:  # Torch's tools know a module with statistics by its class.
        norm = BatchNorm(node.output.channels, layer.eps)
        norm.layer = layer
        norm.load_state_dict(weights, strict=False)
        return norm
    undone = (graph.nodes[getattr(layer, key)].layer for key in layer.layer_settings)
    return ConfiguredLayer(layer, next(undone, None), weights)


def _as_type(result: SparseTensor, given: SparseTensor) -> SparseTensor:
    wanted = given.features.dtype
    return result if wanted is torch.float32 else result.with_features(result.features.to(wanted))
