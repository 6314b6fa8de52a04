"""The trained preset `street`, and its simulator."""

import subprocess
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from support.jobs import write_las

import spcli

ROOT = Path(__file__).parent.parent.parent
CODES = np.array([2, 6, 5, 64, 1])


def script(name, *arguments):
    command = [sys.executable, ROOT / "samples" / name, *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)


def ground_iou(found, true):
    return (found & true).sum() / (found | true).sum()


def test_it_labels_the_sample_with_asprs_codes(cli):
    assert "seeded" not in cli("run", "street", "sample:street", "-o", "out.laz").err
    data, true = laspy.read("out.laz"), spcli.read_cloud("sample:street")["label"]
    np.testing.assert_array_equal(data.classification, CODES[data.label])
    assert (data.label == true).mean() > 0.9
    assert (ROOT / "configs/street.safetensors").stat().st_size < 5_000_000


@pytest.mark.parametrize("rise", [0, 1.73, 412.3])
def test_ground_on_a_real_scan_at_any_height(cli, outside, rise):
    scan = spcli.read_cloud(outside / "data/scans/semantickitti_spvnas_000000.bin")
    np.save("xyz.npy", scan.xyz + np.array([0, 0, rise]))
    cli("run", "street", "xyz.npy", "-o", "out.laz")
    judged, found = scan["label"] > 1, np.array(laspy.read("out.laz").classification) == 2
    true = np.isin(scan["label"], [40, 44, 48, 49, 60, 72])
    assert ground_iou(found[judged], true[judged]) >= 0.93


def sample_rows():
    cloud = spcli.read_cloud("sample:street")
    return np.column_stack([cloud.xyz, cloud["ring"]]), cloud["label"]


def test_an_old_point_format_has_no_code_for_vehicles(cli):
    write_las("in.las", sample_rows()[0], point_format=1)
    run = ("run", "street", "in.las")
    assert "asprs_fallback" in cli(*run, "--extra-fields", "none", "-o", "bare.las").err
    assert cli(*run, "-o", "out.las").err == ""
    data = laspy.read("out.las")
    assert (data.label == 3).any()
    np.testing.assert_array_equal(data.classification, np.array([2, 6, 5, 1, 1])[data.label])


@pytest.mark.slow
def test_it_labels_fresh_sweeps_of_the_simulator(cli):
    script("simulate.py", "street", "made.npz", "--seed", 99, "--beams", 32, "--steps", 700)
    cli("run", "street", "made.npz", "-o", "out.ply")
    assert (
        spcli.read_cloud("out.ply")["label"] == spcli.read_cloud("made.npz")["label"]
    ).mean() > 0.85
