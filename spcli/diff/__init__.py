"""Where and why two runs differ.

A pair of tensors goes through four steps. `align` lines their rows up by coordinate, `judge`
weighs the difference, `causes` looks for a correction that removes it, and `shrink` cuts the first
difference down for a bug report. `model`, `files` and `invariance` supply the pairs for the
commands diff, compare and check.
"""
