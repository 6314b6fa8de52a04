"""Reading OpenPCDet's YAML with its bases, and accounting for every setting in it."""

from pathlib import Path
from typing import Any

import msgspec

from spcli.config.document import MAX_BYTES, Section, parse_document
from spcli.config.extends import MAX_BASES
from spcli.errors import SpcliError, listing, located, option
from spcli.io.files import read_small_text

BASE = "_BASE_CONFIG_"
TOP_KEYS = ("CLASS_NAMES", "DATA_CONFIG", "MODEL", BASE)
_REQUIRED: Any = object()


def with_bases(document: Section, path: Path) -> Section:
    """The document with every base merged in."""
    merged = Section(document.start)
    _merge(merged, document, path, bases=[])
    return merged


def _merge(merged: Section, stated: Section, path: Path, bases: list[Path]) -> None:
    if BASE in stated:
        name = str(stated[BASE])
        with located(f"{stated.place(BASE)}: {BASE} {name}"):
            bases.append(file := _find_base(Path(name).expanduser(), path))
            if len(bases) > MAX_BASES:
                raise SpcliError(f"there are over {MAX_BASES} bases. Do they form a circle?")
            base = parse_document(read_small_text(file, MAX_BYTES), file.name)
            if not isinstance(base, Section):
                raise SpcliError("a base is a YAML mapping")
        for key in base:  # A base replaces whole sections, while the file's own keys are merged.
            merged.pop(key, None)
        _merge(merged, base, file, bases)
    for key, value in stated.items():
        merged.places[key] = stated.place(key)
        if not isinstance(value, Section):
            merged[key] = value
            continue
        if not isinstance(merged.get(key), Section):
            merged[key] = Section(value.start)
        _merge(merged[key], value, path, bases)


def _find_base(stated: Path, config: Path) -> Path:
    """OpenPCDet opens a base from the working folder, which is its `tools`."""
    above = config.absolute().parents
    places = [stated, *(folder / inner / stated for folder in above for inner in ("", "tools"))]
    for place in (*places, config.with_name(stated.name or "_")):
        if place.is_file() and place.resolve() != config.resolve():
            return place
    raise SpcliError(
        "there is no such file, here or in a folder above the config",
        f"Run this in OpenPCDet's tools folder, or put {stated.name} beside the config.",
    )


class Module:
    """One section. Each key must be read, required to be a default, or known not to matter."""

    def __init__(self, section: Section, path: str = "") -> None:
        self._section, self._path = section, path
        self._seen = {BASE}
        self._children: dict[str, Module] = {}

    def items(self) -> list[tuple[str, Any]]:
        return [(key, value) for key, value in self._section.items() if key != BASE]

    def error(self, key: str, problem: str, hint: str = "") -> SpcliError:
        return SpcliError(f"{self._section.place(key)}: {self._path}{key} {problem}", hint)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """The value of a key, as the type `kind`. Without a default, the key is required."""
        self._seen.add(key)
        if (value := self._section.get(key)) is None:
            if default is _REQUIRED:
                raise self.error(key, "is missing")
            return default
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.error(key, f"is {str(value)[:60]}: {error}") from None

    def choice(self, key: str, known: Any, default: Any = _REQUIRED) -> Any:
        if (value := self.get(key, Any, default)) not in list(known):
            raise self.error(key, f"is {value}, which spcli lacks", f"It has: {listing(known)}.")
        return value

    def require(self, **defaults: Any) -> None:
        """These settings may be left out, and spcli has only this value of each."""
        for key, default in defaults.items():
            self.choice(key, [default], default)

    def ignore(self, *keys: str) -> None:
        """Accept keys that cannot change the boxes."""
        self._seen.update(keys)

    def ignore_others(self) -> None:
        """Accept every key, in a section that is mostly for training."""
        self._seen.update(self._section)

    def child(self, key: str) -> "Module":
        """The section under a key, which `refuse_others` then covers too."""
        return self._adopt(key, self.get(key, Any), key)

    def children(self, key: str) -> list["Module"]:
        entries = enumerate(self.get(key, list[Any]))
        return [self._adopt(key, entry, f"{key}[{index}]") for index, entry in entries]

    def _adopt(self, key: str, section: object, name: str) -> "Module":
        if not isinstance(section, Section):
            raise self.error(key, "must hold a mapping of keys to values")
        return self._children.setdefault(name, Module(section, f"{self._path}{name}."))

    def refuse_others(self) -> None:
        """A setting from a fork may change the boxes, so none is skipped in silence."""
        for key, value in self._section.items():
            if key not in self._seen and value is not None:
                unset = option("overrides", [f"{self._path}{key}=null"])
                raise self.error(
                    key,
                    "is a setting that spcli lacks",
                    f"If it cannot change the boxes, remove it or pass {unset}.",
                )
        for child in self._children.values():
            child.refuse_others()
