"""Turning a file's bytes into text, and distinguishing text from binary numbers."""

import json
import re

_HEAD = 512
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_THREE_NUMBERS = re.compile(r"[0-9]([ \t,;|\"]{1,20}[-+]?[0-9][-+.0-9eE]{0,30}){2}")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252. Other code pages keep their numbers and their ASCII."""
    from charset_normalizer import from_bytes

    # With no chunks to score, the library takes the first encoding in which the bytes are valid.
    # Its scores are made for prose, and misjudge short texts and tables of numbers.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "latin_1"]
    return str(from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings).best())


def as_utf8(data: bytes) -> bytes:
    """The text as UTF-8, for parsers of bytes. Most large files are ASCII, and are not copied."""
    return data if data.isascii() and b"\0" not in data[:_HEAD] else decode_text(data).encode()


def is_text(head: bytes) -> bool:
    """Whether a file starts as text. Binary numbers soon show a control character."""
    encoding = json.detect_encoding(head)
    start = head[: 4 * _HEAD + 8].decode(encoding, "replace")[:_HEAD]  # A character has 4 at most.
    if _CONTROL.search(start):
        return False
    is_mostly_ascii = sum(map(str.isascii, start)) > 0.7 * len(start)
    return is_mostly_ascii or _THREE_NUMBERS.search(head.decode(encoding, "replace")) is not None
