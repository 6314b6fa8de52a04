"""Kept until its importers read from `features`."""

from spcli.inputs.features import clamped as clamped


def warn_of_points_beyond_limits(*_: object) -> None:
    """Points are clamped now."""
