"""The errors for what the original libraries have and spcli's lack."""

from collections.abc import Callable
from typing import NoReturn

from spcli.errors import SpcliError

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
