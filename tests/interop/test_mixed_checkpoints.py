"""Checkpoints whose layers come from more than one library, or whose shapes fit two."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.networks import assert_same_bits, scattered, write_config
from torch.nn import functional

import spcli

CASES = Path(__file__).parent.parent / "cases" / "checkpoints"
INPUT = {"channels": 4, "axes": 3}


def run_case(cli, name, *flags):
    given = (CASES / f"{name}.yaml", CASES / "tensor.npz", "-w", CASES / f"{name}.pth")
    done = cli("run", *given, *flags, "-o", "out.npz")
    found, wanted = (np.load(f)["last/features"] for f in ("out.npz", CASES / f"{name}.want.npz"))
    return np.abs(found - wanted).max() / np.abs(wanted).max(), done.err


def test_1x1_weights_with_two_readings_are_refused_until_the_layout_is_stated(cli):
    case = CASES / "permuted_for_mmdet3d"
    says = ["last.weight", "--set checkpoint.layout=spconv2-permuted", "checkpoint.layout=spconv1"]
    cli.refuses("run", f"{case}.yaml", CASES / "tensor.npz", "-w", f"{case}.pth", says=says)
    error, err = run_case(
        cli, "permuted_for_mmdet3d", "--set", "checkpoint.layout=spconv2-permuted"
    )
    assert error < 1e-6 and err == ""
    assert run_case(cli, "permuted_for_mmdet3d", "--set", "checkpoint.layout=spconv1")[1] == ""


def test_spconv1s_weights_in_spconv2s_shapes(cli):
    config = write_config([{"name": "a", "op": "subm_conv", "out": 3, "kernel": 1}], input=INPUT)
    weight = torch.randn(1, 1, 1, 4, 3)
    torch.save({"a.weight": weight.permute(4, 0, 1, 2, 3)}, "model.pth")
    cli(
        "weights",
        "model.pth",
        "-c",
        config,
        "--set",
        "checkpoint.layout=spconv1-permuted",
        "-o",
        "w.npz",
    )
    np.testing.assert_array_equal(np.load("w.npz")["a.weight"][..., 0, 0, 0], weight[0, 0, 0].T)


def test_minkowski_engine_with_torchs_own_linear_layer(cli):
    error, err = run_case(cli, "minkowski_plain_linear")
    assert error < 1e-6 and err == ""
    report = cli("weights", CASES / "minkowski_plain_linear.pth", "--json").json
    assert report["libraries"] == ["MinkowskiEngine"]


@pytest.mark.parametrize("norm", ["norm", "norm.ln"])
@pytest.mark.parametrize("head", ["head", "head.linear"])
def test_minkowski_engines_wrappers_are_optional_one_by_one(cli, norm, head):
    layers = [
        {"name": "a", "op": "conv", "out": 3, "kernel": 2, "bias": True},
        {"name": "norm", "op": "layer_norm"},
        {"name": "head", "op": "linear", "out": 2},
    ]
    shapes = {"a.kernel": (8, 4, 3), "a.bias": (1, 3), f"{head}.weight": (2, 3)}
    shapes |= {f"{norm}.weight": (3,), f"{norm}.bias": (3,)}
    state = {f"module.{key}": torch.randn(shape) for key, shape in shapes.items()}
    torch.save(state, "model.pth")
    done = cli(
        "weights", "model.pth", "-c", write_config(layers, input=INPUT), "-o", "w.npz", "--json"
    )
    assert (done.json["layout"], done.err) == ("minkowski", "")
    found = np.load("w.npz")
    np.testing.assert_array_equal(found["a.weight"][:, :, 1, 0, 0], state["module.a.kernel"][1].T)
    np.testing.assert_array_equal(found["norm.bias"], state[f"module.{norm}.bias"])


def test_an_even_kernel_that_only_a_plain_linear_layer_assigns_is_refused(cli):
    layers = [{"name": "a", "op": "conv", "out": 3, "kernel": 2}, {"op": "linear", "out": 2}]
    torch.save({"a.kernel": torch.randn(8, 4, 3), "1.weight": torch.randn(2, 3)}, "model.pth")
    command = ("weights", "model.pth", "-c", write_config(layers, input=INPUT))
    cli.refuses(*command, says=["checkpoint.layout=minkowski", "checkpoint.layout=torchsparse"])


def test_torchs_dense_layers_after_spconvs(cli):
    """Square weights, so that only the layers' place tells their layouts."""
    layers = [
        {"name": "stem", "op": "subm_conv", "out": 5, "kernel": 3},
        {"name": "bev", "op": "bev", "reduce": "sum"},
        {"name": "image", "op": "densify"},
        {"name": "down", "op": "conv", "out": 5, "kernel": 3, "stride": 2, "padding": 1},
        {"name": "up", "op": "conv_transpose", "out": 5, "kernel": 2, "stride": 2},
        {"name": "point", "op": "conv_transpose", "out": 5, "kernel": 1},
        {"name": "head", "op": "linear", "out": 2, "bias": True},
    ]
    config = write_config(layers, checkpoint={"axes": "zyx"})
    shapes = {"stem": (5, 3, 3, 3, 4), "down": (5, 5, 3, 3), "up": (5, 5, 2, 2)}
    shapes |= {"point": (5, 5, 1, 1), "head": (2, 5, 1, 1)}
    state = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    state["head.bias"] = torch.randn(2)
    torch.save(state, "model.pth")
    tensor = scattered(0, 60, (8, 6, 3), 4, bounded=True)
    model = spcli.Model.load(config, "model.pth")
    found = model.run(tensor, ["image"])

    def as_image(name):
        return torch.tensor(found[name].features).reshape(8, 6, -1).permute(2, 1, 0)

    x = functional.conv2d(as_image("image"), state["down.weight"], stride=2, padding=1)
    x = functional.conv_transpose2d(x, state["up.weight"], stride=2)
    x = functional.conv_transpose2d(x, state["point.weight"])
    x = functional.conv2d(x, state["head.weight"], state["head.bias"])
    torch.testing.assert_close(as_image("head"), x, rtol=0, atol=1e-5 * x.abs().max().item())

    model.save_weights("native.npz")
    native = {key: torch.tensor(v) for key, v in np.load("native.npz").items() if v.ndim}
    torch.save(native, "native.pth")
    assert_same_bits(spcli.Model.load(config, "native.pth").run(tensor, ["image"]), found)


def test_conversion_never_writes_what_it_reads(cli):
    config = write_config([{"name": "a", "op": "linear", "out": 2}], input=INPUT)
    np.savez("w.npz", **{"a.weight": np.ones((2, 4))})
    Path("link.npz").symlink_to(config)
    for target in ("new/../w.npz", "link.npz"):
        cli.refuses("weights", "w.npz", "-c", config, "-o", target, says=["overwrite an input"])
