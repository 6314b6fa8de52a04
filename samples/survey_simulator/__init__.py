"""Airborne lidar over a random landscape, with each point's true ASPRS class."""

from survey_simulator.clutter import heavily_cluttered
from survey_simulator.draping import draped
from survey_simulator.flight import Flight, survey

__all__ = ["Flight", "draped", "heavily_cluttered", "survey"]
