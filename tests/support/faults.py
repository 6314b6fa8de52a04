"""Random networks with one planted fault, computed by the float64 oracle and not by spcli."""

import copy
from dataclasses import dataclass

import numpy as np

from support import oracle
from support.networks import load, scattered, weights_of

CONVOLUTIONS = ("subm_conv", "conv", "inverse_conv")
WEIGHTED = (*CONVOLUTIONS, "linear")
ACTIVATIONS = ("relu", "leaky_relu", "gelu", "silu")
NORMS = ("batch_norm", "layer_norm")


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_layers(rng):
    """A stem, two to four random stages and perhaps a head."""
    layers, width = [], pick(rng, [4, 6, 8])

    def add(op, sources=None, **settings):
        sources = sources or [layers[-1]["name"] if layers else "input"]
        layers.append({"name": f"{op}{len(layers)}", "op": op, "from": sources, **settings})
        return layers[-1]["name"]

    def unit(op="subm_conv", activation=True, **settings):
        if op == "subm_conv":
            settings = {"kernel": pick(rng, [3, 3, [3, 3, 1]]), "dilation": pick(rng, [1, 1, 2])}
        name = add(op, out=width, bias=pick(rng, [False, True]), **settings)
        if rng.random() < 0.8:
            add(pick(rng, ["batch_norm"] * 5 + ["layer_norm"]), eps=pick(rng, [1e-5, 1e-3]))
        if activation:
            add(pick(rng, ["relu"] * 4 + list(ACTIVATIONS)))
        return name

    unit()
    for stage in rng.choice(["plain", "residual", "down", "pool", "u"], rng.integers(2, 5), False):
        start = layers[-1]["name"]
        if stage == "plain":
            unit()
        elif stage == "residual":
            unit()
            unit(activation=False)
            add("add", [layers[-1]["name"], start])
            add("relu")
        elif stage == "down":
            unit("conv", kernel=3, stride=2, padding=1)
        elif stage == "pool":
            add(pick(rng, ["max_pool", "avg_pool"]), kernel=2, stride=[2, 1, 1])
        else:
            unit("inverse_conv", undo=unit("conv", kernel=2, stride=2))
            add("concat", [layers[-1]["name"], start])
            add("linear", out=width)
    if rng.random() < 0.5:
        add("linear", out=5, bias=True)
    return layers


def setting(key, choices):
    def plant(rng, layer, weights):
        layer[key] = pick(rng, [value for value in choices if value != layer.get(key, choices[0])])

    return plant


def becomes(make):
    def plant(rng, layer, weights):
        layer.update(make(rng, layer))

    return plant


def in_parameter(key, change):
    def plant(rng, layer, weights):
        if (name := f"{layer['name']}.{key}") in weights:
            weights[name] = change(rng, weights[name].copy())

    return plant


def times(index, factors):
    def change(rng, weight):
        weight[index(rng, weight.shape)] *= pick(rng, factors)
        return weight

    return in_parameter("weight", change)


def exchanged(axis):
    def change(rng, weight):
        flat = weight.reshape(*weight.shape[:2], -1)
        order = np.arange(flat.shape[axis])
        pair = rng.choice(len(order), 2, replace=False)
        order[pair] = pair[::-1]
        return flat.take(order, axis).reshape(weight.shape)

    return in_parameter("weight", change)


def other_activation(rng, layer):
    op = pick(rng, [op for op in ACTIVATIONS if op != layer["op"]])
    return (
        {"op": op} | {"slope": pick(rng, [0.01, 0.1, 0.2, 0.33])}
        if op == "leaky_relu"
        else {"op": op}
    )


def passes_on(rng, layer):
    return {"op": "add", "from": [pick(rng, layer["from"])]}


