"""Runs a config on an oracle, one layer after another, with no fusion and no caches.

It takes only the parsed layers and their weights, and derives every site and shape itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from spcli.data.tensor import Array, SparseTensor, trusted_tensor
from spcli.errors import located
from spcli.ops.layer import INPUT, Layer
from spcli.reference.dense import Oracle, rounded_to_int8
from spcli.reference.values import Exact


class Interpreter:
    def __init__(self, oracle: Oracle, weights: Mapping[str, Array], like: SparseTensor) -> None:
        """`like` has the channels and grid of the inputs to come. Layers with ranges are int8."""
        self.oracle = oracle
        self._weights: dict[str, dict[str, Array]] = {name: {} for name in oracle.layers}
        for key, values in weights.items():
            layer, _, parameter = key.rpartition(".")
            self._weights[layer][parameter] = values
        # A run without sites finds each tensor's shape.
        nothing = Exact(like.coords[:0], oracle.as_values(like.features[:0]), like.shape)
        self._empty = {INPUT: nothing}
        for name in oracle.layers:
            self._empty[name] = self._evaluate(name, self._empty)

    def stream(
        self, tensor: SparseTensor, order: Sequence[str]
    ) -> Iterator[tuple[str, SparseTensor]]:
        """Every tensor, in an order in which each layer follows those that it reads."""
        layers = [name for name in order if name != INPUT]
        last_reader = {source: name for name in layers for source in self._reads(name)}
        held = {INPUT: self._exact(INPUT, tensor)}
        yield INPUT, tensor
        for name in layers:
            held[name] = self._evaluate(name, held)
            yield name, _plain(held[name])
            held = {key: x for key, x in held.items() if last_reader.get(key, name) != name}

    def rerun(self, names: Sequence[str], inputs: Mapping[str, SparseTensor]) -> SparseTensor:
        """Run only these layers, from the tensors that they read, and return the last's result."""
        held = {name: self._exact(name, tensor) for name, tensor in inputs.items()}
        for name in names:
            held[name] = self._evaluate(name, held)
        return _plain(held[names[-1]])

    def as_leaf(self, values: Array) -> Tensor:
        return self.oracle.as_values(values)

    def differentiate(
        self, name: str, inputs: Mapping[str, tuple[Array, Tensor]], weights: Mapping[str, Tensor]
    ) -> tuple[Array, Tensor]:
        """One layer, on (coords, values) pairs whose values may require gradients."""
        held = {
            source: replace(self._empty[source], coords=coords, values=values)
            for source, (coords, values) in inputs.items()
        }
        result = self._evaluate(name, held, weights)
        return result.coords, result.values

    def _reads(self, name: str) -> list[str]:
        """The layer's sources, and the input of any layer that it undoes."""
        layer: Layer = self.oracle.layers[name]
        named = (self.oracle.layers[getattr(layer, key)] for key in layer.layer_settings)
        return [*layer.sources, *(other.sources[0] for other in named)]

    def _evaluate(
        self, name: str, held: Mapping[str, Exact], weights: Mapping[str, Tensor] | None = None
    ) -> Exact:
        if weights is None:
            weights = {key: self.oracle.as_values(v) for key, v in self._weights[name].items()}
        with located(f"layer '{name}'"):
            inputs = [held[source] for source in self._reads(name)]
            if "weight_range" not in weights:  # A product rounds its own operands.
                for index, limit in enumerate(weights.get("input_range", ())):
                    x = inputs[index]
                    inputs[index] = x.with_values(rounded_to_int8(x.values, limit))
            return self.oracle.layers[name].reference(self.oracle, inputs, weights)

    def _exact(self, name: str, tensor: SparseTensor) -> Exact:
        values = self.oracle.as_values(tensor.features)
        return replace(self._empty[name], coords=tensor.coords, values=values)


def _plain(x: Exact) -> SparseTensor:
    return trusted_tensor(x.coords.astype(np.int32), x.values.numpy(), x.shape)
