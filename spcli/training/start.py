"""The trained model from which tuning starts, carried over to the network that is trained."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from spcli.config.config import Config
from spcli.config.extends import find_preset
from spcli.config.schema import Classes
from spcli.engine.binding import Graph, build_graph
from spcli.engine.ranges import without_ranges
from spcli.engine.weights import Weights, seeded_weights
from spcli.errors import SpcliError, option
from spcli.interop.checkpoint import best_readings
from spcli.interop.configs import load_config, misfit
from spcli.io.weights.files import WeightsFile, read_weights
from spcli.model import Network
from spcli.ops.layer import INPUT, Node
from spcli.training.folder import latest_weights


@dataclass(frozen=True)
class Start:
    """The weights that a training starts from. Without any, it starts from the seed."""

    weights: Weights = field(default_factory=dict)
    is_new: Weights = field(default_factory=dict)  # For each weight that grew, its added entries.
    is_whole: bool = False  # Whether the weights answer as the trained model does.
    known_classes: tuple[int, ...] = ()  # The classes that whole weights were trained for.
    dropped: Weights = field(
        default_factory=dict
    )  # The scoring layer's rows for its other classes.

    def with_dropped_classes(self, network: Network) -> tuple[Config, Weights]:
        """The starting model, which scores the classes that the config lacks after its own."""
        config, weights = network.config, dict(self.weights)
        for key, rows in self.dropped.items():
            weights[key] = np.concatenate([weights[key], rows])
            config = _resized(config, key.rpartition(".")[0], len(weights[key]))
        return config, weights


def load_start(
    config: str, start: str | None, seed: int, overrides: Sequence[str], resumed: Path | None
) -> tuple[Network, Start]:
    """Load a config that can be trained, and the weights to start from.

    Args:
        config: A preset or a file, with classes.
        start: A weights file, or a preset or config that names one. None takes the config's own.
        seed: For the weights that `start` lacks, and for the crops.
        overrides: Changes to the config, as `--set` takes them.
        resumed: The folder to resume, if it holds a training. That keeps its preset's edition.
    """
    so_far = None if resumed is None else latest_weights(resumed)
    weights, trained = None if start is None else Path(start), None
    if start is not None and (find_preset(start) or start.endswith((".yaml", ".yml"))):
        trained = load_config(start, stored=so_far)
        if (weights := trained.weights) is None:
            raise SpcliError(f"{option('weights', start)}: that config has no trained weights")
    stored = None if weights is None else read_weights(weights)
    loaded = load_config(config, overrides, so_far or stored, to_train=True)
    network = Network.load(loaded, weights, seed)
    if network.config.classes is None:
        raise SpcliError(
            f"{config} has no 'classes', so there is nothing to train",
            "Add them, such as classes: {names: [ground, other], truth: [[2], [1, 6]]}.",
        )
    network.config.grid_for("the training data")
    if network.stored is None:
        return network, Start()
    for theirs in (trained, _config_beside(network.stored)):
        if theirs and (carried := _carried_over(replace(network, config=theirs), network)):
            return network, carried
    return network, _by_shape(network)


def _config_beside(stored: WeightsFile) -> Config | None:
    """The config that these weights were trained with, as in a training's folder or a preset."""
    weights = Path(stored.source)
    with suppress(SpcliError):
        config = load_config(weights.with_suffix(".yaml"), stored=stored)
        if config.weights is not None and config.weights.resolve() == weights.resolve():
            return config
    return None


