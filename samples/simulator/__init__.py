"""A spinning lidar in made-up streets. x runs along the street, y to the left and z up."""

from simulator.scene import random_scene
from simulator.sensor import Sensor, sweep
from simulator.solids import CLASSES

__all__ = ["CLASSES", "Sensor", "random_scene", "sweep"]
