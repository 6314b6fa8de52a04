"""Where and why two runs differ.

`model`, `compare` and `check` are the commands diff, compare and check, and supply pairs of
tensors. `align` lines up a pair's rows by coordinate, `judge` weighs the difference, `causes` looks
for a correction that removes it, and `shrink` cuts the first difference down for a bug report.
"""
