"""Loading a config from a preset, from our YAML, or from another tool's file."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from spcli.config.config import Config, config_from_text
from spcli.config.document import MAX_BYTES
from spcli.config.extends import editions, find_preset, presets, read_document
from spcli.engine.binding import build_graph, stated_input
from spcli.errors import SpcliError, located, suggest, warn
from spcli.io.files import PathLike, read_small_text
from spcli.io.weights.files import WeightsFile, read_weights

# In the drafts that spcli 0.1.0 captured, a comment and a linear layer marked an untraced step.
_STAND_IN = re.compile(
    r"(?P<comment># NOT TRACED: (?P<step>[^\r\n]*?)\. This stand-in only copies\.\s*)"
    r"- \{name: (?P<name>untraced(?:_\d+)?), op: linear,"
)


def load_config(
    source: PathLike,
    overrides: Sequence[str] = (),
    stored: WeightsFile | None = None,
    to_train: bool = False,
) -> Config:
    """Load a config, with the edition of its preset that it was made for.

    Weights of the user's own choose the edition that they fit. Without any, a preset's name means
    its newest edition, but a file that extends it gets the first, so that its results stay.

    Args:
        source: A YAML file or a preset's name. A preset's name wins; write ./NAME for a file.
        overrides: Changes to the config, as `--set` takes them.
        stored: The weights that will be used instead of the config's.
        to_train: A training makes a new model, so it takes the newest edition that it can.
    """
    is_preset = isinstance(source, str) and source in presets()
    if is_preset and stored is None and not any("weights" in each for each in overrides):
        return _load_edition(source, overrides)
    paths = editions(str(source) if is_preset else _last_base(Path(source)))
    configs, misfits = {}, {}
    for name, path in paths.items() if len(paths) > 1 else ():
        with suppress(SpcliError):  # It may name a layer that only another edition has.
            config = configs[name] = _load_edition(source, overrides, name)
            weights = stored or (read_weights(config.weights) if config.weights else None)
            if config.weights != path.with_suffix(".safetensors"):
                stored = weights
            misfits[name] = misfit(config, weights)
    if not misfits:
        return _load_edition(source, overrides)
    faults, _ = least = min(misfits.values())
    newest, *_ = paths
    tied = [name for name in misfits if misfits[name] == least]
    chosen = tied[0] if faults or (not stored and (is_preset or to_train)) else tied[-1]
    if chosen != newest and not stored:
        warn(
            f"{source} builds on {chosen}, an earlier edition of the preset. "
            f"Name {newest} for the newest, or {chosen} to keep this one"
        )
    return configs[chosen]


def misfit(config: Config, stored: WeightsFile | None) -> tuple[int, int]:
    """The faults of the weights' keys and shapes against the config, and their unused keys."""
    from spcli.interop.checkpoint import best_readings  # Seeded weights load faster without it.

    if (spec := stated_input(config)) is None:
        return 0, 0
    graph = build_graph(config, spec)  # It raises if the layers do not fit each other.
    if stored is None:
        return 0, 0
    reading = best_readings(graph, stored, config.checkpoint)[0]
    return reading.faults, len(reading.unused_keys(stored))


def _last_base(path: Path) -> str:
    """The preset that a file builds on, if any. Loading the file reports what is wrong with it."""
    with suppress(SpcliError, OSError):
        if path.is_file() and "extends" in (text := read_small_text(path, MAX_BYTES)):
            return str(read_document(text, path).get("extends"))
    return ""


def _load_edition(source: PathLike, overrides: Sequence[str], edition: str = "") -> Config:
    path = (find_preset(source, edition) if isinstance(source, str) else None) or Path(source)
    with located(source):
        if not path.exists():
            raise SpcliError(
                "there is no such file or preset", suggest(source, presets(), "presets")
            )
        if path.suffix.lower() in (".bin", ".pcd", ".ply", ".las", ".laz", ".npy", ".npz"):
            raise SpcliError("this is data, not a config", "The config comes before the inputs.")
        if path.suffix.lower() != ".onnx":
            text, arrays = _upgraded_draft(read_small_text(path, MAX_BYTES)), None
        else:
            from spcli.interop.libspconv_graph import read_graph  # onnx takes a while to import.

            document, arrays = read_graph(path)
            text = json.dumps(document)
    if "MODEL" in text or "_BASE_CONFIG_" in text:
        from spcli.interop.openpcdet.translate import read_config

        if (translated := read_config(text, str(source), overrides, path)) is not None:
            return translated
    config = config_from_text(text, str(source), overrides, path, edition)
    if arrays is None:
        return config
    places = dict.fromkeys(config.places, "the graph")
    return replace(config, places=places, own_weights=WeightsFile.of(str(source), arrays, True))


def _upgraded_draft(text: str) -> str:
    """The config's text with each stand-in as an `untraced` layer, on the same line."""

    def untraced(found: re.Match[str]) -> str:
        step = json.dumps(found["step"].replace("$", "_"))
        return f"{found['comment']}- {{name: {found['name']}, op: untraced, step: {step},"

    return _STAND_IN.sub(untraced, text)
