"""Loading a config from a preset, from our YAML, or from another tool's file."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spcli.config.config import Config, config_from_text
from spcli.config.document import MAX_BYTES
from spcli.config.extends import presets
from spcli.errors import SpcliError, located, suggest
from spcli.io.files import PathLike, read_small_text
from spcli.io.weights.files import WeightsFile

# In the drafts that spcli 0.1.0 captured, a comment and a linear layer marked an untraced step.
_STAND_IN = re.compile(
    r"(?P<comment># NOT TRACED: (?P<step>[^\r\n]*?)\. This stand-in only copies\.\s*)"
    r"- \{name: (?P<name>untraced(?:_\d+)?), op: linear,"
)


def load_config(source: PathLike, overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file or a preset's name. A preset's name wins; write ./NAME for a file."""
    known = presets()
    path = known.get(source, Path(source)) if isinstance(source, str) else Path(source)
    with located(source):
        if not path.exists():
            raise SpcliError("there is no such file or preset", suggest(source, known, "presets"))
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
    config = config_from_text(text, str(source), overrides, path)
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
