"""What the tensors of both TorchSparse versions share, and the operators on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Integral
from operator import attrgetter
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from typing_extensions import Self

from spcli.compat.rows import RowIndex, add_by_site
from spcli.data.tensor import Shape
from spcli.errors import SpcliError, warn
from spcli.nn.bridge import bridge_to
from spcli.nn.torch_integration import FxConstructible, eager

Steps = int | Sequence[int] | Tensor


def make_ntuple(x: Steps, ndim: int) -> Shape:
    if isinstance(x, tuple) and len(x) == ndim:
        return x
    if isinstance(x, Integral):
        return (int(x),) * ndim
    numbers = tuple(x.flatten().tolist() if isinstance(x, Tensor) else cast("Sequence[int]", x))
    if len(numbers) != ndim:
        raise SpcliError(f"{x} is neither one number nor {ndim} numbers")
    return numbers


def stride_of(coords: Any, stride: Steps) -> Shape:
    """A number for each axis. There are three, unless the coordinates have five columns."""
    return make_ntuple(stride, 4 if getattr(coords, "shape", ())[1:] == (5,) else 3)


def alias(path: str) -> Any:
    """A property that stands for another attribute, such as `_caches.kmaps`."""
    holder, _, name = path.rpartition(".")

    def assign(self: object, value: object) -> None:
        setattr(getattr(self, holder) if holder else self, name, value)

    return property(attrgetter(path), assign)


class _Movable:
    """Features and coordinates, which these methods replace in place."""

    F: Tensor
    C: Tensor

    def to(self, device: torch.device | str, non_blocking: bool = True) -> Self:
        # A copy to the host that does not block could be read before it has arrived.
        non_blocking = non_blocking and not self.F.is_cuda
        self.F, self.C = (part.to(device, non_blocking=non_blocking) for part in (self.F, self.C))
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        self.F, self.C = self.F.cuda(), self.C.cuda()
        return self

    def half(self) -> Self:
        self.F = self.F.half()
        return self

    def detach(self) -> Self:
        self.F, self.C = self.F.detach(), self.C.detach()
        return self


class BaseTensor(_Movable, FxConstructible, ABC):
    """As in TorchSparse, a tensor is mutable, and shares two dicts with those derived from it."""

    batch_column: ClassVar[int]

    feats: Tensor
    coords: Tensor
    stride: Shape
    cmaps: dict[Shape, Any]  # For scripts to read: the coordinates at each stride.
    kmaps: dict[Any, Any]  # spcli's entries: each RowIndex, and each transposed layer's Partner.

    F, C = alias("feats"), alias("coords")

    @property
    def s(self) -> Shape:
        return self.stride

    @s.setter
    def s(self, stride: Steps) -> None:
        self.stride = stride_of(self.coords, stride)

    def __add__(self, other: "BaseTensor") -> "BaseTensor":
        """The sum by coordinate. Rows keep their order, unless `other` brings new sites."""
        if _have_same_rows(self, other):
            return self.derive(self.feats + other.feats)
        if len(self.feats) == len(other.feats):
            warn(
                "two tensors with different coordinates were added by coordinate, "
                "where TorchSparse would add them row by row"
            )
        total = generative_add(self, other)
        if len(total.feats) > len(self.rows().sites):
            return self.derive(total.feats, total.coords)
        return self.derive(self.rows().unsort(total.feats))

    @abstractmethod
    def derive(
        self, feats: Tensor, coords: Tensor | None = None, stride: Shape | None = None
    ) -> "BaseTensor":
        """A tensor of this version's own class, which shares `cmaps` and `kmaps` with this one."""

    @abstractmethod
    def grid_coords(self) -> Tensor:
        """The coordinates with the batch first, in units of the tensor's stride."""

    @abstractmethod
    def from_grid_coords(self, coords: Tensor, stride: Shape) -> Tensor:
        """The inverse of `grid_coords`, as a new tensor."""

    def check_coords(self) -> None:
        coords = self.coords
        if not isinstance(coords, Tensor) or not isinstance(self.feats, Tensor):
            raise SpcliError("feats and coords must be torch tensors", "Use sparse_collate.")
        shape = self.feats.shape[0], 1 + len(self.stride)
        if coords.shape != shape or coords.is_floating_point():
            raise SpcliError(
                f"coords must be integers of shape {list(shape)}, a row for each row of "
                f"feats, and is {coords.dtype} of shape {list(coords.shape)}"
            )
        if coords.device != self.feats.device:
            raise SpcliError(f"coords is on {coords.device}, and feats on {self.feats.device}")

    @eager
    def rows(self) -> RowIndex:
        """The index of `coords`. It is cached, so that all layers share one sort."""
        self.check_coords()
        known: RowIndex | None = self.kmaps.get(_rows_key(self))
        if known is not None and known.derived["shown as"].matches(self.coords):
            return known
        on_grid = self.grid_coords()
        is_known = known is not None and torch.equal(known.coords, on_grid)
        return _remember(self, known if known and is_known else RowIndex.of(on_grid))

    def watchable(self) -> Self:
        """This tensor, with a copy of `coords` if each check of them would wait for a GPU."""
        if not isinstance(self.coords, Tensor) or not self.coords.is_inference():
            return self
        coords = bridge_to(self.coords.device).watchable(self.coords)
        return cast(Self, self.derive(self.feats, coords))

    def on_rows(self, feats: Tensor, rows: RowIndex, stride: Shape) -> "BaseTensor":
        """As `derive`, on sites that a layer has made."""
        result = self.derive(feats, self.from_grid_coords(rows.coords, stride), stride).watchable()
        _remember(result, rows)
        return result


