"""A training from start to end. It saves as it goes, and resumes with the same bits."""

import hashlib
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypedDict

import numpy as np

from spcli.backends.protocol import Device
from spcli.engine.weights import weights_hash
from spcli.errors import SpcliError, listing, option, warn
from spcli.evaluate.confusion import Confusion
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Source, Sources
from spcli.io.files import resolved
from spcli.jobs.loop import FileReport, FileTask, run_files
from spcli.model import Network
from spcli.progress import progress
from spcli.training.crops import CropSampler, ValidationPieces
from spcli.training.folder import CONFIG, CURVES, History, TrainingFolder, Validation, open_folder
from spcli.training.start import Start
from spcli.training.store import Store, StoredCloud, check_labels
from spcli.training.teacher import Teacher, rehearsal
from spcli.training.trainer import Trainer

_REPORTS = 10  # How often the model is validated and written.
_SECONDS_BETWEEN_SAVES = 10


@dataclass(frozen=True)
class TrainingData:
    """Labelled clouds, each argument a file, a folder or a glob, and how to read them."""

    training: Sequence[str]  # Each argument is drawn equally often.
    validation: Sequence[str]
    reader: CloudReader
    label_field: str | None = None
    ignored: Collection[int] = ()  # True codes that are left out.
    trust_input: bool = False  # Accept clouds that the starting weights were not trained for.
    trust_labels: bool = False  # Tune on the labels as they stand, and hold no class.


class ClassReport(TypedDict):
    """A class's training points, and its IoU in the best validation and before tuning."""

    name: str
    points: int
    iou: float | None
    start_iou: float | None
    held: bool  # Whether the starting model's answers stood in, since all the data lacks it.


class TrainingReport(TypedDict):
    """The report of `train`. Without validation, `best_step` and the scores are None."""

    config: str
    model: str
    curves: str
    steps: int
    resumed_at: int
    best_step: int | None
    mean_iou: float | None
    start_mean_iou: float | None
    classes: list[ClassReport]
    validations: list[Validation]


def train(
    network: Network, start: Start, data: TrainingData, target: Path, device: Device, force: bool
) -> TrainingReport:
    """Train a network, or resume the same training.

    Args:
        network: The config and the seed.
        start: The trained weights to start from, if any.
        data: The labelled clouds.
        target: The folder for the model and for the state from which it resumes.
        device: Where to train.
        force: Start again, and replace the folder's model once the new one is finished.
    """
    config = network.config
    assert config.classes is not None and config.grid is not None
    names, strict = config.classes.names, bool(start.weights) and not data.trust_input
    arguments = [data.reader.sources([argument]).items for argument in data.training]
    arguments.append(data.reader.sources(data.validation).items if data.validation else [])
    _warn_of_leaks(list(chain(*arguments[:-1])), arguments[-1])
    with open_folder(target, config) as folder:
        store = Store(folder.scratch, config, data.reader, data.label_field, data.ignored, strict)
        groups, held_out = _read(store, arguments)
        folder.config = config.without_expected_ranges(store.outlying)
        labels = [cloud.labels for group in groups for cloud in group]
        points = [sum(each.points[index] for each in labels) for index in range(len(names))]
        teacher, held = None, set[int]()
        if start.known_classes and not data.trust_labels:
            teacher = Teacher(config.classes, start.known_classes, store.sets)
            held = {*start.known_classes}.intersection(*map(teacher.lacking, labels))
        if absent := [name for i, name in enumerate(names) if not points[i] and i not in held]:
            warn(f"the training data has no point of {listing(absent)}")

        # Folders hold this hash, so the text must stay the same for the same training.
        settings = network.seed, [len(g) for g in groups], config.resolved(), config.training
        text = f"{settings}{weights_hash(start.weights)}{store.digest.hexdigest()}"
        text += "trust_labels" if data.trust_labels else ""
        state = folder.resume(hashlib.sha256(text.encode()).hexdigest(), force)
        history, resumed_at = folder.history, len(folder.history.losses)

        trainer = Trainer(network, start, teacher, store.sets, np.array(points), device)
        trainer.restore(state)
        rehearses = teacher is not None and resumed_at < config.training.steps
        rehearsed = rehearsal(config, folder.scratch) if rehearses else []
        sampler = CropSampler(groups, config.grid, config.training, device, rehearsed)
        validation = ValidationPieces(held_out, config.grid, device) if held_out else None
        _take_steps(network, trainer, folder, sampler, validation)
    best, first = history.best, next((v for v in history.validations if v["step"] == 0), None)
    return {
        "config": config.source,
        "model": str(target / CONFIG),
        "curves": str(target / CURVES),
        "steps": len(history.losses),
        "resumed_at": resumed_at,
        "best_step": best["step"] if best else None,
        "mean_iou": best["mean_iou"] if best else None,
        "start_mean_iou": first["mean_iou"] if first else None,
        "classes": [
            {
                "name": name,
                "points": points[index],
                "iou": best["iou"][index] if best else None,
                "start_iou": first["iou"][index] if first else None,
                "held": index in held,
            }
            for index, name in enumerate(names)
        ],
        "validations": history.validations,
    }


