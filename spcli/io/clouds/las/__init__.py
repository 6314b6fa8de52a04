"""LAS and LAZ. laspy handles the fixed header and the standard fields, and lazrs compresses."""

from spcli.io.clouds.las.reader import extent, read
from spcli.io.clouds.las.writer import write

__all__ = ["extent", "read", "write"]
