"""One of a library's sparse modules as layers of ours."""

from dataclasses import replace

from spcli.compat.capture.arrays import as_array
from spcli.compat.capture.libraries import SparseLayer
from spcli.compat.capture.recording import Proposal
from spcli.interop.conventions import Kernel


def chains_of(
    layer: SparseLayer, sources: list[str], channels: tuple[int, int]
) -> list[list[Proposal]]:
    """What the module may compute, the likeliest first. `channels` are its input's and output's.

    There are several where the library's behaviour depends on its version or its device.
    """
    own = _own_layer(layer, sources[0], *channels)
    if layer.is_generative:
        return [[own], _generative_by_gathering(own, sources[0])]
    activation = [] if layer.activation is None else [Proposal(layer.activation)]
    chains = [[own, *activation]]
    if len(sources) > 1:  # spconv's `add_input`.
        add = Proposal({"op": "add"}, [-1, sources[1]])
        chains = [[own, add, *activation]]
        if activation:
            chains.insert(0, [own, *activation, add, *activation])
    if layer.is_matrix_product and len(chains[0]) > 1:  # spconv 2.3 then returns before either.
        chains.insert(0, [own])
    return chains


def _own_layer(layer: SparseLayer, source: str, into: int, out: int) -> Proposal:
    if layer.weight is None:
        return Proposal(layer.settings, [source], is_module=True)
    settings = {"op": layer.settings["op"], "out": out, **layer.settings}
    strided = max(settings.get("stride", [1])) > 1
    kernel = Kernel(out, into, tuple(settings["kernel"]), strided)
    weights = {"weight": layer.convention.to_native(as_array(layer.weight), kernel)}
    if layer.bias is not None:
        weights["bias"], settings["bias"] = as_array(layer.bias).ravel(), True
    return Proposal(settings, [source], weights, layer.weight, is_module=True)


def _generative_by_gathering(own: Proposal, source: str) -> list[Proposal]:
    """TorchSparse 2.1 makes a transposed convolution's sites, but fills them by a forward one."""
    kernel, padding = own.settings["kernel"], own.settings["padding"]
    gather = {key: value for key, value in own.settings.items() if key in ("out", "kernel", "bias")}
    return [
        Proposal({"op": "rescale", "factor": own.settings["stride"]}, [source]),
        Proposal({"op": "max_pool", "kernel": kernel, "padding": [k // 2 for k in kernel]}),
        Proposal({"op": "clamp", "min": 0, "max": 0}),  # Only the pool's sites are wanted.
        Proposal({"op": "add"}, [0, 2]),
        replace(own, settings={"op": "subm_conv", **gather, "padding": padding}, sources=()),
    ]
