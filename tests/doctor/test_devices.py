"""The table that `doctor --full` runs."""

import pytest

from spcli.backends.cpu import CpuBackend
from spcli.backends.devices import open_device
from spcli.data.precision import Precision
from spcli.doctor import cases, devices
from spcli.ops import LAYERS


def covered():
    networks = cases.NETWORKS.items()
    return {layer.op for name, network in networks for layer in network.config(name).layers}


def test_it_covers_every_layer_that_computes():
    assert covered() == set(LAYERS) - {"untraced"}


class WrongSums(CpuBackend):
    def sum_channels(self, features, group):
        return super().sum_channels(features, group) * 1.5


@pytest.mark.slow
def test_it_catches_a_fault_in_one_layer_type(monkeypatch):
    networks = {name: cases.NETWORKS[name] for name in ("layers on rows", "gates that broadcast")}
    monkeypatch.setattr(devices, "NETWORKS", networks)
    table = devices.run_table(WrongSums("portable", 1), open_device(), [Precision.FP32])
    wrong = [outcome["case"] for outcome in table if outcome["verdict"] != "identical"]
    assert wrong == ["layers on rows", "layers on rows, gradients"]
