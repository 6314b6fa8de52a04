"""The kinds of value that a config's settings are made of, with their limits."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_CHANNELS = 65_536
MAX_STEP = 4096  # For a kernel's size, and for a stride, padding or dilation.
LARGEST = 1e30

Channels = Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Number = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Length = Annotated[float, Meta(ge=1 / LARGEST, le=LARGEST)]
_Step = Annotated[int, Meta(ge=1, le=MAX_STEP)]
_Margin = Annotated[int, Meta(ge=0, le=MAX_STEP)]
Steps = _Step | tuple[_Step, ...]  # One number, or one for each axis.
Margins = _Margin | tuple[_Margin, ...]
_Offset = tuple[Annotated[int, Meta(ge=-MAX_STEP, le=MAX_STEP)], ...]
Kernel = _Step | tuple[_Step | _Offset, ...]  # The sizes of a box, or a list of offsets.


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass
