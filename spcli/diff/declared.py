from spcli.diff.layout import TheirKeywords

__all__ = ["TheirKeywords"]
