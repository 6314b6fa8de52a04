import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from support.networks import assert_same_bits, load, scattered, weights_of

import spcli

FLAT = """\
version: 1
input: {channels: 3, shape: [20, 16, 9]}
layers:
  - {name: stem, op: subm_conv, out: 16, kernel: 3, bias: true}
  - {name: down, op: conv, out: 32, kernel: 3, stride: 2, padding: 1}
  - {name: norm, op: batch_norm, eps: 1.0e-3}
  - {name: act, op: relu}
  - {name: skip, op: conv, from: stem, out: 32, kernel: 1, stride: 2}
  - {name: sum, op: add, from: [act, skip]}
  - {name: up, op: inverse_conv, from: act, undo: down, out: 16}
outputs: [sum, up]
"""
NESTED = """\
params: {width: 2}
input: {channels: 3, axes: 3}
blocks:
  unit:
    params: {out: , kernel: 3}
    layers:
      - {name: conv, op: subm_conv, out: $out * $width, kernel: $kernel}
      - {op: batch_norm, when: $kernel - 1}
layers:
  - {name: first, block: unit, out: 4, kernel: 1}
  - name: stage
    layers:
      - {name: "unit#", block: unit, out: 4, repeat: 2}
      - {name: add, op: add, from: [unit1, input]}
"""


