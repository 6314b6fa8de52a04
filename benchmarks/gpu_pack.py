"""Pack all that gpu_report.py needs on a machine without a network.

    python benchmarks/gpu_pack.py [--python 3.12] [--scans SCANS]

That machine must have nvcc, CMake, NumPy and torch. The kit holds every other package, the scans,
and spconv's CUDA build and spconv-triton as peers. It goes into `.gpu-kit`, which git ignores.
"""

import argparse
import json
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import tomllib
from gpu_report import ARCHIVE, CONTENTS, KIT, ROOT
from scan_files import SCANS

# The dependencies of spcli that the report's commands import. The rest read other file formats.
NEEDED = "filelock ml-dtypes msgspec psutil pyyaml rich safetensors typer"
TOOLS = ("laspy", "pybind11", "pytest")  # What the build and the tests import.
PEERS = {"cuda": "spconv-cu126==2.3.8", "cpu": "spconv==2.3.8"}
BESIDE_TORCH = ("numpy", "sympy", "mpmath")  # Large, and present wherever torch is.


def requirements() -> list[str]:
    stated = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [*(line for line in stated if line.startswith(tuple(NEEDED.split()))), *TOOLS]


def download(folder: Path, python: str, machine: str, device: str) -> list[Path]:
    tags = [f"manylinux_2_{glibc}_{machine}" for glibc in range(17, 29)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(folder)]
    pip += ["--only-binary=:all:", f"--python-version={python}"]
    pip += [f"--platform={tag}" for tag in (*tags, f"manylinux2014_{machine}")]
    # spconv publishes wheels for x86-64 alone.
    peers = [PEERS[device]] if machine == "x86_64" else []
    subprocess.run([*pip, *requirements(), *peers], check=True)
    if device == "cuda":  # It depends on torch alone.
        subprocess.run([*pip, "--no-deps", "spconv-triton"], check=True)
    return sorted(w for w in folder.glob("*.whl") if w.name.split("-")[0] not in BESIDE_TORCH)


def simulate_scans(folder: Path) -> None:
    """One simulated 64-beam sweep, in the layout of each real scan."""
    import numpy as np

    simulate = [sys.executable, f"{ROOT}/samples/simulate.py", "street", f"{folder}/sweep.npz"]
    subprocess.run([*simulate, "--beams", "64", "--steps", "2048"], check=True)
    with np.load(folder / "sweep.npz") as sweep:
        fields = {"time": np.zeros(len(sweep["x"])), **sweep}
    (folder / "sweep.npz").unlink()
    for name, layout in SCANS.values():
        columns = [fields[key] for key in layout.get("fields", "x,y,z,intensity").split(",")]
        np.stack(columns, axis=1).astype(layout.get("dtype", "float32")).tofile(folder / name)


def compress(folder: Path, target: Path) -> None:
    """spconv repeats its kernels for each architecture, which only a long window can see."""
    window = {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 128 << 20}
    window |= {"lc": 2, "lp": 2, "pb": 4}  # Its instructions have 16 bytes each.
    with lzma.open(target, "wb", filters=[window]) as file, tarfile.open(None, "w|", file) as tar:
        for part in sorted(folder.iterdir()):
            tar.add(part, part.name)


def checkout_bytes() -> int:
    """Of the files that git does not ignore, which are sent along with the kit."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    files = (
        ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    )
    return sum(file.stat().st_size for file in files if file.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=KIT)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="the target's")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    parser.add_argument("--scans", type=Path, help="real scans; else a sweep is simulated")
    parser.add_argument("--device", default="cuda", choices=PEERS, help="cpu is for a rehearsal")
    parser.add_argument("--most-mib", type=int, default=64, help="of the kit and the checkout")
    given = parser.parse_args()
    room = (given.most_mib << 20) - checkout_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        contents, archive = Path(scratch, "contents"), Path(scratch, ARCHIVE)
        (contents / "scans").mkdir(parents=True)
        if given.scans is None:
            simulate_scans(contents / "scans")
        for name, _ in SCANS.values() if given.scans else ():
            shutil.copyfile(given.scans / name, contents / "scans" / name)
        wheels = download(Path(scratch, "wheels"), given.python, given.machine, given.device)
        for wheel in wheels:  # Unzipped, they compress to half the size.
            with zipfile.ZipFile(wheel) as zipped:
                zipped.extractall(contents / "packages")
        compress(contents, archive)
        if (size := archive.stat().st_size) > room:
            sys.exit(
                f"The kit takes {size / 2**20:.1f} MiB, and --most-mib leaves {room / 2**20:.1f}."
            )
        given.output.mkdir(parents=True, exist_ok=True)
        shutil.move(archive, given.output / ARCHIVE)
    described = {
        "format_version": 1,
        "python": given.python,
        "scans": "real" if given.scans else "simulated",
        "wheels": [wheel.name for wheel in wheels],
    }
    (given.output / CONTENTS).write_text(json.dumps(described, indent=1))
    print(f"Wrote {given.output}: {len(wheels)} packages and the scans, {size / 2**20:.1f} MiB.")


if __name__ == "__main__":
    main()
