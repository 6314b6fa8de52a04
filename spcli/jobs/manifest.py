"""A job's record in its folder: one line of JSON for each output, written once that is whole."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spcli.errors import SpcliError, located
from spcli.io.files import atomic_write, file_size, writing
from spcli.io.sources import MANIFEST_NAME

FORMAT_VERSION = 1
_START = b'{"format_version"'
_LONGEST_LINE = 1 << 20

Entry = dict[str, Any]


class Manifest:
    """Of several lines for one output, the last counts."""

    def __init__(self, folder: Path) -> None:
        self._path, self._turn = folder / MANIFEST_NAME, threading.Lock()
        self.entries: dict[str, Entry] = {}
        with located(self._path):
            if self._path.exists() and file_size(self._path):
                self._read()
                self.compact()

    def _read(self) -> None:
        with self._path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b"")):
                try:
                    entry = json.loads(line)
                except (ValueError, RecursionError):
                    entry = None  # Cut short when a job was killed, so its file is done again.
                if isinstance(entry, dict) and entry.get("format_version", 1) != FORMAT_VERSION:
                    raise SpcliError(
                        f"it has format version {entry['format_version']}, "
                        f"and this spcli reads version {FORMAT_VERSION}",
                        "Upgrade spcli, or write to another folder.",
                    )
                if isinstance(entry, dict) and {"format_version", "output"} <= entry.keys():
                    self.entries[str(entry["output"])] = entry
                elif number == 0 and not _START.startswith(line.strip(b"\0\r\n")[: len(_START)]):
                    raise SpcliError(
                        "spcli did not write it, and would overwrite it",
                        "Move it, or write to another folder.",
                    )

    def name_of(self, output: Path) -> str:
        return str(output.relative_to(self._path.parent))

    def record(self, entry: Mapping[str, Any]) -> None:
        entry = {"format_version": FORMAT_VERSION, **entry}
        with self._turn, writing(self._path), self._path.open("ab") as file:
            self.entries[entry["output"]] = entry
            file.write(_line(entry))

    def compact(self) -> None:
        """One line for each output, in the order of their names."""
        with self._turn, atomic_write(self._path) as file:
            file.writelines(_line(entry) for _, entry in sorted(self.entries.items()))


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"
