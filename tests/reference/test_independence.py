"""The oracle shares no code with the engine, so it finds faults in the engine's own logic."""

from dataclasses import replace

import numpy as np
import pytest
from support.diffing import first_of, save_input
from support.networks import scattered, write_config

from spcli.data.geometry import Geometry
from spcli.ops import convolutions, joins, rearrange

LAYERS = [
    {"name": "down", "op": "conv", "out": 4, "kernel": 3, "stride": 2, "sites": "floor"},
    {
        "name": "skip",
        "op": "conv",
        "from": "input",
        "out": 4,
        "kernel": 2,
        "stride": 2,
        "padding": 1,
    },
    {"name": "sum", "op": "add", "from": ["down", "skip"]},
    {"name": "flat", "op": "rearrange", "order": [0, 3, 1, 2], "shape": [-1, 7, 5]},
]
DIFF = ("diff", "net.yaml", "in.npz", "--against", "dense", "--json")


def wrong_site_rule(monkeypatch):
    bind = convolutions.bind_strided
    monkeypatch.setattr(convolutions, "bind_strided", lambda *given: bind(*given[:2], "touched"))


def wrong_shape(monkeypatch):
    shape = Geometry.output_shape

    def one_short(geometry, given):
        x, *rest = shape(geometry, given)
        return (x - (geometry.kernel[0] == 3), *rest)

    monkeypatch.setattr(Geometry, "output_shape", one_short)


def wrong_padding(monkeypatch):
    bind = convolutions.bind_strided

    def shifted(layer, *rest):
        node = bind(layer, *rest)
        return replace(node, geometry=replace(node.geometry, padding=(1, 1, 1)))

    monkeypatch.setattr(convolutions, "bind_strided", shifted)


def wrong_union(monkeypatch):
    monkeypatch.setattr(joins.Add, "find_sites", lambda self, node, backend, inputs: inputs[1])


def wrong_placement(monkeypatch):
    placement = rearrange.placement

    def scrambled(*given):
        sites, places = placement(*given)
        return sites, np.roll(places, 1)

    monkeypatch.setattr(rearrange, "placement", scrambled)


@pytest.mark.parametrize(
    ("plant", "layer"),
    [
        (wrong_site_rule, "down"),
        (wrong_shape, "down"),
        (wrong_padding, "down"),
        (wrong_union, "sum"),
        (wrong_placement, "flat"),
    ],
)
def test_a_fault_in_the_engine_is_found(cli, monkeypatch, plant, layer):
    write_config(LAYERS)
    save_input(scattered(0, 40, (13, 9, 7), 3, batch=2, bounded=True))
    assert cli(*DIFF).json["verdict"] == "rounding"
    plant(monkeypatch)
    assert first_of(cli(*DIFF, code=1).json)[:2] == (layer, "mismatch")
