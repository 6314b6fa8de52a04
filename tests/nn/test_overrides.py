"""Fused paths never skip what a user overrode, and tracers never record a layer as a constant."""

import contextlib
import inspect
import os
from pathlib import Path

import pytest
import torch
from support.scripts import spcli_exec, write_script
from support.three_apis import APIS, model, spconv, tensor_of
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune

from spcli import SpcliError, nn
from spcli.nn import functional


def negated(value):
    if isinstance(value, torch.Tensor):
        return -value
    replace = getattr(value, "replace_feature", None) or value.with_features
    return replace(-value.features)


def negating(function):
    return lambda *arguments, **keywords: negated(function(*arguments, **keywords))


def in_subclass(name):
    def change(module, patch):
        kind = type(module)
        module.__class__ = type("Changed", (kind,), {name: negating(getattr(kind, name))})

    return change


def on_class(name):
    return lambda m, patch: patch.setattr(type(m), name, negating(getattr(type(m), name)))


def on_instance(name):
    return lambda module, patch: setattr(module, name, negating(getattr(module, name)))


CHANGES = {
    **{f"subclass {n}": in_subclass(n) for n in ("__call__", "_call_impl", "forward")},
    **{f"class {n}": on_class(n) for n in ("__call__", "_call_impl", "forward")},
    **{f"instance {n}": on_instance(n) for n in ("_call_impl", "forward")},
    "hook": lambda module, patch: module.register_forward_hook(lambda m, x, y: negated(y)),
    "pre-hook": lambda module, patch: module.register_forward_pre_hook(lambda m, x: negated(*x)),
}


