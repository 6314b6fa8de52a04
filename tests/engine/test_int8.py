import numpy as np
import pytest
from support import int8, oracle
from support.diffing import save_input
from support.networks import (
    DEVICES,
    assert_same_bits,
    load,
    random_network,
    scattered,
    seeds,
    weights_of,
    write_config,
)

import spcli
from spcli.backends.devices import open_device
from spcli.backends.int8 import Int8Operations
from spcli.data.precision import Precision
from spcli.model import CompiledModel, Network

pytestmark = pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")


def load_int8(layers, weights, **options):
    np.savez("q.npz", **weights | {"spcli_format_version": 1})
    return spcli.Model.load(write_config(layers), "q.npz", precision="int8", **options)


def assert_matches_oracle(layers, weights, tensor):
    """Products equal the integer oracle's. Other layers are fp32's, on rounded inputs."""
    found = load_int8(layers, weights).run(tensor, ["all"])
    tensors, by_name = {"input": oracle.Tensor.of(tensor)}, {la["name"]: la for la in layers}
    floats = {key: values for key, values in weights.items() if not key.endswith("_range")}
    for name, layer in by_name.items():
        if f"{name}.weight_range" in weights:
            exact = int8.product(layer, tensors, weights, by_name)
            bound = dict.fromkeys(exact.rows, 0)
        else:
            read, limits = dict(tensors), weights.get(f"{name}.input_range", 0 * np.ones(9))
            sources = [f"read {index}" for index, _ in enumerate(layer["from"])]
            for own, source, limit in zip(sources, layer["from"], limits, strict=False):
                read[own] = tensors[source] if not limit else int8.rounded(tensors[source], limit)
            exact = oracle.evaluate(layer | {"from": sources}, read, floats, by_name)
            bound = oracle.error_bound(layer | {"from": sources}, read, floats, by_name, exact)
        tensors[name] = oracle.Tensor.of(found[name], exact.pooled, exact.dense)
        assert list(tensors[name].rows) == sorted(exact.rows), layer
        for site, row in exact.rows.items():
            assert (np.abs(tensors[name].rows[site] - row) <= bound[site]).all(), (layer, site)
    return found


def test_a_product_by_hand():
    # The codes are 2 (a tie), -127 (clipped) and 4 (a tie); then 127, 64, -32; and -127, 0, 10.
    weights = {
        "a.weight": np.float32([[127, 63.6, -32], [-600, 0.9, 20]]),
        "a.bias": np.float32([0.25, -1]),
        "a.input_range": np.float32([63.5]),
        "a.weight_range": np.float32([127, 254]),
    }
    layers = [{"name": "a", "op": "linear", "out": 2, "bias": True}]
    found = load_int8(layers, weights).run(spcli.SparseTensor([[0, 1, 2]], [[1.25, -70, 1.75]]))
    assert found["a"].features.tolist() == [[(254 - 8128 - 128) / 2 + 0.25, -254 + 40 - 1]]


@pytest.mark.parametrize("seed", seeds(20, 80, 300))
def test_a_random_network_with_any_ranges(seed):
    layers, tensor = random_network(seed)
    model, rng = load(layers), np.random.default_rng(seed)
    tensors = model.run(tensor, ["all", "input"])
    weights = int8.with_ranges(layers, weights_of(model), tensors, rng)
    name, sources = next((n["name"], n["from"]) for n in layers[::-1] if "groups" not in n)
    weights.setdefault(f"{name}.input_range", np.ones(len(sources), np.float32))
    if (last := weights.get(f"{name}.weight", np.zeros(0))).ndim > 1:
        weights.setdefault(f"{name}.weight_range", np.ones(len(last), np.float32))
    expected = assert_matches_oracle(layers, weights, tensor)
    for threads, device in enumerate(DEVICES, 2):
        model = load_int8(layers, weights, device=device, threads=threads)
        assert_same_bits(model.run(tensor, ["all"]), expected)
        assert_same_bits(model.run(tensor), {"n8": expected["n8"]})


def block(name, source, out, *after, **conv):
    layers = [{"name": name, "op": "subm_conv", "from": [source], "out": out, "kernel": 3, **conv}]
    for index, layer in enumerate(({"op": "batch_norm"}, *after, {"op": "relu"})):
        sources = [layers[-1]["name"], *layer.get("from", ())]
        layers.append(layer | {"name": f"{name}{index}", "from": sources})
    return layers


UNET = [
    *block("stem", "input", 16),
    *block("a", "stem1", 32, bias=True),
    *block("b", "a1", 16, {"op": "add", "from": ["stem1"]}),
    *block("down", "b2", 18, op="conv", stride=2),
    *block("up", "down1", 7, op="inverse_conv", undo="down"),
    {"name": "joined", "op": "concat", "from": ["up1", "b2"]},
    {"name": "head", "op": "linear", "from": ["joined"], "out": 5},
]


@pytest.fixture
def calibrated(cli):
    tensor = scattered(4, 300, (9, 8, 7), 3, batch=2)
    np.savez("in.npz", coords=tensor.coords, features=tensor.features)
    cli("quantize", write_config(UNET), "in.npz", "--seed", 0, "-o", "made.npz")
    with np.load("made.npz") as made:
        return tensor, dict(made)


def test_a_calibrated_network_gives_the_oracles_bits_everywhere(calibrated):
    tensor, weights = calibrated
    expected = assert_matches_oracle(UNET, weights, tensor)
    for threads, device in enumerate(DEVICES, 1):
        model = load_int8(UNET, weights, device=device, threads=threads)
        for taps in ([], ["b1"], ["joined"], ["a", "up0"]):
            assert_same_bits(model.run(tensor, taps), {n: expected[n] for n in (*taps, "head")})


def test_activations_stay_int8_between_layers(calibrated, monkeypatch):
    tensor, weights = calibrated
    to_codes, converted = Int8Operations.to_codes, []

    def counting(self, features, int8_range):
        if int8_range and isinstance(features, np.ndarray):
            converted.append(features.shape[1])
        return to_codes(self, features, int8_range)

    monkeypatch.setattr(Int8Operations, "to_codes", counting)
    load_int8(UNET, weights).run(tensor)
    assert converted == [16]  # Only the result of the stem, which is fp32.


def test_dense_grids_and_deferred_cells_have_the_bits_of_a_whole_run(cli):
    layers = [
        *block("stem", "input", 8),
        {"name": "grid", "op": "densify", "from": ["stem1"]},
        *block("a", "grid", 8, op="conv", padding=1),
        *block("b", "a1", 8, {"op": "add", "from": ["a1"]}, op="conv", padding=1),
        *block("size", "b2", 5, op="conv", padding=1),
    ]
    save_input(scattered(5, 400, (23, 19), 3, bounded=True))
    tensor = scattered(5, 12, (23, 19), 3, bounded=True)
    cli("quantize", write_config(layers), "in.npz", "--seed", 0, "-o", "made.npz")
    with np.load("made.npz") as made:
        whole = assert_matches_oracle(layers, dict(made), tensor)["size1"]
    model = CompiledModel(Network.load("net.yaml", "made.npz"), open_device(), Precision.INT8)
    assert_same_bits(model.run(tensor).tensors, {"size1": whole})
    later = model.run_deferring(tensor, [], ["size1"])[1]
    found = later.rows_at(["size1"], whole.coords[::41])["size1"]
    np.testing.assert_array_equal(found, whole.features[::41])
