"""How spcli refuses bad input, and how it points out doubtful input."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from typing_extensions import Self


class SpcliError(ValueError):
    """Bad input, bad usage or an unavailable device: what is wrong, where, and what to do."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        message = self.message.replace("\n", "\\n")  # From a file's name, say.
        return f"{message}\n{self.hint}" if self.hint else message


class SettingError(SpcliError):
    """One setting is wrong. Whoever knows the file can add the line on which `key` stands."""

    key = ""

    @classmethod
    def about(cls, key: str, message: str, hint: str = "") -> Self:
        error = cls(message, hint)
        error.key = key
        return error


class FatalError(SpcliError):
    """The next file would meet it too, so it ends a batch."""


class DeviceError(FatalError):
    """The device is at fault, and not the input."""


class SpcliWarning(UserWarning):
    """The work was done, but probably not as meant."""


_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


def warn(message: str) -> None:
    if (messages := _collected.get()) is None:
        warnings.warn(message, SpcliWarning, stacklevel=3)
    else:
        messages.append(message)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Those of this thread alone, which `warnings` cannot do."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file, line or layer in front of the errors raised inside."""
    try:
        yield
    except SpcliError as error:
        error.message = f"{place}: {error.message}"  # In place, so that it keeps its data.
        error.args = (error.message, *error.args[1:])
        raise
    except OSError as error:
        raise SpcliError(f"{place}: {error.strerror or error}") from None
    except MemoryError:
        raise SpcliError(f"{place}: there is not enough memory") from None


def _as_keyword(name: str, value: object) -> str:
    return f"{name}=" if value is None else f"{name}={value!r}"


_spell_option: Callable[[str, object], str] = _as_keyword


def option(name: str, value: object = None) -> str:
    """An option for a message, as its reader writes it: `units='ft'`, or `--units ft`."""
    return _spell_option(name, value)


@contextmanager
def spelling_options(spell: Callable[[str, object], str]) -> Iterator[None]:
    """For the whole process, since a command's threads write messages too."""
    global _spell_option
    before, _spell_option = _spell_option, spell
    try:
        yield
    finally:
        _spell_option = before


def require_version(found: object, known: int) -> None:
    """Refuse a stored file of a format version that this release does not read."""
    if str(found) != str(known):
        raise SpcliError(
            f"it has format version {found}, and this spcli reads version {known}", "Upgrade spcli."
        )


def listing(names: Iterable[object], limit: int = 24) -> str:
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return (", ".join(texts[:limit]) or "none") + rest


def suggest(word: object, known: Iterable[str], kind: str) -> str:
    """A hint for a misspelt name."""
    import difflib

    names = list(known)
    close = difflib.get_close_matches(str(word)[:200], names, n=1)
    return (f"Did you mean '{close[0]}'? " if close else "") + f"The {kind} are: {listing(names)}."


def sizes(values: Iterable[object]) -> str:
    return "x".join(str(value) for value in values)
