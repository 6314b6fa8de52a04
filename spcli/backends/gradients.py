"""The cores' gradient kernels. `gradient` is always that of the layer's result.

A convolution's input gets its gradient from `convolve`, on the reversed pairs.
"""

from typing import TYPE_CHECKING

import numpy as np

from spcli.backends.protocol import Activation, Features
from spcli.backends.sites import Pairs, Sites
from spcli.data.tensor import Array

if TYPE_CHECKING:
    from spcli._operations import Operations


class GradientKernels:
    _device: "Operations[Features]"

    def load_features(self, features: Array) -> Features:
        raise NotImplementedError

    def weight_gradient(self, features: Features, gradient: Features, pairs: Pairs) -> Features:
        """As [out, in * taps]."""
        return self._device.weight_gradient(features, gradient, pairs.map)

    def channel_sums(self, a: Features, b: Features, centres: Features) -> Features:
        """Two rows: the sums of (a - centres[0]), and of that times (b - centres[1])."""
        return self._device.channel_sums(a, b, centres)

    def gradient_reads_output(self, activation: Activation) -> bool:
        """Whether `activation_gradient` takes the activation's result, and not its input."""
        return self._device.gradient_reads_output(activation)

    def activation_gradient(
        self, values: Features, gradient: Features, activation: Activation
    ) -> Features:
        return self._device.activation_gradient(values, gradient, activation)

    def norm_gradient(self, features: Features, gradient: Features, terms: Features) -> Features:
        """gradient * terms[0] + (features - terms[1]) * terms[2] + terms[3]"""
        return self._device.norm_gradient(features, gradient, terms)

    def layer_norm_gradient(
        self, features: Features, weight: Features, gradient: Features, eps: float
    ) -> tuple[Features, Features, Features]:
        """Those of the features, the weight and the bias."""
        device, channels = self._device, features.shape[1]
        by_features, normalized = device.layer_norm_gradient(features, weight, gradient, eps)
        zeros = self.load_features(np.zeros((2, channels), np.float32))
        sums = device.channel_sums(gradient, normalized, zeros)
        return by_features, device.take_row(sums, 1), device.take_row(sums, 0)

    def softmax_gradient(self, result: Features, gradient: Features) -> Features:
        return self._device.softmax_gradient(result, gradient)

    def multiply_gradient(
        self, a: Features, b: Features, gradient: Features
    ) -> tuple[Features, Features]:
        def of(operand: Features, other: Features) -> Features:
            product = self._device.multiply(gradient, other)
            group = gradient.shape[1] // operand.shape[1]
            return product if group == 1 else self._device.sum_channels(product, group)

        return of(a, b), of(b, a)

    def slice_channels_gradient(self, gradient: Features, start: int, channels: int) -> Features:
        """`channels` are the input's."""
        return self._device.shift_channels(gradient, -start, channels)

    def sum_channels_gradient(self, gradient: Features, group: int) -> Features:
        return self._device.repeat_channels(gradient, group)

    def spread_samples_gradient(
        self, pooled_sites: Sites, sites: Sites, gradient: Features
    ) -> Features:
        samples, sums = self._device.pool_samples(sites.keys, gradient, "sum")
        return self._device.spread_samples(samples, sums, pooled_sites.keys)

    def pool_gradient(
        self, features: Features, gradient: Features, pairs: Pairs, reduce: str
    ) -> Features:
        return self._device.pool_gradient(features, gradient, pairs.map, pairs.reversed.map, reduce)

    def pool_samples_gradient(
        self, sites: Sites, features: Features, gradient: Features, reduce: str
    ) -> Features:
        return self._device.group_gradient(features, gradient, sites.keys, False, reduce)

    def pool_columns_gradient(
        self, sites: Sites, features: Features, gradient: Features, reduce: str
    ) -> Features:
        return self._device.group_gradient(features, gradient, sites.keys, True, reduce)

    def stack_columns_gradient(
        self, sites: Sites, features: Features, gradient: Features
    ) -> Features:
        return self._device.stack_gradient(features, gradient, sites.keys)
