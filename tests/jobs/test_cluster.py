"""Jobs on a real Dask scheduler and workers, all bound to 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.jobs import (
    deep_unet,
    manifest,
    outputs,
    redone,
    start,
    terrain,
    unet,
    wait_until,
    write_las,
    write_sweeps,
)

import spcli

distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.slow

LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


@pytest.fixture
def cluster(tmp_path_factory):
    """Its processes work in another folder than the job's. Gives its address and its workers."""
    home = tmp_path_factory.mktemp("cluster")

    def launch(part, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{part}", *LOOPBACK, *options]
        command += ["--scheduler-file", "address.json"]
        return subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL)

    processes = [launch("scheduler", "--port", "0")]
    processes += [
        launch("worker", "--no-nanny", "--nthreads", count, "--memory-limit", "0") for count in "12"
    ]
    try:
        with distributed.Client(scheduler_file=home / "address.json", timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def without_times(folder):
    return {name: entry | {"seconds": 0} for name, entry in manifest(folder).items()}


def test_a_worker_is_killed_in_mid_job(cli, cluster):
    address, workers = cluster
    spcli.Model.load(unet(), seed=3).save_weights("w.safetensors")
    job = "run", "net.yaml", write_sweeps(40, points=20_000), "-w", "w.safetensors"
    cli(*job, "-o", "here")
    with start(*job, "-o", "there", "--cluster", address) as running:
        wait_until(lambda: len(list(Path().glob("there/*/*.npz"))) >= 8)
        workers[1].kill()
        assert len(list(Path().glob("there/*/*.npz"))) < 40
        errors = running.communicate()[1]
    assert running.returncode == 0, errors
    assert outputs("there") == outputs("here")
    assert without_times("there") == without_times("here")
    files = cli(*job, "-o", "here", "--cluster", address, "--json").json["files"]
    assert all(file["skipped"] for file in files)


def test_tiles_mosaics_and_bad_files(cli, cluster):
    rows = terrain(0, 5000)
    for index, half in enumerate((rows[rows[:, 0] < 2], rows[rows[:, 0] >= 2])):
        write_las(f"in/{index}.laz", half)
    write_las("in/bad.laz", rows, corner=(900, 0, 0))
    Path("in/bad.laz").write_bytes(Path("in/bad.laz").read_bytes()[:-500])
    single = "run", deep_unet(), "in/0.laz"
    cli(*single, "-o", "here.npz")
    report = cli(*single, "-o", "there.npz", "--tile", 4, "--cluster", cluster[0], "--json").json
    assert report["files"][0]["tiles"] > 4
    assert Path("there.npz").read_bytes() == Path("here.npz").read_bytes()
    job = "run", "net.yaml", "in", "--seed", 0, "--mosaic", "--tile", 6, "--format", "laz"
    cli(*job, "-o", "here", code=3)
    assert "bad.laz" in cli(*job, "-o", "there", "--cluster", cluster[0], code=3).err
    assert outputs("there") == outputs("here")
    assert sorted(outputs("there")) == ["0.laz", "1.laz"]
    dropping = "--crop", "0,0,0,1,1,1", "--min-kept", 0.9, "--cluster", cluster[0]
    cli.refuses(*single, *dropping, says=["--min-kept 0.9"])


def test_ctrl_c_takes_the_job_off_the_cluster_and_losing_every_worker_ends_it(cli, cluster):
    address, workers = cluster
    job = "run", unet(), write_sweeps(50, points=20_000), "-o", "out"
    prelude = """
import signal, spcli.jobs.cluster
signal.signal(signal.SIGINT, signal.default_int_handler)
spcli.jobs.cluster._LOST_WORKERS_SECONDS = 2
"""

    def written():
        return len(list(Path().glob("out/*/*.npz")))

    with start(*job, "--cluster", address, prelude=prelude) as running:
        wait_until(lambda: written() >= 2)
        running.send_signal(signal.SIGINT)
        errors = running.communicate(timeout=60)[1]
    assert running.returncode == 130
    assert "error" not in errors.lower(), errors
    assert not any(Path("out").rglob(".*"))
    with distributed.Client(address) as client:
        plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert "spcli" not in str(plugins)

    before = written()
    with start(*job, "--cluster", address, prelude=prelude) as running:
        wait_until(lambda: written() > before)
        for worker in workers:
            worker.kill()
        errors = running.communicate(timeout=60)[1]
    assert running.returncode == 2
    assert errors.index("no worker is left. Waiting 2 s") < errors.index("again to resume")
    assert 0 < len(redone(cli, *job)) < 50 - before
    assert len(outputs("out")) == 50


def test_a_worker_with_a_small_share_of_its_machine_is_pointed_out(cli):
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": "600MiB"}
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        **options, **addresses, worker_dashboard_address="127.0.0.1:0"
    ) as small:
        job = "run", unet(), write_sweeps(1), "--cluster", small.scheduler_address
        assert "--memory-limit 0" in cli(*job).err


def test_a_local_cluster_passes_warnings_on(cli):
    job = "voxelize", write_sweeps(3), "--size", 0.01
    here = cli(*job, "-o", "here", "--json").json
    with start(*job, "-o", "there", "--cluster", "local", "--json") as running:
        out, errors = running.communicate()
    assert running.returncode == 0, errors
    assert outputs("there") == outputs("here")
    assert len(json.loads(out)["warnings"]) == len(here["warnings"]) == 3


def test_ctrl_c_at_a_terminal_ends_a_local_cluster_quietly():
    job = "run", unet(), write_sweeps(200), "-o", "out", "--cluster", "local"
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with start(*job, prelude=prelude, start_new_session=True) as running:
        wait_until(lambda: any(Path().glob("out/*/*.npz")))
        os.killpg(running.pid, signal.SIGINT)
        errors = running.communicate(timeout=60)[1]
    assert running.returncode == 130
    assert "Traceback" not in errors
    assert not any(Path("out").rglob(".*"))


def test_no_scheduler_there(cli, monkeypatch):
    monkeypatch.setattr("spcli.jobs.cluster._CONNECT_SECONDS", 1)
    job = "run", unet(), write_sweeps(2), "-o", "out", "--cluster"
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        cli.refuses(*job, address, says=[address, "scheduler"])
