"""What a trace has seen so far, and the three files that it becomes."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from spcli.config.config import ALL, FORMAT_VERSION
from spcli.data.tensor import AXIS_NAMES, Array, Shape, site_order
from spcli.io.arrays import write_npz
from spcli.io.files import atomic_write
from spcli.io.weights.files import write_weights
from spcli.ops.layer import INPUT

_PER_AXIS = ("kernel", "stride", "padding", "dilation", "output_padding")
_DEFAULTS = {"stride": 1, "dilation": 1, "output_padding": 0}


@dataclass
class Recording:
    """It is told of everything in the model's order of axes, and keeps it in x, y, z."""

    axes: str
    tensors: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    layers: list[dict[str, Any]] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    untraced: dict[str, str] = field(default_factory=dict)  # What each stand-in stands for.
    shape: Shape | None = None

    def _order(self, count: int) -> list[int]:
        theirs = [axis for axis in self.axes if axis in AXIS_NAMES[:count]]
        return [theirs.index(axis) for axis in AXIS_NAMES[:count]]

    def add_input(self, coords: Array, features: Array, shape: Shape | None) -> None:
        self.shape = shape and tuple(shape[axis] for axis in self._order(len(shape)))
        self._keep(INPUT, coords, features)

    def _keep(self, name: str, coords: Array, features: Array) -> None:
        coords = coords[:, [0, *(1 + axis for axis in self._order(coords.shape[1] - 1))]]
        rows = site_order(coords)
        self.tensors[name] = coords[rows].astype(np.int32), features[rows]

    def add_layer(
        self,
        wish: str,
        settings: dict[str, Any],
        result: tuple[Array, Array],
        weights: dict[str, Array],
    ) -> str:
        """Returns the name that the layer was given."""
        name = stem = re.sub(r"[^\w.-]|(?<=\.)(?=input$)", "_", wish)[-180:]
        count = 1
        while name in self.tensors or name == ALL:
            name = f"{stem}_{(count := count + 1)}"
        layer = {"name": name, **settings}
        for key in (key for key in _PER_AXIS if key in layer):
            values = [layer[key][axis] for axis in self._order(len(layer[key]))]
            layer[key] = values[0] if len(set(values)) == 1 else values
        self.layers.append({k: v for k, v in layer.items() if v != _DEFAULTS.get(k)})
        for key, array in weights.items():
            order = [2 + axis for axis in self._order(array.ndim - 2)] if array.ndim > 2 else []
            self.weights[f"{name}.{key}"] = array.transpose(*range(min(2, array.ndim)), *order)
        self._keep(name, *result)
        return name

    def write(self, dump: Path, config: Path, weights: Path, outputs: list[str]) -> None:
        arrays: dict[str, Array] = {}
        for name, (coords, features) in self.tensors.items():
            arrays |= {f"{name}/coords": coords, f"{name}/features": features}
        if self.shape is not None:
            arrays[f"{INPUT}/shape"] = np.array(self.shape, np.int32)
        write_weights(weights, self.weights)
        with atomic_write(config) as file:
            file.write(self._config(weights.name, outputs).encode())
        write_npz(dump, arrays)

    def _config(self, weights: str, outputs: list[str]) -> str:
        def flow(value: Any) -> str:
            text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6)
            return text.strip()[1:-1]

        coords, features = self.tensors[INPUT]
        given: dict[str, Any] = {"channels": features.shape[1], "axes": coords.shape[1] - 1}
        given |= {"shape": list(self.shape)} if self.shape else {}
        lines = [
            "# Drafted by spcli.capture. To run it on clouds, replace `input` by `voxelize`.",
            f"version: {FORMAT_VERSION}",
            f"weights: {flow(weights)}",
            f"input: {flow(given)}",
            "layers:",
        ]
        previous = INPUT
        for layer in self.layers:
            if (name := layer["name"]) in self.untraced:
                lines.append(f"  # NOT TRACED: {self.untraced[name]}. This stand-in only copies.")
            stated = {key: v for key, v in layer.items() if (key, v) != ("from", [previous])}
            lines.append(f"  - {flow(stated)}")
            previous = name
        return "\n".join([*lines, f"outputs: {flow(outputs or [previous])}", ""])