def _warn_of_leaks(training: Sequence[Source], validation: Sequence[Source]) -> None:
    """Validating on all the training data is plainly meant, but on a part of it seldom is."""
    seen, held_out = (
        {(each.path and resolved(each.path), each.frame): each.name for each in sources}
        for sources in (training, validation)
    )
    if seen.keys() != held_out.keys() and (leaks := [held_out[k] for k in held_out if k in seen]):
        warn(f"the validation scores will flatter, since the training data has {listing(leaks, 3)}")


def _read(
    store: Store, arguments: Sequence[Sequence[Source]]
) -> tuple[list[list[StoredCloud]], list[StoredCloud]]:
    """The clouds that have labels: a group for each training argument, and the last argument's."""
    groups: list[list[StoredCloud]] = [[] for _ in arguments]
    group_of = [group for group, sources in zip(groups, arguments, strict=True) for _ in sources]

    def add(task: FileTask) -> FileReport:
        group_of[task.index].append(store.add(task.source))
        return {}

    run_files(Sources(list(chain(*arguments)), is_batch=False), add, lambda report: None)
    check_labels("training", list(chain(*groups[:-1])))
    if groups[-1]:
        check_labels("validation", groups[-1])
    *training, held_out = ([cloud for cloud in group if cloud.labels.points] for group in groups)
    return [group for group in training if group], held_out


def _take_steps(
    network: Network,
    trainer: Trainer,
    folder: TrainingFolder,
    sampler: CropSampler,
    validation: ValidationPieces | None,
) -> None:
    """Train from the folder's last step to the end."""
    steps, losses = network.config.training.steps, folder.history.losses
    if validation and trainer.starts_trained and not folder.history.validations:
        _validate(trainer, validation, folder.history)  # Tuning must beat its starting weights.
    has_learnt = any(loss is not None for loss in losses)
    between_reports, saved_at = math.ceil(steps / _REPORTS), time.monotonic()
    with progress("steps", steps - len(losses)) as advance:
        for step in range(len(losses) + 1, steps + 1):
            # Each step has its own generator, so resuming needs no random state.
            batch = sampler.batch(np.random.default_rng([network.seed % 2**64, step]))
            losses.append(trainer.step(batch, (step - 0.5) / steps))
            has_learnt |= losses[-1] is not None
            news = ""
            if has_learnt and (step % between_reports == 0 or step == steps):
                recent = [loss for loss in losses[-between_reports:] if loss is not None]
                news = f"loss {np.mean(recent):.3f}" if recent else "no labelled point was drawn"
                if validation:
                    score = _validate(trainer, validation, folder.history)
                    news += f", validation mean IoU {score:.3f}"
            advance(news)
            if step < steps and (news or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES):
                if news and not folder.holds_another_model:
                    folder.save_model(trainer.state(), trainer.best or trainer.weights())
                else:
                    folder.save_state(trainer.state())
                saved_at = time.monotonic()
    if not has_learnt:
        raise SpcliError(
            "no crop had a labelled point in a voxel, so nothing was trained",
            f"Train for more {option('steps')}, or check the config's voxelize.range.",
        )
    folder.save_model(trainer.state(), trainer.best or trainer.weights())


def _validate(trainer: Trainer, validation: ValidationPieces, history: History) -> float:
    """Score the weights, keep them if they are the best so far, and return their mean IoU."""
    tally = trainer.validate(validation.crops()) + validation.dropped
    confusion = Confusion(tally, range(trainer.classes))
    ious = [None if math.isnan(iou) else iou for iou in confusion.iou.tolist()]
    entry = Validation(step=len(history.losses), mean_iou=confusion.mean_iou, iou=ious)
    history.validations.append(entry)
    if history.best is entry:
        trainer.best = trainer.weights()
    return confusion.mean_iou
