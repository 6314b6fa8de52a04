# The rest is reached by name, in backends/compiled.py, since the CUDA module has it too.
from typing import Any

from numpy.typing import NDArray

compiler: str

class InputError(Exception): ...

def instruction_sets() -> list[str]: ...
def expand_lzf(stream: NDArray[Any], size: int, /) -> NDArray[Any]: ...
