"""A tensor's sites, with the one cache of what has been derived from them.

The engine and `spcli.nn` both use it. A kernel map lives as long as the sites at both its ends.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

from spcli.data.geometry import Geometry
from spcli.data.tensor import Shape

Keys = Any  # Sorted sites in a core's own form.
KernelMap = Any  # A core's (input row, output row) pairs for each kernel offset.
# build(source, target, geometry, the opposite map if it exists)
BuildMap = Callable[[Keys, Keys, Geometry, KernelMap | None], KernelMap]

_POINTWISE = Geometry.pointwise(1)


class Sites:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self._bounds: tuple[Shape, Shape] | None = None
        self.reached: dict[tuple[Geometry, Shape | None], ref[Sites]] = {}
        # Made on first use, since it costs as much as a convolution on a few sites.
        self._links: WeakKeyDictionary[Sites, dict[Geometry, Link]] | None = None
        self._self_links: dict[Geometry, Link] = {}

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def bounds(self) -> tuple[Shape, Shape]:
        """The least and greatest value of each column, batch first. Zeros if there are no sites.

        They are exact for loaded sites. For a layer's new sites they may be wider.
        """
        if self._bounds is None:
            low, high = self.keys.bounds()
            self._bounds = tuple(low), tuple(high)
        return self._bounds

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
        self.renumbered: dict[object, Pairs] = {}

    # Not cached_property, whose one lock in Python 3.11 would make threads wait for each other.
    @property
    def down(self) -> KernelMap:
        if self._down is None:
            self._down = self._build(self.fine, self.coarse, self.geometry, self._up)
        return self._down

    @property
    def up(self) -> KernelMap:
        if self._up is None:
            self._up = self._build(self.coarse, self.fine, self.geometry.reversed, self._down)
        return self._up

    @property
    def is_mirrored(self) -> bool:
        """Whether `up` is `down` with its kernel offsets reversed, and so need not be built."""
        return self.fine is self.coarse and self.geometry.is_centred


@dataclass(slots=True)
class Pairs:
    """A link in the direction in which a layer takes it."""

    link: Link
    upwards: bool

    @classmethod
    def of_map(cls, built: KernelMap) -> "Pairs":
        """A finished map. It can be reversed only if each row reads itself."""
        return cls(Link(lambda *_: built, None, None, _POINTWISE), upwards=False)

    @property
    def map(self) -> KernelMap:
        return self.link.up if self.upwards else self.link.down

    @property
    def reversed(self) -> "Pairs":
        """The opposite direction, which the layer's gradient takes."""
        return Pairs(self.link, not self.upwards)
