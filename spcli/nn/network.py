"""A config as one trainable module."""
# ruff: noqa: SLF001 (A network wires its own layer modules.)

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch

from spcli import model
from spcli.backends.devices import open_device
from spcli.config.config import Config
from spcli.data.cloud import PointCloud
from spcli.data.precision import Precision
from spcli.data.tensor import Array, checked_shape
from spcli.engine.binding import Graph, build_graph
from spcli.engine.executor import Run
from spcli.engine.plan import needed_steps, plan_run, plan_steps
from spcli.engine.weights import checked_weights, layer_weights
from spcli.errors import located
from spcli.inputs.intake import Intake
from spcli.inputs.voxelize import Voxels
from spcli.io.files import PathLike
from spcli.io.weights.files import write_weights
from spcli.nn.autograd import backend_on
from spcli.nn.layers import BatchNorm, LayerModule, SingleInput
from spcli.nn.tensor import SparseTensor, load_weights, on_sites, sites_of, spec_of
from spcli.nn.torch_integration import children_of, eager, fx_leaf, only_runs
from spcli.ops.convolutions import Weighted
from spcli.ops.layer import INPUT, Layer, Node

Tensors = MutableMapping[str, SparseTensor]


class Network(torch.nn.Module):
    """A config as a trainable module, whose parameters have their native names.

    Each layer and each block is a child module. The layers run fused unless one of them is hooked,
    overridden or replaced, and give the same bits either way.

    Args:
        config: A preset's name, the path of a YAML or ONNX file, or a loaded config.
        weights: A weights file or checkpoint. By default the config's own, or else seeded weights.
        seed: The seed of those random weights.
        overrides: Changes to the config, as `--set` takes them.
    """

    def __init__(
        self,
        config: PathLike | Config,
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
        """Voxelize `cloud` as the config says. It uses one CPU thread, for a loader's workers."""
        config = self._config
        intake = Intake(
            config.grid_for(cloud.source), config.dataset, config.sweeps, config.expects
        )
        return intake.voxelize(cloud, open_device("cpu", 1))

    @fx_leaf
    @eager
    def forward(self, tensor: SparseTensor, taps: Iterable[str] = ()) -> dict[str, SparseTensor]:
        """Run on `tensor`. Returns by name the config's outputs, and layers or blocks in `taps`."""
        spec = model.fit_spec(self._config, spec_of(tensor))
        if spec.shape is not None and tensor.shape is None:
            checked_shape(spec.shape, tensor.coords.cpu().numpy())
        graph = self._graph if spec == self._graph.specs[INPUT] else build_graph(self._config, spec)
        layers = {name: self._config.results[name] for name in self._config.select(taps)}
        features = backend_on(tensor.features.device).working_copy(tensor.features)
        source = on_sites(sites_of(tensor), features, spec, [tensor])
        wanted, tensors = set(layers.values()), {INPUT: source}
        if _can_fuse(self, "", graph):
            tensors |= self._run_fused(graph, source, wanted)
        else:
            steps = needed_steps([(node,) for node in graph.nodes.values()], wanted)
            self._call_children([node for (node,) in steps], 1, tensors)
        return {name: _as_type(tensors[layer], tensor) for name, layer in layers.items()}

    def save_weights(self, path: PathLike) -> None:
        """Write the weights to `path`, as native `.safetensors` or `.npz`, for `spcli run -w`."""
        state = {key: value.float().cpu().numpy() for key, value in self.state_dict().items()}
        with located(path):
            weights = checked_weights(self._graph, state)
        write_weights(Path(path), weights)

    def _child(self, path: str) -> Any:
        module: torch.nn.Module = self
        for name in path.split("."):
            module = children_of(module)[name]
        return module

    def _run_fused(self, graph: Graph, source: SparseTensor, wanted: set[str]) -> Tensors:
        device = source.features.device
        backend, steps = backend_on(device), needed_steps(plan_steps(graph), wanted)
        loaded = {
            node.name: load_weights(self._child(node.name)._weights, node, backend, device)
            for node in chain(*steps)
        }
        plan = plan_run(steps, loaded, wanted, graph.precisions(Precision.FP32))
        results = Run(backend, loaded).execute(plan, {INPUT: (sites_of(source), source.features)})
        return {name: on_sites(*held, graph.specs[name], [source]) for name, held in results}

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
        members = [node.name for node in nodes]
        reads = list(dict.fromkeys(name for n in nodes for name in n.reads if name not in members))
        results_of = self._config.results
        result = results_of[path] if results_of.get(path) in members else members[-1]

        def run(*inputs: SparseTensor) -> SparseTensor:
            outside = dict(zip(reads, inputs, strict=True))
            self._call_children(nodes, depth + 1, ChainMap(results, outside))
            return results[result]

        results: Tensors = {}
        results[result] = self._child(path)(*(tensors[name] for name in reads), run=run)
        tensors.update(results)


class Block(torch.nn.Module):
    """Holds the layers whose names share a prefix. The network wires them, and passes `run`."""

    def forward(self, *inputs: SparseTensor, run: Callable[..., SparseTensor]) -> SparseTensor:
        return run(*inputs)


class ConfiguredLayer(LayerModule):
    """Any layer of a config, with its parameters."""

    def __init__(
        self, layer: Layer, undone: Layer | None, weights: Mapping[str, torch.Tensor]
    ) -> None:
        torch.nn.Module.__init__(self)
        self._layer, self._undone = layer, undone
        for key, values in weights.items():
            self.register_parameter(key, torch.nn.Parameter(values))
        if isinstance(layer, Weighted) and not layer.bias:
            self.register_parameter("bias", None)

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        return self._run(*inputs)

    def extra_repr(self) -> str:
        return f"{self._layer.op} {super().extra_repr()}".strip()


_BLOCK_FORWARD, _LAYER_FORWARD = Block.forward, ConfiguredLayer.forward
_NORM_FORWARD = SingleInput.forward


def _can_fuse(parent: torch.nn.Module, prefix: str, graph: Graph) -> bool:
    """Whether each module below `parent` would compute exactly the config's layer of its name."""
    for name, module in children_of(parent).items():
        if (node := graph.nodes.get(prefix + name)) is None:
            is_unchanged = isinstance(module, torch.nn.Module) and only_runs(module, _BLOCK_FORWARD)
        else:
            forward = _NORM_FORWARD if isinstance(module, BatchNorm) else _LAYER_FORWARD
            is_unchanged = (
                isinstance(module, LayerModule)
                and only_runs(module, forward)
                and module._current_layer() == node.layer
            )
        if not is_unchanged or not _can_fuse(module, f"{prefix}{name}.", graph):
            return False
    return True


def _module_for(node: Node, graph: Graph, arrays: Mapping[str, Array]) -> LayerModule:
    layer: Any = node.layer
    weights = {key: torch.tensor(array) for key, array in arrays.items()}
    if "running_mean" in weights:  # Torch's tools recognize a batch norm by its class.
        norm = BatchNorm(node.output.channels, layer.eps)
        norm._layer = layer
        norm.load_state_dict(weights, strict=False)
        return norm
    undone = (graph.nodes[getattr(layer, key)].layer for key in layer.layer_settings)
    return ConfiguredLayer(layer, next(undone, None), weights)


def _as_type(result: SparseTensor, source: SparseTensor) -> SparseTensor:
    wanted = source.features.dtype
    is_kept = wanted in (torch.float32, result.features.dtype)
    return result if is_kept else result.with_features(result.features.to(wanted))
