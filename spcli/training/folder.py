"""A training's folder: the model so far, its curves, and the state from which it resumes.

As in a job's folder there is a lock, and a file that was not written here, or was edited since, is
never destroyed. The state holds the hashes that a job keeps in its manifest.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import yaml
from matplotlib.figure import Figure

from spcli.config.config import Config
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located, option, require_version
from spcli.io.files import (
    atomic_write,
    file_hash,
    guard_writes,
    ordinary_size,
    remove_partial_files,
    resolved_each,
    staging_writes,
    writing,
)
from spcli.io.weights.files import WeightsFile, write_weights
from spcli.jobs.folders import locked, move_aside

_FORMAT_VERSION = 1
CONFIG, WEIGHTS = "model.yaml", "model.safetensors"
STATE, CURVES = "state.safetensors", "curves.png"
_FILES = (CONFIG, WEIGHTS, STATE, CURVES)
_SCRATCH = ".spcli.points"
_MOST_NAMED_CLASSES = 20


class Validation(TypedDict):
    """The scores after a step. `iou` has an entry for each class, None if it never occurs."""

    step: int
    mean_iou: float
    iou: list[float | None]


@dataclass
class History:
    """All that a state holds beside its arrays."""

    identity: str  # A hash of everything that decides the result.
    losses: list[float | None] = field(default_factory=list)  # One for each step that is done.
    validations: list[Validation] = field(default_factory=list)
    has_model: bool = True  # Whether the folder's model is of this training.
    # For each file that was written here, the hashes that it may have. Older states have none.
    hashes: dict[str, list[str]] | None = None

    @property
    def best(self) -> Validation | None:
        """The validation with the highest mean IoU, and the latest of equal ones."""
        return max(reversed(self.validations), key=lambda each: each["mean_iou"], default=None)


class TrainingFolder:
    """Make one with `open_folder`, and call `resume` before saving."""

    def __init__(self, path: Path, config: Config) -> None:
        self.scratch = path / _SCRATCH
        self._path, self.config = path, config
        self.history, self._is_state_foreign = History(""), False

    @property
    def holds_another_model(self) -> bool:
        """Whether saving a model would replace the one of an earlier training."""
        return not self.history.has_model and (self._path / WEIGHTS).exists()

    def resume(self, identity: str, force: bool) -> dict[str, Array]:
        """Load the history that the same training saved, and return its arrays, if there are any.

        A folder that holds another model is refused, unless `force` is set.
        """
        try:
            saved = read_state(self._path)
        except SpcliError:
            if not force:
                raise
            saved, self._is_state_foreign = None, True
        earlier, arrays = saved or (History("", hashes={}), {})
        is_same = earlier.identity == identity
        if earlier.hashes is None:
            earlier.hashes = self._inferred_hashes(earlier, arrays, is_same)
        if is_same and not force:
            self.history = earlier
            return arrays
        if not force and (saved or self._weights_in_place()):
            what = (
                "a training with other data, settings or starting weights"
                if saved
                else "a model that this training did not write"
            )
            raise SpcliError(f"{self._path} holds {what}", _start_again())
        self.history = History(identity, has_model=False, hashes=earlier.hashes)
        return {}

    def _weights_in_place(self) -> dict[str, Array]:
        """The arrays in the folder's weights file, or none if there is no such readable file."""
        with suppress(OSError, TypeError, SpcliError, safetensors.SafetensorError):
            ordinary_size(self._path / WEIGHTS)
            return safetensors.numpy.load_file(self._path / WEIGHTS)
        return {}

    def _inferred_hashes(
        self, history: History, arrays: Mapping[str, Array], is_same: bool
    ) -> dict[str, list[str]]:
        """The hashes for an older state, which has none.

        The weights file is the training's if it equals the state's weights. In an unfinished
        training it may lag behind them. The config is the training's if it would be written so.
        """
        names = [CURVES] if (self._path / CURVES).is_file() else []
        prefix, weights = "best" if history.validations else "weights", self._weights_in_place()
        held = [(arrays.get(f"{prefix}/{key}"), values) for key, values in weights.items()]
        may_lag = is_same and len(history.losses) < self.config.training.steps
        if held and all(a is not None and (may_lag or np.array_equal(a, b)) for a, b in held):
            names.append(WEIGHTS)
        finished = msgspec.structs.replace(self.config.training, steps=len(history.losses))
        texts = map(_config_text, (self.config, replace(self.config, training=finished)))
        hashes = {name: [file_hash(self._path / name)] for name in names}
        return hashes | {CONFIG: [hashlib.sha256(text.encode()).hexdigest() for text in texts]}

    def save_model(self, arrays: Mapping[str, Array], weights: Mapping[str, Array]) -> None:
        """Write the model with `weights`, its curves, and the state with `arrays`."""
        history, path = self.history, self._path
        assert history.hashes is not None and self.config.classes is not None
        with staging_writes() as staged:
            write_weights(path / WEIGHTS, weights)
            _draw_curves(history, self.config.classes.names, path / CURVES)
            # A training's config never changes, so any edits to it stay in place.
            if not (history.has_model and (path / CONFIG).exists()):
                with atomic_write(path / CONFIG) as file:
                    file.write(_config_text(self.config).encode())
        files = dict(zip((WEIGHTS, CURVES, CONFIG), staged, strict=False))
        # Until the renames are done a file may have either hash, so the state first lists both.
        for name, written in files.items():
            history.hashes.setdefault(name, []).append(file_hash(written.partial))
        self.save_state(arrays)
        for name, written in files.items():
            with writing(path / name):
                if written.final.is_file() and file_hash(written.final) not in history.hashes[name]:
                    move_aside(path / name)
                written.commit()
            history.hashes[name] = history.hashes[name][-1:]
        history.has_model = True
        self.save_state(arrays)

    def save_state(self, arrays: Mapping[str, Array]) -> None:
        """Write the history and `arrays`, from which the training can resume."""
        if self._is_state_foreign:
            with writing(self._path / STATE):
                move_aside(self._path / STATE)
            self._is_state_foreign = False
        # One key, since safetensors writes several in a random order.
        text = json.dumps({"format_version": _FORMAT_VERSION, **asdict(self.history)})
        with atomic_write(self._path / STATE) as file:
            file.write(safetensors.numpy.save(dict(arrays), {"training": text}))


