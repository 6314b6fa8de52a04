"""What spcli's stand-in libraries share: building their modules, refusals and warnings."""

import inspect
import pkgutil
import traceback
import typing
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from types import ModuleType
from typing import NoReturn

from spcli.errors import SpcliError, SpcliWarning

_HINT = "docs/compat.md lists what is supported."


class UnsupportedError(SpcliError, NotImplementedError):
    def __init__(self, message: str, hint: str = _HINT) -> None:
        super().__init__(message, hint)


def unsupported(name: str) -> str:
    return f"{name} is not supported by spcli. {_HINT}"


def refuse_attribute(owner: str, name: str) -> NoReturn:
    """For a `__getattr__`. It raises AttributeError, so that `hasattr` keeps working."""
    raise AttributeError(unsupported(f"{owner}.{name}"), name=name)


def pick(home: object, names: str) -> dict[str, object]:
    return {name: getattr(home, name) for name in names.split()}


class Lacking(ModuleType):
    """A module, class or function that the original library has, and spcli does not.

    A script may import it, derive a class from it, and name it in annotations and `isinstance`.
    Any other use raises an error.
    """

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(f"{self.__name__} is not supported by spcli")

    __call__ = __bool__ = __iter__ = __index__ = __float__ = __fspath__ = _refuse

    def __getattr__(self, name: str) -> "Lacking":
        if name.startswith("__"):
            refuse_attribute(self.__name__, name)
        return Lacking(f"{self.__name__}.{name}")

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self.__name__, (), {"__new__": self._refuse}),)

    def __instancecheck__(self, value: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def __or__(self, other: object) -> object:
        return other

    __ror__ = __or__


# What the libraries' modules import for their own use, and so let others import from them.
_FOREIGN_PATHS = (
    "functools math os sys time unittest contextlib.nullcontext enum.Enum pathlib.Path torch "
    "torch.nn torch.autograd.Function torch.nn.Module torch.nn.Parameter torch.nn.init"
)
_FOREIGN = {"np": "numpy"} | {path.rpartition(".")[2]: path for path in _FOREIGN_PATHS.split()}


def build_modules(
    contents: Mapping[str, Mapping[str, object]], lacking: str = "", **aliases: str
) -> dict[str, ModuleType]:
    """A library's modules, each an attribute of its parent. This installs nothing.

    The original's modules import from each other, so each also offers the names of all the others.

    Args:
        contents: For each module's full name, the names that it defines.
        lacking: The original's other names and submodules, bare or in full, with spaces between
            them. `*` stands for any text. A name that the original does not have stays an error,
            since scripts probe for versions that way.
        aliases: The short names under which its modules import each other, and the full ones.
    """
    modules = {name: ModuleType(name, "spcli's stand-in.") for name in contents}

    def find_elsewhere(owner: str, name: str) -> object:
        if name.startswith("__"):
            refuse_attribute(owner, name)
        if name in aliases:
            return modules[aliases[name]]
        full, package = f"{owner}.{name}", owner.split(".")[:2]
        if any(fnmatchcase(full, pattern) for pattern in lacking.split() if "." in pattern):
            return Lacking(full)
        for other in sorted(modules, key=lambda other: other.split(".")[:2] != package):
            if name in vars(modules[other]):
                return vars(modules[other])[name]
        if any(fnmatchcase(name, pattern) for pattern in lacking.split()):
            return Lacking(full)
        if name in _FOREIGN:
            return pkgutil.resolve_name(_FOREIGN[name])
        return getattr(typing, name) if name in typing.__all__ else refuse_attribute(owner, name)

    for name, module in modules.items():
        vars(module).update(contents[name], __path__=[], __getattr__=partial(find_elsewhere, name))
        parent, _, child = name.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, module)
    return modules


_warned: dict[str, object] = {}


def warn_once(kind: str, message: str) -> None:
    """Warn once for each `kind`, and not for each batch of a training loop.

    As with Python's own warnings, a new `warnings.catch_warnings` block gets the warning again.
    """
    if _warned.get(kind) is not warnings.filters:
        _warned[kind] = warnings.filters
        warnings.warn(message, SpcliWarning, stacklevel=_level_of_the_caller())


def _level_of_the_caller() -> int:
    """The stack level of the nearest frame outside spcli and torch."""
    for level, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("spcli", "torch"):
            return level
    return 1
