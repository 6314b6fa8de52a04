"""Tracking which layer of the draft each of the model's torch tensors holds."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcli.compat.adapter import as_array, is_a, tensor_adapter
from spcli.compat.capture.moves import Search
from spcli.compat.capture.recording import (
    DraftLayer,
    Origin,
    Pending,
    Proposal,
    Recording,
    Traced,
    is_image,
)
from spcli.data.rows import Rows
from spcli.data.settings import MAX_CHANNELS
from spcli.data.tensor import Array, Shape
from spcli.nn.tensor import SparseTensor
from spcli.ops.layer import INPUT


def is_sparse(value: object) -> bool:
    return isinstance(value, SparseTensor) or tensor_adapter(value) is not None


def features_of(value: Any) -> Any:
    """The torch features of a sparse tensor, or of a field of points. Other values pass."""
    if (adapter := tensor_adapter(value)) is not None:
        return adapter.features(value)
    has_features = isinstance(value, SparseTensor) or is_a(value, "TensorField")
    return value.features if has_features else value


class Follower:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        # Each tensor is kept alive, so that its id is not reused.
        self._origins: dict[int, tuple[Tensor, Origin]] = {}

    def __contains__(self, value: object) -> bool:
        return id(value) in self._origins

    def __getitem__(self, tensor: Tensor) -> Origin:
        return self._origins[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, origin: Origin) -> None:
        self._origins[id(tensor)] = tensor, origin

    def follow(self, tensor: Tensor, name: str, coords: Array | None) -> Traced:
        self[tensor] = traced = Traced(name, coords, _checksum(tensor))
        return traced

    def rows_of(self, tensor: Any) -> Rows:
        """A sparse tensor's rows, in x, y, z."""
        if (adapter := tensor_adapter(tensor)) is not None:
            return self.recording.axes.rows(adapter.rows(tensor))
        coords, values = tensor.coords.cpu().numpy(), as_array(tensor.features)
        return self.recording.axes.rows(Rows(coords, values, tensor.stride, tensor.shape))

    def start(self, features: Tensor, sparse: Rows) -> None:
        self.recording.add_input(sparse)
        self.follow(features, INPUT, sparse.coords)

    def follow_unseen(self, tensor: Tensor, module: str) -> None:
        """Track values that came from outside torch's functions, or from a second input."""
        latest = Traced(list(self.recording.tensors)[-1], None, 0)
        self[tensor] = Pending.after([latest], "an unseen step", module, moves=False)

    def follow_copy(self, original: Tensor, copy: Tensor) -> None:
        origin = self[original]
        if isinstance(origin, Traced) and origin.checksum == _checksum(original):
            self.follow(copy, origin.name, origin.coords)  # The copy's dtype may differ.
        else:
            self[copy] = origin

    def follow_write(self, changed: Tensor, pending: Pending) -> None:
        """Writing into a view also changes the tensor that it is a view of."""
        if (base := getattr(changed, "_base", None)) is not None:
            self[base] = Pending.joined([self[base], pending]) if base in self else pending

    def add(self, layers: list[DraftLayer], result: Tensor, coords: Array | None) -> Traced:
        """Append layers that give `result`, which is an image if it has no `coords`."""
        if coords is not None:
            rows = Rows(coords, np.atleast_2d(as_array(result)))
        else:
            cells = self.recording.axes.cells(as_array(result))
            sites = np.indices(cells.shape[:-1], np.int32).reshape(cells.ndim - 1, -1).T
            present = np.isin(sites[:, 0], self.recording.tensors[INPUT].coords[:, 0])
            rows = Rows(sites[present], cells.reshape(len(sites), -1)[present])
        return self.follow(result, self.recording.append(layers, rows), coords)

    def recognized(self, tensor: Tensor, module: str, sparse: Rows | None = None) -> Origin:
        """The tensor's origin, after its pending calls are turned into layers where possible."""
        origin = self[tensor]
        if isinstance(origin, Traced):
            if origin.checksum != _checksum(tensor):
                origin = Pending.after([origin], "a change through a view", module, moves=False)
            elif sparse is None or np.array_equal(sparse.coords, np.asarray(origin.coords)):
                return origin
            else:
                origin = Pending.after([origin], "new coordinates", module, moves=True)
        if origin.only_moves and _holds_features(tensor):
            coords = None if sparse is None else sparse.coords
            tolerance = max(1e-4, 4 * torch.finfo(tensor.dtype).eps)
            values = np.atleast_2d(as_array(tensor))
            if found := Search(self.recording, origin, values, coords, tolerance).add_layers():
                return self.follow(tensor, *found)
        return origin

    def settled(self, features: Tensor, sparse: Rows, module: str) -> Traced:
        """The layer that gives this sparse tensor. If none does, an untraced layer is added."""
        if features not in self:
            self.follow_unseen(features, module)
        origin = self.recognized(features, module, sparse)
        if isinstance(origin, Traced):
            return origin
        return self._mark(features, origin, sparse.coords, sparse.shape, sparse.stride)

    def as_input(self, tensor: Tensor, module: str, may_wait: bool) -> Traced | None:
        """The layer that gives this tensor. With `may_wait`, pending moves stay unmarked."""
        origin = self.recognized(tensor, module)
        if isinstance(origin, Traced):
            source: Traced | None = origin
        else:
            source = None if may_wait and origin.only_moves else self.marked(tensor, origin)
        if source is None or not is_image(tensor) or self.recording.specs[source.name].dense:
            return source
        layers = self.recording.bind([Proposal({"op": "densify"}, [source.name])], module)
        return None if layers is None else self.add(layers, tensor, None)

    def marked(self, tensor: Tensor, pending: Pending) -> Traced | None:
        """Add an untraced layer for this tensor, if its sites can be inferred."""
        if not _holds_features(tensor):
            return None
        if is_image(tensor):
            return self._mark(tensor, pending, None, self.recording.axes.sizes(tensor.shape[2:]))
        for source in pending.sources:
            if tensor.ndim == 2 and source.coords is not None and len(source.coords) == len(tensor):
                shape = self.recording.specs[source.name].shape
                return self._mark(tensor, pending, source.coords, shape)
        return None

    def mark_output(self, pending: Pending) -> str:
        """Add an untraced layer for results that have no sites, such as boxes."""
        return self.recording.append(self._untraced(pending, pending.sources, {"out": 1}), None)

    def _mark(
        self,
        tensor: Tensor,
        pending: Pending,
        coords: Array | None,
        shape: Shape | None,
        stride: Sequence[float] | None = None,
    ) -> Traced:
        sources = sorted(pending.sources, key=lambda source: source.coords is not coords)
        spec = self.recording.specs[sources[0].name]
        settings: dict[str, Any] = {"out": tensor.shape[1]}
        axes = len(shape or ()) if coords is None else coords.shape[1] - 1
        is_spread = spec.pooled and coords is not sources[0].coords
        steps = np.resize(spec.stride, axes)
        if stride and (first := self.recording.tensors[INPUT].stride) and len(first) == axes:
            steps = np.divide(stride, first)
        elif shape and spec.shape:  # A grid with half the cells has twice the stride.
            steps = steps * 2.0 ** np.round(np.log2(np.resize(spec.shape, axes) / shape))
        if tuple(steps) != spec.stride or shape not in (None, spec.shape) or is_spread:
            settings |= {"stride": steps.tolist(), **({"shape": list(shape)} if shape else {})}
        return self.add(self._untraced(pending, sources, settings), tensor, coords)

    def _untraced(
        self, pending: Pending, sources: Sequence[Traced], settings: dict[str, Any]
    ) -> list[DraftLayer]:
        step = " ".join(str(pending).replace("$", "_").split())
        names = [source.name for source in sources]
        layers = self.recording.bind(
            [Proposal({"op": "untraced", "step": step, **settings}, names)]
        )
        assert layers is not None
        return layers


