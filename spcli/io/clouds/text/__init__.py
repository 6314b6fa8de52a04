"""Points as rows of text."""

from spcli.io.clouds.text.reader import read
from spcli.io.clouds.text.writer import write

__all__ = ["read", "write"]
