"""What no format has a place for, as one line of text in a file's comment or metadata: a frame's
stamp and frame_id, and what `run` labelled.
"""

import re
from contextlib import suppress
from urllib.parse import quote, unquote

import msgspec

from spcli.data.cloud import CloudDetails, Labelling

KEY = b"spcli"
HEAD_BYTES = 4096  # The line is written at the start of a header.

_LINE = re.compile(rb"spcli((?: (?:stamp|frame_id|labelling)=[A-Za-z0-9_.~/%,:-]*)+)")


def stamp_line(details: CloudDetails) -> str:
    """The line for a cloud, or an empty one if there is nothing to record."""
    values = {
        "stamp": details.stamp,
        "frame_id": None if details.stamp is None else details.frame_id,
        "labelling": details.labelling and msgspec.json.encode(details.labelling).decode(),
    }
    words = [f"{key}={quote(str(v), safe='/,:')}" for key, v in values.items() if v is not None]
    return " ".join(["spcli", *words]) if words else ""


def restore_stamp(details: CloudDetails, header: bytes) -> None:
    """Fill in `details` from the line, if `header` holds one."""
    if found := _LINE.search(header):
        values = dict(word.split("=") for word in found[1].decode().split())
        if re.fullmatch("-?[0-9]{1,20}", values.get("stamp", "")):
            details.stamp = int(values["stamp"])
            details.frame_id = unquote(values["frame_id"]) if "frame_id" in values else None
        with suppress(KeyError, msgspec.DecodeError):
            details.labelling = msgspec.json.decode(unquote(values["labelling"]), type=Labelling)
