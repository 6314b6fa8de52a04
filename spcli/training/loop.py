"""A training from start to end. It saves as it goes, and resumes with the same bits."""

import hashlib
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import msgspec
import numpy as np

from spcli.backends.protocol import Device
from spcli.config.extends import presets
from spcli.data.tensor import Array
from spcli.engine.binding import build_graph
from spcli.engine.ranges import without_ranges
from spcli.engine.weights import Weights, weights_hash
from spcli.errors import SpcliError, listing, option, warn
from spcli.evaluate.confusion import Confusion
from spcli.inputs.reader import CloudReader
from spcli.inputs.sources import Sources
from spcli.interop.checkpoint import best_readings
from spcli.interop.configs import load_config
from spcli.jobs.loop import FileReport, FileTask, run_files
from spcli.model import Network
from spcli.progress import progress
from spcli.training.crops import CropSampler, ValidationPieces
from spcli.training.folder import CONFIG, CURVES, History, TrainingFolder, Validation, open_folder
from spcli.training.store import Store, StoredCloud, check_labels
from spcli.training.trainer import Trainer

_REPORTS = 10  # How often the model is validated and written.
_SECONDS_BETWEEN_SAVES = 10
_BEST = "best/"  # The prefix of the best weights among the arrays of a saved state.


@dataclass(frozen=True)
class TrainingData:
    """Labelled clouds, each argument a file, a folder or a glob, and how to read them."""

    training: Sequence[str]  # Each argument is drawn equally often.
    validation: Sequence[str]
    reader: CloudReader
    label_field: str | None = None
    ignored: Collection[int] = ()  # True codes that are left out.
    trust_input: bool = False  # Accept clouds that the starting weights were not trained for.


class ClassReport(TypedDict):
    """A class's training points, and its IoU in the best validation."""

    name: str
    points: int
    iou: float | None


class TrainingReport(TypedDict):
    """The report of `train`. Without validation, `best_step` and `mean_iou` are None."""

    config: str
    model: str
    curves: str
    steps: int
    resumed_at: int
    best_step: int | None
    mean_iou: float | None
    classes: list[ClassReport]
    validations: list[Validation]


def train(
    network: Network, data: TrainingData, target: Path, device: Device, force: bool = False
) -> TrainingReport:
    """Train a network, or resume the same training.

    Args:
        network: The config, with the weights to start from, if any, and the seed.
        data: The labelled clouds.
        target: The folder for the model and for the state from which it resumes.
        device: Where to train.
        force: Start again, and replace the folder's model once the new one is finished.
    """
    config, start = network.config, _starting_weights(network)
    assert config.classes is not None and config.grid is not None
    arguments = [data.reader.sources([argument]) for argument in data.training]
    arguments.append(
        data.reader.sources(data.validation) if data.validation else Sources([], False)
    )
    with open_folder(target, config) as folder:
        strict = bool(start) and not data.trust_input
        store = Store(folder.scratch, config, data.reader, data.label_field, data.ignored, strict)
        groups, held_out = _read(store, arguments)
        points = np.sum([cloud.labels.points for group in groups for cloud in group], axis=0)
        if absent := [name for name, n in zip(config.classes.names, points, strict=True) if not n]:
            warn(f"the training data has no point of {listing(absent)}")

        # Folders hold this hash, so the text must stay the same for the same training.
        settings = network.seed, [len(g) for g in groups], config.resolved(), config.training
        text = f"{settings}{weights_hash(start)}{store.digest.hexdigest()}"
        history, arrays = folder.resume(hashlib.sha256(text.encode()).hexdigest(), force)
        resumed_at = len(history.losses)

        trainer = Trainer(network, start, store.sets, points, device)
        trainer.restore(arrays)
        best = {key.removeprefix(_BEST): v for key, v in arrays.items() if key.startswith(_BEST)}
        validation = ValidationPieces(held_out, config.grid, device) if held_out else None
        run = _Run(network, folder, trainer, validation, history, best)
        run.to_the_end(CropSampler(groups, config.grid, config.training, device))
    return _report(network, target, history, resumed_at, points)


def _read(
    store: Store, arguments: Sequence[Sources]
) -> tuple[list[list[StoredCloud]], list[StoredCloud]]:
    """The clouds that have labels: a group for each training argument, and the last argument's."""
    clouds: list[StoredCloud] = []

    def add(task: FileTask) -> FileReport:
        clouds.append(store.add(task.source))
        return {}

    sources = Sources([source for argument in arguments for source in argument.items], False)
    run_files(sources, add, lambda report: None)
    in_order = iter(clouds)
    *groups, held_out = ([next(in_order) for _ in argument.items] for argument in arguments)
    check_labels("training", [cloud for group in groups for cloud in group])
    if held_out:
        check_labels("validation", held_out)
    *groups, held_out = ([c for c in group if c.labels.matched] for group in (*groups, held_out))
    return [group for group in groups if group], held_out


