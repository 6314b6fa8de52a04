"""Every script in benchmarks/ runs, on a tiny input. Its times mean nothing here."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.jobs import write_las

import spcli
from spcli.io.clouds.writers import write_cloud

FOLDER = Path(__file__).parents[2] / "benchmarks"
SCANS = runpy.run_path(FOLDER / "scan_files.py")["SCANS"]
SWEEP = f"scans/{SCANS['minkunet'][0]}"
# Each script's arguments, the peer that it needs, and words that it prints only at its end.
SCRIPTS = {
    "box_errors.py": (
        f"measure second_detector {SWEEP} scans/{SCANS['second'][0]} --seed 0 --precisions bf16",
        None,
        "Pairs",
    ),
    "airborne_quality.py": ("surveys", "pdal", "Kappa"),
    "cuda_counts.py": ("scans", None, "Executed"),
    "on_gpu.py": ("scans --device cpu --rounds 1 --only torch", None, '"minkunet"'),
    "planted_faults.py": ("--cases 1", None, "0 false"),
    "street_quality.py": (SWEEP, None, "vehicle"),
}
REHEARSED_BY_CI = ("gpu_pack.py", "gpu_report.py")


@pytest.fixture(autouse=True)
def _tiny_scans(_in_an_empty_folder):
    cloud = spcli.read_cloud("sample:street")
    near = (np.abs(cloud.xyz[:, :2] - [7, -1]) < 2).all(axis=1)
    fields = {name: values[near] for name, values in cloud.fields.items()}
    fields["time"] = np.zeros(near.sum())
    Path("scans").mkdir()
    for name, layout in SCANS.values():
        columns = [fields[key] for key in layout.get("fields", "x,y,z,intensity").split(",")]
        np.stack(columns, axis=1).astype(layout.get("dtype", "float32")).tofile(f"scans/{name}")
    colour = dict.fromkeys(("red", "green", "blue"), np.uint8(fields["ring"]))
    write_cloud(Path("scans/pcl_office1_rgb.pcd"), spcli.PointCloud(fields | colour))
    Path("surveys").mkdir()
    rows, codes = np.c_[cloud.xyz[near], fields["ring"]], np.array([2, 6, 5, 1, 1])[fields["label"]]
    for name in ("town", "isprs_0"):
        write_las(f"surveys/{name}.laz", rows, classification=codes)
    ids = np.array([40, 50, 70, 10, 80], "<u4")[fields["label"]]
    ids.tofile(Path(SWEEP).with_suffix(".label"))


def script(name, arguments, **environment):
    command = [sys.executable, FOLDER / name, *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_no_script_is_left_out():
    scripts = {path.name for path in FOLDER.glob("*.py") if "__main__" in path.read_text()}
    assert scripts == {*SCRIPTS, *REHEARSED_BY_CI, "speed.py", "spconv_script.py"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_runs_to_its_end(name):
    arguments, peer, last_words = SCRIPTS[name]
    if peer and not (find_spec(peer) or shutil.which(peer)):
        pytest.skip(f"{peer} is not installed")
    done = script(name, arguments)
    assert done.returncode in (0, 1), done.stderr  # 1 is a missed target.
    assert "Traceback" not in done.stderr and last_words in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tables", "last_row"),
    [
        ("layers", "avg_pool"),
        ("networks precisions cores scripts load detectors", "`voxelnext_detector`"),
        ("sweeps surveys", "`train airborne"),
        ("voxelizing reading", "points.csv"),
    ],
)
def test_the_speed_tables_agree_with_their_peers_and_run_to_their_end(tables, last_row):
    done = script("speed.py", f"scans --only {tables} --scale 0.0003 --rounds 1")
    assert done.returncode in (0, 1) and "Traceback" not in done.stderr, done.stderr
    assert last_row in done.stdout and "The worst first" in done.stdout, done.stderr


def test_writing_a_table_twice_leaves_the_next_one_alone(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    speed, rest = importlib.import_module("speed"), "<!-- end -->\nText\n<!-- b -->\n<!-- end -->"
    monkeypatch.setattr(speed, "MANUAL", Path("manual.md"))
    speed.MANUAL.write_text(f"<!-- a -->\n{rest}")
    for table in ("first", "second"):
        speed.write_manual("a", table)
        assert speed.MANUAL.read_text() == f"<!-- a -->\n{table}\n\n{rest}"


REPORT = "-o report --work work --kit none --scans scans --device cpu --rounds 1"


@pytest.mark.slow
def test_the_gpu_report_saves_the_chosen_stages_in_their_order():
    assert script("gpu_report.py", f"{REPORT} --stages profile,timings").returncode == 0
    summary = json.loads(Path("report/summary.json").read_text())
    assert list(summary["stages"].items()) == [("timings", "passed"), ("profile", "passed")]
    (step,) = json.loads(Path("report/timings.json").read_text())["steps"]
    second = step["results"][0]
    assert list(second["layers"])[-1] == "conv_out.0"
    assert 0 < second["maps_ms"] == sum(layer["map_ms"] for layer in second["layers"].values())
    assert [each["agrees"] for each in step["results"] if each["precision"] == "int8"] == [True] * 3


def test_a_stage_that_hangs_is_stopped_and_keeps_what_it_printed():
    Path("own/spcli").mkdir(parents=True)
    Path("own/spcli/__init__.py").write_text("import time\nprint('so far')\ntime.sleep(60)")
    own = str(Path("own").resolve())  # The report must also keep the caller's PYTHONPATH.
    done = script("gpu_report.py", f"{REPORT} --stages doctor,tests --seconds 3", PYTHONPATH=own)
    assert done.returncode == 1
    (step,) = json.loads(Path("report/doctor.json").read_text())["steps"]
    assert (step["status"], step["output"]) == ("out of time", "so far\n")
    (step,) = json.loads(Path("report/tests.json").read_text())["steps"]
    assert step["status"] == "out of time" and step["seconds"] > 0  # It still had its share.
