"""A coordinate map: the sites or points that tensors share, and the searches among them."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from spcli._core import InputError
from spcli.compat.rows import RowIndex
from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape, group_rows
from spcli.errors import SpcliError

CORE_AXES = 4  # The core's sites have up to this many axes.

# MinkowskiEngine's sites have no bounds, so torch computes what is too wide for the core's keys.
unless_too_wide = partial(suppress, InputError)


def _sorted_sites(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The first row at each site, in the sites' sorted order, and the site of each row."""
    if coords.shape[1] <= 1 + CORE_AXES:
        with unless_too_wide():
            return RowIndex.unique(coords)
    first_rows, site_of_row = map(torch.from_numpy, group_rows(coords.numpy(force=True)))
    return first_rows.to(coords.device), site_of_row.to(coords.device)


def first_seen(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The first row at each site, in the rows' order, and each row's position among those."""
    first_rows, site_of_row = _sorted_sites(coords)
    if len(first_rows) == len(coords):
        return _every_row(coords), _every_row(coords)
    return _in_order_seen(first_rows, site_of_row)


def _every_row(coords: Tensor) -> Tensor:
    return torch.arange(coords.shape[0], device=coords.device)


def _in_order_seen(first_rows: Tensor, site_of_row: Tensor) -> tuple[Tensor, Tensor]:
    is_first = torch.zeros_like(site_of_row, dtype=torch.bool).index_fill_(0, first_rows, True)
    positions = is_first.cumsum(0).index_select(0, first_rows) - 1
    return is_first.nonzero()[:, 0], positions.index_select(0, site_of_row)


def floor_to_int(values: Tensor) -> Tensor:
    """Coordinates as int32, rounded down. A cast would turn NaN or a large value into a site."""
    if values.dtype != torch.int32 and values.numel():
        lowest, highest = (value.item() for value in torch.aminmax(values))
        if not -(2**31) <= lowest <= highest < 2**31:
            raise SpcliError(f"the coordinates run from {lowest} to {highest}, beyond int32")
    return (values.floor() if values.is_floating_point() else values).int()


def voxel_corners(coords: Tensor, stride: Shape) -> Tensor:
    """The lowest corner of each row's voxel. At stride 0 a voxel is a whole sample."""
    if coords.is_floating_point():
        coords = floor_to_int(torch.cat([coords[:, :1].round(), coords[:, 1:]], dim=1))
    if set(stride) == {1}:
        return coords
    steps = coords.new_tensor([1, *stride])
    return coords // steps.clamp(min=1) * steps


def reduce_rows(
    values: Tensor,
    groups: Tensor,
    count: int,
    reduce: str,
    rows: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """The `sum`, `mean` or `max` of each of `count` groups, or zeros for an empty one.

    Member i of `groups` is values[rows[i]] * weights[i], and by default values[i].
    """
    order, sizes = groups.argsort(stable=True), groups.bincount(minlength=count)
    members = order if rows is None else rows.long()[order]
    factors = None if weights is None else weights.to(values.dtype)[order]
    starts = sizes.cumsum(0) - sizes
    return embedding_bag(members, values, starts, mode=reduce, per_sample_weights=factors)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """These rows of the values, with zeros for row -1."""
    if (rows < 0).any():
        values, rows = pad(values, (0, 0, 1, 0)), rows + 1
    return values.index_select(0, rows)


class CoordinateMap:
    """Distinct int32 sites, or the float32 points of a field: [N, 1 + axes], with the batch first.

    Coordinates are not divided by the tensor stride. `source` is the map that this one comes from.
    """

    def __init__(
        self, coords: Tensor, stride: Shape, source: "CoordinateMap | None" = None
    ) -> None:
        self.coords, self.stride = coords, stride
        self._input: CoordinateMap | None = None if source is None else source.input
        self._rows: dict[bool, RowIndex | None] = {}
        self.voxels: dict[CoordinateMap, Tensor] = {}  # The results of `voxels_in`.

    def __len__(self) -> int:
        return self.coords.shape[0]

    @property
    def input(self) -> "CoordinateMap":
        """The first map of those that led to this one."""
        return self if self._input is None else self._input

    @cached_property
    def samples(self) -> Shape:
        """The input's batch indices, so a sample keeps its place after all its sites are pruned."""
        if self._input is not None:
            return self._input.samples
        return tuple(torch.unique(torch.unique_consecutive(self._batches)).tolist())

    @classmethod
    def inserted(
        cls, coords: Tensor, stride: Shape
    ) -> tuple["CoordinateMap", tuple[Tensor, Tensor]]:
        """The map of a caller's int32 rows, and the result of `first_seen` for them."""
        index = None
        if len(stride) <= CORE_AXES:
            with unless_too_wide():
                index = RowIndex(coords.clone(memory_format=torch.contiguous_format))
        if index is None or index.duplicates:
            rows = first_seen(coords) if index is None else _in_order_seen(*index.groups())
            return cls(coords.index_select(0, rows[0]), stride), rows
        sites = cls(index.coords, stride)
        sites._rows[False] = index
        return sites, (_every_row(coords), _every_row(coords))

    def with_distinct(self, coords: Tensor, stride: Shape) -> "CoordinateMap":
        """A map that comes from this one, with the distinct rows of the coordinates, sorted."""
        return CoordinateMap(coords.index_select(0, _sorted_sites(coords)[0]), stride, self)

    def reached(self, geometry: Geometry, stride: Shape) -> "CoordinateMap":
        """The sites at `stride` that a window joins to these, which must be aligned."""
        rows = self.rows(divided=True).reached(geometry)
        sites = CoordinateMap(rows.coords * rows.coords.new_tensor([1, *stride]), stride, self)
        sites._rows[max(stride) > 1], sites.is_aligned = rows, True
        return sites

    def coarser(self, steps: Shape) -> "CoordinateMap":
        """The voxels that hold these sites, at this many times their stride."""
        stride, axes = tuple(a * b for a, b in zip(self.stride, steps, strict=True)), len(steps)
        if self.is_aligned and min(steps) > 0:
            with unless_too_wide():
                return self.reached(Geometry(steps, steps, (0,) * axes, (1,) * axes), stride)
        return self.with_distinct(voxel_corners(self.coords, stride), stride)

    @cached_property
    def is_aligned(self) -> bool:
        """Whether the core can take the sites as multiples of the stride. A caller's may not be."""
        if min(self.stride) < 1 or len(self.stride) > CORE_AXES:
            return False
        corners = voxel_corners(self.coords, self.stride)
        return corners is self.coords or torch.equal(corners, self.coords)

    def rows(self, divided: bool) -> RowIndex:
        """The core's view of the sites, which it searches fastest when divided by the stride."""
        divided = divided and max(self.stride) > 1
        if (rows := self._rows.get(divided)) is None:
            coords = self.coords
            coords = coords // coords.new_tensor([1, *self.stride]) if divided else coords
            rows = self._rows[divided] = RowIndex.of(coords)
        return rows

    def check_rows(self, features: Tensor) -> None:
        if features.shape[0] != len(self):
            raise SpcliError(f"{len(self):,} coordinates have {len(features):,} rows of features")

    def find(self, queries: Tensor) -> Tensor:
        """The row at each of these int32 coordinates, or -1."""
        if not len(self):
            return queries.new_full([len(queries)], -1, dtype=torch.int64)
        # A distant query would widen the box that the core's 64-bit keys must span.
        lowest, highest = torch.aminmax(self.coords, dim=0)
        near = queries.clamp(lowest - 1, highest + 1)
        first_rows, site_of_row = _sorted_sites(torch.cat([self.coords, near]))
        rows = first_rows.index_select(0, site_of_row[len(self) :])
        return rows.masked_fill_(rows >= len(self), -1)

    def voxels_in(self, sites: "CoordinateMap") -> Tensor:
        """For each row, the row of `sites` whose voxel holds it, or -1."""
        if sites not in self.voxels:
            self.voxels[sites] = sites.find(voxel_corners(self.coords, sites.stride))
        return self.voxels[sites]

    def corners_around(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The pairs that interpolate linearly at the points: own rows, points' rows and weights."""
        if points.shape[1:] != self.coords.shape[1:]:
            raise SpcliError(
                f"the points are {list(points.shape)}, not [N, 1 + {len(self.stride)}]"
            )
        corners = cell_corners(points.detach(), self.stride)
        distances = (points.detach()[:, None, 1:] - corners[..., 1:]).abs()
        weights = (1 - distances / points.new_tensor(self.stride)).prod(dim=2)
        rows = self.find(corners.flatten(0, 1))
        found = (rows >= 0).nonzero()[:, 0]
        return rows[found], found // corners.shape[1], weights.flatten()[found]

    @property
    def _batches(self) -> Tensor:
        column = self.coords[:, 0]
        return floor_to_int(column.round()) if column.is_floating_point() else column.contiguous()

    @cached_property
    def sample_of_row(self) -> Tensor:
        """Each row's position in `samples`."""
        batches = self._batches
        return torch.searchsorted(batches.new_tensor(self.samples), batches)

    @cached_property
    def _by_sample(self) -> tuple[Tensor | None, list[int]]:
        """The order that groups the rows by sample, unless they are grouped, and the counts."""
        samples = self.sample_of_row
        order = samples.argsort(stable=True) if (samples[1:] < samples[:-1]).any() else None
        return order, samples.bincount(minlength=len(self.samples)).tolist()

    def split(self, features: Tensor) -> Sequence[Tensor]:
        """The rows of each of `samples`."""
        self.check_rows(features)
        order, counts = self._by_sample
        return torch.split(features if order is None else features.index_select(0, order), counts)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The reverse of `split`."""
        order, joined = self._by_sample[0], torch.cat(list(parts))
        return joined if order is None else joined.index_select(0, order.argsort())

    @cached_property
    def rows_by_batch(self) -> list[Tensor]:
        """The rows of each batch index from 0 to the highest."""
        rows = torch.arange(len(self), device=self.coords.device)
        parts = dict(zip(self.samples, self.split(rows), strict=True))
        return [parts.get(batch, rows[:0]) for batch in range(max(self.samples, default=-1) + 1)]


def cell_corners(points: Tensor, stride: Shape) -> Tensor:
    """The corners of the voxel around each point, as [N, 2 ** axes, 1 + axes]."""
    lowest = voxel_corners(points, stride)
    return lowest[:, None] + lowest.new_tensor([*itertools.product([0], *((0, s) for s in stride))])