def block():
    torch.manual_seed(0)
    layers = spconv.SubMConv3d(3, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.ReLU()
    return spconv.SparseSequential(*layers).eval()


@torch.no_grad()
def assert_changed_as_if_unfused(module):
    conv, norm, relu = module
    tensor = tensor_of("spconv", 0)
    found = module(tensor).features
    assert torch.equal(found, relu(norm(conv(tensor).features)))
    return found


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("change", CHANGES)
def test_a_sequential_calls_each_changed_module(change, position, monkeypatch):
    module = block()
    before = assert_changed_as_if_unfused(module)
    CHANGES[change](module[position], monkeypatch)
    assert not torch.equal(assert_changed_as_if_unfused(module), before)


class Negate(torch.nn.Module):
    def forward(self, weight):
        return -weight


class NegatedRelu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return -result if function is torch.nn.functional.relu else result


OTHER_CHANGES = {
    "conv's parametrization": lambda m, _: parametrize.register_parametrization(
        m[0], "weight", Negate()
    ),
    "norm's parametrization": lambda m, _: parametrize.register_parametrization(
        m[1], "weight", Negate()
    ),
    "pruning": lambda m, _: prune.l1_unstructured(m[0], "weight", 0.5),
    "subclass _conv_forward": lambda m, patch: in_subclass("_conv_forward")(m[0], patch),
    "instance _conv_forward": lambda m, patch: on_instance("_conv_forward")(m[0], patch),
    "function": lambda m, patch: patch.setattr(
        torch.nn.functional, "relu", lambda x, inplace: x.abs()
    ),
    "mode": lambda m, patch: NegatedRelu(),
}


@pytest.mark.parametrize("change", OTHER_CHANGES)
def test_a_sequential_follows_other_changes(change, monkeypatch):
    module = block()
    before = assert_changed_as_if_unfused(module)
    mode = OTHER_CHANGES[change](module, monkeypatch)
    with mode if change == "mode" else contextlib.nullcontext():
        assert not torch.equal(assert_changed_as_if_unfused(module), before)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("change", [*CHANGES, "replaced"])
@torch.no_grad()
def test_a_network_calls_each_changed_layer(change, position, monkeypatch):
    wrapped, tensor = model("network").eval(), tensor_of("network", 0)
    before = wrapped(tensor).features
    name, child = list(wrapped.network.named_children())[position]
    if change == "replaced":
        others = nn.SubmConv(3, 8, 1), nn.LayerNorm(8), nn.GELU()
        setattr(wrapped.network, name, others[position])
    else:
        CHANGES[change](child, monkeypatch)
    expected = torch.nn.Sequential(*wrapped.network.children())(tensor).features
    assert torch.equal(wrapped(tensor).features, expected)
    assert not torch.equal(expected, before)


@pytest.mark.parametrize("api", ["modules", "network"])
def test_a_bias_that_is_added_later_counts(api):
    whole, tensor = model(api).eval(), tensor_of(api, 0)
    conv, norm, *_ = whole.children() if api == "modules" else whole.network.children()
    norm.running_mean -= 2
    expected = whole(tensor).features
    norm.running_mean += 2
    conv.bias = torch.nn.Parameter(torch.full((8,), 2.0))
    torch.testing.assert_close(whole(tensor).features, expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("buffers", [False, True])
def test_a_batch_norm_that_stops_tracking_behaves_as_torchs(training, buffers):
    tensor, norms = tensor_of("modules", 0), (nn.BatchNorm(3), torch.nn.BatchNorm1d(3))
    for norm in norms:
        norm.train(training).track_running_stats = False
        if not buffers:
            norm.running_mean = norm.running_var = None
    torch.testing.assert_close(norms[0](tensor).features, norms[1](tensor.features))
    torch.testing.assert_close(norms[0].state_dict(), norms[1].state_dict())


def test_a_layer_norm_follows_its_eps():
    tensor, norm = tensor_of("modules", 0), nn.LayerNorm(3)
    norm.eps = 2.0
    expected = torch.nn.functional.layer_norm(tensor.features, [3], eps=2.0)
    torch.testing.assert_close(norm(tensor).features, expected)


def test_a_weight_that_the_settings_do_not_use_is_refused():
    weights = {"weight": torch.ones(2, 3), "bias": torch.ones(2)}
    with pytest.raises(SpcliError, match="has the weights weight, but it was passed weight, bias"):
        functional.apply("linear", tensor_of("modules", 0), weights=weights, out=2)


class OnFeatures(torch.nn.Module):
    def __init__(self, api):
        super().__init__()
        self.model, tensor = model(api).eval(), tensor_of(api, 0)
        self.example = tensor.features
        self.on_sites = tensor.replace_feature if api == "spconv" else tensor.with_features

    def forward(self, features):
        return self.model(self.on_sites(features)).features


TRACERS = {
    "torch.jit.trace": lambda m: torch.jit.trace(m, m.example),
    "torch.onnx.export": lambda m: torch.onnx.export(m, (m.example,), "m.onnx", dynamo=False),
    "torch.export": lambda m: torch.export.export(m, (m.example,), strict=False),
    "torch.fx": torch.fx.symbolic_trace,
    "torch.fx, by make_fx": lambda m: make_fx(m)(m.example),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_is_refused(api, tracer):
    if tracer == "torch.export" and not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("this torch does not say when it exports")
    module = OnFeatures(api)
    with torch.no_grad(), pytest.raises(SpcliError, match=f"{tracer[:8]}.* is not supported"):
        TRACERS[tracer](module)
    assert not Path("m.onnx").exists()
    assert module(module.example).shape[1] == 5


@pytest.mark.slow
def test_models_that_the_release_pickled_whole_still_run():
    folder = Path(__file__).parents[1] / "cases/released_pickles"
    source = """
    import sys, torch

    sys.path.append(sys.argv[1])
    for api in ("spconv", "torchsparse", "network", "modules"):
        model, expected = torch.load(f"{sys.argv[1]}/{api}.pt", weights_only=False)
        from models import run

        assert expected.abs().sum() > 0
        torch.testing.assert_close(run(api, model), expected)
        print(api, end=" ")
    """
    done = spcli_exec(
        write_script(source), str(folder), env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    )
    assert done.stdout == "spconv torchsparse network modules "


def test_each_public_name_has_a_docstring_of_its_own():
    for module in (nn, functional):
        for name in module.__all__:
            value = getattr(module, name)
            assert vars(value).get("__doc__") or (inspect.isfunction(value) and value.__doc__), name
    members = {name for name in dir(nn.SparseTensor) if name[0] != "_"}
    assert members == {
        *("batch", "coords", "dense", "features", "numpy", "offset", "permutation", "shape"),
        *("stride", "to", "with_features"),
    }
    assert {n for n in set(dir(nn.Conv(1, 1, 1))) - set(dir(torch.nn.Module())) if n[0] != "_"} == {
        "weight",
        "bias",
    }


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # Torch scripts its own rules for these.
@pytest.mark.parametrize("rows", [[0, 1], [1, 0]])
def test_a_frozen_convolution_refuses_a_tangent_and_does_not_drop_it(rows):
    coords = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2]], dtype=torch.int32)[rows]
    layer, features = spconv.SubMConv3d(2, 2, 3).requires_grad_(False), torch.eye(2)
    expected = layer(spconv.SparseConvTensor(features, coords, [4, 4, 4], 1)).features
    with forward_ad.dual_level():
        plain = layer(spconv.SparseConvTensor(features, coords, [4, 4, 4], 1))
        assert torch.equal(plain.features, expected)
        with pytest.raises(NotImplementedError, match="forward mode"):
            layer(plain.replace_feature(forward_ad.make_dual(features, features)))
