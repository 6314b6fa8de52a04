from pathlib import Path

import pytest
from support.networks import assert_same_bits, scattered

import spcli

BASE = """\
params: {width: 4}
input: {channels: 3, axes: 3}
blocks:
  unit: {layers: [{op: subm_conv, out: $width, kernel: 3}, {op: relu}]}
layers:
  - {name: stem, block: unit}
outputs: [stem]
"""


@pytest.fixture(autouse=True)
def _base(_in_an_empty_folder):
    Path("nets").mkdir()
    Path("nets/base.yaml").write_text(BASE)


def test_a_child_is_its_base_with_more_layers(cli):
    Path("nets/mid.yaml").write_text("extends: base.yaml\nlayers: [{name: more, block: unit}]")
    Path("top.yaml").write_text(
        "extends: nets/mid.yaml\nparams: {width: 6}\nlayers: [{name: head, op: linear, out: 2}]"
    )
    written_out = BASE.replace("width: 4", "width: 6").replace(
        "outputs: [stem]", "  - {name: more, block: unit}\n  - {name: head, op: linear, out: 2}"
    )
    Path("flat.yaml").write_text(written_out)
    for flags in ([], ["--set", "params.width=5", "--set", "layers.head.out=7"]):
        top, flat = (cli("describe", n, *flags, "--json").json for n in ("top.yaml", "flat.yaml"))
        assert top["resolved"] == flat["resolved"]
        assert top["outputs"] == ["head"]


def test_a_preset_with_other_voxels_keeps_the_rest(cli):
    Path("mine.yaml").write_text("extends: second\nvoxelize: {max_voxels: null, max_points: 9}")
    mine, second = (cli("describe", n, "--json").json["resolved"] for n in ("mine.yaml", "second"))
    second["voxelize"] |= {"max_voxels": None, "max_points": 9}
    assert mine == second


def test_the_bases_weights_are_found_beside_the_base():
    trained = spcli.Model.load("nets/base.yaml", seed=5)
    trained.save_weights("nets/own.npz")
    Path("nets/base.yaml").write_text(BASE + "weights: own.npz")
    Path("top.yaml").write_text("extends: nets/base.yaml\nlayers: [{name: gate, op: sigmoid}]")
    tensor = scattered(0, 50, (6, 7, 5), 3)
    found = spcli.Model.load("top.yaml").run(tensor, ["stem"])
    assert_same_bits({"stem": found["stem"]}, trained.run(tensor))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("extends: secnod", ["line 1", "Did you mean 'second'"]),
        ("extends: top.yaml", ["circle"]),
        ("extends: [second, street]", ["one preset or one file"]),
        ("extends: nets/base.yaml\nparams: {width: 0}", ["line 4 of nets/base.yaml", "'out' is 0"]),
        ("extends: nets/base.yaml\nlayers: [{name: stem, op: relu}]", ["line 2", "line 6 of nets"]),
    ],
)
def test_a_mistake_names_the_file_that_holds_it(cli, text, says):
    Path("top.yaml").write_text(text)
    cli.refuses("describe", "top.yaml", says=["top.yaml", *says])
