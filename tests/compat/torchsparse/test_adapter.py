"""The adapter for the real TorchSparse, on spcli's stand-in, which has the same attributes."""

import warnings

import pytest
import torch

from spcli import SpcliError
from spcli.compat.adapter import adapter_for, layer_of
from spcli.compat.shadow.judge import Call, judge_call, with_sample_alone, with_second_call


def sites():
    torch.manual_seed(0)
    return (torch.rand(2, 8, 8, 8) < 0.3).nonzero()


@torch.no_grad()
def test_shadow_accepts_each_kind_of_layer_and_refuses_a_broken_one(ts, tensor):
    warnings.filterwarnings("ignore", ".*whole batch")
    conv, coords = ts.nn.Conv3d, sites()
    x = tensor(coords, torch.randn(len(coords), 2))
    down = conv(2, 2, 3, bias=True), conv(2, 2, 1), conv(2, 2, 2, 2), conv(2, 2, 3, 2)
    for module in (*down, conv(2, 2, 3, 2, transposed=True), conv(2, 2, 2, 2, transposed=True)):
        call = Call(adapter_for(module), module, layer_of(module, x), x, x := module(x))
        finding = with_sample_alone(with_second_call(judge_call("", call), call), call)
        assert not finding.differs and finding.sites_b == len(x.F)
        x.F = -x.F
        assert judge_call("", call).verdict == "mismatch"


@pytest.mark.parametrize("name", ["Conv3d", "GlobalMaxPool", "GroupNorm"])
def test_tracing_is_refused(ts, tensor, name):
    warnings.simplefilter("ignore")  # Of torch's tracer.
    layer = getattr(ts.nn, name)(*(() if "Pool" in name else (1, 1)))
    x = tensor(sites())
    with pytest.raises(SpcliError, match=r"torch\.jit\.trace.* is not supported"):
        torch.jit.trace(lambda feats: layer(type(x)(feats, x.C)), x.F)


def test_conv3d_calls_a_function_that_the_script_has_replaced(ts, tensor):
    layer, x = ts.nn.Conv3d(1, 2, 3), tensor(sites())
    plain, original = layer(x).F, ts.nn.functional.conv3d

    def doubled(input, weight, **settings):
        return original(input, 2 * weight, **settings)

    ts.nn.functional.conv3d = doubled
    assert plain.any() and torch.equal(layer(x).F, 2 * plain)
