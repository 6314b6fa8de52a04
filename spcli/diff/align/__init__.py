"""Lining up two tensors by coordinate, in whatever layout the other program wrote its own."""
