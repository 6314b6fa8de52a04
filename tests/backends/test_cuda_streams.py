"""The order of work among streams, read from the emulator's log of the driver's calls."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.gpu import emulator_only

from spcli.backends.devices import open_device
from spcli.data.geometry import Geometry
from spcli.nn.bridge import CudaBridge


@pytest.fixture(autouse=True)
def _on_the_emulator(monkeypatch):
    emulator_only(monkeypatch)


@pytest.fixture
def calls(monkeypatch):
    """Returns the calls since it was last asked, as (name, stream, awaited stream)."""
    log = Path("calls.txt").resolve()
    monkeypatch.setenv("EMULATOR_LOG", str(log))

    def take():
        lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
        log.unlink(missing_ok=True)
        return [(name, int(stream), int(other)) for name, stream, other in lines]

    return take


def test_a_map_from_another_stream_is_waited_for_and_outlives_its_reader(calls, monkeypatch):
    monkeypatch.setenv("EMULATOR_HOST_ALLOCATES", "1")
    maker, reader = (CudaBridge(0, stream, torch.empty) for stream in (7, 8))
    sites = maker.core.load_sites(np.int32([[0, 0, 0], [0, 0, 1]]))
    pairs = maker.core.kernel_map(sites, sites, Geometry((1, 3), (1, 1), (0, 1), (1, 1)))
    assert maker.core.count_pairs(pairs) == 4
    assert "wait" not in {name for name, _, _ in calls()}

    result = reader.call(reader.core.pool, torch.tensor([[1.0], [2.0]]), pairs, "sum")
    assert result.tolist() == [[3], [3]]
    assert calls() == [("wait", 8, 7), ("launch", 8, 0)]
    del pairs, sites
    assert calls() == [("wait", 7, 8)]


def test_results_are_torchs_own_memory(monkeypatch):
    monkeypatch.setenv("EMULATOR_HOST_ALLOCATES", "1")
    made = []
    bridge = CudaBridge(0, 0, lambda count: made.append(torch.empty(count)) or made[-1])
    result = bridge.call(bridge.core.sum_channels, torch.ones(3, 4), 2)
    assert result.tolist() == [[2, 2]] * 3
    assert result.data_ptr() == made[0].data_ptr()
    assert bridge.call(bridge.core.sum_channels, torch.ones(0, 4), 2).shape == (0, 2)


def test_dropping_an_exported_array_waits_only_at_the_end_of_the_next_run(calls):
    core = open_device("cuda")
    features = core.load_features(np.ones((1, 4), np.float32))
    arrays = core.export(core.load_sites(np.int32([[0, 0, 0]])), features)
    calls()
    del arrays
    assert calls() == []
    core.values(features)
    assert calls()[2:] == [("synchronize", 0, 0)] * 2  # The whole GPU, for each array.


def test_an_upload_outlives_its_copy_where_no_memory_can_be_pinned(monkeypatch):
    monkeypatch.setenv("EMULATOR_FAULT", "no pinning")
    core, values = open_device("cuda"), np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(core.values(core.load_features(values)), values)


def test_an_upload_is_staged_in_pinned_memory_on_its_own_stream(calls):
    core, values = open_device("cuda"), np.ones((9000, 4), np.float32)
    features = core.load_features(values)
    (pin, *_), (upload, uploading, _), (wait, computing, awaited) = calls()
    assert (pin, upload, wait) == ("pin", "upload", "wait")
    assert computing != uploading == awaited
    core.synchronize()
    np.testing.assert_array_equal(core.values(features), values)
    assert [name for name, _, _ in calls()] == ["synchronize", "download", "synchronize"]  # No pin.
