"""Build spcli from this checkout, test it on a GPU and time it, within ten minutes.

    python benchmarks/gpu_report.py -o FOLDER [--stages timings,peers]

It needs no network, and imports only Python's own library: gpu_pack.py packs the rest. Each stage
runs in processes of its own with a time limit, and its result is saved as soon as it has one.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
KIT, ARCHIVE, CONTENTS = ROOT / ".gpu-kit", "kit.tar.xz", "contents.json"
TESTS = [f"backends/test_{name}.py" for name in ("cuda", "cuda_hosted", "cuda_int8", "numerics")]
TESTS += [
    "backends/test_row_layers.py",
    "compat/spconv/test_on_cuda.py",
    "engine/test_promises.py",
    "ops",
]
KEPT_OUTPUT = 200_000  # Characters, from the end.


class Report:
    def __init__(self, given: argparse.Namespace) -> None:
        self.device, self.on_gpu = given.device, given.device.startswith("cuda")
        self._folder, self._work = given.output.resolve(), given.work.resolve()
        self._scans = (given.scans or self._work / "kit/scans").resolve()
        self._rounds, self._seconds = given.rounds, given.seconds
        self._deadline = time.monotonic() + given.seconds
        own = [self._work / "site", self._work / "kit/packages"]
        paths = [*map(str, own), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "SPCLI_CUDA": "ON" if self.on_gpu else "OFF",
        }
        self.summary: dict[str, Any] = {"format_version": 2, "device": self.device, "stages": {}}
        self._stage, self._stage_ends = "", 0.0
        self._steps: list[dict[str, Any]] = []
        for folder in (self._folder, self._work):
            folder.mkdir(parents=True, exist_ok=True)

    def unpack(self, kit: Path) -> None:
        self.summary["kit"] = contents = json.loads((kit / CONTENTS).read_text())
        if contents["python"] != (here := "{}.{}".format(*sys.version_info)):
            sys.exit(f"{kit} is for Python {contents['python']}: pack it with --python {here}.")
        stamp, status = self._work / "kit/unpacked", (kit / ARCHIVE).stat()
        if not stamp.exists() or stamp.read_text() != f"{status.st_size} {status.st_mtime}":
            shutil.rmtree(stamp.parent, ignore_errors=True)
            with tarfile.open(kit / ARCHIVE, "r|xz") as tar:
                tar.extractall(stamp.parent, filter="data")
            stamp.write_text(f"{status.st_size} {status.st_mtime}")

    def run_stages(self, names: list[str]) -> None:
        """A stage may use all the time that is left, but for the shares of the later ones."""
        reserved = total = sum(STAGES[name][0] for name in names)
        for name in names:
            share, work = STAGES[name]
            reserved -= share
            self._stage, self._steps = name, []
            self._stage_ends = self._deadline - self._seconds * reserved / total
            work(self)
            if name == "build" and self.summary["stages"][name] != "passed":
                return

    def step(self, name: str, *command: object) -> bool:
        """Lines of JSON that the command appends to the file RESULTS count even if it is killed."""
        started, words = time.monotonic(), list(map(str, command))
        with tempfile.TemporaryDirectory() as scratch:
            log, results = Path(scratch, "log"), Path(scratch, "results")
            results.touch()
            words = [str(results) if word == "RESULTS" else word for word in words]
            status = self._wait_for(words, log) if shutil.which(words[0]) else "not installed"
            self._steps.append(
                {
                    "name": name,
                    "status": status,
                    "seconds": round(time.monotonic() - started, 1),
                    "results": list(map(json.loads, results.read_text().split("\n")[:-1])),
                    "output": log.read_text(errors="replace")[-KEPT_OUTPUT:]
                    if log.exists()
                    else "",
                }
            )
        self._save()
        print(f"{self._stage}: {name}: {status}", flush=True)
        return status == "passed"

    def _wait_for(self, words: list[str], log: Path) -> str:
        if (limit := self._stage_ends - time.monotonic()) <= 0:
            return "out of time"
        with log.open("w") as file:
            child = subprocess.Popen(
                words,
                cwd=self._work,
                env=self._environment,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            return "failed" if child.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:  # With all that it started, such as compilers.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def _save(self) -> None:
        worst = next((s["status"] for s in self._steps if s["status"] != "passed"), "passed")
        self.summary["stages"][self._stage] = worst
        stage = {"format_version": 2, "status": worst, "steps": self._steps}
        for name, content in ((self._stage, stage), ("summary", self.summary)):
            (self._folder / f"{name}.json").write_text(json.dumps(content, indent=1))

    def build(self) -> None:
        build, site = self._work / "build", self._work / "site"
        if self.on_gpu:
            self.step("gpus", "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv")
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(ROOT / "spcli", site / "spcli", ignore=shutil.ignore_patterns("*.so"))
        ask = [sys.executable, "-m", "pybind11", "--cmakedir"]
        found = subprocess.run(ask, env=self._environment, capture_output=True, text=True).stdout
        settings = f"-Dpybind11_DIR={found.strip()}", f"-DPython_EXECUTABLE={sys.executable}"
        for name, *arguments in (
            ("configure", "-S", ROOT, "-B", build, *settings),
            ("compile", "--build", build, "-j", os.cpu_count() or 1),
            ("install", "--install", build, "--prefix", site),
        ):
            if not self.step(name, "cmake", *arguments):
                return

    def _doctor(self) -> tuple[str, ...]:
        return sys.executable, "-m", "spcli", "doctor", "--full", "--require", self.device

    def _timer(self, what: str, rounds: int) -> tuple[object, ...]:
        script = sys.executable, ROOT / "benchmarks/on_gpu.py", self._scans, "--device", self.device
        return *script, "--only", what, "--rounds", rounds, "--results", "RESULTS"

    def _under(self, name: str, tool: tuple[object, ...], command: tuple[object, ...]) -> None:
        if self.on_gpu:
            self.step(name, *tool, *command)
        else:
            self.step(f"{name}, rehearsed without {tool[0]}", *command)

    def doctor(self) -> None:
        self.step("doctor", *self._doctor())

    def timings(self) -> None:
        self.step("spcli", *self._timer("spcli", self._rounds))

    def tests(self) -> None:
        chosen = *(ROOT / "tests" / name for name in TESTS), "-k", self.device.partition(":")[0]
        self.step("pytest", sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *chosen)

    def sanitizers(self) -> None:
        for tool in ("memcheck", "racecheck"):
            sanitizer = "compute-sanitizer", "--tool", tool, "--error-exitcode", 9
            self._under(tool, sanitizer, self._doctor())

    def peers(self) -> None:
        # Triton comes last, since it compiles and tunes its kernels on their first calls.
        for peer in ("spconv", "torch", *(["spconv-triton"] if self.on_gpu else [])):
            self.step(peer, *self._timer(peer, self._rounds))

    def scripts(self) -> None:
        self.step("spconv", *self._timer("scripts", self._rounds))

    def profile(self) -> None:
        sections = ("SpeedOfLight", "Occupancy", "LaunchStats")
        profiler = "ncu", "--clock-control", "none", "--print-summary", "per-kernel"
        self._under(
            "kernels",
            (*profiler, *(f"--section={name}" for name in sections)),
            self._timer("once", 1),
        )


# In their order, with each one's share of the default 570 seconds.
STAGES: dict[str, tuple[int, Callable[[Report], None]]] = {
    "build": (150, Report.build),
    "doctor": (30, Report.doctor),
    "timings": (50, Report.timings),
    "peers": (100, Report.peers),
    "scripts": (60, Report.scripts),
    "tests": (80, Report.tests),
    "sanitizers": (70, Report.sanitizers),
    "profile": (30, Report.profile),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--stages", default=",".join(STAGES), help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="cpu rehearses this without a GPU")
    parser.add_argument(
        "--kit", type=Path, default=KIT, help="without it, what is installed is used"
    )
    parser.add_argument("--scans", type=Path, help="in place of the kit's")
    parser.add_argument("--work", type=Path, default=ROOT / "build/gpu-report", help="it is reused")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=570, help="for all stages together")
    given = parser.parse_args()
    chosen = given.stages.split(",")
    if unknown := [name for name in chosen if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}. The stages are {', '.join(STAGES)}")
    packed = (given.kit / CONTENTS).exists()
    if not (packed or given.scans) and {"timings", "peers", "scripts", "profile"} & set(chosen):
        parser.error(f"there is no kit in {given.kit}: run gpu_pack.py, or give --scans")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = Report(given)
    if packed:
        report.unpack(given.kit)
    report.run_stages([name for name in STAGES if name in chosen])
    print(f"The results are in {given.output}.")
    return int(set(report.summary["stages"].values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
