"""The draft's outputs: a layer for everything that the model returns, traced or not."""

from typing import Any

from torch import Tensor

from spcli.compat.capture.arrays import as_array, leaves
from spcli.compat.capture.follower import Follower
from spcli.compat.capture.libraries import Sparse, as_sparse
from spcli.compat.capture.origins import Pending, Traced
from spcli.compat.capture.recording import Recording
from spcli.ops.layer import INPUT


def output_names(follower: Follower, result: Any) -> list[str]:
    names: list[str] = []
    without_sites = []
    for value in leaves(result):
        sparse = as_sparse(value, follower.recording.axes)
        tensor = value if sparse is None else sparse.features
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
            names.append(follower.settled(sparse, "").name)
        elif (marked := follower.marked(tensor, origin)) is not None:
            names.append(marked.name)
        else:
            without_sites.append(origin)
    if without_sites:
        names.append(follower.mark_output(Pending.joined(without_sites)))
    return [name for name in dict.fromkeys(names) if name != INPUT]


def _only_gathers_rows(
    recording: Recording, pending: Pending, tensor: Tensor, sparse: Sparse | None
) -> bool:
    """Whether each row is zero or a row of a source, as when voxels are looked up for points."""
    if not pending.only_moves or tensor.is_sparse or tensor.ndim < 2:
        return False
    tables = [recording.tensors[source.name][1] for source in pending.sources]
    if any(table.shape[1] != tensor.shape[-1] for table in tables):
        return False
    # A sparse tensor on other sites is a step of its own, unless it only stacks several.
    if sparse is not None and (len(tables) == 1 or len(tensor) != sum(map(len, tables))):
        return False
    known = {row.tobytes() for table in tables for row in table}
    rows = as_array(tensor).reshape(-1, tensor.shape[-1])
    return all(row.tobytes() in known for row in rows[rows.any(axis=1)])
