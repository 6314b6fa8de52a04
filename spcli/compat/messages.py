"""The errors for what spcli's stand-in libraries lack, and warnings that do not repeat."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from spcli.errors import SpcliError, SpcliWarning

_HINT = "docs/compat.md lists what is supported."


class UnsupportedError(SpcliError, NotImplementedError):
    def __init__(self, message: str, hint: str = _HINT) -> None:
        super().__init__(message, hint)


def unsupported_names(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. It raises AttributeError, so that `hasattr` keeps working."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(f"{module}.{name} is not supported by spcli. {_HINT}", name=name)

    return refuse


def unsupported_module(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(f"{name} is not supported by spcli. {_HINT}")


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