def _rows_key(tensor: BaseTensor) -> tuple[object, ...]:
    return "rows", tuple(tensor.stride), tensor.coords.shape[0], tensor.coords.device


def _remember(tensor: BaseTensor, rows: RowIndex) -> RowIndex:
    rows.derived["shown as"] = bridge_to(tensor.coords.device).watch(tensor.coords)
    tensor.kmaps[_rows_key(tensor)] = rows
    return rows


def _have_same_rows(a: BaseTensor, b: BaseTensor) -> bool:
    return a.coords is b.coords or torch.equal(a.coords, b.coords)


def _check_strides(a: BaseTensor, b: BaseTensor) -> None:
    if tuple(a.stride) != tuple(b.stride):
        raise SpcliError(f"tensors of strides {a.stride} and {b.stride} cannot be combined")


@eager
def generative_add(a: BaseTensor, b: BaseTensor) -> BaseTensor:
    """The sum on the sorted union of the sites."""
    _check_strides(a, b)
    union, total = add_by_site([(a.rows(), a.feats), (b.rows(), b.feats)])
    larger = max(a, b, key=lambda tensor: len(tensor.feats))
    return larger.on_rows(total, union, a.stride)


def cat(inputs: Sequence[BaseTensor]) -> BaseTensor:
    first = inputs[0]
    return first.derive(torch.cat([_in_order_of(first, tensor) for tensor in inputs], dim=1))


@eager
def _in_order_of(first: BaseTensor, other: BaseTensor) -> Tensor:
    if _have_same_rows(first, other):
        return other.feats
    _check_strides(first, other)
    wanted, present = first.rows(), other.rows()
    if not wanted.has_sites_of(present):
        raise SpcliError(
            f"cat needs tensors on the same sites, and these differ: "
            f"they have {len(first.feats):,} and {len(other.feats):,} rows"
        )
    return wanted.unsort(present.sort(other.feats))


def fapply(input: BaseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> BaseTensor:
    return input.derive(fn(input.feats, *args, **kwargs))


class PointTensor(_Movable):
    """Features at points. Point-voxel networks keep their look-ups in its dicts."""

    def __init__(
        self,
        feats: Tensor,
        coords: Tensor,
        idx_query: dict[Any, Tensor] | None = None,
        weights: dict[Any, Tensor] | None = None,
    ) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total
