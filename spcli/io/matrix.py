"""Short lists of numbers, typed on the command line or kept in a file."""

import re
from pathlib import Path

import numpy as np

from spcli.data.tensor import Array
from spcli.errors import SpcliError, located
from spcli.io.arrays import read_npy
from spcli.io.files import read_head, read_small_text


def parse_numbers(text: str) -> list[float]:
    """Numbers separated by commas, semicolons or spaces, perhaps in brackets or with # comments."""
    words = re.findall(r"[^\s,;\[\]()\"']+", re.sub(r"#.*", "", text))
    numbers = []
    for word in words:
        try:
            numbers.append(float(word))
        except ValueError:
            raise SpcliError(f"'{word[:40]}' is not a number") from None
    return numbers


def read_matrix(source: str) -> Array:
    """The numbers in `source` itself, or in the text, JSON or `.npy` file that it names."""
    if re.fullmatch(r"[-+.0-9eE\s,;\[\]()]+", source):
        return np.array(parse_numbers(source))
    path = Path(source)
    with located(path):
        if read_head(path).startswith(b"\x93NUMPY"):
            return read_npy(path)
        return np.array(parse_numbers(read_small_text(path, 1 << 16)))
