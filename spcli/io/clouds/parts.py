"""A cloud that arrives in parts, as the writers take it."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from spcli.data.cloud import PointCloud
from spcli.io.clouds.columns import Losses
from spcli.io.clouds.joining import Join


class Parts(ExitStack):
    """Consecutive parts with the same fields, types and colour scale. There is at least one.

    A writer may pass over them any number of times. For that, all but the first are kept in an
    unnamed file in `folder`, and not in the system's temporary folder, which may be memory.
    """

    def __init__(self, head: PointCloud, rest: Iterator[PointCloud], folder: Path) -> None:
        super().__init__()
        self._head, self._unread, self._folder = head, rest, folder

    def __iter__(self) -> Iterator[PointCloud]:
        return iter(self._joined)

    @cached_property
    def first(self) -> PointCloud:
        return next(iter(self))

    @property
    def count(self) -> int:
        """The number of points in all parts."""
        return self._spool.count

    @property
    def losses(self) -> Losses:
        """What joining the parts has changed."""
        joined = vars(self).get("_joined")
        return joined.losses if isinstance(joined, Join) else []

    def whole(self) -> PointCloud:
        return self._joined.whole() if isinstance(self._joined, Join) else self._head

    def peek(self) -> PointCloud:
        """The first part, without reading the others."""
        return self.first if "_spool" in vars(self) else self._head

    def once(self) -> Iterator[PointCloud]:
        """The last pass. If it is also the first, no part is kept on disk."""
        yield from self if "_spool" in vars(self) else itertools.chain([self._head], self._unread)

    @cached_property
    def _spool(self) -> "_Spool":
        return _Spool(self._head, self._unread, self._folder, self)

    @cached_property
    def _joined(self) -> Iterable[PointCloud]:
        return Join(self._spool) if self._spool.starts else [self._head]


class _Spool:
    def __init__(
        self, head: PointCloud, rest: Iterable[PointCloud], folder: Path, stack: ExitStack
    ) -> None:
        self._head, self.count, self.starts = head, len(head), list[int]()
        for cloud in rest:
            if not self.starts:
                self._file = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            self.starts.append(self._file.tell())
            self.count += len(cloud)
            pickle.dump(cloud, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[PointCloud]:
        yield self._head
        for start in self.starts:
            self._file.seek(start)
            yield pickle.load(self._file)
