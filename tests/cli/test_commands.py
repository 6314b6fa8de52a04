import hashlib
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.networks import assert_same_bits, write_config

import spcli
from spcli.backends.devices import cpu_devices
from spcli.cli.main import COMMANDS

DOWN = {"name": "down", "op": "conv", "out": 3, "kernel": [3, 2, 1], "stride": 2}
SAMPLE = "sample:street"


def write_scan(path, seed=0):
    Path(path).parent.mkdir(exist_ok=True)
    np.random.default_rng(seed).uniform(0, [1, 1, 0.3, 1], (2000, 4)).astype("f4").tofile(path)


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_json(cli, command):
    text = cli(command, "--help").out
    assert f"  spcli {command} " in text.partition("Examples:")[2]
    assert "--json" in text or command == "exec"  # Its standard output is the script's.


def test_run_reports_points_and_layers_and_says_that_weights_are_seeded(cli):
    done = cli("run", "second", SAMPLE, "-o", "out.npz", "--verbose")
    assert done.out.index("out of range") < done.out.index("conv_input") < done.out.index("out.npz")
    assert "seeded" in done.err
    (file,) = cli("run", "second", SAMPLE, "--json").json["files"]
    assert sum(file["point_counts"].values()) == file["points"] == len(spcli.read_cloud(SAMPLE))


def test_the_results_file(cli):
    write_scan("scan.bin")
    config = write_config([DOWN], voxelize={"size": 0.1, "range": [-1, 0, 0, 1, 1, 0.5]})
    cli("run", config, "scan.bin", "-o", "out.npz", "--field", "z=z/2", "--crop", "0,0,0,1,0.9,1")
    stored = np.load("out.npz", allow_pickle=False)
    assert (stored["down/coords"].dtype, stored["down/features"].dtype) == (np.int32, np.float32)
    assert stored["down/coords"].tolist() == sorted(stored["down/coords"].tolist())
    assert stored["down/stride"].tolist() == [2, 2, 2]
    assert stored["down/offset"].tolist() == [1, 0.5, 0]
    assert stored["down/shape"].tolist() == [9, 5, 3]
    y = np.fromfile("scan.bin", "f4")[1::4].astype("f8")
    rows = stored["point_voxel"]
    np.testing.assert_array_equal(rows >= 0, y < 0.9)
    np.testing.assert_array_equal(stored["input/coords"][rows[y < 0.9], 2], y[y < 0.9] // 0.1)
    meta = json.loads(stored["meta"].item())
    assert (meta["format_version"], meta["layers"], meta["precision"]) == (1, ["down"], "fp32")
    assert (meta["grid_origin"], meta["voxel_size"]) == ([-1, 0, 0], [0.1] * 3)
    assert meta["input"]["sha256"] == hashlib.sha256(Path("scan.bin").read_bytes()).hexdigest()
    assert meta["adjustments"]["fields"] == {"z": "z/2"}
    assert meta["adjustments"]["crop"] == [0, 0, 0, 1, 0.9, 1]


def test_voxelizing_first_and_the_library_give_the_same_bits(cli):
    cli("run", "second", SAMPLE, "--tap", "conv2", "-o", "direct.npz")
    cli("voxelize", SAMPLE, "-c", "second", "-o", "voxels.npz")
    cli("run", "second", "voxels.npz", "--tap", "conv2", "-o", "later.npz")
    model = spcli.Model.load("second", weights=None, device="cpu", precision="fp32", threads=2)
    voxels = model.voxelize(spcli.read_cloud(SAMPLE, fields=None, dtype=None))
    for name in ("direct.npz", "later.npz"):
        results = spcli.read_results(name)
        assert_same_bits(results.tensors, model.run(voxels.tensor, taps=["input", "conv2"]))
        np.testing.assert_array_equal(results.point_voxel, voxels.point_voxel)


@pytest.mark.parametrize("inputs", [["scans"], ["scans/*.bin"], ["scans/a.bin", "scans/b.bin"]])
def test_a_batch_goes_on_past_a_bad_file(cli, inputs):
    write_scan("scans/b.bin")
    Path("scans/a.bin").write_bytes(bytes(7))
    assert "a.bin" in cli("run", "second", *inputs, "-o", "out", code=3).err
    assert {path.name for path in Path("out").iterdir()} == {"b.npz", "manifest.jsonl"}


def test_info(cli):
    grid = np.argwhere(np.ones((30, 20, 1))) * 0.25
    np.save("grid.npy", np.vstack([grid, [[np.nan, 99, 99]]]))
    (file,) = cli("info", "grid.npy", "--json").json["files"]
    assert (file["path"], file["points"], file["finite"]) == ("grid.npy", 601, 600)
    assert (file["fields"], file["min"], file["max"]) == (list("xyz"), [0] * 3, [7.25, 4.75, 0])
    assert file["spacing"] == 0.25 <= file["suggested_voxel_size"] <= 1
    assert "50%" in cli("info", "grid.npy").out


def test_users_text_stays_text(cli):
    np.savez("a.npz", x=[0], y=[0], z=[0], **{"[red]": [1], "\x1b[2J": [2]})
    shown = cli("info", "a.npz").out
    assert "[red]" in shown
    assert "\x1b" not in shown


def test_bench_counts_only_the_pairs_that_exist(cli):
    config = write_config([{"op": "subm_conv", "out": 5, "kernel": 3}])
    bench = ("bench", config, "random:shape=4x6,channels=2,density=1", "--repeat", 2)
    (file,) = cli(*bench, "--json").json["files"]
    assert (file["flops"], len(file["runs"])) == (2 * (10 * 16) * 2 * 5, 2)
    assert "GFLOP/s" in cli(*bench).out


def test_doctor_runs_each_device_and_notices_a_wrong_one(cli, monkeypatch):
    devices = cli("doctor", "--json").json["devices"]
    assert [device["name"] for device in devices if device["status"] == "ok"][
        : len(cpu_devices())
    ] == cpu_devices()
    monkeypatch.setattr("spcli.backends.cpu.CpuBackend.values", lambda _, values: values * 1.001)
    assert "wrong" in cli("doctor", code=1).out


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["second", "absent.bin"], ["absent.bin", "No such file"]),
        (["secnod", SAMPLE], ["Did you mean 'second'"]),
        (["second", "sample:stret"], ["Did you mean 'street'"]),
        (["second", "random:shape=8"], ["two to four sizes"]),
        (["second", "random:channels=3"], ["3 channels", "takes 4"]),
        (["second", SAMPLE, "--tap", "conv9"], ["no layer 'conv9'"]),
        (["second", SAMPLE, "--device", "cuda:77"], ["cuda:77"]),
        (["second", SAMPLE, "--device", "cpu:mmx"], ["cpu:mmx", "cpu:portable"]),
        (["second", SAMPLE, "--precision", "int4"], ["int4", "bf16"]),
        (["second", SAMPLE, "--precision", "int8"], ["int8", "spcli quantize"]),
        (["second", SAMPLE, "--threads", "0"], ["0 threads"]),
        (["second", SAMPLE, "--transform", "1,2,3"], ["--transform", "4x4"]),
        (["second", SAMPLE, "--crop", "0,0,0,1,1,-1"], ["--crop", "not a box"]),
        (["centerpoint", "scan.bin"], ["scan.bin", "x, y, z, intensity", "--field time=0"]),
        (["second", "cut.bin"], ["cut.bin", "whole number"]),
        (["second", "twice.npz"], ["twice.npz", "duplicate sites", "[0, 1, 2, 3]"]),
        (["second", "outside.npz"], ["outside.npz", "outside the shape"]),
    ],
)
def test_bad_input_is_refused(cli, arguments, says):
    write_scan("scan.bin")
    Path("cut.bin").write_bytes(Path("scan.bin").read_bytes()[:-4])
    np.savez("twice.npz", coords=[[0, 1, 2, 3]] * 2, features=np.ones((2, 4)))
    np.savez("outside.npz", coords=[[0, 1, 2, 3]], features=np.ones((1, 4)), shape=[3, 3, 3])
    cli.refuses("run", *arguments, "-o", "out.npz", says=says)