def _holds_features(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or not tensor.is_floating_point():
        return False
    return tensor.ndim in (1, 2, 4, 5) and 0 < tensor.shape[min(1, tensor.ndim - 1)] <= MAX_CHANNELS


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(np.ascontiguousarray(as_array(tensor)).data)


def output_names(follower: Follower, results: Iterable[Any]) -> list[str]:
    """The draft's outputs: a layer for everything that the model returns, traced or not."""
    names: list[str] = []
    without_sites = []
    for value in results:
        tensor, sparse = features_of(value), follower.rows_of(value) if is_sparse(value) else None
        if sparse is not None and tensor not in follower:
            follower.follow_unseen(tensor, "")
        if tensor not in follower:
            continue
        origin = follower.recognized(tensor, "", sparse)
        if isinstance(origin, Traced):
            names.append(origin.name)
        elif _only_gathers_rows(follower.recording, origin, tensor, sparse):
            names += [source.name for source in origin.sources]
        elif sparse is not None:
            names.append(follower.settled(tensor, sparse, "").name)
        elif (marked := follower.marked(tensor, origin)) is not None:
            names.append(marked.name)
        else:
            without_sites.append(origin)
    if without_sites:
        names.append(follower.mark_output(Pending.joined(without_sites)))
    return [name for name in dict.fromkeys(names) if name != INPUT]


def _only_gathers_rows(
    recording: Recording, pending: Pending, tensor: Tensor, sparse: Rows | None
) -> bool:
    """Whether each row is zero or a row of a source, as when voxels are looked up for points."""
    if not pending.only_moves or tensor.is_sparse or tensor.ndim < 2:
        return False
    tables = [recording.tensors[source.name].values for source in pending.sources]
    if any(table.shape[1] != tensor.shape[-1] for table in tables):
        return False
    # A sparse tensor on other sites is a step of its own, unless it only stacks several.
    if sparse is not None and (len(tables) == 1 or len(tensor) != sum(map(len, tables))):
        return False
    known = {row.tobytes() for table in tables for row in table}
    rows = as_array(tensor).reshape(-1, tensor.shape[-1])
    return all(row.tobytes() in known for row in rows[rows.any(axis=1)])
