"""A detector's data set, backbone and neck. Its head is in `heads`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from spcli.config.config import Config, config_from_text
from spcli.config.document import Section, parse_document
from spcli.config.overrides import apply_override
from spcli.config.schema import FORMAT_VERSION
from spcli.data.settings import Channels, Count, Length, Number
from spcli.errors import listing, located
from spcli.inputs.grid import VoxelSettings, make_grid
from spcli.interop.openpcdet import heads
from spcli.interop.openpcdet.files import TOP_KEYS, Module, with_bases
from spcli.interop.openpcdet.heads import Entry, convolution

_VOXELNEXT = "VoxelResBackBone8xVoxelNeXt"
_PRESETS = {"VoxelBackBone8x": "second", "VoxelResBackBone8x": "centerpoint"}
_PRESETS[_VOXELNEXT] = "voxelnext"
_STAGES = ["conv_input", *(f"conv{n}" for n in range(1, 7)), "conv_out", "shared_conv"]
_BACKBONE_STRIDE = 8
_MODULES = {
    "VFE": ["MeanVFE"],
    "BACKBONE_3D": list(_PRESETS),
    "MAP_TO_BEV": ["HeightCompression"],
    "BACKBONE_2D": ["BaseBEVBackbone"],
    "DENSE_HEAD": ["AnchorHeadSingle", "CenterHead", "VoxelNeXtHead"],
}
_VOXELIZER = "transform_points_to_voxels"
_PROCESSORS = ("mask_points_and_boxes_outside_range", "shuffle_points", _VOXELIZER)
_INTENSITY = {"KittiDataset": [0, 1], "WaymoDataset": [0, 1], "NuScenesDataset": [0, 255]}
_Depth = Annotated[int, Meta(ge=0, le=1000)]


def read_config(text: str, source: str, overrides: Sequence[str], path: Path) -> Config | None:
    """None if the text is not in OpenPCDet's dialect. Overrides may name its keys, or ours."""
    theirs = [each for each in overrides if each.lstrip().startswith(TOP_KEYS)]
    with located(source):
        document = parse_document(text)
        if not isinstance(document, Section) or document.keys().isdisjoint(TOP_KEYS):
            return None
        merged, bases = with_bases(document, path)
        for assignment in theirs:
            apply_override(merged, assignment)
        translation = json.dumps(_config(Module(merged)), ensure_ascii=False)
    ours = [each for each in overrides if each not in theirs]
    config = config_from_text(translation, source, ours, path)
    places = dict.fromkeys(config.places, "MODEL")
    return replace(config, places=places, bases=(*config.bases, *bases))


def _config(root: Module) -> dict[str, Any]:
    model = root.child("MODEL")
    backbone = _check_modules(model)
    classes = [str(name) for name in root.get("CLASS_NAMES", list[str | int])]
    data = root.child("DATA_CONFIG")
    layers, stride = ([], _BACKBONE_STRIDE) if backbone == _VOXELNEXT else _neck(model)
    head, boxes = heads.translate(model, classes, stride)
    config = {
        "version": FORMAT_VERSION,
        "description": f"OpenPCDet's {model.get('NAME', str)}, for {', '.join(classes)}.",
        "extends": _PRESETS[backbone],
        "params": _backbone_params(model.child("BACKBONE_3D"), backbone),
        "voxelize": _voxelize(data),
        "sweeps": _sweeps(data),
        "layers": [*layers, {"name": "dense_head", "layers": head}],
        "boxes": boxes,
        "checkpoint": {
            "names": {"openpcdet": {"rename": {name: f"backbone_3d.{name}" for name in _STAGES}}}
        },
    }
    model.refuse_others()
    return config


def _check_modules(model: Module) -> str:
    """Refuse whole modules before any of their settings. Returns the backbone's name."""
    stated = {
        key: section["NAME"]
        for key, section in model.items()
        if isinstance(section, dict) and "NAME" in section
    }
    lacking = [key for key, name in stated.items() if name not in _MODULES.get(key, ())]
    if lacking:
        others = (
            f". It also lacks {listing(stated[key] for key in lacking[1:])}" if lacking[1:] else ""
        )
        known = listing(name for names in _MODULES.values() for name in names)
        problem = f"is {stated[lacking[0]]}, a module that spcli lacks{others}"
        raise model.error(lacking[0], problem, f"It has: {known}.")
    model.choice("NAME", ["SECONDNet", "CenterPoint", "VoxelNeXt"])
    model.child("VFE").get("NAME", str)
    backbone: str = model.peek("BACKBONE_3D").get("NAME", str)
    head = model.peek("DENSE_HEAD").get("NAME", str)
    if (backbone == _VOXELNEXT) != (head == "VoxelNeXtHead"):
        raise model.error("DENSE_HEAD", f"is {head}, which cannot follow {backbone}")
    return backbone


def _backbone_params(backbone: Module, name: str) -> dict[str, Any]:
    backbone.ignore("NAME")
    if name == _VOXELNEXT:
        backbone.require(SPCONV_KERNEL_SIZES=[3] * 4, CHANNELS=[16, 32, 64, 128, 128])
        backbone.require(OUT_CHANNEL=128)
        return {}
    backbone.require(last_pad=0)
    return {"bias": backbone.get("USE_BIAS", bool, True)} if _PRESETS[name] == "centerpoint" else {}


