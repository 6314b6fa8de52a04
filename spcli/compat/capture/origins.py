"""Where the values of one of the model's torch tensors come from."""

from collections.abc import Iterable
from dataclasses import dataclass

from spcli.data.tensor import Array
from spcli.errors import listing


@dataclass(frozen=True, eq=False)
class Traced:
    """They are a layer's result."""

    name: str
    coords: Array | None  # Of each row, in the model's order of rows. An image has none.
    checksum: int  # Shows a change that was made through a view.


@dataclass(frozen=True, eq=False)
class Pending:
    """They come from layers through calls that are no layers, or not one by one."""

    sources: tuple[Traced, ...]
    calls: tuple[tuple[str, str], ...]  # Each function, and the module that called it.
    only_moves: bool  # The calls only move, select or sum values, so they may add up to a layer.

    @classmethod
    def joined(cls, origins: Iterable["Origin"]) -> "Pending":
        parts = [Pending((o,), (), True) if isinstance(o, Traced) else o for o in origins]
        sources = {source.name: source for part in parts for source in part.sources}
        calls = dict.fromkeys(call for part in parts for call in part.calls)
        return cls(tuple(sources.values()), tuple(calls), all(part.only_moves for part in parts))

    @classmethod
    def after(cls, origins: Iterable["Origin"], call: str, module: str, moves: bool) -> "Pending":
        return cls.joined([*origins, cls((), ((call, module),), moves)])

    @property
    def module(self) -> str:
        return self.calls[-1][1]

    def __str__(self) -> str:
        return listing((f"{call} in {module or 'the model'}" for call, module in self.calls), 8)


Origin = Traced | Pending
