"""The APIs of spconv, TorchSparse and MinkowskiEngine, on spcli. Importing this changes nothing."""

from spcli.compat.importing import install

__all__ = ["install"]