@dataclass
class _Run:
    network: Network
    folder: TrainingFolder
    trainer: Trainer
    validation: ValidationPieces | None
    history: History
    best: Weights  # Those that scored best in validation, if there has been one.

    def to_the_end(self, sampler: CropSampler) -> None:
        steps, done = self.network.config.training.steps, len(self.history.losses)
        if self.trainer.starts_trained and not self.history.validations:  # Tuning must beat this.
            self._validate()
        between_reports, saved_at = math.ceil(steps / _REPORTS), time.monotonic()
        with progress("steps", steps - done) as advance:
            for step in range(done + 1, steps + 1):
                # Each step has its own generator, so resuming needs no random state.
                batch = sampler.batch(np.random.default_rng([self.network.seed % 2**64, step]))
                self.history.losses.append(self.trainer.step(batch, (step - 0.5) / steps))
                reports = self._has_learnt and (step % between_reports == 0 or step == steps)
                advance(self._recent_loss(between_reports) + self._validate() if reports else "")
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                if step < steps and (reports or is_due):
                    self._save(with_model=reports and not self.folder.holds_another_model)
                    saved_at = time.monotonic()
        if not self._has_learnt:
            raise SpcliError(
                "no crop had a labelled point in a voxel, so nothing was trained",
                f"Train for more {option('steps')}, or check the config's voxelize.range.",
            )
        self._save(with_model=True)

    @property
    def _has_learnt(self) -> bool:
        return any(loss is not None for loss in self.history.losses)

    def _recent_loss(self, steps: int) -> str:
        losses = [loss for loss in self.history.losses[-steps:] if loss is not None]
        return f"loss {np.mean(losses):.3f}" if losses else "no labelled point was drawn"

    def _validate(self) -> str:
        """Score the weights, keep them if they are the best, and return a line of progress."""
        if self.validation is None:
            return ""
        tally = self.trainer.validate(self.validation.crops()) + self.validation.dropped
        confusion = Confusion(tally, range(self.trainer.classes))
        ious = [None if math.isnan(iou) else iou for iou in confusion.iou.tolist()]
        entry = Validation(step=len(self.history.losses), mean_iou=confusion.mean_iou, iou=ious)
        self.history.validations.append(entry)
        if self.history.best is entry:
            self.best = self.trainer.weights()
        return f", validation mean IoU {confusion.mean_iou:.3f}"

    def _save(self, with_model: bool) -> None:
        arrays = self.trainer.state() | {_BEST + key: values for key, values in self.best.items()}
        self.folder.save(arrays, (self.best or self.trainer.weights()) if with_model else None)


def _report(
    network: Network, target: Path, history: History, resumed_at: int, points: Array
) -> TrainingReport:
    assert network.config.classes is not None
    best, names = history.best, network.config.classes.names
    ious = best["iou"] if best else [None] * len(names)
    return {
        "config": network.config.source,
        "model": str(target / CONFIG),
        "curves": str(target / CURVES),
        "steps": len(history.losses),
        "resumed_at": resumed_at,
        "best_step": best["step"] if best else None,
        "mean_iou": best["mean_iou"] if best else None,
        "classes": [
            {"name": name, "points": int(count), "iou": iou}
            for name, count, iou in zip(names, points, ious, strict=True)
        ],
        "validations": history.validations,
    }


def network_to_train(
    config: str, start: str | None, seed: int, overrides: Sequence[str]
) -> Network:
    """Load a config that can be trained.

    Args:
        config: A preset or a file, with classes.
        start: A weights file, or a preset or config that names one. None takes the config's own.
        seed: For the weights that `start` lacks, and for the crops.
        overrides: Changes to the config, as `--set` takes them.
    """
    weights = None if start is None else Path(start)
    if start is not None and (start in presets() or start.endswith((".yaml", ".yml"))):
        weights = load_config(start).weights
        if weights is None:
            raise SpcliError(f"{option('weights', start)}: that config has no trained weights")
    network = Network.load(config, weights, seed, overrides)
    if network.config.classes is None:
        raise SpcliError(
            f"{config} has no 'classes', so there is nothing to train",
            "Add them, such as classes: {names: [ground, other], truth: [[2], [1, 6]]}.",
        )
    network.config.grid_for("the training data")
    return network


def _starting_weights(network: Network) -> Weights:
    """The network's trained weights, without the last layer's if they are for other classes."""
    config, stored, spec = network.config, network.stored, network.stated_input()
    if stored is None:
        return {}
    assert config.classes is not None
    graph = build_graph(config, spec)
    reading = best_readings(graph, stored, config.checkpoint)[0]
    head = graph.nodes.get(config.results[config.classes.source])
    while head is not None and not head.is_weighted:
        head = graph.nodes.get(head.sources[0])
    for count in sorted(
        {size for *_, found in reading.misshapen for size in found} if head else ()
    ):
        assert head is not None
        resized = msgspec.structs.replace(head.layer, out=count)
        layers = tuple(resized if layer is head.layer else layer for layer in config.layers)
        theirs = replace(config, layers=layers)
        if not best_readings(build_graph(theirs, spec), stored, config.checkpoint)[0].faults:
            weights = replace(network, config=theirs).bind(spec).weights
            fitting = (
                key for key, shape in graph.parameters.items() if weights[key].shape == shape
            )
            return {key: weights[key] for key in fitting}
    return without_ranges(network.bind(spec).weights)  # This names what does not fit.
