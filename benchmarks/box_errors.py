"""How far low precisions move a detector's boxes. `compare` takes its tolerances from this.

    python benchmarks/box_errors.py train FOLDER [--scenes 500]
    python benchmarks/box_errors.py measure CONFIG FOLDER -w QUANTIZED [options of `spcli run`]

`train` fits a small detector to simulated scenes of cars and people, and calibrates it for int8. It
writes detector.yaml, int8.safetensors and scenes/, which has only scenes that it has not seen.

`measure` runs a detector in each precision. Its errors are against fp32, over the pairs of boxes
that have one class and an IoU above 0.7, in the units of docs/diffing.md. A box that is turned
by over 135 degrees counts as reversed, and is left out of the headings.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from measure import SPCLI, print_markdown

import spcli
from spcli import nn
from spcli.data.boxes import Boxes
from spcli.data.tensor import Array
from spcli.detection.overlap import Footprints
from spcli.io.boxes import read_boxes

SIZES = {"car": (4.2, 1.8, 1.5), "person": (0.7, 0.7, 1.7)}
HEADS = {"hm": 2, "center": 2, "center_z": 1, "dim": 3, "rot": 2}
CELLS, CELL_SIZE, STEPS = 40, 0.8, 1200
FIELDS = ("score", "center", "size", "heading", "velocity")

TrueBox = tuple[int, Array, Array, float]  # The class, x and y, the size and the heading.


def scene(seed: int) -> tuple[Array, list[TrueBox]]:
    """Flat ground, up to 14 objects of 4 to 150 points each, and 8 bushes."""
    rng = np.random.default_rng(seed)
    parts = [np.c_[rng.uniform(0, 32, (1500, 2)), rng.normal(0, 0.03, 1500)]]
    boxes: list[TrueBox] = []
    for _ in range(14):
        kind = int(rng.random() < 0.35)
        size, xy = [*SIZES.values()][kind] * rng.uniform(0.85, 1.15, 3), rng.uniform(2, 30, 2)
        if any(np.hypot(*(xy - box[1])) < 4 for box in boxes):
            continue
        heading, count = rng.uniform(-np.pi, np.pi), int(np.exp(rng.uniform(1.5, 5)))
        points, face = rng.uniform(-0.5, 0.5, (count, 3)), rng.integers(3, size=count)
        points[np.arange(count), face] = np.where(face == 2, 0.5, rng.choice([-0.5, 0.5], count))
        is_front = points[:, 0] > 0.15  # A low bonnet shows the direction.
        points[is_front, 2] = np.minimum(points[is_front, 2], 0)
        x, y, z = (points * size).T
        turned = (x + 1j * y) * np.exp(1j * heading)
        parts.append(np.c_[turned.real + xy[0], turned.imag + xy[1], z + size[2] / 2])
        boxes.append((kind, xy, size, heading))
    parts += [
        np.abs(rng.normal(0, 0.5, (30, 3)) + np.r_[rng.uniform(2, 30, 2), 1]) for _ in range(8)
    ]
    xyz = np.vstack(parts)
    return np.c_[xyz, rng.random(len(xyz))].astype(np.float32), boxes


def detector_config() -> dict[str, object]:
    def block(op: str, out: int, **settings: int) -> list[dict[str, object]]:
        return [
            {"op": op, "out": out, "kernel": 3, **settings},
            {"op": "batch_norm"},
            {"op": "relu"},
        ]

    layers = block("subm_conv", 16) + block("conv", 32, stride=2, padding=1)
    layers += [*block("subm_conv", 32), {"op": "bev"}, {"op": "densify"}]
    layers += [layer for _ in range(5) for layer in block("subm_conv", 32)]
    layers[-1]["name"] = "neck"
    head = {"from": "neck", "op": "subm_conv", "kernel": 3, "bias": True}
    layers += [{"name": f"head.{name}", "out": out, **head} for name, out in HEADS.items()]
    grid = {"size": [0.4, 0.4, 0.6], "range": [0, 0, -0.3, 32, 32, 2.1]}
    groups = [{"from": "head", "classes": list(SIZES)}]
    return {
        "voxelize": {**grid, "features": ["z", "intensity"]},
        "layers": layers,
        "boxes": {"head": "centers", "nms_iou": 0.2, "max_candidates": 500, "groups": groups},
    }


def loss_of(maps: dict[str, torch.Tensor], boxes: list[TrueBox]) -> torch.Tensor:
    """CenterPoint's: a focal loss on the heat map, and L1 on the boxes around each centre."""
    cells = np.indices((CELLS, CELLS)).reshape(2, -1).T
    heat, rows, targets = np.zeros((len(cells), len(SIZES)), np.float32), [], []
    for kind, xy, size, heading in boxes:
        center = (xy / CELL_SIZE).astype(int)
        heat[:, kind] = np.maximum(heat[:, kind], np.exp(-((cells - center) ** 2).sum(1) / 1.4))
        for cell in center + np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]):
            rows.append(cell[0] * CELLS + cell[1])
            direction = np.cos(heading), np.sin(heading)
            targets.append([*(xy / CELL_SIZE - cell), size[2] / 2, *np.log(size), *direction])
    truth, scores = torch.tensor(heat), maps["head.hm"].sigmoid().clamp(1e-4, 1 - 1e-4)
    hits, misses = (1 - scores) ** 2 * scores.log(), scores**2 * (1 - scores).log()
    focal = -torch.where(truth == 1, hits, (1 - truth) ** 4 * misses).sum() / len(boxes)
    predicted = torch.cat([maps[f"head.{name}"] for name in HEADS if name != "hm"], 1)[rows]
    return focal + 4 * (predicted - torch.tensor(targets).float()).abs().mean()


