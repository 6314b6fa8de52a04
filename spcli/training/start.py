"""The weights that training starts from, which may be for another number of classes."""

from dataclasses import replace

import msgspec

from spcli.engine.binding import build_graph
from spcli.engine.ranges import without_ranges
from spcli.engine.weights import Weights
from spcli.interop.checkpoint import best_readings
from spcli.model import Network


def starting_weights(network: Network) -> Weights:
    """If the file has another count of classes, the layer that scores them is left out."""
    config, stored, spec = network.config, network.stored, network.stated_input()
    if stored is None:
        return {}
    assert config.classes is not None
    graph = build_graph(config, spec)
    reading = best_readings(graph, stored, config.checkpoint)[0]
    head = graph.nodes.get(config.results[config.classes.source])
    while head is not None and not head.is_weighted:
        head = graph.nodes.get(head.sources[0])
    for count in sorted(
        {size for *_, found in reading.misshapen for size in found} if head else ()
    ):
        assert head is not None
        resized = msgspec.structs.replace(head.layer, out=count)
        layers = tuple(resized if layer is head.layer else layer for layer in config.layers)
        theirs = replace(config, layers=layers)
        if not best_readings(build_graph(theirs, spec), stored, config.checkpoint)[0].faults:
            weights = replace(network, config=theirs).bind(spec).weights
            fitting = (
                key for key, shape in graph.parameters.items() if weights[key].shape == shape
            )
            return {key: weights[key] for key in fitting}
    return without_ranges(network.bind(spec).weights)  # It says what does not fit.
