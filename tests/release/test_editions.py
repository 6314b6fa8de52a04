"""What users made from the first editions of the trained presets keeps its results.

The release a68ff32 tuned each preset for one step. `presets1/*_changes.safetensors` hold the last
layer of that model, the int8 ranges that `quantize` then found, and the training's history.
"""

from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import spcli
from spcli.config.extends import editions

FIXTURES = Path(__file__).parent.parent / "fixtures"
CLOUDS = {"airborne": FIXTURES / "extends1/survey.npz", "street": FIXTURES / "extends1/sweep.npz"}


@pytest.fixture(params=CLOUDS)
def preset(request, _in_an_empty_folder):
    """The preset's name, with the weights that a user made from it in `mine.safetensors`."""
    name = request.param
    first = load_file(editions(name)[f"{name}@1"].with_suffix(".safetensors"))
    changes = load_file(FIXTURES / f"presets1/{name}_changes.safetensors")
    save_file(first | changes, "mine.safetensors")
    Path("base.yaml").write_text(f"extends: {name}")
    Path("mine.yaml").write_text("{extends: base.yaml, weights: mine.safetensors}")
    return name


@pytest.mark.parametrize(
    ("precision", "model"),
    [
        ("fp32", "{} -w mine.safetensors"),
        ("int8", "{} -w mine.safetensors"),
        ("fp32", "{} --set weights=mine.safetensors"),
        ("fp32", "base.yaml -w mine.safetensors"),
        ("int8", "mine.yaml"),
    ],
)
def test_tuned_and_quantized_weights_give_the_stored_bits(cli, preset, precision, model):
    config, *options = model.format(preset).split()
    done = cli("run", config, CLOUDS[preset], *options, "--precision", precision, "-o", "out.npz")
    assert "warning" not in done.err
    stored = np.load(FIXTURES / f"presets1/{preset}_scores.npz")[precision]
    assert spcli.read_results("out.npz").tensors["scores"].features.tobytes() == stored.tobytes()


def test_a_training_resumes_on_its_own_edition(cli, preset):
    with safe_open(FIXTURES / f"presets1/{preset}_changes.safetensors", "numpy") as file:
        history = file.metadata()
    Path("tuned").mkdir()
    weights = {f"weights/{key}": values for key, values in load_file("mine.safetensors").items()}
    save_file(weights, "tuned/state.safetensors", history)
    report = cli("train", preset, CLOUDS[preset], "--steps", 1, "-o", "tuned", "--json").json
    assert report["resumed_at"] == 1


@pytest.mark.parametrize(
    ("base", "edition", "warns"),
    [("airborne", 1, True), ("airborne@1", 1, False), ("airborne@2", 2, False)],
)
def test_a_config_gets_a_later_edition_only_by_naming_it(cli, base, edition, warns):
    Path("mine.yaml").write_text(f"extends: {base}")
    done = cli("run", "mine.yaml", CLOUDS["airborne"], "-o", "mine.npz")
    assert ("Name airborne@2 for the newest" in done.err) == warns
    cli("run", f"airborne@{edition}", CLOUDS["airborne"], "-o", "named.npz")
    mine, named = (spcli.read_results(f"{n}.npz").tensors["scores"] for n in ("mine", "named"))
    np.testing.assert_array_equal(mine.features, named.features)


def test_a_new_training_starts_from_the_newest_edition(cli):
    Path("mine.yaml").write_text("{extends: airborne, training: {steps: 1}}")
    assert "edition" not in cli("train", "mine.yaml", CLOUDS["airborne"], "-o", "mine").err
    cli("train", "airborne@2", CLOUDS["airborne"], "--steps", 1, "-o", "named")
    mine, named = (Path(name, "model.safetensors").read_bytes() for name in ("mine", "named"))
    assert mine == named