def described(cli, content, *flags):
    Path("net.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli("describe", "net.yaml", "--json", *flags).json


def test_shapes_and_parameters(cli):
    report = described(cli, FLAT)
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert (layers["sum"]["shape"], layers["up"]["shape"]) == ([10, 8, 5], [20, 16, 9])
    assert layers["up"]["weights"] == {"up.weight": [16, 32, 3, 3, 3]}
    assert report["parameters"] == 16 * 3 * 27 + 16 + 2 * 32 * 16 * 27 + 2 * 32 + 32 * 16


def test_blocks_expand_to_dotted_names(cli):
    layers = described(cli, NESTED, "--set", "params.width=3")["layers"]
    assert [(layer["name"], layer["from"], layer["channels"]) for layer in layers] == [
        ("first.conv", ["input"], 12),
        ("stage.unit0.conv", ["first.conv"], 12),
        ("stage.unit0.1", ["stage.unit0.conv"], 12),
        ("stage.unit1.conv", ["stage.unit0.1"], 12),
        ("stage.unit1.1", ["stage.unit1.conv"], 12),
        ("stage.add", ["stage.unit1.1", "first.conv"], 12),
    ]


def test_the_resolved_config_is_the_same_network(cli):
    Path("flat.yaml").write_text(json.dumps(described(cli, NESTED)["resolved"]))
    tensor = scattered(0, 80, (6, 7, 5), 3)
    nested, flat = (
        spcli.Model.load(name).run(tensor, ["all"]) for name in ("net.yaml", "flat.yaml")
    )
    assert_same_bits(flat, nested)
    assert_same_bits({"stage": nested["stage.add"]}, {"stage": nested["stage"]})


@pytest.mark.parametrize(
    "content",
    [
        FLAT.replace("\n", "\r\n").encode(),
        FLAT.encode("utf-8-sig"),
        FLAT.encode("utf-16"),
        ("# 5 \N{MICRO SIGN}m\n---\n" + FLAT).encode("cp1252"),
        FLAT.replace("1.0e-3", "1e-3").replace("true", "True").rstrip(),
    ],
)
def test_a_config_as_editors_save_it(cli, content):
    assert described(cli, content) == described(cli, FLAT)


@pytest.mark.parametrize(
    ("before", "after", "says"),
    [
        ("kernel: 3, bias", "kernal: 3, bias", ["line 4", "'stem'", "Did you mean 'kernel'"]),
        ("op: relu", "op: rleu", ["line 7", "'act'", "Did you mean 'relu'"]),
        ("from: stem", "from: stme", ["line 8", "'skip'", "Did you mean 'stem'"]),
        ("outputs:", "output:", ["line 11", "Did you mean 'outputs'"]),
        ("[sum, up]", "[sum, top]", ["line 11", "'top'"]),
        ("name: act", "name: norm", ["line 7", "taken", "line 6"]),
        ("out: 16, kernel: 3", "out: 16, out: 8, kernel: 3", ["line 4", "twice"]),
        ("out: 16, kernel: 3", "kernel: 3", ["line 4", "'out' is missing"]),
        ("out: 16, kernel: 3", "out: 0, kernel: 3", ["line 4", "'out' is 0"]),
        ("kernel: 3, bias", "kernel: [3, 3], bias", ["line 4", "3 axes"]),
        ("kernel: 3, bias", "kernel: 3, stride: 2, bias", ["line 4", "use op: conv"]),
        ("kernel: 3, bias", "kernel: 3, padding: 0, bias", ["line 4", "Remove 'padding'"]),
        ("kernel: 3, bias", "kernel: 99, bias", ["line 4", "limit of 32,768"]),
        ("kernel: 1, stride: 2", "kernel: 1", ["line 9", "'sum'", "equal strides"]),
        ("out: 32, kernel: 1", "out: 8, kernel: 1", ["line 9", "32 channels"]),
        ("undo: down", "undo: norm", ["line 10", "can be undone: down"]),
        ("kernel: 3, stride: 2", "kernel: 13, stride: 2", ["line 5", "'down'", "z axis"]),
        ("version: 1", "version: 2", ["line 1", "Upgrade"]),
        ("  - {name: act", "\t- {name: act", ["line 7", "tabs"]),
        ("[sum, up]", "!!python/object/apply:os.getcwd []", ["line 11", "no tags"]),
        ("[sum, up]", "[" * 999 + "]" * 999, ["limit of 64"]),
        ("op: relu", "op: relu, repeat: 1000000000", ["20,000"]),
    ],
)
def test_a_mistake_gives_the_line_the_layer_and_the_fix(cli, before, after, says):
    Path("net.yaml").write_text(FLAT.replace(before, after, 1))
    cli.refuses("describe", "net.yaml", says=["net.yaml", *says])


def test_configs_that_would_never_end_are_refused(cli):
    Path("self.yaml").write_text("blocks: {a: {layers: [{block: a}]}}\nlayers: [{block: a}]")
    cli.refuses("describe", "self.yaml", says=["Does a block use itself?"])
    levels = [f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(12)]
    Path("aliases.yaml").write_text("\n".join(["a0: &a0 1", *levels]))
    cli.refuses("describe", "aliases.yaml", says=["limit of 500,000"])


def test_set_reaches_layers_by_name_and_refuses_typos(cli):
    assert described(cli, FLAT, "--set", "layers.up.out=5")["layers"][-1]["channels"] == 5
    cli.refuses("describe", "minkunet", "--set", "params.widht=1", says=["Did you mean 'width'"])
    cli.refuses("describe", "second", "--set", "voxelize.sise=1", says=["Did you mean 'size'"])


def test_seeded_weights_depend_on_the_config_and_the_seed_alone():
    def digest(tensor, seed):
        model = load([{"name": "conv", "op": "conv", "out": 5, "kernel": 3}], seed=seed)
        model.run(tensor)
        return hashlib.sha256(weights_of(model)["conv.weight"]).hexdigest()[:12]

    few, many = scattered(0, 5, (6, 7, 5), 3), scattered(1, 500, (9, 9, 9), 3, bounded=True)
    # Stored results name only their seed, so the values may never change.
    assert digest(few, 0) == digest(many, 0) == "8ba739e582ca" != digest(few, 1)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_weights_come_from_the_argument_then_the_config_then_the_seed(suffix):
    Path("model").mkdir()
    Path("net.yaml").write_text(FLAT)
    Path("model/net.yaml").write_text(f"{FLAT}weights: one{suffix}")
    tensor, seeded = scattered(0, 80, (6, 7, 5), 3), {}
    for seed, path in ((1, f"model/one{suffix}"), (2, f"two{suffix}")):
        model = spcli.Model.load("net.yaml", seed=seed)
        model.save_weights(path)
        seeded[seed] = model.run(tensor)
    assert_same_bits(spcli.Model.load("model/net.yaml").run(tensor), seeded[1])
    assert_same_bits(spcli.Model.load("model/net.yaml", f"two{suffix}").run(tensor), seeded[2])


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"down.weight": np.ones((32, 3, 3, 3, 16))}, ["'down.weight'", "[32, 16, 3, 3, 3]"]),
        ({"stem.bias": None}, ["missing", "stem.bias"]),
        ({"stem.bias": np.full(16, np.inf)}, ["'stem.bias'", "not finite"]),
        ({"norm.running_var": -np.ones(32)}, ["'norm.running_var'"]),
        ({"spcli_format_version": 2}, ["version 2", "Upgrade"]),
    ],
)
def test_bad_weights_are_refused(cli, change, says):
    Path("net.yaml").write_text(FLAT)
    weights = weights_of(spcli.Model.load("net.yaml")) | change
    np.savez("bad.npz", **{key: values for key, values in weights.items() if values is not None})
    run = ("run", "net.yaml", "random:shape=20x16x9,channels=3", "-o", "out.npz")
    cli.refuses(*run, "-w", "bad.npz", says=["bad.npz", *says])


def test_a_wrong_class_count_is_excused_only_by_the_parameter_that_changed_it(cli):
    Path("net.yaml").write_text(
        "params: {count: 3, width: 4}\ninput: {channels: 2, axes: 3}\nclasses: {names: [a, b]}\n"
        "layers: [{op: linear, out: $width}, {op: linear, out: $count}]"
    )
    for flags in ([], ["--set", "params.width=8"], ["--set", "params.count=3"]):
        cli.refuses("describe", "net.yaml", *flags, says=["line 3", "2 names, but 3 channels"])
    for count, has_classes in ((2, True), (5, False)):
        report = cli("describe", "net.yaml", "--set", f"params.count={count}", "--json").json
        assert ("classes" in report["resolved"]) == has_classes
