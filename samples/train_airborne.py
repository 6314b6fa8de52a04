"""Train the preset `airborne` on real surveys, on those draped over hills, and on simulated ones.

    python samples/train_airborne.py REAL -o WORK

REAL has a folder of labelled surveys for each entry of `REAL_FOLDERS`. Training starts from the
preset's weights, or from those of `-w`. The model is written to WORK/model, and the same command
resumes.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from simulate import write_random
from survey_simulator import draped, heavily_cluttered

import spcli

# For each folder: the code that replaces its class 1, and the draped pieces of each survey.
REAL_FOLDERS = {
    "dense": (1, 4),
    "thinned": (1, 10),
    "vegetation_in_1": (101, 8),
    "ground_in_1": (102, 5),
}
SIMULATED = {"survey": 70, "difficult-survey": 150, "mine": 30, "forest": 110, "halls": 100}
FIELDS = ("x", "y", "z", "classification", "return_number", "number_of_returns")
# `train` draws equally often from each argument, so these are the folders' shares.
SHARES = {"dense": 3, "thinned": 1, "mixed": 1, "draped": 3, "cluttered": 4}
SHARES |= {"survey": 1, "difficult-survey": 4, "mine": 1, "forest": 5, "halls": 3}
SETTINGS = {
    "classes.truth": "[[2,102],[3,101,102],[4,101,102],[5,101,102],[6,67],[1,17,26,64,101,102],"
    "[7],[18],[14],[15]]",
    "training.voxels": 28_000,
    "training.thin": 0.02,
    "training.balance": 0.06,
    "training.rate": 0.012,
}


def write_real(real: Path, work: Path) -> None:
    rng = np.random.default_rng(1)
    for name, (code, pieces) in REAL_FOLDERS.items():
        for path in sorted((real / name).iterdir()):
            cloud = spcli.read_cloud(path)
            codes = cloud["classification"]
            survey: dict[str, Any] = {field: cloud[field] for field in FIELDS}
            survey["classification"] = np.where(codes == 1, np.uint8(code), codes)
            np.savez(work / (name if code == 1 else "mixed") / path.stem, **survey)
            for index in range(pieces):
                piece: dict[str, Any] = draped(survey, rng)
                np.savez(work / "draped" / f"{path.stem}_{index}", **piece)


def write_cluttered(work: Path) -> None:
    rng = np.random.default_rng(2)
    for name in ("draped", "difficult-survey", "survey"):
        for path in sorted((work / name).iterdir())[:: 1 if name == "draped" else 2]:
            survey = dict(np.load(path))
            if (survey["classification"] == 2).any():
                cluttered: dict[str, Any] = heavily_cluttered(survey, rng)
                np.savez(work / "cluttered" / f"{name}_{path.name}", **cluttered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("-w", "--weights", default="airborne")
    parser.add_argument("--steps", default="4000")
    args = parser.parse_args()
    work = args.output
    if not (work / "model").exists():
        for name in SHARES:
            (work / name).mkdir(parents=True, exist_ok=True)
        write_real(args.real, work)
        for seed, (kind, count) in enumerate(SIMULATED.items()):
            for index in range(count):
                write_random(kind, work / kind, seed, index)
        write_cluttered(work)
    folders = [work / name for name, share in SHARES.items() for _ in range(share)]
    command = [sys.executable, "-m", "spcli", "train", "airborne", *folders]
    command += ["-w", args.weights, "-o", work / "model", "--steps", args.steps, "--threads", "1"]
    command += ["--trust-labels", *(f"--set={key}={value}" for key, value in SETTINGS.items())]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
