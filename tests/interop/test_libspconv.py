from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info
from support import int8, oracle
from support.diffing import first_of, save_tensor_file
from support.networks import assert_same_bits, scattered

import spcli

GRID = [5, 8, 6]
TENSOR = scattered(0, 60, GRID, 3, bounded=True)
PAIR = ("features.tensor", "indices.tensor")


class Graph:
    """Writes model.onnx and its input, and computes each node with dense torch."""

    def __init__(self, **changes):
        self.nodes, self.constants, self.changes = [], [], changes
        features = np.float16(TENSOR.features)
        save_tensor_file(PAIR[0], features[::-1])
        save_tensor_file(PAIR[1], TENSOR.coords[::-1])
        grid, mask = np.zeros((1, *GRID, 3)), np.zeros((1, *GRID, 1))
        grid[tuple(TENSOR.coords.T)], mask[tuple(TENSOR.coords.T)] = features, 1
        self.values = {"0": tuple(torch.tensor(a).movedim(-1, 1) for a in (grid, mask))}

        # spconv ignores a submanifold layer's padding.
        self.convolve(
            "0", "1", 4, subm=1, padding=[0, 0, 0], activation="ReLU", input_spatial_shape=GRID
        )
        self.convolve("1", "2", 4, subm=1)
        (a, mask), (b, _) = self.values["1"], self.values["2"]
        self.add(make_node("Add", ["1", "2"], ["3"], "add0"), a + b, mask)
        self.add(make_node("Relu", ["3"], ["4"]), (a + b).relu(), mask)
        self.convolve(
            "4", "5", 6, stride=[2, 2, 2], padding=[1, 1, 1], rulebook="down", output_bound=999
        )
        self.convolve("5", "6", 2, inverse=1, rulebook="down")
        dense = self.values["5"][0]
        self.add(make_node("ScatterDense", ["5"], ["7"], format="xyz"), dense)
        dense = dense.permute(0, 1, 4, 2, 3)
        self.add(make_node("Transpose", ["7"], ["8"], dims=[0, 1, 4, 2, 3]), dense)
        self.add(make_node("Reshape", ["8"], ["9"], dims=[1, -1, 3, 4]), dense.flatten(1, 2))
        given, *outputs = (make_tensor_value_info(n, onnx.TensorProto.FLOAT16, None) for n in "069")
        onnx.save(
            make_model(make_graph(self.nodes, "g", [given], outputs, self.constants)), "model.onnx"
        )

    def add(self, node, values, mask=None):
        self.nodes.append(node)
        self.values[node.output[0]] = values, mask

    def convolve(self, source, name, out, **attributes):
        values, mask = self.values[source]
        rng = np.random.default_rng(int(name))
        stored = {"w": rng.normal(size=(out, 3, 3, 3, values.shape[1])), "b": rng.normal(size=out)}
        stored = {key + name: np.float16(array) for key, array in stored.items()}
        self.constants += [onnx.numpy_helper.from_array(a, key) for key, a in stored.items()]
        weight, bias = (torch.tensor(array).double() for array in stored.values())
        weight = weight.movedim(-1, 1)
        if attributes.get("inverse"):
            steps = {"stride": 2, "padding": 1, "output_padding": [0, 1, 1]}
            values = torch.conv_transpose3d(values, weight.transpose(0, 1), bias, **steps)
            mask = self.values["0"][1]
        else:
            stride = attributes.get("stride", 1)
            values = torch.conv3d(values, weight, bias, stride, 1)
            mask = mask if attributes.get("subm") else torch.max_pool3d(mask, 3, stride, 1)
        values = values.relu() if "activation" in attributes else values
        attributes |= self.changes.get(f"conv{name}", {})
        inputs = [source, *stored]
        node = make_node(
            "SparseConvolution", inputs, [name], f"conv{name}", kernel_size=[3] * 3, **attributes
        )
        self.add(node, values * mask, mask)

    def dump(self, folder):
        Path(folder).mkdir(exist_ok=True)
        for name, (values, mask) in self.values.items():
            if mask is None:
                save_tensor_file(f"{folder}/{name}.tensor", values.half().numpy())
                continue
            sites = np.int32(np.argwhere(mask[:, 0].numpy()))
            rows = values.movedim(1, -1).numpy()[tuple(sites.T)]
            save_tensor_file(f"{folder}/{name}_indices.int32.tensor", sites)
            save_tensor_file(f"{folder}/{name}_features.torch.fp16.tensor", np.float16(rows))


def test_every_node_gives_what_dense_torch_gives(cli):
    graph = Graph()
    done = cli("run", "model.onnx", *PAIR, "--tap", "all", "-o", "out.npz")
    assert done.err == ""
    stored = np.load("out.npz")
    for name, (expected, _) in graph.values.items():
        found = np.zeros((1, *stored[f"{name}/shape"], expected.shape[1]))
        found[tuple(stored[f"{name}/coords"].T)] = stored[f"{name}/features"]
        np.testing.assert_allclose(
            found, expected.movedim(1, -1), rtol=0, atol=2e-6 * expected.max()
        )
    report = cli("run", "model.onnx", ":".join(PAIR[::-1]), "--tap", "add0", "--json").json
    assert report["files"][0]["tensors"] == ["6", "9", "add0"]
    cli("diff", "model.onnx", *PAIR)


