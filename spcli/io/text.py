"""Turning a file's bytes into text, and distinguishing text from binary numbers."""

import json
import re

_HEAD = 512
# Left to choose among all encodings, a detector misreads short texts and tables of numbers.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_THREE_NUMBERS = re.compile(r"[0-9]([ \t,;|\"]{1,20}[-+]?[0-9][-+.0-9eE]{0,30}){2}")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252. Other code pages keep their numbers and their ASCII."""
    import chardet

    detected = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    return data.decode(detected["encoding"] or "utf-8", "replace")


def as_utf8(data: bytes) -> bytes:
    """The text as UTF-8. Most files are ASCII, and need neither a copy nor chardet's import."""
    return data if data.isascii() and b"\0" not in data[:_HEAD] else decode_text(data).encode()


def is_text(head: bytes) -> bool:
    """Whether a file starts as text. Binary numbers soon show a control character."""
    encoding = json.detect_encoding(head)
    start = head[: 4 * _HEAD + 8].decode(encoding, "replace")[:_HEAD]  # A character has 4 at most.
    if _CONTROL.search(start):
        return False
    is_mostly_ascii = sum(map(str.isascii, start)) > 0.7 * len(start)
    return is_mostly_ascii or _THREE_NUMBERS.search(head.decode(encoding, "replace")) is not None
