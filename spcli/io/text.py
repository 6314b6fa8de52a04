"""Turning a file's bytes into text, and telling text from binary numbers."""

import json
import math
import re
from contextlib import suppress

from spcli.errors import SpcliError

_HEAD = 512
_WITHOUT_ZERO_BYTES = ["utf_16", "cp1252", "latin_1"]  # Plain UTF-16 counts only with its mark.
_WITH_ZERO_BYTES = ["utf_8", "utf_16_le", "utf_16_be", *_WITHOUT_ZERO_BYTES]
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_THREE_NUMBERS = re.compile(r"[0-9]([ \t,;|\"]{1,20}[-+]?[0-9][-+.0-9eE]{0,30}){2}")


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8 or UTF-16, marked or not, or Windows' Western code page.

    Other code pages keep their numbers and their ASCII.
    """
    has_zero_bytes = b"\0" in data[:_HEAD]
    if not has_zero_bytes:
        with suppress(UnicodeDecodeError):  # Plain UTF-8 does not pay for the import below.
            return data.decode("utf-8-sig")
    from charset_normalizer import from_bytes

    # Left to choose among all encodings, it misreads short texts and tables of numbers.
    candidates = _WITH_ZERO_BYTES if has_zero_bytes else _WITHOUT_ZERO_BYTES
    best = from_bytes(data, threshold=math.inf, cp_isolation=candidates).best()
    if best is None:
        raise SpcliError("this is not a text file")
    return str(best).removeprefix("\N{BYTE ORDER MARK}")


def as_utf8(data: bytes) -> bytes:
    """For parsers of bytes. Most large files are ASCII, and are not copied."""
    return data if data.isascii() and b"\0" not in data[:_HEAD] else decode_text(data).encode()


def is_text(head: bytes) -> bool:
    """Binary numbers soon show a control character, and do not spell out rows of numbers."""
    encoding = json.detect_encoding(head)
    start = head[: 4 * _HEAD + 8].decode(encoding, "replace")[:_HEAD]  # A character has 4 at most.
    if _CONTROL.search(start):
        return False
    is_mostly_ascii = sum(map(str.isascii, start)) > 0.7 * len(start)
    return is_mostly_ascii or _THREE_NUMBERS.search(head.decode(encoding, "replace")) is not None
