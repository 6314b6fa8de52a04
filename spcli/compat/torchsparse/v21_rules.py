"""How TorchSparse 2.1 chooses a convolution's sites, in each of its modes."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spcli.compat.rows import Rows
from spcli.compat.torchsparse.convolution import (
    ONES,
    Window,
    filter_sites,
)
from spcli.compat.torchsparse.points import get_kernel_offsets
from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape
from spcli.errors import SpcliError, warn


@dataclass(frozen=True)
class Rules:
    """All that decides a layer's sites, and which input sites each of them reads."""

    window: Window
    padding: Shape
    kmap_mode: str
    downsample_mode: str
    allows_negatives: bool

    @property
    def is_bounded(self) -> bool:
        """Whether TorchSparse keeps to a grid. If not, it only divides the coordinates."""
        divides = self.window.is_tiling or self.window.stride == ONES
        return self.kmap_mode != "hashmap" or not (divides or self.downsample_mode == "minkowski")

    def output_range(self, given: Shape | None) -> Shape | None:
        return given and (given[0], *self.window.geometry(self.padding).output_shape(given[1:]))

    def geometry(self) -> Geometry:
        window = self.window
        if self.kmap_mode == "hashmap":
            return window.centred()
        if window.stride != ONES:
            return window.geometry(self.padding)
        return window.centred() if math.prod(window.kernel) % 2 else window.geometry((0, 0, 0))

    def sites(self, source: Rows, given_range: Shape | None) -> Rows:
        window = self.window
        if window.stride == ONES:
            return source
        if not self.is_bounded:
            return window.divided_sites(source)
        settings = window.stride, window.kernel, self.padding
        stride, kernel, padding = source.coords.new_tensor(settings)
        margin, output_range = 2 * padding - (kernel - 1), self.output_range(given_range)

        def keeps(sites: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
            low = torch.div(lowest - margin, stride, rounding_mode="trunc")
            high = (highest + margin) // stride
            if output_range is not None:
                high = sites.new_tensor(output_range[1:]) - 1
            return torch.logical_and(sites >= (low if self.allows_negatives else 0), sites <= high)

        return filter_sites(source.reached(window.geometry(self.padding), None), source, keeps)

    def generated_sites(self, source: Rows, given_range: Shape | None) -> Rows:
        if self.kmap_mode != "hashmap" or given_range is None:
            raise SpcliError("generative=True needs kmap_mode='hashmap' and a spatial_range")
        coords = source.coords
        offsets = torch.nn.functional.pad(get_kernel_offsets(self.window.kernel), (1, 0))
        sites = coords * coords.new_tensor([1, *self.window.stride])
        sites = (sites[:, None] + offsets.to(coords.device)).flatten(0, 1)
        output_range = self.output_range(given_range)
        top = coords.new_tensor(output_range)[1:] - 1
        if (sites[:, 1:] > top).any():
            warn(
                f"generative=True clamps its sites into {output_range}, as TorchSparse does, "
                "which shrinks the spatial_range as if the layer were not transposed"
            )
        sites[:, 1:] = sites[:, 1:].minimum(top).clamp(min=0)
        return Rows.of(torch.unique(sites, dim=0))

    def generating_geometry(self) -> Geometry:
        """For a kernel that is flipped along each axis."""
        padding = tuple(size // 2 for size in self.window.kernel)
        return replace(self.window.geometry(padding), transposed=True)
