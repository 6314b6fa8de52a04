"""The layer types. Each is one class, and every module here is searched for them."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator, Sequence

import msgspec

from spcli.errors import SpcliError, suggest
from spcli.ops.layer import Layer


def _descendants(base: type[Layer]) -> Iterator[type[Layer]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _descendants(kind)


def layer_types(base: type[Layer]) -> dict[str, type[Layer]]:
    """The layer types by `op`. Classes without a tag of their own are only bases."""
    found = {}
    for kind in _descendants(base):
        if (op := str(kind.__struct_config__.tag)) == kind.__qualname__:
            continue
        if inspect.isabstract(kind):
            raise TypeError(f"the layer {op} lacks {', '.join(sorted(kind.__abstractmethods__))}")
        found[op] = kind
    return dict(sorted(found.items()))


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

LAYERS = layer_types(Layer)  # type: ignore[type-abstract]


def make_layer(op: str, name: str, sources: Sequence[str] = (), /, **settings: object) -> Layer:
    """A layer of this type, whose settings are checked as those of a config are."""
    if op not in LAYERS:
        raise SpcliError(f"there is no layer '{op}'", suggest(op, LAYERS, "layers"))
    try:
        return msgspec.convert({"name": name, "from": sources, **settings}, LAYERS[op])
    except msgspec.ValidationError as error:
        raise SpcliError(f"{name}: {str(error).replace('$.', '')}") from None
