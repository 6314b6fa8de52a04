import argparse
import itertools
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.networks import load, weights_of, write_config

import spcli

LAYERS = [
    {"name": "a.0", "op": "subm_conv", "out": 4, "kernel": [3, 1, 5], "bias": True},
    {"name": "a.1", "op": "batch_norm"},
    {"name": "down", "op": "conv", "out": 6, "kernel": [2, 3, 4], "stride": 2},
    {"name": "large", "op": "subm_conv", "out": 7, "kernel": [5, 3, 3]},
    {"name": "point", "op": "subm_conv", "out": 5, "kernel": 1},
    {"name": "head", "op": "linear", "out": 3, "bias": True},
]
INPUT = {"channels": 2, "axes": 3}


def taps(weight, x_fastest):
    """[taps, in, out]"""
    sizes = weight.shape[2:]
    order = itertools.product(*map(range, sizes[::-1] if x_fastest else sizes))
    stacked = np.stack([weight[(..., *(tap[::-1] if x_fastest else tap))].T for tap in order])
    return stacked[0] if len(stacked) == 1 else stacked


def spconv2(weight, channels_last=True):
    stored = np.moveaxis(weight, 1, -1) if channels_last else np.moveaxis(weight, [0, 1], [-2, -1])
    return weight[..., 0, 0, 0].T.reshape(stored.shape) if weight[0, 0].size == 1 else stored


AS_STORED = {
    "native": lambda w: w,
    "spconv1": lambda w: np.moveaxis(w, [1, 0], [-2, -1]),
    "spconv2": spconv2,
    "spconv2.1": lambda w: spconv2(w, w[0, 0].size <= 32),
    "spconv2.1-native": lambda w: spconv2(w, False),
    "torchsparse": lambda w: taps(w, w[0, 0].size % 2),
    "minkowski": lambda w: taps(w, True),
}


def state_of(weights, layout, zyx=False, prefix=""):
    state = {}
    for key, values in weights.items():
        module, _, parameter = key.rpartition(".")
        if values.ndim > 2:
            values = AS_STORED[layout](values.swapaxes(2, -1) if zyx else values)
            parameter = "kernel" if layout in ("torchsparse", "minkowski") else parameter
        elif layout == "minkowski":
            module += {"a.1": ".bn", "head": ".linear"}.get(module, "")
            values = values[None] if key == "a.0.bias" else values
        state[f"{prefix}{module}.{parameter}"] = torch.tensor(values.copy())
    return state


@pytest.fixture
def weights():
    return weights_of(load(LAYERS, sections={"input": INPUT}))


def stated(layout):
    """1x1 weights in spconv 1's shapes have two readings."""
    return ["--set", "checkpoint.layout=spconv1"] if layout == "spconv1" else []


def assert_loads(cli, weights, *flags, config="net.yaml"):
    done = cli("weights", "model.pth", "-c", config, "-o", "native.npz", *flags)
    with np.load("native.npz") as found:
        for key, values in weights.items():
            np.testing.assert_array_equal(found[key], values, key)
    return done


@pytest.mark.parametrize("layout", AS_STORED)
@pytest.mark.parametrize("zipped", [True, False])
def test_each_layout_in_both_file_formats(cli, weights, layout, zipped):
    torch.save(state_of(weights, layout), "model.pth", _use_new_zipfile_serialization=zipped)
    assert assert_loads(cli, weights, *stated(layout)).err == ""


@pytest.mark.parametrize("layout", list(AS_STORED)[1:5])
def test_axes_in_reverse_as_stated_or_as_the_shapes_show(cli, weights, layout):
    torch.save(state_of(weights, layout, zyx=True), "model.pth")
    assert_loads(cli, weights, "--set", "checkpoint.axes=zyx", *stated(layout))
    assert "axes zyx" in assert_loads(cli, weights, *stated(layout)).out


def test_spconvs_pointwise_weights_are_read_as_spconv_reads_them():
    config = write_config([{"name": "a", "op": "subm_conv", "out": 3, "kernel": 1}])
    torch.save({"a.weight": torch.arange(1.0, 7).reshape(3, 1, 1, 1, 2)}, "model.pth")
    found = spcli.Model.load(config, "model.pth").run(spcli.SparseTensor([[0] * 4], [[1, 0]]))
    assert found["a"].features.tolist() == [[1, 2, 3]]


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class History(list):
    __slots__ = ("limit",)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["model_state", "state_dict", "model", "unheard_of"])
