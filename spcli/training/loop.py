"""A training from start to end. It saves as it goes, and resumes with the same bits."""

import hashlib
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from spcli import nn
from spcli.backends.protocol import Device
from spcli.config.truth import truth_codes
from spcli.data.confusion import Confusion
from spcli.data.tensor import Array
from spcli.engine.weights import Weights, weights_hash
from spcli.errors import DeviceError, SpcliError, listing, warn
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source
from spcli.jobs.folders import locked, remove_partial_files
from spcli.model import Network
from spcli.progress import progress
from spcli.training import folder as files
from spcli.training.crops import CropSampler
from spcli.training.curves import draw_curves
from spcli.training.folder import History
from spcli.training.start import starting_weights
from spcli.training.store import Store, StoredCloud
from spcli.training.trainer import Trainer
from spcli.training.validation import validation_crops

SCRATCH = ".points"
_VALIDATIONS = 10
_SECONDS_BETWEEN_SAVES = 10

# Is told what starts and its count of steps, and returns what to call after each, with any news.


@dataclass(frozen=True)
class Data:
    groups: Sequence[Sequence[Source]]  # Each is drawn equally often.
    validation: Sequence[Source]
    reader: CloudReader
    label_field: str | None


@dataclass(frozen=True)
class Trained:
    history: History
    resumed_at: int
    points: Array  # Of each class, in the training data.


def train(network: Network, data: Data, folder: Path, device: Device, force: bool) -> Trained:
    config, settings = network.config, network.config.training
    assert config.classes is not None and config.grid is not None
    start, torch_device = starting_weights(network), _torch_device(device)
    with _scratch_in(folder) as scratch:
        store = Store(scratch, config, data.reader, data.label_field)
        groups, held_out, points = _stored(store, network, data)
        chosen = network.seed, [len(group) for group in groups], config.resolved(), settings
        identity = hashlib.sha256(
            f"{chosen}{weights_hash(start)}{store.digest.hexdigest()}".encode()
        )
        saved = None if force else files.earlier_state(folder, identity.hexdigest())
        history, arrays = saved or (History(identity.hexdigest()), {})
        resumed_at = len(history.losses)

        overrides = [*config.overrides, "weights=null"]
        module = nn.Network(config.source, seed=network.seed, overrides=overrides)
        trainer = Trainer(module, config, start, store.targets, points, torch_device)
        trainer.restore(arrays)
        run = _Run(network, folder, trainer, history, _best_among(arrays))
        sampler = CropSampler(groups, config.grid, settings, device)

        def validate() -> str:
            assert config.grid is not None
            return run.validated(trainer.validate(validation_crops(held_out, config.grid, device)))

        if not saved:
            if start and held_out:  # Tuning must beat what it started from.
                validate()
            run.save()
        saved_at = time.monotonic()
        with progress("steps", settings.steps - resumed_at) as advance:
            for step in range(resumed_at + 1, settings.steps + 1):
                # Each step has a generator of its own, so that resuming needs none of its state.
                batch = sampler.batch(np.random.default_rng([network.seed % 2**64, step]))
                history.losses.append(trainer.step(batch, (step - 0.5) / settings.steps))
                reports = (
                    step % math.ceil(settings.steps / _VALIDATIONS) == 0 or step == settings.steps
                )
                advance(run.recent_loss() + (validate() if held_out else "") if reports else "")
                if reports or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    run.save(with_model=reports)
                    saved_at = time.monotonic()
        run.save()
    return Trained(history, resumed_at, points)


@dataclass
class _Run:
    network: Network
    folder: Path
    trainer: Trainer
    history: History
    best: Weights

    def recent_loss(self) -> str:
        recent = self.history.losses[
            -math.ceil(self.network.config.training.steps / _VALIDATIONS) :
        ]
        values = [value for value in recent if value is not None]
        return f"loss {np.mean(values):.3f}" if values else "no labelled point was drawn"

    def validated(self, confusion: Confusion) -> str:
        ious = [None if math.isnan(iou) else iou for iou in confusion.iou.tolist()]
        entry = {"step": len(self.history.losses), "mean_iou": confusion.mean_iou, "iou": ious}
        self.history.validations.append(entry)
        if self.history.best is entry:
            self.best = self.trainer.weights()
        return f", validation mean IoU {confusion.mean_iou:.3f}"

    def save(self, with_model: bool = True) -> None:
        """The state comes first, since the other files can be made again from it."""
        config = self.network.config
        best = {f"best/{key}": values for key, values in self.best.items()}
        files.write_state(self.folder, self.history, self.trainer.state() | best)
        if with_model:
            assert config.classes is not None
            files.write_model(self.folder, config, self.best or self.trainer.weights())
            draw_curves(self.history, config.classes.names, self.folder / files.CURVES)


def _best_among(arrays: dict[str, Array]) -> Weights:
    return {key.removeprefix("best/"): v for key, v in arrays.items() if key.startswith("best/")}


def _torch_device(device: Device) -> torch.device:
    torch.set_num_threads(device.threads)
    if not device.name.startswith("cuda"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(f"{device.name} cannot train, since this build of torch finds no GPU")
    return torch.device(device.name)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with locked(folder):
            scratch = folder / SCRATCH
            shutil.rmtree(scratch, ignore_errors=True)  # A killed training leaves it.
            remove_partial_files(folder / name for name in files.FILES)
            scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch)
    finally:
        with suppress(OSError):  # Only a folder that is still empty goes.
            for path in made:
                path.rmdir()


def _stored(
    store: Store, network: Network, data: Data
) -> tuple[list[list[StoredCloud]], list[StoredCloud], Array]:
    """The groups and the validation clouds that have labels, and each class's training points."""
    classes = network.config.classes
    assert classes is not None
    groups: list[list[StoredCloud]] = []
    points = []
    with progress("reading", sum(map(len, data.groups)) + len(data.validation)) as advance:
        for sources in (*data.groups, data.validation):
            groups.append([])
            for source in sources:
                stored, counts = store.add(source)
                advance("")
                if not stored.labelled.any():
                    warn(f"{source.name}: no voxel's point has a class's code, so it is left out")
                    continue
                groups[-1].append(stored)
                points.append(counts * (sources is not data.validation))
    *groups, held_out = groups
    for what, found in (("training", any(groups)), ("validation", held_out or not data.validation)):
        if not found:
            codes = truth_codes(classes, data.label_field or "classification")
            raise SpcliError(
                f"no point of the {what} data has the code of a class",
                f"List each class's codes under classes.truth. "
                f"They are now {listing(map(list, codes))}.",
            )
    total = np.sum(points, axis=0)
    if absent := [name for name, count in zip(classes.names, total, strict=True) if not count]:
        warn(f"the training data has no point of {listing(absent)}")
    return [group for group in groups if group], held_out, total
