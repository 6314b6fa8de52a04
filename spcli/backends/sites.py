"""A tensor's sites, with the one cache of what has been derived from them.

The engine and `spcli.nn` both use it. A kernel map lives as long as the sites at both its ends.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape

Keys = Any  # A core's own sorted sites.
KernelMap = Any  # A core's own list of (input row, output row) pairs for each tap.
# From a source, a target, their geometry and the map the other way, if that has been built.
BuildMap = Callable[[Keys, Keys, Geometry, KernelMap | None], KernelMap]


class Sites:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.reached: WeakValueDictionary[tuple[Geometry, Shape | None], Sites]
        self.reached = WeakValueDictionary()
        self._links: WeakKeyDictionary[Sites, dict[Geometry, Link]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self.keys)

    def link(self, coarse: "Sites", geometry: Geometry, build: BuildMap) -> "Link":
        """Between these sites, as the fine side, and the coarse ones."""
        links = self._links.setdefault(coarse, {})
        if geometry not in links:
            links[geometry] = Link(build, self.keys, coarse.keys, geometry)
        return links[geometry]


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
        """Whether `up` is `down` with its taps in reverse, and so need not be built."""
        geometry = self.geometry
        centred = geometry.reach == tuple(2 * padding for padding in geometry.padding)
        return self.fine is self.coarse and centred and max(geometry.stride) == 1


@dataclass(frozen=True)
class Pairs:
    """A link in the direction in which a layer takes it."""

    link: Link
    upwards: bool

    @property
    def map(self) -> KernelMap:
        return self.link.up if self.upwards else self.link.down

    @property
    def reversed(self) -> "Pairs":
        """The way that the layer's gradient takes."""
        return Pairs(self.link, not self.upwards)
