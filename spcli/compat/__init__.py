"""The APIs of spconv and TorchSparse, on spcli. Importing this package changes nothing."""

from spcli.compat.importing import install

__all__ = ["install"]
