"""How each library lays out a convolution's weights. The axes here are in the model's own order."""

import math
from dataclasses import dataclass

from spcli.data.geometry import Geometry
from spcli.data.tensor import Array, Shape

# spconv 2.1 on a GPU keeps the channels last only where its implicit GEMM runs the layer.
_MOST_TAPS_OF_IMPLICIT_GEMM = 32


@dataclass(frozen=True)
class Kernel:
    out: int
    into: int
    geometry: Geometry

    @property
    def is_product(self) -> bool:
        """Whether libraries run it as a plain matrix product."""
        return self.geometry.taps == 1 and max(self.geometry.stride) == 1


@dataclass(frozen=True)
class Convention:
    name: str
    library: str
    orders: tuple[str, ...]  # Of the dimensions: o for out, i for in, k for the kernel's axes.
    key: str = "weight"
    product: str | None = None  # How a 1x1 kernel's memory is read, whatever its shape says.
    norm_inside: str = ""  # The child module that has a norm's parameters.
    linear_inside: str = ""

    def shapes(self, kernel: Kernel) -> list[Shape]:
        """One for each order that the library may have used, the likeliest first."""
        taps = kernel.geometry.taps
        sizes = {"o": (kernel.out,), "i": (kernel.into,), "k": kernel.geometry.kernel, "t": (taps,)}
        shapes = [sum((sizes[letter] for letter in order), ()) for order in self._orders(kernel)]
        return shapes + [(kernel.into, kernel.out)] * (self.key == "kernel" and taps == 1)

    def _orders(self, kernel: Kernel) -> tuple[str, ...]:
        large = kernel.geometry.taps > _MOST_TAPS_OF_IMPLICIT_GEMM
        return self.orders[::-1] if large else self.orders

    def to_native(self, array: Array, kernel: Kernel) -> Array:
        """[out, in, *kernel]"""
        size, axes = kernel.geometry.kernel, len(kernel.geometry.kernel)
        if self.key == "kernel":
            first_fastest = self.name == "minkowski" or math.prod(size) % 2 == 1
            taps = array.reshape(*(size[::-1] if first_fastest else size), kernel.into, kernel.out)
            spatial = range(axes)[::-1] if first_fastest else range(axes)
            return taps.transpose(axes + 1, axes, *spatial)
        if self.product and kernel.is_product:
            if self.product == "io":
                return array.reshape(kernel.into, kernel.out).T.reshape(-1, kernel.into, *size)
            return array.reshape(kernel.out, kernel.into, *size)
        order = self._orders(kernel)[self.shapes(kernel).index(array.shape)]
        letters = order.replace("k", "k" * axes)
        first = letters.index("k")
        return array.transpose(letters.index("o"), letters.index("i"), *range(first, first + axes))


NATIVE = Convention("native", "spcli or dense torch", ("oik",))
SPCONV1 = Convention("spconv1", "spconv 1.x or mmcv", ("kio",))
SPCONV2 = Convention("spconv2", "spconv 2.2 or later", ("oki",), product="io")
TORCHSPARSE = Convention("torchsparse", "TorchSparse", ("tio",), "kernel")
MINKOWSKI = Convention("minkowski", "MinkowskiEngine", ("tio",), "kernel", None, ".bn", ".linear")
# Only an environment variable chooses this one, so it is never guessed.
_HWIO = Convention("spconv2.1-hwio", "spconv 2.1 with SPCONV_FILTER_HWIO", ("kio",), product="oi")

GUESSED = (
    SPCONV2,
    SPCONV1,
    Convention("spconv2.1", "spconv 2.1", ("oki", "koi"), product="io"),
    Convention("spconv2.1-native", "spconv 2.1's CPU build", ("koi",), product="io"),
    TORCHSPARSE,
    MINKOWSKI,
    NATIVE,
)
CONVENTIONS = {convention.name: convention for convention in (*GUESSED, _HWIO)}
