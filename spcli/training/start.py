"""The network that a training starts from. Its weights may be for another number of classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from spcli.config.extends import presets
from spcli.engine.binding import build_graph
from spcli.engine.ranges import without_ranges
from spcli.engine.weights import Weights
from spcli.errors import SpcliError, option
from spcli.interop.checkpoint import best_readings
from spcli.interop.configs import load_config
from spcli.model import Network


def network_to_train(
    config: str, start: str | None, seed: int, overrides: Sequence[str]
) -> Network:
    """Load a config that can be trained.

    Args:
        config: A preset or a file, with classes.
        start: A weights file, or a preset or config that names one. None takes the config's own.
        seed: For the weights that `start` lacks, and for the crops.
        overrides: Changes to the config, as `--set` takes them.
    """
    weights = None if start is None else Path(start)
    if start is not None and (start in presets() or start.endswith((".yaml", ".yml"))):
        weights = load_config(start).weights
        if weights is None:
            raise SpcliError(f"{option('weights', start)}: that config has no trained weights")
    network = Network.load(config, weights, seed, overrides)
    if network.config.classes is None:
        raise SpcliError(
            f"{config} has no 'classes', so there is nothing to train",
            "Add them, such as classes: {names: [ground, other], truth: [[2], [1, 6]]}.",
        )
    network.config.grid_for("the training data")
    return network


def starting_weights(network: Network) -> Weights:
    """The network's trained weights, without the last layer's if they are for other classes."""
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
    return without_ranges(network.bind(spec).weights)  # This names what does not fit.
