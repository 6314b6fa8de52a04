"""Calibrating a network for int8, and measuring what that costs each layer."""
