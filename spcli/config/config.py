"""A config: what its text says, checked and expanded."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from spcli.config import schema
from spcli.config.blocks import Expansion, section_at, substitute, substituted
from spcli.config.boxes import Head, check_channels, read_head
from spcli.config.document import Section
from spcli.config.extends import read_document
from spcli.config.overrides import INNER_LAYERS, apply_override
from spcli.config.schema import FORMAT_VERSION, InputSettings, convert, refuse_unknown_keys
from spcli.data.settings import Settings
from spcli.errors import SettingError, SpcliError, located, suggest
from spcli.inputs.dataset import Dataset
from spcli.inputs.grid import Grid, ScanKind, VoxelSettings, make_grid
from spcli.io.weights.files import WeightsFile
from spcli.ops.layer import INPUT, Layer

ALL = "all"
_S = TypeVar("_S", bound=Settings)

_KEYS = ["version", "description", "extends", "weights", "params", "voxelize", "input"]
_KEYS += ["blocks", "layers", "aliases", "outputs", "classes", "boxes", "sweeps", "checkpoint"]
_KEYS += ["training", "expects", "dataset", "sweep_period"]


@dataclass(frozen=True)
class Config:
    source: str
    path: Path | None
    description: str
    weights: Path | None
    grid: Grid | None
    input: InputSettings
    layers: tuple[Layer, ...]
    places: dict[str, str]  # Where each layer stands in the file.
    results: dict[str, str]  # Every name, a block's too, and the layer that it stands for.
    outputs: tuple[str, ...]
    classes: schema.Classes | None
    checkpoint: schema.Checkpoint
    params: dict[str, Any]
    training: schema.Training
    boxes: Head | None = None
    sweeps: int = 1  # How many joined sweeps the model was trained on.
    expects: ScanKind | None = None
    dataset: Dataset | None = None
    sweep_period: float | None = None  # In seconds, for poses without times.
    text: str = ""
    overrides: tuple[str, ...] = ()
    edition: str = ""  # Of the preset that it is or extends, if that has several.
    own_weights: WeightsFile | None = None  # The weights inside an ONNX graph.

    def with_params(self, params: Mapping[str, object]) -> "Config":
        changes = (f"params.{name}={value}" for name, value in params.items())
        overrides = [*self.overrides, *changes]
        return config_from_text(self.text, self.source, overrides, self.path, self.edition)

    def without_layers(self) -> "Config":
        bare = replace(self, layers=(), results={INPUT: INPUT}, outputs=(INPUT,))
        return replace(bare, weights=None, own_weights=None, classes=None, boxes=None)

    def without_expected_ranges(self, fields: Collection[str]) -> "Config":
        """For weights that were trained on other values of these features than `expect` says."""
        if self.grid is None or not fields:
            return self
        change = msgspec.structs.replace
        features = [change(f, expect=None) if f.field in fields else f for f in self.grid.features]
        return replace(self, grid=make_grid(change(self.grid.settings, features=tuple(features))))

    def grid_for(self, cloud: str) -> Grid:
        if self.grid is None:
            raise SpcliError(
                f"{cloud} is a cloud, but {self.source} has no 'voxelize' section",
                "Add one, such as voxelize: {size: 0.1, features: [x, y, z]}.",
            )
        return self.grid

    def select(self, taps: Iterable[str]) -> list[str]:
        """The outputs and the taps, in the order of the layers."""
        wanted = {*self.outputs}
        for name in [taps] if isinstance(taps, str) else taps:
            if name == ALL:
                wanted |= {n for n, layer in self.results.items() if n == layer or "." not in n}
            elif name in self.results:
                wanted.add(name)
            else:
                names = sorted(self.results, key=lambda known: known.count("."))
                raise SpcliError(
                    f"{self.source}: there is no layer '{name}' to tap",
                    suggest(name, names, "names"),
                )
        return [name for name in self.results if name in wanted]

    def expectations(self) -> dict[str, Any]:
        """The keys that describe the expected inputs, which `resolved` leaves out."""
        sweeps = self.sweeps if self.sweeps > 1 else None
        stated = {"sweeps": sweeps, "expects": self.expects, "sweep_period": self.sweep_period}
        return {key: value for key, value in stated.items() if value}

    def resolved(self) -> dict[str, Any]:
        """The same network as a flat config, with every default stated."""
        stated = {
            "voxelize": self.grid and self.grid.settings,
            "input": self.input if self.input != InputSettings() else None,
            "layers": self.layers,
            "aliases": {name: layer for name, layer in self.results.items() if name != layer},
            "outputs": self.outputs,
            "classes": self.classes,
            "boxes": self.boxes,
            "dataset": self.dataset,
        }
        plain = msgspec.json.decode(msgspec.json.encode(stated))
        return {"version": FORMAT_VERSION} | {key: value for key, value in plain.items() if value}


def config_from_text(
    text: str,
    source: str,
    overrides: Sequence[str] = (),
    path: Path | None = None,
    edition: str = "",
) -> Config:
    with located(source):
        original = read_document(text, path, edition)
        document = _overridden(original, overrides)
        config = _interpret(document, source, path)
        config = replace(config, text=text, overrides=tuple(overrides), edition=edition)
        classes, channels = config.classes, _class_channels(config)
        if classes is None or channels in (None, len(classes.names)):
            return config
        others = [each for each in overrides if not each.lstrip().startswith("params.")]
        before = None
        with suppress(SpcliError):  # A parameter may have no default.
            before = _class_channels(_interpret(_overridden(original, others), source, path))
        if before != channels:
            return replace(config, classes=None)  # A parameter made it a model of other classes.
        raise SpcliError(
            f"{section_at(document, 'classes').start}: classes: there are {len(classes.names)} "
            f"names, but {channels} channels"
        )


def _class_channels(config: Config) -> int | None:
    source = config.classes and config.results[config.classes.source]
    return next((layer.stated_channels for layer in config.layers if layer.name == source), None)


def _overridden(original: Section, overrides: Sequence[str]) -> Section:
    document = copy.deepcopy(original) if overrides else original
    for assignment in overrides:
        apply_override(document, assignment)
    params = section_at(document, "params")
    refuse_unknown_keys(params, sorted(section_at(original, "params")), params, "params")
    return document


def _interpret(document: Section, source: str, path: Path | None) -> Config:
    inner_changes = document.pop(INNER_LAYERS, {})
    refuse_unknown_keys(document, _KEYS, document, "config")
    params: dict[str, Any] = {}
    for key, value in (stated := section_at(document, "params")).items():
        with located(stated.place(key)):
            params[key] = substitute(value, params)

    expansion = Expansion(section_at(document, "blocks"), params, inner_changes)
    if document.get("layers") is not None:
        expansion.expand(document)
    results, last = expansion.results, next(reversed(expansion.results))
    for name, layer in (aliases := section_at(document, "aliases")).items():
        with located(aliases.place(name)):
            if name in results or name == ALL or "/" in name:
                raise SpcliError(f"'{name}' is taken or has a slash, so it cannot be an alias")
            results[name] = results[_known(layer, results)]

    def settings(kind: type[_S], key: str) -> _S:
        return convert(kind, section := section_at(document, key), section, key)

    plain = {k: v for k in schema.General.__struct_fields__ if (v := document.get(k)) is not None}
    general = convert(schema.General, plain, document, "config")
    grid = _grid(document, params)
    boxes = _boxes(section_at(document, "boxes"), params, grid, expansion)
    outputs = _outputs(document, results)
    return Config(
        source=source,
        path=path,
        description=str(document.get("description") or ""),
        weights=None if general.weights is None else Path(general.weights).expanduser(),
        grid=grid,
        input=_input(document, params, grid),
        layers=tuple(expansion.layers),
        places=expansion.places,
        results=results,
        outputs=outputs or (tuple(dict.fromkeys(boxes.tensors)) if boxes else (last,)),
        classes=_classes(section_at(document, "classes"), results, (last, *outputs)[-1]),
        checkpoint=settings(schema.Checkpoint, "checkpoint"),
        params=params,
        training=settings(schema.Training, "training"),
        boxes=boxes,
        sweeps=general.sweeps,
        expects=general.expects,
        dataset=settings(Dataset, "dataset") if section_at(document, "dataset") else None,
        sweep_period=general.sweep_period,
    )


def _known(name: Any, results: dict[str, str]) -> str:
    if str(name) not in results:
        raise SpcliError(f"no layer is named '{name}'", suggest(name, results, "names"))
    return str(name)


def _outputs(document: Section, results: dict[str, str]) -> tuple[str, ...]:
    stated = document.get("outputs") or []
    with located(f"{document.place('outputs')}: outputs"):
        names = stated if isinstance(stated, list) else [stated]
        return tuple(dict.fromkeys(_known(name, results) for name in names))


def _boxes(
    section: Section, params: dict[str, Any], grid: Grid | None, expansion: Expansion
) -> Head | None:
    if not section:
        return None
    head, results = read_head(substituted(section, params), section), expansion.results
    stated = {layer.name: layer.stated_channels for layer in expansion.layers}
    with located(section.place()):
        if grid is None or grid.cells is None or grid.settings.origin != "zero":
            raise SpcliError("boxes need a fixed grid", "Give 'voxelize' a range, and no origin.")
        check_channels(head, {n: stated.get(results[_known(n, results)]) for n in head.tensors})
    return head


def _classes(section: Section, results: dict[str, str], output: str) -> schema.Classes | None:
    if not section:
        return None
    classes = convert(schema.Classes, {"from": output, **section}, section, "classes")
    lists = {"asprs": classes.asprs, "ids": classes.ids, "lists in truth": classes.truth or None}
    with located(f"{section.place()}: classes"):
        _known(classes.source, results)
        for key, codes in lists.items():
            if codes is not None and len(codes) != len(classes.names):
                raise SpcliError(f"there are {len(classes.names)} names, but {len(codes)} {key}")
    return classes


def _grid(document: Section, params: dict[str, Any]) -> Grid | None:
    if document.get("voxelize") is None:
        return None
    values = substituted(section := section_at(document, "voxelize"), params)
    if isinstance(features := values.get("features"), str):
        values["features"] = [features]
    elif isinstance(features, list):  # A number is a constant feature.
        values["features"] = [str(f) if type(f) in (int, float) else f for f in features]
    try:
        return make_grid(convert(VoxelSettings, values, section, "voxelize"))
    except SettingError as error:
        place = section.place(error.key)
        raise SpcliError(f"{place}: voxelize: {error.message}", error.hint) from None


def _input(document: Section, params: dict[str, Any], grid: Grid | None) -> InputSettings:
    section = section_at(document, "input")
    stated = convert(InputSettings, substituted(section, params), section, "input")
    if grid is not None and section:
        raise SpcliError(
            f"{document.place('input')}: 'voxelize' settles the input already", "Remove 'input'."
        )
    if stated.shape and stated.axes not in (None, len(stated.shape)):
        raise SpcliError(f"{section.place('shape')}: input: 'shape' must have {stated.axes} sizes")
    return stated
