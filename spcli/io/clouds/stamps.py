"""A frame's stamp and frame_id as one line of text, for a cloud file's comment or metadata."""

import re
from urllib.parse import quote, unquote

from spcli.data.cloud import CloudDetails

KEY = b"spcli"
HEAD_BYTES = 2048  # The line is written at the start of a header.

_LINE = re.compile(rb"spcli stamp=(-?[0-9]{1,20})(?: frame_id=([A-Za-z0-9_.~/%-]*))?")


def stamp_line(details: CloudDetails) -> str:
    """It is empty for a cloud without a stamp."""
    if details.stamp is None:
        return ""
    frame = "" if details.frame_id is None else f" frame_id={quote(details.frame_id)}"
    return f"spcli stamp={details.stamp}{frame}"


def restore_stamp(details: CloudDetails, header: bytes) -> None:
    if found := _LINE.search(header):
        details.stamp = int(found[1])
        details.frame_id = None if found[2] is None else unquote(found[2].decode())
