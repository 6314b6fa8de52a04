"""The time that Python takes in one run, which a GPU may have to wait for.

    python benchmarks/python_time.py

One run on the CPU records what the core returns. The timed runs replay that in place of the core.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from measure import Targets, alternate, print_markdown
from scans import COMPARED, load_model

import spcli
from spcli.machine import processor_name


class Recorder:
    def __init__(self, core: object) -> None:
        self._core = core
        self.results: dict[str, list[object]] = defaultdict(list)

    def __getattr__(self, name: str) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            self.results[name].append(getattr(self._core, name)(*arguments))
            return self.results[name][-1]

        return call


class Replay:
    def __init__(self, recorded: dict[str, list[object]]) -> None:
        for name, results in recorded.items():
            setattr(self, name, lambda *_, again=cycle(results): next(again))  # noqa: B008


def python_seconds(preset: str) -> float:
    model = load_model(preset, threads=1)
    spec, backend = model.network.stated_input(), model.device
    tensor = spcli.SparseTensor([[0, 8, 8, 8]], np.ones((1, spec.channels)), spec.shape)
    members: dict[str, Any] = vars(backend)
    members["_device"] = recorder = Recorder(members["_device"])
    model.run(tensor)
    members["_device"] = Replay(recorder.results)
    return alternate([lambda: model.run(tensor)], 500, pause=0)[0]


def main() -> int:
    seconds, targets = {preset: python_seconds(preset) for preset in COMPARED}, Targets()
    print(f"{processor_name()}\n")
    rows = [(f"`{preset}`", f"{taken * 1e3:.2f} ms") for preset, taken in seconds.items()]
    print_markdown(("Network", "Python's time"), rows)
    targets.require(seconds["centerpoint"] < 1e-3, "under 1 ms for centerpoint")
    return targets.exit_code()


if __name__ == "__main__":
    sys.exit(main())
