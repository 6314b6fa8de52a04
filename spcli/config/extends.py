"""`extends`: a config that builds on a preset or on another file."""

from pathlib import Path

from spcli.config.document import MAX_BYTES, Section, parse_document
from spcli.config.schema import FORMAT_VERSION
from spcli.errors import SpcliError, located, require_version, suggest
from spcli.io.files import read_small_text
from spcli.resources import bundled

MAX_BASES = 16


def presets() -> dict[str, Path]:
    return bundled("configs", ".yaml")


def editions(preset: str) -> dict[str, Path]:
    """A preset's editions, the newest first, by names such as airborne@1.

    A preset gets a new edition when its layers or its weights change, and keeps the earlier ones.
    """
    if (newest := presets().get(preset)) is None:
        return {}
    earlier = bundled("configs/earlier", ".yaml")
    found = {name: path for name, path in earlier.items() if name.startswith(f"{preset}@")}
    return {f"{preset}@{len(found) + 1}": newest} | dict(reversed(found.items()))


def find_preset(name: str, edition: str = "") -> Path | None:
    """The file of a preset or of an edition. A preset's name stands for `edition`, if that is one
    of its own, and else for its newest.
    """
    if edition.startswith(f"{name}@"):
        name = edition
    preset, has_number, _ = name.partition("@")
    return (editions(preset) if has_number else presets()).get(name)


def read_document(
    text: str, path: Path | None, edition: str = "", name: str = "", children: tuple[Path, ...] = ()
) -> Section:
    """A config with all that it extends merged in. Its `extends` names the last of those bases."""
    document = parse_document(text, name)
    if not isinstance(document, Section):
        raise SpcliError("a config is a YAML mapping, with keys such as version and layers")
    _check_version(document)
    folder = path.parent if path else Path()
    if isinstance(weights := document.get("weights"), str):
        document["weights"] = str(folder / Path(weights).expanduser())
    if (stated := document.pop("extends", None)) is None:
        return document
    with located(f"{document.place('extends')}: extends {stated}"):
        base_path = _find_base(stated, folder, edition)
        children += (path.resolve(),) if path else ()
        if base_path.resolve() in children:
            raise SpcliError("the configs extend each other in a circle")
        if len(children) > MAX_BASES:
            raise SpcliError(f"more than the limit of {MAX_BASES} configs extend each other")
        base_text = read_small_text(base_path, MAX_BYTES)
        base = read_document(base_text, base_path, edition, stated, children)
    base.setdefault("extends", stated)
    return _extended(base, document)


def _check_version(document: Section) -> None:
    with located(document.place("version")):
        require_version(document.get("version", FORMAT_VERSION), FORMAT_VERSION)


def _find_base(stated: object, folder: Path, edition: str) -> Path:
    if not isinstance(stated, str):
        raise SpcliError("a config extends one preset or one file")
    path = find_preset(stated, edition) or folder / Path(stated).expanduser()
    if not path.exists():
        raise SpcliError("there is no such file or preset", suggest(stated, presets(), "presets"))
    return path


def _extended(base: Section, child: Section) -> Section:
    earlier, added = base.get("layers"), child.get("layers")
    if added:
        base.pop("outputs", None)  # As in any config, the default is the last layer.
    base.pop("description", None)
    _merge(base, child)
    if isinstance(earlier, list) and isinstance(added, list | None):
        base["layers"] = [*earlier, *(added or ())]
    return base


def _merge(base: Section, child: Section) -> None:
    for key, value in child.items():
        if isinstance(value, Section) and isinstance(base.get(key), Section):
            _merge(base[key], value)
        else:
            base[key], base.places[key] = value, child.place(key)
