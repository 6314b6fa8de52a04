import numpy as np
import pytest

import spcli


@pytest.mark.parametrize(
    ("preset", "parameters"), [("second", 711_872), ("centerpoint", 2_695_312)]
)
def test_parameter_counts_are_the_published_ones(cli, preset, parameters):
    assert cli("describe", preset, "--json").json["parameters"] == parameters


@pytest.mark.parametrize("preset", ["second", "centerpoint", "minkunet"])
def test_seeded_weights_keep_activations_in_a_sane_range(preset):
    model = spcli.Model.load(preset)
    tensors = model.run(model.voxelize(spcli.read_cloud("sample:street")).tensor, ["all"])
    for name, tensor in tensors.items():
        assert 0.02 < np.std(tensor.features) < 100, name
