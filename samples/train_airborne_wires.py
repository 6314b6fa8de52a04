"""Teach `airborne` that wires side by side are no roof, and keep its other answers.

    python samples/train_airborne_wires.py WORK

WORK is the folder that train_airborne.py has filled. The model is written to WORK/wires/model.
Training on all the true classes also finds these wires, but then takes treetops for wires too.
"""

import argparse
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from survey_simulator import heavily_cluttered
from survey_simulator.clutter import RETURNS, WIRE, Points

import spcli

# A code that several classes list leaves the choice among them to the starting model.
NO_WIRE, ANY_CLASS = 100, 101
ASPRS = np.array([2, 3, 4, 5, 6, 1, 7, 18, WIRE, 15])
TRUTH = [[code, ANY_CLASS] + [NO_WIRE] * (code != WIRE) for code in ASPRS.tolist()]
CORRECTED = (1, 6, WIRE)  # A wire that is taken for anything else, such as a tree, may stay so.
DRAWS, HARDEST, FEWEST_GROUND_POINTS = 1200, 200, 500
# `train` draws equally often from each argument, so these are the folders' shares.
SHARES = {"hard": 5, "striped": 4, "cluttered": 1, "dense": 3, "draped": 1, "forest": 1}
SHARES |= {"halls": 1, "difficult-survey": 1}
SETTINGS = {
    "classes.truth": TRUTH,
    "training.voxels": 28_000,
    "training.thin": 0.05,
    "training.balance": 0,
    "training.rate": 0.006,
}


def relabelled(survey: Points, model: spcli.Model) -> tuple[dict[str, Any], float]:
    """The survey with this training's codes, and the share of its points that it would correct."""
    voxels = model.voxelize(spcli.PointCloud(survey))
    answers = ASPRS[model.run(voxels.tensor)["scores"].features.argmax(axis=1)][voxels.point_voxel]
    codes = np.where(np.isin(answers, CORRECTED), WIRE, ANY_CLASS).astype(np.uint8)
    codes[survey["classification"] != WIRE] = NO_WIRE
    is_wrong = np.where(answers == WIRE, codes == NO_WIRE, codes == WIRE)
    return survey | {"classification": codes}, is_wrong.mean()


def in_stripes(survey: Points, rng: np.random.Generator) -> Points:
    """As a scanner whose lines lie far apart sees it. There a roof looks much like wires."""
    angle, spacing = rng.uniform(0, np.pi), rng.uniform(1, 3)
    across = survey["x"] * np.cos(angle) + survey["y"] * np.sin(angle)
    is_kept = across % spacing < rng.uniform(0.2, 0.6)
    return {name: values[is_kept] for name, values in survey.items()}


def write_hard(work: Path, folder: Path, model: spcli.Model, is_striped: bool) -> None:
    """Draw power lines over surveys without return numbers, and keep the hardest."""
    rng, shares = np.random.default_rng(3), {}
    kinds = ("draped", "halls", "survey") if is_striped else ("survey", "difficult-survey")
    paths = sorted(path for name in kinds for path in (work / name).iterdir())
    for index, path in enumerate(rng.choice(np.array(paths), DRAWS)):
        survey = dict(np.load(path))
        survey |= {name: 0 * survey[name] for name in RETURNS}
        survey = in_stripes(survey, rng) if is_striped else survey
        if (survey["classification"] == 2).sum() < FEWEST_GROUND_POINTS:
            continue
        if not is_striped or index % 4 == 0:
            survey = heavily_cluttered(survey, rng)
        lesson, shares[index] = relabelled(survey, model)
        np.savez(folder / str(index), **lesson)
        if len(shares) > HARDEST:
            del shares[easiest := min(shares, key=shares.__getitem__)]
            (folder / f"{easiest}.npz").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("-w", "--weights", default="airborne")
    parser.add_argument("--steps", default="3000")
    args = parser.parse_args()
    home = args.work / "wires"
    if not (home / "model").exists():
        warnings.simplefilter("ignore", spcli.SpcliWarning)
        model = spcli.Model.load("airborne", None if args.weights == "airborne" else args.weights)
        for name in SHARES:
            (home / name).mkdir(parents=True, exist_ok=True)
            for path in (args.work / name).glob("*.npz"):
                np.savez(home / name / path.name, **relabelled(dict(np.load(path)), model)[0])
        write_hard(args.work, home / "hard", model, is_striped=False)
        write_hard(args.work, home / "striped", model, is_striped=True)
    folders = [home / name for name, share in SHARES.items() for _ in range(share)]
    command = [sys.executable, "-m", "spcli", "train", "airborne", *folders, "-w", args.weights]
    command += ["-o", home / "model", "--steps", args.steps, "--threads", "1"]
    command += [f"--set={key}={value}" for key, value in SETTINGS.items()]
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
