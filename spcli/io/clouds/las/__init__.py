"""LAS and LAZ. laspy handles the fixed header and the standard fields, and lazrs compresses."""

from spcli.io.clouds.las.reader import extent, read
from spcli.io.clouds.las.writer import is_one_pass, write

__all__ = ["extent", "is_one_pass", "read", "write"]
