from spcli.diff.report import Comparison, Finding

__all__ = ["Comparison", "Finding"]
