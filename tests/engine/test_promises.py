"""Runs have no memory and depend on nothing but their input.

That sparse equals dense is in test_random_networks.py, and the exact bits in test_numerics.py.
"""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.networks import DEVICES, assert_same_bits, load, run_layer, scattered

import spcli
from spcli.machine import cgroup_cpu_limits

UNET = [
    {"name": "stem", "op": "subm_conv", "out": 16, "kernel": 3, "bias": True},
    {"name": "down", "op": "conv", "out": 48, "kernel": 3, "stride": 2, "padding": 1},
    {"name": "norm", "op": "batch_norm"},
    {"name": "act", "op": "relu"},
    {"name": "skip", "op": "conv", "from": "stem", "out": 48, "kernel": 1, "stride": 2},
    {"name": "sum", "op": "add", "from": ["act", "skip"]},
    {"name": "up", "op": "inverse_conv", "from": "act", "undo": "down", "out": 64},
    {"name": "mean", "op": "global_pool"},
]
TENSOR = scattered(0, 6000, (30, 25, 20), 4, batch=3)


@pytest.fixture
def expected():
    return load(UNET, threads=1).run(TENSOR, ["all"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_same_bits_on_every_instruction_set_and_thread_count(expected, device, threads):
    model = load(UNET, device=device, threads=threads)
    assert model.device == device
    assert_same_bits(model.run(TENSOR, ["all"]), expected)


def test_same_bits_alone_and_in_a_batch(expected):
    def sample(tensor, batch):
        rows = tensor.coords[:, 0] == batch
        return spcli.SparseTensor(tensor.coords[rows] * [0, 1, 1, 1], tensor.features[rows])

    for batch in range(3):
        alone = load(UNET).run(sample(TENSOR, batch), ["all"])
        assert_same_bits(alone, {name: sample(t, batch) for name, t in expected.items()})


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_tap_changes_nothing(precision):
    model = load(UNET, precision=precision)
    everything = model.run(TENSOR, ["all"])
    for taps in ([], *([layer["name"]] for layer in UNET)):
        assert_same_bits(model.run(TENSOR, taps), {n: everything[n] for n in [*taps, "mean"]})


def test_the_order_of_rows_does_not_matter(expected):
    order = np.random.default_rng(0).permutation(len(TENSOR))
    shuffled = spcli.SparseTensor(TENSOR.coords[order], TENSOR.features[order])
    assert_same_bits(load(UNET).run(shuffled, ["all"]), expected)


def test_a_run_leaves_nothing_behind(expected):
    model = load(UNET)
    first = model.run(TENSOR, ["all"])
    model.run(scattered(1, 5000, (30, 25, 20), 4, batch=3), ["all"])
    assert_same_bits(model.run(TENSOR, ["all"]), expected)
    assert_same_bits(first, expected)


def test_tensors_are_immutable(expected):
    coords, features = np.int32([[0, 1, 2]]), np.float32([[3]])
    tensor = spcli.SparseTensor(coords, features)
    coords += 1
    features += 1
    assert (tensor.coords.tolist(), tensor.features.tolist()) == ([[0, 1, 2]], [[3]])
    for made in (tensor, expected["sum"], pickle.loads(pickle.dumps(tensor))):
        for array in (made.coords, made.features):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
    with pytest.raises(AttributeError):
        tensor.features = features


def test_equal_counts_of_other_sites_are_still_joined_by_coordinate():
    moved = {"name": "moved", "op": "conv", "out": 1, "kernel": 1, "padding": [1, 0]}
    tensor = spcli.SparseTensor([[0, 0, 0], [0, 1, 0]], [[1], [2]])
    weights = {"moved.weight": [[[[10]]]]}
    total = load([moved, {"name": "sum", "op": "add", "from": ["moved", "input"]}], weights)
    assert total.run(tensor)["sum"].features.tolist() == [[1], [12], [20]]
    with pytest.raises(spcli.SpcliError, match="'moved' has 2 and 'input' has 2"):
        load([moved, {"op": "concat", "from": ["moved", "input"]}], weights).run(tensor)


def test_a_neighbour_never_carries_into_the_next_column():
    coords = [[0, 0, 0, 7], [0, 0, 1, 0], [0, 0, 7, 7], [0, 1, 0, 4], [0, 7, 7, 7], [1, 0, 0, 0]]
    layer = {"op": "subm_conv", "out": 1, "kernel": 3}
    found = run_layer(layer, coords, np.ones((6, 1)), weight=np.ones((1, 1, 3, 3, 3)))
    assert found.features.ravel().tolist() == [1] * 6


def test_spans_beyond_the_key_are_refused():
    with pytest.raises(spcli.SpcliError, match=r"x 1073741825.*limit is 63 bits"):
        run_layer({"op": "relu"}, [[0, 0, 0, 0], [0, 2**30, 2**30, 2**30]], [[1], [1]])


def test_one_model_on_several_threads(expected):
    model = load(UNET, threads=2)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: model.run(TENSOR, ["all"]), range(8)):
            assert_same_bits(found, expected)


def test_fork_while_another_thread_is_running(expected):
    model, stop = load(UNET, threads=3), threading.Event()

    def keep_busy():
        while not stop.is_set():
            model.run(TENSOR)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: assert_same_bits(model.run(TENSOR, ["all"]), expected)
            )
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        busy.join()


@pytest.mark.parametrize(
    ("group", "files", "limits"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "50000 100000"}, [8, 1]),
        ("4:cpu:/box", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_cpu_limit_is_found(tmp_path, group, files, limits):
    contents = {"proc/self/cgroup": group} | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_cpu_limits(tmp_path)) == limits


def test_the_default_thread_count_keeps_to_the_limit(monkeypatch, cli):
    monkeypatch.setattr("spcli.machine.cgroup_cpu_limits", lambda: [1])
    assert cli("doctor", "--json").json["threads"] == 1


@pytest.mark.parametrize("device", DEVICES)
def test_results_can_stay_on_the_device(device):
    import torch

    model = load(
        [{"name": "down", "op": "conv", "out": 5, "kernel": 2, "stride": 2}], device=device
    )
    tensor = scattered(0, 80, (6, 7, 5), 3)
    coords, features = model.run_on_device(tensor)["down"]
    assert hasattr(features, "__cuda_array_interface__") == device.startswith("cuda")
    found = spcli.SparseTensor(*(torch.as_tensor(array).cpu() for array in (coords, features)))
    assert_same_bits({"down": found}, model.run(tensor))
