"""Features and weights as int8 codes, on either compiled core.

A range is the magnitude that the code 127 stands for. A range of zero means no rounding.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from spcli.backends.protocol import Epilogue, Features, Loaded, Stages
from spcli.backends.sites import Pairs
from spcli.data.precision import Precision
from spcli.data.tensor import Array

if TYPE_CHECKING:
    from spcli._operations import Operations, PackedWeights

LARGEST_CODE = np.float32(127)


@dataclass(frozen=True)
class Codes:
    words: Features  # Four codes are packed in each 32-bit word.
    channels: int
    range: float

    def take(self, rows: Array, axis: int) -> Self:
        return replace(self, words=self.words.take(rows, axis))


@dataclass(frozen=True)
class Int8Kernel:
    weights: "PackedWeights"
    input_range: float
    multiplier: Array  # What a sum of 1 is worth in each output channel.
    bias: Array
    terms: dict[bool, Features] = field(default_factory=dict)  # Keyed by whether a norm follows.


def _step(int8_range: float) -> float:
    return float(np.float32(int8_range) / LARGEST_CODE)


def _factor(int8_range: float) -> float:
    return int8_range and float(LARGEST_CODE / np.float32(int8_range))


class Int8Operations:
    _device: "Operations[Features]"

    if TYPE_CHECKING:

        def load_features(self, features: Array) -> Features: ...
        def values(self, features: Features) -> Array: ...
        def apply(self, features: Features, epilogue: Epilogue) -> Features: ...

    def to_codes(self, features: Features, int8_range: float) -> Features:
        """Quantize the features. Codes pass through, since all their readers share one range."""
        if isinstance(features, Codes) or not int8_range:
            return features
        words = self._device.quantize(features, _factor(int8_range))
        return Codes(words, features.shape[1], int8_range)

    def rounded(self, features: Features, int8_range: float) -> Features:
        """The floats that the codes stand for."""
        if not int8_range:
            return features
        codes = self.to_codes(features, int8_range)
        return self._device.dequantize(codes.words, codes.channels, _step(int8_range))

    def concatenate_codes(self, parts: Sequence[Codes]) -> Codes:
        channels = [part.channels for part in parts]
        words = self._device.concatenate_codes([part.words for part in parts], channels)
        return Codes(words, sum(channels), parts[0].range)

    def load_int8_kernel(
        self, weights: Mapping[str, Array], input_range: float, weight_range: Array
    ) -> Int8Kernel:
        weight = weights["weight"]
        factors = np.array([_factor(each) for each in weight_range.tolist()], np.float32)
        with np.errstate(over="ignore"):  # The core rounds these, and clips them to 127.
            scaled = self.load_features(weight.reshape(len(weight), -1) * factors[:, None])
        return Int8Kernel(
            self._device.pack_weights(scaled, weight[0, 0].size, Precision.INT8),
            input_range,
            multiplier=weight_range / LARGEST_CODE * np.float32(_step(input_range)),
            bias=weights.get("bias", np.zeros(len(weight), np.float32)),
        )

    def convolve_int8(
        self, features: Features, pairs: Pairs, kernel: Int8Kernel, epilogue: Epilogue
    ) -> Stages:
        activation = epilogue.activation
        if any(epilogue.keep) or (activation is not None and activation.kind != "relu"):
            summed = self.convolve_int8(features, pairs, kernel, Epilogue())[-1]
            return self.apply_in_stages(summed, epilogue)
        residual = epilogue.residual
        if residual is not None and epilogue.residual_range:
            residual = self.to_codes(residual, epilogue.residual_range).words
        result = self._device.convolve_int8(
            self.to_codes(features, kernel.input_range).words,
            pairs.map,
            kernel.weights,
            self._terms(kernel, epilogue.norm),
            residual,
            _step(epilogue.residual_range),
            activation is not None,
            _factor(epilogue.result_range),
        )
        if epilogue.result_range:
            result = Codes(result, len(kernel.bias), epilogue.result_range)
        return None, None, None, result

    def apply_in_stages(self, summed: Features, epilogue: Epilogue) -> Stages:
        """The arithmetic of a fused epilogue, one operation at a time, keeping each stage."""
        normed = summed
        if epilogue.norm is not None:
            normed = self.apply(summed, Epilogue(epilogue.norm))
        result = added = normed
        if epilogue.residual is not None:
            residual = self.rounded(epilogue.residual, epilogue.residual_range)
            result = added = self.apply(normed, Epilogue(residual=residual))
        if epilogue.activation is not None:
            result = self.apply(added, Epilogue(activation=epilogue.activation))
        return summed, normed, added, self.to_codes(result, epilogue.result_range)

    def _terms(self, kernel: Int8Kernel, norm: Loaded | None) -> Features:
        if (terms := kernel.terms.get(norm is not None)) is None:
            rows = np.empty((4, len(kernel.bias)), np.float32)
            rows[:2] = kernel.multiplier, kernel.bias
            rows[2], rows[3] = 1, -0.0  # Adding -0 changes no value, not even a zero's sign.
            if norm is not None:
                rows[2:] = [self.values(row)[0] for row in norm]
            terms = kernel.terms[norm is not None] = self.load_features(rows)
        return terms