@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (False, 2), (True, 5), (False, 4)])
def test_a_training_checkpoint_loads_and_runs_no_code(cli, weights, wrapper, zipped, protocol):
    state = state_of(weights, "spconv2", prefix="module.backbone.")
    state |= {f"module.dense_head.{i}.weight": torch.ones(2) for i in range(9)}
    parameter = torch.nn.Parameter(torch.ones(3))
    optimizer, parameter.grad = torch.optim.Adam([parameter]), torch.ones(3)
    optimizer.step()
    history = History([1.5, {2}])
    history.limit = history
    others = [np.float64(0.5), np.ones(3), argparse.Namespace(a=Path()), torch.float16, history]
    content = {wrapper: state, "optimizer": optimizer.state_dict(), "x": [*others, RunsCode()]}
    torch.save(
        content, "model.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
    )
    assert (
        f"{wrapper}.module.dense_head (9), optimizer (3), x (1)" in assert_loads(cli, weights).err
    )
    assert not Path("ran").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_with_views_in_any_type(cli, dtype, zipped):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    shared = torch.randn(40).to(dtype)
    model[0].weight.data, model[0].bias.data = shared[5:11].reshape(2, 3).T, shared[20:29:3]
    torch.save(model, "model.pth", _use_new_zipfile_serialization=zipped)
    write_config([{"op": "linear", "out": 3, "bias": True}], input=INPUT)
    assert_loads(cli, {key: value.float() for key, value in model.state_dict().items()})


def test_what_shapes_cannot_settle_is_refused(cli):
    weight = np.arange(4 * 4 * 8, dtype=np.float32).reshape(4, 4, 2, 2, 2)
    write_config(
        [{"name": "a", "op": "conv", "out": 4, "kernel": 2}], input={**INPUT, "channels": 4}
    )
    for layout, key, other in (
        ("spconv1", "weight", "2.1"),
        ("minkowski", "kernel", "torchsparse"),
    ):
        torch.save(state_of({"a.weight": weight}, layout), "model.pth")
        says = ["model.pth", f"'a.{key}'", "--set checkpoint.layout", layout, other]
        cli.refuses("weights", "model.pth", "-c", "net.yaml", says=says)
        assert_loads(cli, {"a.weight": weight}, "--set", f"checkpoint.layout={layout}")


def test_two_networks_in_one_file(cli, weights):
    doubled = {key: 2 * values for key, values in weights.items()}
    content = {"student": state_of(doubled, "spconv2"), "teacher": state_of(weights, "spconv2")}
    torch.save(content, "model.pth")
    cli.refuses("weights", "model.pth", "-c", "net.yaml", says=["checkpoint.prefix", "teacher."])
    assert_loads(cli, weights, "--set", "checkpoint.prefix=teacher")
    torch.save(
        {"ema_state_dict": content["student"], "state_dict": content["teacher"]}, "model.pth"
    )
    assert "ema_state_dict (11)" in assert_loads(cli, weights).err


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"down.weight": None}, ["missing", "down.weight"]),
        ({"a.0.bias": None}, ["missing", "a.0.bias"]),
        ({"down.weight": torch.ones(6, 3, 3, 3, 4)}, ["[6, 2, 3, 4, 4]", "layer 'down' (line"]),
        ({"down.weight": torch.ones(2, 3, 4, 4, 6)}, ["'down.weight'", "checkpoint.layout"]),
        ({"large.bias": torch.ones(7)}, ["'large.bias'", "bias: true"]),
        ({"down.weight": torch.ones(1).expand(10**6, 10**6)}, ["'down.weight'"]),
        ({"head.bias": torch.full((3,), torch.nan)}, ["'head.bias'", "not finite"]),
    ],
)
def test_a_checkpoint_that_does_not_fit(cli, weights, change, says):
    state = state_of(weights, "spconv2") | change
    torch.save({key: value for key, value in state.items() if value is not None}, "model.pth")
    cli.refuses(
        "weights", "model.pth", "-c", "net.yaml", "-o", "out.safetensors", says=["model.pth", *says]
    )


def test_spconv1s_off_centre_kernels_are_refused(cli):
    layer = {"name": "a", "op": "subm_conv", "out": 4, "kernel": 3, "dilation": 2}
    torch.save({"a.weight": torch.ones(3, 3, 3, 2, 4)}, "model.pth")
    cli.refuses("weights", "model.pth", "-c", write_config([layer], input=INPUT), says=["dilated"])


@pytest.mark.parametrize(
    ("layout", "geometry"),
    [("torchsparse", {"kernel": 3, "dilation": 2}), ("spconv1", {"kernel": 1, "stride": 2})],
)
def test_a_setting_that_the_library_ignores_is_refused_until_stated(cli, layout, geometry):
    size, ignored = geometry["kernel"], list(geometry)[1]
    weights = {"a.weight": np.random.default_rng(0).random((4, 2, *[size] * 3), np.float32)}
    torch.save(state_of(weights, layout), "model.pth")
    layer = {"name": "a", "op": "conv", "out": 4, **geometry}
    write_config([layer], input=INPUT, checkpoint={"layout": layout})
    cli.refuses("weights", "model.pth", "-c", "net.yaml", says=[ignored, "keep_geometry=true"])
    assert_loads(cli, weights, "--set", "checkpoint.keep_geometry=true")
    assert_loads(cli, weights, "--set", f"layers.a.{ignored}=1")


