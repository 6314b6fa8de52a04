"""A training's folder: the model so far, its curves, and the state from which it resumes."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.numpy
import yaml

from spcli.config.config import Config
from spcli.data.tensor import Array
from spcli.errors import SpcliError, located, option
from spcli.io.files import atomic_write, ordinary_size
from spcli.io.weights.files import write_weights

FORMAT_VERSION = 1
CONFIG, WEIGHTS, STATE, CURVES = (
    "model.yaml",
    "model.safetensors",
    "state.safetensors",
    "curves.png",
)
FILES = (CONFIG, WEIGHTS, STATE, CURVES)


@dataclass
class History:
    identity: str  # A hash of all that decides the result.
    losses: list[float | None] = field(default_factory=list)  # One for each step that is done.
    validations: list[dict[str, Any]] = field(default_factory=list)  # With step, mean_iou and iou.

    @property
    def best(self) -> dict[str, Any] | None:
        return max(reversed(self.validations), key=lambda each: each["mean_iou"], default=None)


def write_state(folder: Path, history: History, arrays: Mapping[str, Array]) -> None:
    # One key, since safetensors writes several in a random order.
    described = {"training": json.dumps({"format_version": FORMAT_VERSION, **asdict(history)})}
    with atomic_write(folder / STATE) as file:
        file.write(safetensors.numpy.save(dict(arrays), described))


def read_state(folder: Path) -> tuple[History, dict[str, Array]] | None:
    path = folder / STATE
    if not path.exists():
        return None
    with located(path):
        ordinary_size(path)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored = json.loads((file.metadata() or {})["training"])
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (version := stored["format_version"]) == FORMAT_VERSION:
                return msgspec.convert(stored, History), arrays
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise SpcliError("this is not the state of a training", _start_again()) from None
        raise SpcliError(
            f"it has version {version}, and this spcli reads version {FORMAT_VERSION}",
            "Upgrade spcli.",
        )


def earlier_state(folder: Path, identity: str) -> tuple[History, dict[str, Array]] | None:
    """What the same command saved. A folder that holds any other model is refused."""
    saved = read_state(folder)
    if saved is not None and saved[0].identity != identity:
        raise SpcliError(
            f"{folder} holds a training with other data, settings or starting weights",
            _start_again(),
        )
    if saved is None and (others := [name for name in FILES if (folder / name).exists()]):
        raise SpcliError(
            f"{folder} holds a {others[0]} that this training did not write", _start_again()
        )
    return saved


def _start_again() -> str:
    return f"Choose another folder, or pass {option('force', True)} to replace it."


def write_model(folder: Path, config: Config, weights: Mapping[str, Array]) -> None:
    write_weights(folder / WEIGHTS, weights)
    training = msgspec.json.decode(msgspec.json.encode(config.training))
    described = {"version": 1, "description": f"Trained from {config.source}", "weights": WEIGHTS}
    document = described | config.resolved() | config.expectations() | {"training": training}
    with atomic_write(folder / CONFIG) as file:
        file.write(_as_yaml(document).encode())


class _QuotingDumper(yaml.SafeDumper):
    """A config reads `1e5` as a number, where PyYAML would write that text bare."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, "'" if data[:1] in "+-.0123456789" else None
        )


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)


def _as_yaml(document: Mapping[str, Any]) -> str:
    return yaml.dump(
        dict(document),
        Dumper=_QuotingDumper,
        sort_keys=False,
        default_flow_style=None,
        width=200,
        allow_unicode=True,
    )
