"""Inputs that need no file, such as `random:shape=64x64,batch=10,channels=64,density=1`."""

import math
import re

import numpy as np

from spcli.data.tensor import INT32_MAX, SparseTensor, trusted_tensor
from spcli.errors import SpcliError, located, suggest

PREFIX = "random:"
MAX_VALUES = 2**29

_DEFAULTS = {"shape": "32x32x32", "batch": "1", "channels": "4", "density": "0.1", "seed": "0"}


def random_tensor(text: str) -> SparseTensor:
    """Each sample has round(density * cells) sites, with normally distributed features."""
    with located(text):
        settings = dict(_DEFAULTS)
        for item in filter(None, text.removeprefix(PREFIX).split(",")):
            key, _, value = (part.strip() for part in item.partition("="))
            if key not in settings:
                raise SpcliError(f"unknown key '{key}'", suggest(key, settings, "keys"))
            settings[key] = value
        shape = tuple(_count("shape", size) for size in settings["shape"].lower().split("x"))
        if len(shape) not in (2, 3, 4) or math.prod(shape) >= 2**62:
            raise SpcliError("shape needs two to four sizes, such as 64x64x16, within 2^62 cells")
        batch, channels = (_count(key, settings[key]) for key in ("batch", "channels"))
        sites = round(_density(settings["density"]) * math.prod(shape))
        if batch * max(sites, 100) * (channels + 4) > MAX_VALUES:
            raise SpcliError(f"{batch:,} x {sites:,} sites pass the limit of {MAX_VALUES:,} values")
        generator = np.random.default_rng(_count("seed", settings["seed"], lowest=0))
        coords = np.empty((batch, sites, 1 + len(shape)), np.int32)
        for sample in range(batch):
            cells = np.sort(generator.choice(math.prod(shape), sites, replace=False))
            coords[sample, :, 0] = sample
            coords[sample, :, 1:] = np.stack(np.unravel_index(cells, shape), axis=1)
        features = generator.standard_normal((batch * sites, channels), np.float32)
        return trusted_tensor(coords.reshape(-1, 1 + len(shape)), features, shape)


def _count(key: str, text: str, lowest: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not lowest <= int(text) <= INT32_MAX:
        raise SpcliError(f"{key} has '{text}', not a whole number from {lowest} to {INT32_MAX:,}")
    return int(text)


def _density(text: str) -> float:
    try:
        density = float(text)
    except ValueError:
        density = math.nan
    if not 0 <= density <= 1:
        raise SpcliError(f"density is '{text}', not a number from 0 to 1")
    return density
