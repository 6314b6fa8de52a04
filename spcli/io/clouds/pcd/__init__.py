"""The Point Cloud Library's format."""

from spcli.io.clouds.pcd.reader import read, unpack_colors
from spcli.io.clouds.pcd.writer import write

__all__ = ["read", "unpack_colors", "write"]
