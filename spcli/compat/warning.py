"""Warnings about a script's input, which a training loop must not repeat for each batch."""

import inspect
import traceback
import warnings

from spcli.errors import SpcliWarning

_warned: dict[str, object] = {}


def warn_once(kind: str, message: str) -> None:
    """As with Python's own warnings, a new `warnings.catch_warnings` block gets it again."""
    if _warned.get(kind) is not warnings.filters:
        _warned[kind] = warnings.filters
        warnings.warn(message, SpcliWarning, stacklevel=_level_of_the_caller())


def _level_of_the_caller() -> int:
    """That of the nearest frame outside spcli and torch."""
    for level, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("spcli", "torch"):
            return level
    return 1
