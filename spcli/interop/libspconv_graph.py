"""An ONNX graph in the dialect of NVIDIA's libspconv, as a config and its weights.

Layers are named after the graph's tensors. The axes stay in the order in which the graph has them.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from spcli.data.tensor import Array
from spcli.engine.ranges import INPUT_RANGE, WEIGHT_RANGE
from spcli.errors import SpcliError, listing, located, warn
from spcli.io.files import file_size
from spcli.ops.layer import INPUT

MAX_BYTES = 2**31 - 1  # Protobuf's own limit.

_ACTIVATIONS = {"none": None, "relu": "relu", "sigmoid": "sigmoid", "leakyrelu": "leaky_relu"}
_OPS = ("SparseConvolution", "Add", "QuantAdd", "Relu", "ScatterDense", "Reshape", "Transpose")
_LIBSPCONV_BOUND = 150_000  # What its parser assumes.

Document = dict[str, Any]


def read_graph(path: Path) -> tuple[Document, dict[str, Array]]:
    if (size := file_size(path)) > MAX_BYTES:
        raise SpcliError(f"the file has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    try:
        graph = onnx.load_model_from_string(path.read_bytes()).graph
    except DecodeError as error:
        raise SpcliError(f"cannot read this as an ONNX file ({error})") from None
    translation = _Translation(graph, str(path))
    for index, node in enumerate(graph.node):
        with located(f"node '{node.name or index}'"):
            try:
                translation.add(node)
            except SpcliError:
                raise
            except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
                raise SpcliError(
                    f"an input or attribute is missing or malformed: {error}"
                ) from None
    return translation.document(), translation.weights


class _Translation:
    def __init__(self, graph: Any, source: str) -> None:
        self._graph, self._source = graph, source
        self._constants = {constant.name: constant for constant in graph.initializer}
        inputs = [entry.name for entry in graph.input if entry.name not in self._constants]
        if len(inputs) != 1 or not graph.node:
            raise SpcliError(f"a libspconv graph has nodes and one input, not {listing(inputs)}")
        self._names = {inputs[0]: INPUT}  # From the graph's tensors to our layers.
        self._layers: list[Document] = []
        self._rulebooks: dict[str, str] = {}
        self._input: Document = {}
        self._on_input_grid = {INPUT}
        self._int8_results: set[str] = set()
        self.weights: dict[str, Array] = {}

    def document(self) -> Document:
        taken = {INPUT, "all", *(layer["name"] for layer in self._layers)}
        others = {**self._names, **{n.name: self._names[n.output[0]] for n in self._graph.node}}
        aliases = {_layer_name(name): layer for name, layer in others.items() if name}
        return {
            "description": "a libspconv graph.",
            "input": self._input,
            "layers": self._layers,
            "aliases": {name: layer for name, layer in aliases.items() if name not in taken},
            "outputs": [self._names.get(output.name, output.name) for output in self._graph.output],
        }

    def add(self, node: Any) -> None:
        if node.op_type not in _OPS:
            raise SpcliError(f"libspconv has no op '{node.op_type}'", f"Its ops: {listing(_OPS)}.")
        raw = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        attributes: Document = {
            k: v.decode() if isinstance(v, bytes) else v for k, v in raw.items()
        }
        name, source = _layer_name(node.output[0]), self._names[node.input[0]]
        is_int8 = attributes.get("precision") == "int8"
        if source in self._on_input_grid and attributes.get("input_spatial_shape"):
            self._input.setdefault("shape", attributes["input_spatial_shape"])
        layer: Document = {"name": name, "from": [source]}
        match node.op_type:
            case "SparseConvolution":
                activation = _ACTIVATIONS[attributes.get("activation", "None").lower()]
                first = f"{name}.conv" if activation else name
                layer |= {"name": first, **self._convolution(node, attributes, first)}
                if is_int8:
                    self._add_ranges(
                        first, attributes, ["input_dynamic_range"], "weight_dynamic_ranges"
                    )
                if activation:
                    self._append(layer)
                    layer = {"name": name, "from": [first], "op": activation}
                if activation == "leaky_relu":
                    warn(f"{self._source}: the graph gives LeakyReLU no slope, so it is 0.01")
            case "Add" | "QuantAdd":
                layer |= {"op": "add", "from": [source, self._names[node.input[1]]]}
                if is_int8:
                    self._add_ranges(
                        name, attributes, ["input0_dynamic_range", "input1_dynamic_range"]
                    )
            case "Relu":
                layer["op"] = "relu"
            case "ScatterDense":
                layer["op"] = "rearrange"
                if source in self._int8_results:
                    self._add_ranges(name, attributes, ["input_dynamic_range"])
                if (layout := attributes.get("output_layout")) in ("NCHW32", "NHWzC"):
                    warn(f"{self._source}: '{name}' comes out as NCHW, not in the layout {layout}")
            case "Transpose":
                if attributes["dims"][0] != 0:
                    raise SpcliError("the batch must stay first")
                layer |= {"op": "rearrange", "order": [dim - 1 for dim in attributes["dims"][1:]]}
            case "Reshape":
                layer |= {"op": "rearrange", "shape": attributes["dims"][1:]}
        self._append(layer)
        self._names[node.output[0]] = name
        passes_int8 = node.op_type == "Relu" and source in self._int8_results
        if passes_int8 or attributes.get("output_precision") == "int8":
            self._int8_results.add(name)

    def _add_ranges(
        self, name: str, attributes: Document, of_inputs: list[str], of_weights: str | None = None
    ) -> None:
        if missing := [key for key in (*of_inputs, of_weights) if key and not attributes.get(key)]:
            warn(f"{self._source}: '{name}' is int8 but has no {missing[0]}, so it runs in fp32")
            return
        self.weights[f"{name}.{INPUT_RANGE}"] = np.array(
            [attributes[key] for key in of_inputs], float
        )
        if of_weights:
            channels = len(self.weights[f"{name}.weight"])
            ranges = np.broadcast_to(np.array(attributes[of_weights], float), channels)
            self.weights[f"{name}.{WEIGHT_RANGE}"] = ranges

    def _append(self, layer: Document) -> None:
        self._layers.append(layer)
        if layer["op"] not in ("conv", "rearrange") and layer["from"][0] in self._on_input_grid:
            self._on_input_grid.add(layer["name"])

    def _convolution(self, node: Any, attributes: Document, name: str) -> Document:
        if attributes.get("transposed") or attributes.get("groups", 1) != 1:
            raise SpcliError(
                "libspconv ignores 'transposed' and 'groups', so it would misread this"
            )
        weight = self._constant(node.input[1])
        kernel = list(attributes.get("kernel_size", weight.shape[1:-1]))
        if list(weight.shape[1:-1]) != kernel:
            raise SpcliError(
                f"'{node.input[1]}' has shape {list(weight.shape)}, not [out, *{kernel}, in]"
            )
        self.weights[f"{name}.weight"] = weight.transpose(0, -1, *range(1, weight.ndim - 1))
        layer: Document = {"out": len(weight), "kernel": kernel}
        if len(node.input) > 2 and node.input[2]:
            self.weights[f"{name}.bias"], layer["bias"] = self._constant(node.input[2]), True
        if self._names[node.input[0]] == INPUT:
            self._input |= {"channels": weight.shape[-1], "axes": len(kernel)}
        rulebook = attributes.get("rulebook", "")
        if attributes.get("inverse"):
            if rulebook not in self._rulebooks:
                raise SpcliError(f"no earlier strided convolution has the rulebook '{rulebook}'")
            return layer | {"op": "inverse_conv", "undo": self._rulebooks[rulebook]}
        layer["dilation"] = attributes.get("dilation", 1)
        if attributes.get("subm"):
            return layer | {"op": "subm_conv"}
        self._rulebooks[rulebook] = name
        bound = attributes.get("output_bound", _LIBSPCONV_BOUND)
        steps = {"stride": attributes.get("stride", 1), "padding": attributes.get("padding", 0)}
        return layer | {"op": "conv", **steps, "output_bound": bound if bound > 0 else None}

    def _constant(self, name: str) -> Array:
        if onnx.external_data_helper.uses_external_data(self._constants[name]):
            raise SpcliError(f"'{name}' is kept in another file, which libspconv does not read")
        return onnx.numpy_helper.to_array(self._constants[name])


def _layer_name(name: str) -> str:
    return name.strip("/").translate(str.maketrans("/\\$", "___"))
