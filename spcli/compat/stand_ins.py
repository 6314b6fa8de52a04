"""What spcli's stand-in libraries share: building their modules, refusals and warnings."""

import inspect
import traceback
import warnings
from collections.abc import Mapping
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


def build_modules(contents: Mapping[str, Mapping[str, object]]) -> dict[str, ModuleType]:
    """Modules with these contents, each an attribute of its parent. This installs nothing."""
    modules = {name: ModuleType(name, "spcli's stand-in.") for name in contents}
    for name, module in modules.items():
        refuse = partial(refuse_attribute, name)
        vars(module).update(contents[name], __path__=[], __getattr__=refuse)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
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