def _voxelize(data: Module) -> dict[str, Any]:
    steps = {step.choice("NAME", _PROCESSORS): step for step in data.children("DATA_PROCESSOR")}
    if _VOXELIZER not in steps:
        raise data.error("DATA_PROCESSOR", f"has no step {_VOXELIZER}")
    step = steps[_VOXELIZER]
    size = step.get("VOXEL_SIZE", tuple[Length, Length, Length])
    bounds = data.get("POINT_CLOUD_RANGE", tuple[Number, Number, Number, Number, Number, Number])
    with located("DATA_CONFIG.POINT_CLOUD_RANGE"):
        x, y, z = (
            make_grid(VoxelSettings(size=size, range=bounds, arithmetic="float32")).cells or ()
        )
    step.require(DOUBLE_FLIP=False)
    caps = step.child("MAX_NUMBER_OF_VOXELS")
    caps.ignore("train")
    section = {"size": size, "range": bounds, "shape": [x, y, z + 1], "features": _features(data)}
    section["max_points"] = step.get("MAX_POINTS_PER_VOXEL", Count)
    section["max_voxels"] = caps.get("test", Count)
    step.refuse_others()
    return section


def _features(data: Module) -> list[Any]:
    encoding = data.child("POINT_FEATURE_ENCODING")
    encoding.require(encoding_type="absolute_coordinates_encoding", filter_sweeps=False)
    intensity = _INTENSITY.get(data.get("DATASET", str, ""))
    special = {
        "intensity": {"field": "intensity", "expect": intensity},
        "timestamp": {"field": "time", "expect": [0, 0.5]},
    }
    others = [n for n in encoding.get("used_feature_list", list[str]) if n not in ("x", "y", "z")]
    return ["x", "y", "z", *(special.get(name, name) for name in others)]


def _sweeps(data: Module) -> int:
    sequence = data.get("SEQUENCE_CONFIG", dict[str, Any], {})
    if not sequence.get("ENABLED"):
        return int(data.get("MAX_SWEEPS", Count, 1))
    first, last = data.child("SEQUENCE_CONFIG").get("SAMPLE_OFFSET", tuple[int, int])
    return max(int(last - first) + 1, 1)


def _neck(model: Module) -> tuple[list[Entry], float]:
    """The dense image and BaseBEVBackbone, and how many voxels a cell of the result spans."""
    image, neck = model.child("MAP_TO_BEV"), model.child("BACKBONE_2D")
    image.ignore("NAME", "NUM_BEV_FEATURES")  # The grid's height settles the channels.
    neck.ignore("NAME")
    stages = _columns(neck, LAYER_NUMS=_Depth, LAYER_STRIDES=Count, NUM_FILTERS=Channels)
    upsamples = _columns(neck, UPSAMPLE_STRIDES=Length, NUM_UPSAMPLE_FILTERS=Channels)
    if not stages or len(upsamples) not in (0, len(stages)):
        raise neck.error("UPSAMPLE_STRIDES", "must have one entry for each of LAYER_NUMS, or none")
    plain = neck.get("USE_CONV_FOR_NO_STRIDE", bool, False)
    layers, ends, source = [], [], "input"
    stride: float = _BACKBONE_STRIDE
    for index, (depth, step, width) in enumerate(stages):
        name, stride = f"blocks.{index}", stride * step
        layers.append({"name": name, "from": source, "layers": _stage(depth, step, width)})
        source = name
        if upsamples:
            name, (factor, out) = f"deblocks.{index}", upsamples[index]
            layers.append({"name": name, "layers": _upsample(factor, out, plain)})
        ends.append(name)
    if len(ends) > 1:
        layers.append({"name": "concat", "op": "concat", "from": ends})
    dense = {"name": "map_to_bev", "op": "densify", "from": "bev"}
    stride /= upsamples[-1][0] if upsamples else 1
    return [dense, {"name": "backbone_2d", "layers": layers}], stride


def _columns(module: Module, **kinds: Any) -> list[tuple[Any, ...]]:
    columns = {key: module.get(key, list[kind], []) for key, kind in kinds.items()}  # type: ignore[valid-type]
    first, *others = columns
    for key in others:
        if len(columns[key]) != len(columns[first]):
            raise module.error(key, f"must have as many entries as {first}")
    return list(zip(*columns.values(), strict=True))


def _stage(depth: int, stride: int, width: int) -> list[Entry]:
    layers = convolution(width, 3, eps=1e-3, op="conv", stride=stride, padding=1)
    layers += convolution(width, 3, eps=1e-3) * depth
    # OpenPCDet's layer 0 pads, and has no weights.
    return [layer | {"name": str(number)} for number, layer in enumerate(layers, 1)]


def _upsample(factor: float, width: int, plain: bool) -> list[Entry]:
    if factor > 1 or (factor == 1 and not plain):
        op, step = "conv_transpose", round(factor)
    else:
        op, step = "conv", round(1 / factor)
    return convolution(width, step, eps=1e-3, op=op, stride=step)
