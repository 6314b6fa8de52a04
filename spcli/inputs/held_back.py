"""Kept until its importers read from `features`."""

from spcli.inputs.features import NOISE_CLASSES as NOISE_CLASSES
from spcli.inputs.features import held_back_points as held_back_points