def _carried_over(trained: Network, network: Network) -> Start | None:
    """Weights with which `network` answers as `trained` does, if it is the same network or larger.

    Classes and input features are matched by name. New features and new channels get zero weight.
    A new class gets the mean of the others' scores, which never wins until it is trained.
    """
    theirs, ours = trained.config, network.config
    if not (theirs.classes and theirs.grid and ours.classes and ours.grid):
        return None
    if misfit(theirs, trained.stored)[0]:
        return None
    graph = build_graph(ours, network.stated_input())
    head, seeded = _scoring_layer(ours, graph), seeded_weights(graph, network.seed)
    same = _matches(_class_keys(ours.classes), _class_keys(theirs.classes))
    classes = _with_renamed(same, len(theirs.classes.names))
    features = _matches(*([(each,) for each in grid.features] for grid in (ours.grid, theirs.grid)))
    features = _with_renamed(features, len(theirs.grid.features))
    weights, is_new, dropped = {}, {}, {}
    for key, old in without_ranges(trained.bind(trained.stated_input()).weights).items():
        if key not in seeded:
            return None
        node, values, added = graph.nodes[key.rpartition(".")[0]], old, np.zeros(old.shape, bool)
        if node is head:
            rows = [*classes, *sorted({*range(len(old))} - {*classes})]
            values = np.concatenate([values, values.mean(axis=0, keepdims=True)])[rows]
            added = np.concatenate([added, ~added[:1]])[classes]
        if node.sources == (INPUT,) and values.ndim > 1:
            values = np.concatenate([values, np.zeros_like(values[:, :1])], axis=1)[:, features]
            added = np.concatenate([added, np.ones_like(added[:, :1])], axis=1)[:, features]
        new = weights[key] = seeded[key]
        if added.shape[2:] != new.shape[2:] or np.greater(added.shape, new.shape).any():
            return None
        widened = np.zeros((len(values), *new.shape[1:]), new.dtype)
        widened[tuple(map(slice, values.shape))] = values
        new[: len(added)], rest = np.split(widened, [len(added)])
        if len(rest):
            dropped[key] = rest
        if added.any() or new.shape != added.shape:
            is_new[key] = np.ones(new.shape, bool)
            is_new[key][tuple(map(slice, added.shape))] = added
    if weights.keys() != seeded.keys():
        return Start(weights, is_new)
    known = tuple(index for index, match in enumerate(same) if match >= 0)
    return Start(weights, is_new, True, known, dropped)


def _class_keys(classes: Classes) -> list[tuple[object, ...]]:
    return list(zip(classes.names, classes.asprs or classes.names, strict=True))


def _matches(ours: Sequence[tuple[object, ...]], theirs: Sequence[tuple[object, ...]]) -> list[int]:
    """For each of our entries, the index of the same one among theirs, or -1.

    An entry has keys, the surest first.
    """
    found: dict[int, int] = {}
    for level in range(len(ours[0])):
        for index, keys in enumerate(ours):
            same = (i for i, other in enumerate(theirs) if other[level] == keys[level])
            if (match := next((i for i in same if i not in found.values()), None)) is not None:
                found.setdefault(index, match)
    return [found.get(index, -1) for index in range(len(ours))]


def _with_renamed(matches: Sequence[int], count: int) -> list[int]:
    """Among as many entries as their `count`, those left over in the same place were renamed."""
    renamed = {*range(count)} - {*matches} if len(matches) == count else ()
    return [
        index if match < 0 and index in renamed else match for index, match in enumerate(matches)
    ]


def _resized(config: Config, name: str, out: int) -> Config:
    """The config with `out` channels in its layer `name`."""
    layers = [
        msgspec.structs.replace(la, out=out) if la.name == name else la for la in config.layers
    ]
    return replace(config, layers=tuple(layers))


def _scoring_layer(config: Config, graph: Graph) -> Node | None:
    assert config.classes is not None
    head = graph.nodes.get(config.results[config.classes.source])
    while head is not None and not head.is_weighted:
        head = graph.nodes.get(head.sources[0])
    return head


def _by_shape(network: Network) -> Start:
    """Weights without their config. If they are for other classes, the last layer starts anew."""
    config, stored, spec = network.config, network.stored, network.stated_input()
    assert stored is not None and config.classes is not None
    graph = build_graph(config, spec)
    misshapen = best_readings(graph, stored, config.checkpoint)[0].misshapen
    if head := _scoring_layer(config, graph):
        # Any size in a weight that does not fit may be the checkpoint's count of classes.
        for count in sorted({size for *_, found in misshapen for size in found}):
            theirs = replace(network, config=_resized(config, head.layer.name, count))
            if not misfit(theirs.config, stored)[0]:
                weights, shapes = theirs.bind(spec).weights, graph.parameters
                return Start({k: weights[k] for k in shapes if weights[k].shape == shapes[k]})
    weights = without_ranges(network.bind(spec).weights)  # This names what does not fit.
    return Start(weights, is_whole=True, known_classes=tuple(range(len(config.classes.names))))