# From a fault to the layer types that can have it, the causes that name it, and how to plant it.
FAULTS = {
    "dilation": (["subm_conv"], {"layer_setting"}, setting("dilation", [1, 2])),
    "padding": (["conv", "max_pool", "avg_pool"], {"layer_setting"}, setting("padding", [0, 1])),
    "sites": (["conv"], {"layer_setting"}, setting("sites", ["touched", "floor"])),
    "eps": (NORMS, {"norm_eps"}, setting("eps", [1e-5, 1e-3, 1e-2, 0.1])),
    "slope": (["leaky_relu"], {"layer_setting"}, setting("slope", [0.01, 0.1, 0.2])),
    "activation": (ACTIVATIONS, {"layer_type"}, becomes(other_activation)),
    "clamp": (
        ["relu"],
        {"clipped"},
        becomes(lambda rng, _: {"op": "clamp", "min": 0, "max": pick(rng, [0.5, 1])}),
    ),
    "pool": (["max_pool"], {"layer_type"}, becomes(lambda *_: {"op": "avg_pool"})),
    "skipped": ((*ACTIVATIONS, *NORMS, "subm_conv"), {"layer_skipped"}, becomes(passes_on)),
    "residual": (["add"], {"layer_skipped"}, becomes(passes_on)),
    "twice": (
        (*NORMS, "gelu", "silu", "subm_conv"),
        {"layer_repeated"},
        becomes(lambda *_: {"twice": True}),
    ),
    "concat": (
        ["concat"],
        {"layer_input"},
        becomes(lambda _, layer: {"from": layer["from"][::-1]}),
    ),
    "bias": (
        (*WEIGHTED, *NORMS),
        {"channel_offset"},
        in_parameter("bias", lambda rng, b: b * pick(rng, [0, 2])),
    ),
    "factor": (WEIGHTED, {"scale"}, times(lambda *_: ..., [0.5, 1.25, 2])),
    "centre": (
        ["subm_conv"],
        {"weight_scale"},
        times(lambda _, shape: (..., *(k // 2 for k in shape[2:])), [2]),
    ),
    "offset": (
        CONVOLUTIONS,
        {"missing_tap"},
        times(lambda rng, shape: (..., *rng.integers(shape[2:])), [0]),
    ),
    "inputs": (
        WEIGHTED,
        {"missing_channels"},
        times(lambda rng, _: np.s_[:, -rng.integers(1, 3) :], [0]),
    ),
    "output": (
        WEIGHTED,
        {"missing_channels", "weight_scale"},
        times(lambda rng, shape: rng.integers(shape[0]), [0, -1, 3]),
    ),
    "flip": (
        CONVOLUTIONS,
        {"kernel_flip"},
        in_parameter("weight", lambda rng, w: np.flip(w, pick(rng, [2, 3, (2, 3, 4)]))),
    ),
    "axes": (
        CONVOLUTIONS,
        {"kernel_axis_order"},
        in_parameter("weight", lambda _, w: w.swapaxes(2, 3)),
    ),
    "transposed": (
        WEIGHTED,
        {"weight_transposed"},
        in_parameter("weight", lambda _, w: w.swapaxes(0, 1).reshape(w.shape)),
    ),
    "input order": (WEIGHTED, {"weight_order"}, exchanged(1)),
    "offset order": (CONVOLUTIONS, {"weight_order"}, exchanged(2)),
    "noise": (
        (*WEIGHTED, *NORMS),
        set(),
        becomes(lambda rng, _: {"noise": pick(rng, [0.03, 0.3])}),
    ),
}


@dataclass
class Case:
    layers: list
    weights: dict
    tensor: object
    fault: str
    layer: str  # Where the fault is.
    dump: dict


def run(layers, weights, tensor, rng):
    tensors, by_name = {"input": oracle.Tensor.of(tensor)}, {x["name"]: x for x in layers}
    for name, layer in by_name.items():
        plain = {key: value for key, value in layer.items() if key not in ("twice", "noise")}
        if layer["op"] != "leaky_relu":
            plain.pop("slope", None)
        result = oracle.evaluate(plain, tensors, weights, by_name)
        if "twice" in layer:
            result = oracle.evaluate(plain, tensors | {layer["from"][0]: result}, weights, by_name)
        for row in result.rows.values() if "noise" in layer else ():
            row += layer["noise"] * rng.standard_normal(len(row))
        tensors[name] = result
    return {
        name: (np.array(sorted(t.rows)), np.float32([t.rows[site] for site in sorted(t.rows)]))
        for name, t in tensors.items()
    }


def planted(seed, fault=None):
    """A network, and a dump of its last layer and a few others with one fault that shows."""
    rng = np.random.default_rng(seed)
    fault = fault or pick(rng, list(FAULTS))
    ops, _, plant = FAULTS[fault]
    while True:
        layers = random_layers(rng)
        # The stem changes the channels, so it can be neither skipped nor repeated.
        places = [
            i
            for i, x in enumerate(layers)
            if x["op"] in ops and (i or fault not in ("skipped", "twice"))
        ]
        if not places:
            continue
        tensor = scattered(int(rng.integers(2**31)), 400, (14, 12, 8), 3, batch=2)
        model = load(
            layers, seed=int(rng.integers(100)), sections={"input": {"channels": 3, "axes": 3}}
        )
        weights, place = weights_of(model), pick(rng, places)
        their_layers, their_weights = copy.deepcopy(layers), dict(weights)
        plant(rng, their_layers[place], their_weights)
        theirs = run(their_layers, their_weights, tensor, rng)
        share = pick(rng, [0, 0.15, 0.4])
        saved = [x["name"] for x in layers if x is layers[-1] or rng.random() < share]
        ours = model.run(tensor, taps=saved)
        if any(_differs(ours[name], *theirs[name]) for name in saved):
            dump = {name: theirs[name] for name in saved}
            return Case(layers, weights, tensor, fault, layers[place]["name"], dump)


def _differs(ours, coords, values):
    if not np.array_equal(ours.coords, coords):
        return True
    return np.abs(ours.features - values).max() > 2e-4 * np.abs(values).max()


def outcome(case):
    """One of "found", "unknown" and "false", with the first difference's entry."""
    report = load(case.layers, case.weights).diff(case.tensor, case.dump)
    if report.agrees:
        return "unknown", None
    first, right = report[report.first_difference], FAULTS[case.fault][1]
    if not first.causes:
        return "unknown" if right else "found", first
    if not set(first.causes) <= right or case.layer not in (first.layers or [case.layer]):
        return "false", first
    if first.reproduce:
        again = load(case.layers, case.weights, overrides=first.reproduce)
        return "found" if again.diff(case.tensor, case.dump).agrees else "false", first
    return "found", first
