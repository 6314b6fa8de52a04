"""How each library lays out a convolution's weights. Axes are in the original model's order."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from spcli.data.tensor import Array, Shape

# spconv 2.1 on a GPU keeps the channels last only where its implicit GEMM runs the layer.
_MOST_OFFSETS_OF_IMPLICIT_GEMM = 32


@dataclass(frozen=True)
class Kernel:
    out: int
    into: int  # For one group.
    size: Shape  # For a list of offsets, its length.
    strided: bool = False
    groups: int = 1

    @property
    def offsets(self) -> int:
        return math.prod(self.size)

    @property
    def is_pointwise(self) -> bool:
        """Whether libraries run it as a plain matrix product."""
        return self.offsets == 1 and not self.strided and self.groups == 1


@dataclass(frozen=True)
class Convention:
    name: str
    library: str
    orders: tuple[str, ...]  # Of dimensions: o out, i in, k the kernel's axes, t all of them flat.
    key: str = "weight"
    # How the library reads a pointwise weight, where that is not what its shape says.
    pointwise: Literal["memory as in, out", "memory as out, in", "permuted"] | None = None

    def shapes(self, kernel: Kernel) -> list[Shape]:
        """A shape for each order that the library may have used, the likeliest first."""
        sizes = {"o": (kernel.out,), "i": (kernel.into,), "k": kernel.size, "t": (kernel.offsets,)}
        if self is TORCH_CONV_TRANSPOSE:
            sizes |= {"i": (kernel.into * kernel.groups,), "o": (kernel.out // kernel.groups,)}
        shapes = [sum((sizes[letter] for letter in order), ()) for order in self._orders(kernel)]
        if self.key == "kernel" and kernel.offsets == 1:
            shapes.append((kernel.into, kernel.out))
        if self is MINKOWSKI and kernel.groups == kernel.out > kernel.into == 1:
            shapes.append((kernel.offsets, kernel.out))  # MinkowskiChannelwiseConvolution.
        return shapes

    def _orders(self, kernel: Kernel) -> tuple[str, ...]:
        return self.orders[::-1] if kernel.offsets > _MOST_OFFSETS_OF_IMPLICIT_GEMM else self.orders

    def to_native(self, array: Array, kernel: Kernel) -> Array:
        """The weight as [out, in, *kernel]."""
        size, axes = kernel.size, len(kernel.size)
        if self.key == "kernel":
            first_fastest = self.name == "minkowski" or kernel.offsets % 2 == 1
            grid = array.reshape(*(size[::-1] if first_fastest else size), kernel.into, kernel.out)
            spatial = range(axes)[::-1] if first_fastest else range(axes)
            return grid.transpose(axes + 1, axes, *spatial)
        if self is TORCH_CONV_TRANSPOSE:
            by_group = array.reshape(kernel.groups, kernel.into, -1, *size).swapaxes(1, 2)
            return by_group.reshape(kernel.out, kernel.into, *size)
        if self.pointwise and kernel.is_pointwise:
            if self.pointwise == "permuted":  # To spconv 2's shape, and then as spconv 2 reads it.
                array = array.reshape(kernel.into, kernel.out).T
            if self.pointwise != "memory as out, in":
                array = array.reshape(kernel.into, kernel.out).T
            return array.reshape(kernel.out, kernel.into, *size)
        order = self._orders(kernel)[self.shapes(kernel).index(array.shape)]
        letters = order.replace("k", "k" * axes)
        first = letters.index("k")
        return array.transpose(letters.index("o"), letters.index("i"), *range(first, first + axes))


NATIVE = Convention("native", "spcli or dense torch", ("oik",))
SPCONV1 = Convention("spconv1", "spconv 1.x or mmcv", ("kio",))
SPCONV2 = Convention("spconv2", "spconv 2.2 or later", ("oki",), pointwise="memory as in, out")
TORCHSPARSE = Convention("torchsparse", "TorchSparse", ("tio",), "kernel")
MINKOWSKI = Convention("minkowski", "MinkowskiEngine", ("tio",), "kernel")
SPCONV2_PERMUTED = Convention(
    "spconv2-permuted", "spconv 2, permuted to mmcv's shapes", ("kio",), pointwise="permuted"
)
# Unlike NATIVE, it follows `checkpoint.axes`, and its dense layers are torch's own.
TORCH = Convention("torch", "spcli.nn beside torch's dense layers", ("oik",))

# torch's own layers, which a checkpoint of any library may hold after a `densify`.
TORCH_CONV = Convention("torch", "torch's Conv2d and Conv3d", ("oik",))
TORCH_CONV_TRANSPOSE = Convention("torch", "torch's ConvTranspose2d and 3d", ("iok",))

GUESSED = (
    SPCONV2,
    SPCONV1,
    Convention("spconv2.1", "spconv 2.1", ("oki", "koi"), pointwise="memory as in, out"),
    Convention(
        "spconv2.1-native", "spconv 2.1's CPU build", ("koi",), pointwise="memory as in, out"
    ),
    TORCHSPARSE,
    MINKOWSKI,
    NATIVE,
)
# These layouts have the shapes of commoner ones, and differ from them only in pointwise weights.
_NEVER_GUESSED = (
    SPCONV2_PERMUTED,
    Convention("spconv1-permuted", "spconv 1.x, permuted to spconv 2's shapes", ("oki",)),
    Convention(
        "spconv2.1-hwio",
        "spconv 2.1 with SPCONV_FILTER_HWIO",
        ("kio",),
        pointwise="memory as out, in",
    ),
)
CONVENTIONS = {convention.name: convention for convention in (*GUESSED, *_NEVER_GUESSED, TORCH)}


def likely_conventions(shapes: Mapping[str, Shape]) -> list[Convention]:
    """Guess the library from a checkpoint's keys and shapes alone, with no config."""
    if modules := [key.removesuffix("kernel") for key in shapes if key.endswith(".kernel")]:
        has_row_bias = any(len(shapes.get(f"{module}bias", ())) == 2 for module in modules)
        has_wrapped_layer = any(
            wrapper in key and key.rpartition(wrapper)[0] + ".conv.kernel" not in shapes
            for key in shapes
            for wrapper in (".bn.", ".linear.")
        )
        return [MINKOWSKI if has_row_bias or has_wrapped_layer else TORCHSPARSE]
    kernels = [shape for key, shape in shapes.items() if key.endswith(".weight") and len(shape) > 4]
    votes: Counter[str] = Counter()
    for shape in kernels:  # A kernel's sizes are smaller than its channel counts.
        sizes = {"oki": shape[1:-1], "kio": shape[:-2], "oik": shape[2:]}
        votes[min(sizes, key=lambda order: math.prod(sizes[order]))] += 1
    orders = {order for order, count in votes.items() if count * 2 >= len(kernels)}
    if "kio" in orders:
        orders.add("koi")
    return [each for each in GUESSED if len(each.orders) == 1 and each.orders[0] in orders]