@contextmanager
def open_folder(path: Path, config: Config) -> Iterator[TrainingFolder]:
    """Lock the folder for a training of `config`. If nothing is saved, it is left as it was."""
    guard_writes(path / name for name in _FILES)
    missing = [each for each in (path, *path.parents) if not each.exists()]
    folder, files = TrainingFolder(path, config), list(resolved_each(path / n for n in _FILES))
    try:
        with locked(path):
            try:
                shutil.rmtree(folder.scratch, ignore_errors=True)  # A killed training leaves it.
                with writing(folder.scratch):
                    folder.scratch.mkdir()
                yield folder
            finally:
                shutil.rmtree(folder.scratch, ignore_errors=True)
                remove_partial_files(files)
    finally:
        with suppress(OSError):  # rmdir removes only a folder that is still empty.
            for each in missing:
                each.rmdir()


def read_state(folder: Path) -> tuple[History, dict[str, Array]] | None:
    """The history and the arrays of the folder's state, if it has one."""
    path = folder / STATE
    if not path.exists():
        return None
    with located(path):
        ordinary_size(path)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored = json.loads((file.metadata() or {})["training"])
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            require_version(stored["format_version"], _FORMAT_VERSION)
            return msgspec.convert(stored, History), arrays
        except SpcliError:
            raise
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise SpcliError("this is not the state of a training", _start_again()) from None


def latest_weights(folder: Path) -> WeightsFile | None:
    """The weights in the folder's state, if it has one that can be read."""
    with suppress(SpcliError):
        if saved := read_state(folder):
            named = {key.removeprefix("weights/"): values for key, values in saved[1].items()}
            return WeightsFile.of(str(folder / STATE), named, is_ours=True)
    return None


def _start_again() -> str:
    return f"Choose another folder, or pass {option('force', True)} to replace it."


def _config_text(config: Config) -> str:
    training = msgspec.json.decode(msgspec.json.encode(config.training))
    described = {"version": 1, "description": f"Trained from {config.source}", "weights": WEIGHTS}
    document = described | config.resolved() | config.expectations() | {"training": training}
    style: dict[str, Any] = {"sort_keys": False, "default_flow_style": None, "allow_unicode": True}
    return str(yaml.dump(document, Dumper=_QuotingDumper, width=200, **style))


class _QuotingDumper(yaml.SafeDumper):
    """A config reads `1e5` as a number, where PyYAML would write that text bare."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        may_be_number = tag.endswith(":str") and value[:1] in "+-.0123456789"
        return super().represent_scalar(tag, value, "'" if may_be_number else style)


def _draw_curves(history: History, names: Sequence[str], target: Path) -> None:
    """Plot the loss, and each class's IoU on the validation data."""
    panels = 2 if history.validations else 1
    figure = Figure(figsize=(5.5 * panels, 4), dpi=100, layout="constrained")
    loss, *scores = figure.subplots(1, panels, squeeze=False)[0]
    steps = [step for step, value in enumerate(history.losses, 1) if value is not None]
    values, window = [history.losses[step - 1] for step in steps], 1 + len(steps) // 40
    loss.plot(steps, values, color="0.8", linewidth=0.6)
    if steps:
        smoothed = np.convolve(np.array(values), np.ones(window) / window, "valid")
        loss.plot(steps[window - 1 :], smoothed)
    loss.set(xlabel="step", title="Training loss", ylim=(0, None))
    for axes in scores:
        at = [each["step"] for each in history.validations]
        for index, name in enumerate(names[:_MOST_NAMED_CLASSES]):
            ious = np.array([each["iou"][index] for each in history.validations], float)
            # Matplotlib hides a label that starts with _, and reads $ as the start of a formula.
            text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name[:40])
            axes.plot(at, ious, linewidth=1, label=" " + text.replace("$", r"\$"))
        means = [each["mean_iou"] for each in history.validations]
        axes.plot(at, means, "o-", color="black", linewidth=2, label=" mean")
        axes.set(xlabel="step", title="Validation IoU", ylim=(0, 1))
        figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    with atomic_write(target) as file:
        figure.savefig(file, format="png")