def test_a_taller_grid_is_named_and_not_the_layout(cli):
    layers = [
        {"name": "a", "op": "subm_conv", "out": 4, "kernel": 3},
        {"name": "b", "op": "subm_conv", "out": 4, "kernel": 3},
        {"name": "flat", "op": "bev", "reduce": "stack"},
        {"name": "neck", "op": "subm_conv", "out": 5, "kernel": 3},
    ]
    weights = weights_of(load(layers, sections={"input": INPUT | {"shape": [8, 8, 2]}}))
    torch.save(state_of(weights, "spconv2"), "model.pth")
    taller = ("weights", "model.pth", "-c", "net.yaml", "--set", "input.shape=8,8,3")
    assert "layout" not in cli.refuses(*taller, says=["'flat'", "12 channels", "along z"]).err
    wider = (*taller[:-1], "layers.neck.out=6")
    assert "along z" not in cli.refuses(*wider, says=["layer 'neck'"]).err


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_or_damaged_file(weights, zipped):
    torch.save(state_of(weights, "spconv2"), "model.pth", _use_new_zipfile_serialization=zipped)
    content, rng = Path("model.pth").read_bytes(), np.random.default_rng(0)
    for size in range(1, len(content), 97):
        Path("cut.pth").write_bytes(content[:size])
        with pytest.raises(spcli.SpcliError, match=r"cut\.pth"):
            spcli.Model.load("net.yaml", "cut.pth")
    refused = 0
    for place in rng.integers(1500, size=300):
        Path("bad.pth").write_bytes(content[:place] + rng.bytes(1) + content[place + 1 :])
        try:
            spcli.Model.load("net.yaml", "bad.pth")
        except spcli.SpcliError:
            refused += 1
    assert refused > 100


def test_nesting_without_end_is_refused(cli):
    nested = []
    for _ in range(200):
        nested = [nested]
    with zipfile.ZipFile("model.pth", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(nested))
    cli.refuses("weights", "model.pth", says=["limit of 100"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "layout", "changes"),
    [
        ("minkunet", "torchsparse", ["params.width=0.64", "params.classes=16"]),
        ("centerpoint", "spconv1", ["params.bias=false"]),
    ],
)
def test_the_error_names_the_parameters_that_would_fit(cli, preset, layout, changes):
    weights = weights_of(spcli.Model.load(preset, overrides=changes))
    torch.save(state_of(weights, layout, zyx=layout == "spconv1"), "model.pth")
    flags = cli.refuses("weights", "model.pth", "-c", preset, says=["It fits with"]).err.split(
        "with"
    )[-1]
    assert_loads(cli, weights, *flags.strip().removesuffix(".").split(), config=preset)
    assert f"{preset}, with --set" in cli("weights", "model.pth").out


@pytest.mark.parametrize("preset", ["second", "centerpoint"])
def test_mmdetection3ds_keys(cli, preset):
    def theirs(key):
        if not key[4].isdigit():
            return key
        stage, index, rest = int(key[4]), int(key[6]), key[7:]
        if preset == "centerpoint" and stage > 1:
            stage, index = (stage - 1, 2) if index == 0 else (stage, index - 1)
        return f"encoder_layers.encoder_layer{stage}.{index}{rest}"

    weights = weights_of(spcli.Model.load(preset))
    biases = [key for key in weights if key.endswith((".conv1.bias", ".conv2.bias"))]
    stored = {theirs(key): values for key, values in weights.items() if key not in biases}
    torch.save(
        {"state_dict": state_of(stored, "spconv1", True, "pts_middle_encoder.")}, "model.pth"
    )
    assert_loads(cli, weights | {key: 0 * weights[key] for key in biases}, config=preset)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "library"),
    [
        ("spconv2", "spconv 2.2"),
        ("spconv1", "mmcv"),
        ("minkowski", "Minkowski"),
        ("torchsparse", "TorchSparse"),
    ],
)
def test_listing_a_checkpoint_that_no_preset_fits(cli, layout, library):
    layers = [{**LAYERS[0], "out": 16, "kernel": 3}, LAYERS[1]]
    weights = weights_of(load(layers, sections={"input": {**INPUT, "channels": 6}}))
    torch.save(state_of(weights, layout), "model.pth")
    report = cli("weights", "model.pth", "--json").json
    assert (len(report["layers"]), report["presets"]) == (2, [])
    assert library in report["libraries"][0]


@pytest.mark.slow
def test_loading_a_checkpoint_does_not_import_torch(weights):
    torch.save(state_of(weights, "spconv2"), "model.pth")
    script = "import spcli, sys; spcli.Model.load('net.yaml', 'model.pth')"
    script += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