def train(folder: Path, scenes: int) -> None:
    for name, first_seed, count in (("scenes", 10**6, scenes), ("calibration", 2 * 10**6, 4)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            scene(first_seed + index)[0].tofile(folder / name / f"{index}.bin")
    config, weights = folder / "detector.yaml", folder / "trained.safetensors"
    config.write_text(json.dumps(detector_config()))
    torch.set_num_threads(1)
    network = nn.Network(config)
    for name, parameter in network.named_parameters():
        if name.startswith("head."):
            parameter.data[:] = -3 if name == "head.hm.bias" else 0.1 * parameter.data
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS)
    for step in range(STEPS):
        points, boxes = scene(step)
        cloud = spcli.PointCloud(dict(zip(["x", "y", "z", "intensity"], points.T, strict=True)))
        maps = network(nn.SparseTensor.batch([network.voxelize(cloud).tensor]))
        optimizer.zero_grad()
        torch.autograd.backward(loss_of({name: t.features for name, t in maps.items()}, boxes))
        optimizer.step()
        schedule.step()
    network.save_weights(weights)
    target = folder / "int8.safetensors"
    run_spcli("quantize", config, folder / "calibration", "-w", weights, "-o", target)


def run_spcli(*arguments: object) -> None:
    done = subprocess.run([SPCLI, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)


def pair_errors(a: Boxes, b: Boxes) -> Array:
    """[pairs, FIELDS]. Each box of `a` is paired with the one of `b` that overlaps it most."""
    if not (len(a) and len(b)):
        return np.zeros((0, len(FIELDS)))
    rows, columns = np.arange(len(a)), len(a) + np.arange(len(b))
    iou = Footprints(Boxes.joined([a, b])).iou_table(rows, columns, a.classes[:, None] == b.classes)
    paired = np.flatnonzero(iou.max(axis=1) > 0.7)
    a, b = a.take(paired), b.take(iou.argmax(axis=1)[paired])

    def over_largest(error: Array, scale: Array) -> Array:
        return np.asarray(np.abs(error).max(axis=1) / np.abs(scale).max(axis=1, initial=1))

    turn = np.abs(np.angle(np.exp(1j * (a.headings - b.headings))))
    velocity = np.full(len(a), np.nan)
    if a.velocities is not None:
        velocity = over_largest(a.velocities - b.velocities, a.velocities)
    center = over_largest(a.centers - b.centers, a.sizes)
    size = np.abs(b.sizes / a.sizes - 1).max(axis=1)
    heading = np.where(turn > 0.75 * np.pi, np.nan, turn)
    return np.column_stack([np.abs(a.scores - b.scores), center, size, heading, velocity])


def measure(arguments: list[str], precisions: list[str]) -> None:
    def cell(errors: Array) -> str:
        errors = errors[~np.isnan(errors)]
        quantiles = np.quantile(errors, [0.5, 0.99, 1]) if len(errors) else ()
        return " / ".join(f"{error:.2g}" for error in quantiles)

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        exact = Path(scratch, "fp32")
        run_spcli("run", *arguments, "-o", f"{exact}/", "--format", "json")
        for precision in precisions:
            low = Path(scratch, precision)
            run_spcli(
                "run", *arguments, "-o", f"{low}/", "--format", "json", "--precision", precision
            )
            frames = spcli.compare(exact, low).tensors
            pairs = [[read_boxes(s / f"{f.name}.json").boxes for s in (exact, low)] for f in frames]
            errors = np.vstack([pair_errors(*pair) for pair in pairs])
            mismatches = f"{sum(frame.differs for frame in frames)} of {len(frames)}"
            rows.append([precision, f"{len(errors):,}", *map(cell, errors.T), mismatches])
    print("Each error's median / 99th percentile / worst.\n")
    print_markdown(["Precision", "Pairs", *FIELDS, "Frames that are a mismatch"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train")
    training.add_argument("folder", type=Path)
    training.add_argument("--scenes", type=int, default=500)
    measuring = commands.add_parser("measure", allow_abbrev=False)
    measuring.add_argument("--precisions", default="fp16,bf16,int8")
    options, rest = parser.parse_known_args()
    if options.command == "train":
        train(options.folder, options.scenes)
    else:
        measure(rest, options.precisions.split(","))


if __name__ == "__main__":
    main()
