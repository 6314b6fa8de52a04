"""The table that `doctor --full` runs."""

import pytest

from spcli.backends.cpu import CpuBackend
from spcli.backends.devices import open_device
from spcli.data.precision import Precision
from spcli.doctor import cases, devices
from spcli.ops import LAYERS


def covered():
    networks = cases.all_networks().items()
    return {layer.op for name, network in networks for layer in network.config(name).layers}


def test_it_covers_every_layer_that_computes():
    assert covered() == set(LAYERS) - {"untraced"}


class WrongSums(CpuBackend):
    def sum_channels(self, features, group):
        return super().sum_channels(features, group) * 1.5


@pytest.mark.slow
def test_a_layer_without_an_entry_gets_one_that_catches_a_fault(monkeypatch):
    newer = ("sum_channels", "multiply", "gelu")
    monkeypatch.setattr(cases, "NETWORKS", {})
    monkeypatch.setattr(cases, "LAYERS", {op: LAYERS[op] for op in newer})
    assert covered() == {"subm_conv", *newer}
    table = devices.run_table(WrongSums("portable", 1), open_device(), [Precision.FP32])
    wrong = [outcome["case"] for outcome in table if outcome["verdict"] != "identical"]
    assert wrong == ["sum_channels", "sum_channels, gradients"]