def test_an_input_is_never_overwritten(cli):
    cli("voxelize", SAMPLE, "-c", "second", "-o", "in.npz")
    cli.refuses("run", "second", "in.npz", "-o", "./in.npz", says=["overwrite an input"])


def test_a_write_that_runs_out_of_room_leaves_the_earlier_file():
    Path("out.npz").write_text("earlier")
    done = python(
        *("-m", "spcli", "run", "second", SAMPLE, "-o", "out.npz"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert done.returncode == 2
    assert done.stderr.endswith("error: cannot write out.npz: File too large\n")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out.npz", "earlier")]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["run", "second", SAMPLE], {"torch", "open3d", "laspy", "spcli._cuda"}),
        (["--help"], {"numpy"}),
    ],
)
def test_heavy_imports_are_lazy(arguments, unwanted):
    done = python("-X", "importtime", "-m", "spcli", *arguments, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & unwanted


@pytest.mark.slow
def test_doctor_in_full_and_a_required_device(cli, monkeypatch):
    assert "1 to 131 channels" in cli("doctor", "--full", "--require", "cpu:portable").out
    assert "cuda:77 is required" in cli("doctor", "--require", "cuda:77", code=2).err

    def softmax(self, features):
        return features * self.threads

    monkeypatch.setattr("spcli.backends.cpu.CpuBackend.softmax", softmax)
    cli("doctor", "--threads", 2)
    assert "wrong in fp32" in cli("doctor", "--threads", 2, "--full", code=1).out


def test_an_install_without_cuda_says_how_to_add_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "spcli._cuda", None)
    cli.refuses("run", "second", SAMPLE, "--device", "cuda", says=["cuda:0", "nvcc"])


def test_without_open3d_or_a_screen(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    cli.refuses("info", SAMPLE, "--normals", says=["--normals needs Open3D"])
    cli.refuses("view", SAMPLE, says=["-o FILE.png"])
    cli("view", SAMPLE, "-o", "a.png")


@pytest.mark.parametrize("suffix", ["pcd", "ply", "laz"])
def test_a_header_that_claims_a_trillion_points_is_refused_within_a_gigabyte(cli, suffix):
    write_scan("scan.bin")
    cli("convert", "scan.bin", path := Path(f"a.{suffix}"))
    content, claim = path.read_bytes(), 10**12
    if suffix == "laz":
        path.write_bytes(content[:247] + claim.to_bytes(8, "little") + content[255:])
    else:
        path.write_bytes(content[:400].replace(b" 2000\n", b" %d\n" % claim) + content[400:])
    limit = resource.RLIMIT_AS, (2**30, 2**30)
    few_threads = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = python(
        "-m", "spcli", "info", path, preexec_fn=lambda: resource.setrlimit(*limit), env=few_threads
    )
    assert done.returncode == 2
    assert "1,000,000,000,000 points" in done.stderr
