"""Build spcli from this checkout, test it on a GPU, time it, and write one report to send in.

    python benchmarks/gpu_report.py [-o gpu-report.json]

It uses no network, changes nothing in the environment, and stops within ten minutes. It needs nvcc,
CMake, and the packages that `pip install '.[test]'` brings.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOTAL_SECONDS = 570
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")


_OBJECT = re.compile(r"^\{\n.*?^\}$", re.MULTILINE | re.DOTALL)


def _objects(output: str) -> list[Any]:
    """The indented JSON objects, among which a peer may print remarks of its own."""
    return [json.loads(text) for text in _OBJECT.findall(output)]


class Report:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._deadline = scratch, time.monotonic() + TOTAL_SECONDS
        self._environment = {"CUDAARCHS": "native", **os.environ, "SPCLI_CUDA": "ON"}
        self._environment["PYTHONPATH"] = str(scratch / "site")
        self.steps: dict[str, dict[str, Any]] = {}

    def run(self, name: str, limit: float, *command: object) -> bool:
        started = time.monotonic()
        limit = max(0.1, min(limit, self._deadline - started))
        step: dict[str, Any] = {"status": "failed"}
        try:
            done = subprocess.run(
                list(map(str, command)),
                cwd=self._scratch,
                env=self._environment,
                capture_output=True,
                text=True,
                timeout=limit,
            )
        except FileNotFoundError:
            step["status"] = "not installed"
        except subprocess.TimeoutExpired as stopped:
            step |= {"status": "out of time", "results": _objects((stopped.stdout or b"").decode())}
        else:
            step["status"] = "failed" if done.returncode else "passed"
            step["output"] = (_OBJECT.sub("", done.stdout) + done.stderr)[-6000:]
            step["results"] = _objects(done.stdout)
        self.steps[name] = step | {"seconds": round(time.monotonic() - started, 1)}
        print(f"{name}: {step['status']}", file=sys.stderr)
        return bool(step["status"] == "passed")

    def build(self) -> bool:
        import pybind11

        build, site = self._scratch / "build", self._scratch / "site"
        shutil.copytree(ROOT / "spcli", site / "spcli", ignore=shutil.ignore_patterns("*.so"))
        settings = (
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DPython_EXECUTABLE={sys.executable}",
        )
        return (
            self.run("configure", 60, "cmake", "-S", ROOT, "-B", build, *settings)
            and self.run("build", 240, "cmake", "--build", build, "-j", os.cpu_count() or 1)
            and self.run("install", 20, "cmake", "--install", build, "--prefix", site)
        )

    def fill(self, device: str) -> None:
        self.run(
            "gpus", 20, "nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv"
        )
        if not self.build():
            return
        doctor = sys.executable, "-m", "spcli", "doctor", "--full", "--require", device
        self.run("doctor", 60, *doctor, "--json")
        devices = [
            d for result in self.steps["doctor"].get("results", ()) for d in result["devices"]
        ]
        if not any(d["name"].startswith(device) and d["status"] != "unavailable" for d in devices):
            return
        tests = (ROOT / "tests" / f"test_{name}.py" for name in ("cuda", "numerics", "promises"))
        self.run(
            "tests",
            120,
            sys.executable,
            "-m",
            "pytest",
            *tests,
            "-k",
            device,
            "-p",
            "no:cacheprovider",
        )
        benchmark = sys.executable, ROOT / "benchmarks/on_gpu.py", "--device", device
        rounds = 20 if device.startswith("cuda") else 1
        self.run("benchmark", 240, *benchmark, "--rounds", rounds)
        for tool in SANITIZERS:
            self.run(tool, 60, "compute-sanitizer", "--tool", tool, "--error-exitcode", 9, *doctor)


def main() -> int:
    parser = argparse.ArgumentParser(description="Build, test and time spcli on a GPU.")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--device", default="cuda", help="cpu tries this script without a GPU")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(Path(scratch))
        report.fill(arguments.device)
    content = {"format_version": 1, "device": arguments.device, "steps": report.steps}
    arguments.output.write_text(json.dumps(content, indent=2))
    print(f"Wrote {arguments.output}.")
    return int(any(step["status"] != "passed" for step in report.steps.values()))


if __name__ == "__main__":
    sys.exit(main())
