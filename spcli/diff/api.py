from spcli.diff.compare import compare
from spcli.diff.model import diff_tensor as diff

__all__ = ["compare", "diff"]
