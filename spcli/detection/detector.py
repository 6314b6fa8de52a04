"""Running a detector: its network, then decoding, then the selection of boxes."""

from collections.abc import Mapping, Sequence

import numpy as np

from spcli.config.boxes import Head, Selection, check_channels
from spcli.config.config import Config
from spcli.data.boxes import Boxes
from spcli.data.geometry import TensorSpec
from spcli.data.tensor import Array, SparseTensor
from spcli.detection.decoders import Candidates, Decoder, decoders_of
from spcli.detection.overlap import suppress
from spcli.errors import SpcliError, listing, located, warn
from spcli.graph.engine import StepReport
from spcli.model.compiled import CompiledModel

_LARGEST = float(np.finfo(np.float32).max)


def head_of(config: Config) -> Head:
    if config.boxes is None:
        from spcli.config.extends import presets

        detectors = [name for name in presets() if name.endswith("_detector")]
        raise SpcliError(
            f"{config.source} has no 'boxes' section, so it gives no boxes",
            f"These presets do: {listing(detectors)}.",
        )
    return config.boxes


def detect(
    model: CompiledModel, tensor: SparseTensor, measured: bool = False
) -> tuple[Boxes, list[StepReport]]:
    """The boxes in the model's frame, group by group and best first, and the steps that ran."""
    config, head = model.config, head_of(model.config)
    if len(tensor) and tensor.coords[0, 0] != tensor.coords[-1, 0]:
        raise SpcliError("the tensor holds several samples, and boxes are for one")
    tensor, program = model.prepare(tensor)
    layers = {name: config.results[name] for name in head.tensors}
    with located(config.source):
        _check_maps(head, {name: program.graph.specs[layer] for name, layer in layers.items()})
    outcome = program.run(tensor, set(layers.values()), measured)
    maps = {name: outcome.tensors[layer] for name, layer in layers.items()}
    return decode(config, maps), outcome.steps


def decode(config: Config, maps: Mapping[str, SparseTensor]) -> Boxes:
    """The boxes of a head's maps, which are keyed by the names in the config."""
    head = head_of(config)
    decoders = decoders_of(head, config.grid_for("the input"))
    chosen = [decoder.choose(maps[decoder.scores]) for decoder in decoders]
    return _boxes(head, decoders, chosen, maps)


def _boxes(
    selection: Selection,
    decoders: Sequence[Decoder],
    chosen: Sequence[Candidates],
    maps: Mapping[str, SparseTensor],
) -> Boxes:
    groups = []
    for decoder, candidates in zip(decoders, chosen, strict=True):
        logits = maps[decoder.scores]
        cells = logits.coords[candidates.rows]
        values = [_values_at(name, maps[name], cells) for name in decoder.branches]
        with np.errstate(all="ignore"):
            groups.append(_selected(decoder.decode(logits, candidates, values), selection))
    return Boxes.joined(groups)


def _check_maps(head: Head, specs: Mapping[str, TensorSpec]) -> None:
    check_channels(head, {name: spec.channels for name, spec in specs.items()})
    for name, spec in specs.items():
        if spec.axes != 2:
            raise SpcliError(f"boxes: '{name}' is not a map seen from above", "Drop z with bev.")


def _values_at(name: str, branch: SparseTensor, cells: Array) -> Array:
    def keys(coords: Array) -> Array:
        return np.asarray((coords[:, 1].astype(np.int64) << 32) + coords[:, 2])

    rows = np.searchsorted(keys(branch.coords), keys(cells))
    if (rows == len(branch)).any() or (branch.coords[rows] != cells).any():
        raise SpcliError(f"boxes: '{name}' lacks some sites that have scores")
    return branch.features[rows].astype(np.float64)


def _selected(boxes: Boxes, selection: Selection) -> Boxes:
    columns = [boxes.centers, boxes.sizes, boxes.headings]
    columns += [] if boxes.velocities is None else [boxes.velocities]
    usable = (np.abs(np.column_stack(columns)) <= _LARGEST).all(axis=1)
    if not usable.all():
        warn("some boxes are left out, because their values overflow float32 or are not numbers")
    if (limits := selection.center_range) is not None:
        usable &= ((boxes.centers >= limits[:3]) & (boxes.centers <= limits[3:])).all(axis=1)
    boxes = boxes.take(np.flatnonzero(usable)[: selection.nms_candidates])
    return boxes.take(suppress(boxes, selection.nms_iou, selection.max_boxes))
