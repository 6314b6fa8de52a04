"""`compare_labels` has moved to `spcli.evaluate.scores`."""

from spcli.evaluate.scores import compare_labels

__all__ = ["compare_labels"]
