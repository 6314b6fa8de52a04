"""`diff --against spconv`, with the real one."""

import numpy as np
import pytest
from support.diffing import DIFF, save_input
from support.networks import load, random_network, seeds, weights_of, write_config

pytest.importorskip("spconv.pytorch")

AGAINST = ("--against", "spconv:cpu", "--threads", 1, "--json")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["second", "centerpoint", "voxelnext", "spunet", "smarttree"])
def test_every_spconv_preset_agrees(cli, preset):
    given = ("sample:street", "--crop", "4,-6,-3,9,-1,1", "--set", "params.width=0.5")
    assert cli("diff", preset, *given, *AGAINST).json["verdict"] == "rounding"


@pytest.mark.filterwarnings("ignore::spcli.SpcliWarning")
@pytest.mark.parametrize("seed", seeds(4, 40, first=300))
def test_random_networks_agree(cli, seed):
    layers, tensor = random_network(seed, plain=True)
    for layer in layers:  # Its pools differ from ours, as the next test shows.
        if layer["op"] in ("max_pool", "avg_pool"):
            layer |= {
                "op": "conv",
                "out": load(layers).run(tensor, ["all"])[layer["name"]].channels,
            }
    model = load(layers)
    found = model.run(tensor, ["all"])
    weights_of(model)
    save_input(tensor)
    cli(*DIFF, *AGAINST, code=0 if any(len(found[layer["name"]]) for layer in layers) else 2)


def test_spconvs_max_pool_of_negatives_is_found(cli):
    np.savez("in.npz", coords=[[0, 0, 0, 0], [0, 1, 0, 0]], features=[[-3], [-1]])
    write_config([{"name": "pool", "op": "max_pool", "kernel": 2, "stride": 2}])
    (tensor,) = cli(*DIFF[:3], *AGAINST, code=1).json["tensors"]
    assert (tensor["worst_sites"][0]["a"], tensor["worst_sites"][0]["b"]) == (-1, 0)
