"""Judging each layer of the real spconv or TorchSparse while a script runs on it."""
