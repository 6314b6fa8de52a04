"""Modules that hold a layer's parameters, and running a graph with them."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from spcli.backends.derivatives import Norm
from spcli.backends.protocol import Held
from spcli.data.precision import Precision
from spcli.errors import SpcliError
from spcli.graph.binding import Graph
from spcli.graph.engine import Run
from spcli.graph.fusion import plan_steps
from spcli.graph.plan import plan_run
from spcli.nn.tensor import SparseTensor, backend_for
from spcli.ops import norms
from spcli.ops.layer import Node


def run_graph(
    graph: Graph,
    holders: Mapping[str, torch.nn.Module],
    inputs: Mapping[str, SparseTensor],
    names: Collection[str],
) -> dict[str, SparseTensor]:
    first, *others = (tensor.features for tensor in inputs.values())
    for other in others:
        if other.device != first.device:
            raise SpcliError(f"one input is on {first.device}, and another on {other.device}")
    loaded = {
        name: _loaded(node, holders[name], first.device)
        for name, node in graph.nodes.items()
        if node.parameters
    }
    loaded = dict.fromkeys(graph.nodes) | loaded
    held = {name: (tensor._sites, tensor.features) for name, tensor in inputs.items()}
    plan = plan_run(plan_steps(graph), loaded, names, graph.precisions(Precision.FP32))
    results: dict[str, Held] = dict(held)
    results |= dict(Run(backend_for(first), loaded).execute(plan, held))
    return {name: SparseTensor._held(*results[name], graph.specs[name]) for name in names}


def _loaded(node: Node, holder: torch.nn.Module, device: torch.device) -> object:
    values: dict[str, Tensor] = {key: getattr(holder, key) for key in node.parameters}
    for key, shape in node.parameters.items():
        name, found = f"'{node.name}.{key}'", values[key]
        if found.shape != shape:
            raise SpcliError(f"{name} is {list(found.shape)}, and this input needs {list(shape)}")
        if (found.dtype, found.device) != (torch.float32, device):
            raise SpcliError(
                f"{name} is {found.dtype} on {found.device}, and must be float32 on {device}"
            )
    if not isinstance(node.layer, norms.BatchNorm):
        return values["weight"], values.get("bias")
    assert isinstance(holder, torch.nn.BatchNorm1d) and holder.num_batches_tracked is not None
    momentum = None
    if holder.training:
        count = holder.num_batches_tracked.add_(1)
        momentum = 1 / int(count) if holder.momentum is None else holder.momentum
    return Norm(**values, eps=holder.eps, momentum=momentum)
