"""A tensor's sites, with the one cache of what has been derived from them.

The engine and `spcli.nn` both use it. A kernel map lives as long as the sites at both its ends.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape

Keys = Any  # Sorted sites in a core's own form.
KernelMap = Any  # A core's (input row, output row) pairs for each kernel offset.
# build(source, target, geometry, the opposite map if it exists)
BuildMap = Callable[[Keys, Keys, Geometry, KernelMap | None], KernelMap]


class Sites:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        # The weak tables are made on first use: each costs as much as a convolution on a few sites.
        self._reached: WeakValueDictionary[tuple[Geometry, Shape | None], Sites] | None = None
        self._links: WeakKeyDictionary[Sites, dict[Geometry, Link]] | None = None
        self._self_links: dict[Geometry, Link] = {}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def bounds(self) -> tuple[Shape, Shape]:
        """The least and greatest value of each column, batch first. Zeros if there are no sites.

        They are exact for loaded sites. For a layer's new sites they may be wider.
        """
        low, high = self.keys.bounds()
        return tuple(low), tuple(high)

    @property
    def reached(self) -> WeakValueDictionary[tuple[Geometry, Shape | None], "Sites"]:
        if self._reached is None:
            self._reached = WeakValueDictionary()
        return self._reached

    def link(self, coarse: "Sites", geometry: Geometry, build: BuildMap) -> "Link":
        """The link from these sites, as the fine side, to the coarse ones."""
        if coarse is self:
            links = self._self_links
        else:
            if self._links is None:
                self._links = WeakKeyDictionary()
            links = self._links.setdefault(coarse, {})
        if (link := links.get(geometry)) is None:
            link = links[geometry] = Link(build, self.keys, coarse.keys, geometry)
        return link


class Link:
    """The maps in both directions between fine and coarse sites. Each is built when first used."""

    def __init__(self, build: BuildMap, fine: Keys, coarse: Keys, geometry: Geometry) -> None:
        self.fine, self.coarse, self.geometry = fine, coarse, geometry
        self._build = build
        self._down: KernelMap | None = None
        self._up: KernelMap | None = None

    # Not cached_property, whose one lock in Python 3.11 would make threads wait for each other.
    @property
    def down(self) -> KernelMap:
        if self._down is None:
            self._down = self._build(self.fine, self.coarse, self.geometry, self._up)
        return self._down

    @property
    def up(self) -> KernelMap:
        if self._up is None:
            upwards = replace(self.geometry, transposed=True)
            self._up = self._build(self.coarse, self.fine, upwards, self._down)
        return self._up

    @property
    def is_mirrored(self) -> bool:
        """Whether `up` is `down` with its kernel offsets reversed, and so need not be built."""
        geometry = self.geometry
        centred = geometry.reach == tuple(2 * padding for padding in geometry.padding)
        is_box = geometry.offsets is None
        return self.fine is self.coarse and is_box and centred and max(geometry.stride) == 1


@dataclass(slots=True)
class Pairs:
    """A link in the direction in which a layer takes it."""

    link: Link
    upwards: bool

    @property
    def map(self) -> KernelMap:
        return self.link.up if self.upwards else self.link.down

    @property
    def reversed(self) -> "Pairs":
        """The opposite direction, which the layer's gradient takes."""
        return Pairs(self.link, not self.upwards)
