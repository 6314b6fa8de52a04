"""Scratch folders, and the arrays in them. Only the parts that are read take memory."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from spcli.errors import SpcliError
from spcli.io.files import resolved, writing
from spcli.jobs.folders import LOCK_NAME, locked

_SCRATCH_NAME = re.compile(r"\.spcli-\w{8}\.tiles")


@contextmanager
def scratch_folder(home: Path | None) -> Iterator[Path]:
    """It lies beside any results, since the temporary folder is often in memory."""
    home = home or Path(tempfile.gettempdir())
    with writing(home):
        resolved(home).mkdir(parents=True, exist_ok=True)
        remove_abandoned_scratch(home)
        folder = resolved(home) / f".spcli-{os.urandom(4).hex()}.tiles"
        folder.mkdir()
    try:
        with locked(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned_scratch(home: Path) -> None:
    """Remove the scratch folders of jobs that were killed."""
    for path in home.glob(".spcli-*.tiles"):
        # One without a lock's file is being made, or being removed.
        is_scratch = _SCRATCH_NAME.fullmatch(path.name) and not path.is_symlink()
        if is_scratch and (path / LOCK_NAME).exists():
            with suppress(SpcliError, OSError), locked(path) as has_lock:
                if has_lock:
                    shutil.rmtree(path)