def test_a_folder_of_dumps_names_the_first_node_that_departs(cli):
    graph, diff = Graph(), ("diff", "model.onnx", *PAIR, "--against", "dumps", "--json")
    graph.dump("dumps")
    report = cli(*diff).json
    assert (report["verdict"], len(report["tensors"])) == ("rounding", 10)
    values, mask = graph.values["5"]
    graph.values["5"] = values.roll(1, 1), mask
    graph.dump("dumps")
    assert first_of(cli(*diff, code=1).json) == ("5", "mismatch", {"channel_order"})


@pytest.mark.parametrize(
    ("change", "says"),
    [({"output_bound": 10}, "output_bound of 10"), ({"precision": "int8"}, "int8")],
)
def test_what_the_engine_would_do_otherwise_is_pointed_out(cli, change, says):
    Graph(conv5=change)
    for command in ("run", "diff"):
        assert says in cli(command, "model.onnx", *PAIR).err


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"conv5": {"transposed": 1}}, ["'conv5'", "transposed"]),
        ({"conv6": {"rulebook": "other"}}, ["'conv6'", "rulebook"]),
        ({"conv2": {"activation": "GELU"}}, ["'conv2'", "gelu"]),
        ({"conv1": {"input_spatial_shape": [9, 9, 9]}}, ["'9'", "cannot be reshaped"]),
    ],
)
def test_a_bad_graph_is_refused(cli, change, says):
    Graph(**change)
    cli.refuses("run", "model.onnx", *PAIR, "-o", "out.npz", says=["model.onnx", *says])


def test_a_cut_graph_or_half_a_pair_is_refused(cli):
    Graph()
    cli.refuses("run", "model.onnx", PAIR[0], says=[PAIR[0], "together"])
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:-99])
    cli.refuses("describe", "model.onnx", says=["model.onnx", "as an ONNX file"])


def int8_graph():
    """As libspconv's exporter writes one: the first layer in fp16, and results in int8."""
    floats, in_int8 = Graph(), {"precision": "int8", "output_precision": "int8"}
    largest = {name: 0.9 * float(values.abs().max()) for name, (values, _) in floats.values.items()}
    model = onnx.load("model.onnx")
    weights = {c.name: onnx.numpy_helper.to_array(c) for c in model.graph.initializer}
    for node in model.graph.node[1:]:
        ranges = {"input_dynamic_range": largest[node.input[0]]}
        if node.op_type == "SparseConvolution":
            weight = np.float64(weights[node.input[1]])
            ranges |= in_int8 | {"weight_dynamic_ranges": np.abs(weight).max((1, 2, 3, 4)).tolist()}
        elif node.op_type == "Add":
            ranges = in_int8 | {
                f"input{i}_dynamic_range": largest[n] for i, n in enumerate(node.input)
            }
        elif node.op_type != "ScatterDense":
            continue
        node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in ranges.items())
    onnx.save(model, "model.onnx")
    return floats, largest, weights


def test_an_int8_graph_runs_in_int8_from_its_own_ranges(cli):
    _, largest, weights = int8_graph()
    done = cli("run", "model.onnx", *PAIR, "--tap", "all", "-o", "out.npz", "--json")
    assert (done.json["precision"], done.err) == ("int8", "")
    out = spcli.read_results("out.npz").tensors
    weight = np.float32(weights["w2"]).transpose(0, 4, 1, 2, 3)
    own = {
        "2.weight": weight,
        "2.bias": np.float32(weights["b2"]),
        "2.input_range": [largest["1"]],
        "2.weight_range": np.abs(weight).max((1, 2, 3, 4)),
    }
    layer = {"name": "2", "op": "subm_conv", "from": ["1"], "out": 4, "kernel": 3}
    exact = int8.product(layer, {"1": oracle.Tensor.of(out["1"])}, own, {})
    np.testing.assert_array_equal(out["2"].features, [exact.rows[s] for s in sorted(exact.rows)])
    a, b, dense = (
        np.float32(int8.codes(out[n].features, largest[n])) * int8.step(largest[n]) for n in "125"
    )
    np.testing.assert_array_equal(out["3"].features, a + b)
    np.testing.assert_array_equal(out["7"].features, dense)
    tensor = spcli.SparseTensor(TENSOR.coords, np.float16(TENSOR.features))
    assert_same_bits(spcli.Model.load("model.onnx").run(tensor), {n: out[n] for n in "69"})
    cli("diff", "model.onnx", *PAIR)


def test_an_int8_graph_can_run_in_floats_and_meet_a_dump(cli):
    floats, *_ = int8_graph()
    floats.dump("dumps")
    diff = "diff", "model.onnx", *PAIR, "--against", "dumps"
    assert "taken to be int8" in cli(*diff).out
    done = cli(*diff, "--precision", "fp32", "--their-precision", "fp16")
    assert "--precision int8" in done.err
