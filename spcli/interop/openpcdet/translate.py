"""Translating an OpenPCDet config: its data set, backbone and neck. The head is in `heads`."""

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
_BACKBONE_STRIDE, _BACKBONE_CHANNELS = 8, 128
_MODULES = {
    "VFE": ["MeanVFE"],
    "BACKBONE_3D": list(_PRESETS),
    "MAP_TO_BEV": ["HeightCompression"],
    "BACKBONE_2D": ["BaseBEVBackbone"],
    "DENSE_HEAD": ["AnchorHeadSingle", "CenterHead", "VoxelNeXtHead"],
}
_VOXELIZER = "transform_points_to_voxels"
_KITTI, _WAYMO = "KittiDataset", "WaymoDataset"
# These loaders never read FOV_POINTS_ONLY.
_UNCROPPED = [f"{name}Dataset" for name in ("Argo2", "Custom", "Lyft", "NuScenes", "ONCE")]
_UNCROPPED += ["PandasetDataset", _WAYMO]
_FIELD_NAMES = {"timestamp": "time"}

# Keys that cannot change a scan's boxes. They choose files, or are for training or scoring.
_HARMLESS_AT_TOP = "OPTIMIZATION HOOK SELF_TRAIN ROOT_DIR LOCAL_RANK TAG EXP_GROUP_PATH"
_HARMLESS_IN_DATA = """
    BALANCED_RESAMPLING CAMERA_CONFIG CLOUD_DATA_PATH DATA_AUGMENTOR DATA_PATH DATA_SPLIT
    EVALUATE_RANGE EVAL_LYFT_IOU_LIST FILTER_EMPTY_BOXES_FOR_TRAIN FILTER_MIN_POINTS_IN_GT
    GET_ITEM_LIST INFO_PATH INFO_WITH_FAKELIDAR LIDAR_DEVICE MAP_CLASS_TO_KITTI PRED_VELOCITY
    PROCESSED_DATA_TAG ROI_BOXES_PATH SAMPLED_INTERVAL SEQUENCES SET_NAN_VELOCITY_TO_ZEROS
    SHARED_MEMORY_FILE_LIMIT TRAINING_CATEGORIES TRAIN_WITH_SPEED USE_SHARED_MEMORY VERSION
"""
_HARMLESS_IN_STEPS = {
    "mask_points_and_boxes_outside_range": "REMOVE_OUTSIDE_BOXES USE_CENTER_TO_FILTER "
    "min_num_corners",
    "shuffle_points": "SHUFFLE_ENABLED",  # The file's order is one of those that it may draw.
    _VOXELIZER: "",
}

_SWEEP_PERIODS = {"NuScenesDataset": 0.05, "LyftDataset": 0.2, _WAYMO: 0.1}  # In seconds.
_INTENSITY = {_KITTI: [0, 1], _WAYMO: [0, 1], "NuScenesDataset": [0, 255]}
_Depth = Annotated[int, Meta(ge=0, le=1000)]


def read_config(text: str, source: str, overrides: Sequence[str], path: Path) -> Config | None:
    """The config in `text`, or None if that is not in OpenPCDet's dialect.

    `source` names it in messages, and bases are looked for around `path`. Overrides may name
    OpenPCDet's keys or spcli's.
    """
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
    loader, encoding = data.get("DATASET", str, ""), data.child("POINT_FEATURE_ENCODING")
    voxelize = _voxelize(data) | {"features": _features(encoding, loader)}
    layers, stride = ([], _BACKBONE_STRIDE) if backbone == _VOXELNEXT else _neck(model)
    if backbone != _VOXELNEXT:
        _check_height(model.child("MAP_TO_BEV"), data, voxelize["shape"][2])
    head, boxes = heads.translate(model, classes, stride)
    renamed = {name: f"backbone_3d.{name}" for name in _STAGES}
    config = {
        "version": FORMAT_VERSION,
        "description": f"OpenPCDet's {model.get('NAME', str)}, for {', '.join(classes)}.",
        "extends": _PRESETS[backbone],
        "params": _backbone_params(model.child("BACKBONE_3D"), backbone),
        "voxelize": voxelize,
        "dataset": _dataset(data, encoding, loader),
        "sweeps": _sweeps(data),
        "sweep_period": _SWEEP_PERIODS.get(loader),
        "layers": [*layers, {"name": "dense_head", "layers": head}],
        "boxes": boxes,
        "checkpoint": {"names": {"openpcdet": {"rename": renamed}}},
    }
    root.ignore(*_HARMLESS_AT_TOP.split())
    data.ignore(*_HARMLESS_IN_DATA.split())
    root.refuse_others()
    return config


def _check_modules(model: Module) -> str:
    """Refuse whole modules before any of their settings. Returns the backbone's name."""
    keys = [key for key, value in model.items() if isinstance(value, dict) and "NAME" in value]
    names = {key: str(model.child(key).get("NAME", Any)) for key in keys}
    if lacking := [key for key, name in names.items() if name not in _MODULES.get(key, ())]:
        first, *others = (names[key] for key in lacking)
        also = f". It also lacks {listing(others)}" if others else ""
        known = listing(name for each in _MODULES.values() for name in each)
        problem = f"is {first}, a module that spcli lacks{also}"
        raise model.error(lacking[0], problem, f"It has: {known}.")
    model.choice("NAME", ["SECONDNet", "CenterPoint", "VoxelNeXt"])
    model.child("VFE").get("NAME", str)
    backbone: str = model.child("BACKBONE_3D").get("NAME", str)
    head = model.child("DENSE_HEAD").get("NAME", str)
    if (backbone == _VOXELNEXT) != (head == "VoxelNeXtHead"):
        raise model.error("DENSE_HEAD", f"is {head}, which cannot follow {backbone}")
    return backbone


def _backbone_params(backbone: Module, name: str) -> dict[str, Any]:
    if name == _VOXELNEXT:
        backbone.require(SPCONV_KERNEL_SIZES=[3] * 4, CHANNELS=[16, 32, 64, 128, 128])
        backbone.require(OUT_CHANNEL=128)
        return {}
    backbone.require(last_pad=0)
    return {"bias": backbone.get("USE_BIAS", bool, True)} if _PRESETS[name] == "centerpoint" else {}


def _voxelize(data: Module) -> dict[str, Any]:
    steps = {}
    for step in data.children("DATA_PROCESSOR"):
        steps[name := step.choice("NAME", _HARMLESS_IN_STEPS)] = step
        step.ignore(*_HARMLESS_IN_STEPS[name].split())
    if _VOXELIZER not in steps:
        raise data.error("DATA_PROCESSOR", f"has no step {_VOXELIZER}")
    step = steps[_VOXELIZER]
    size = step.get("VOXEL_SIZE", tuple[Length, Length, Length])
    bounds = data.get("POINT_CLOUD_RANGE", tuple[Number, Number, Number, Number, Number, Number])
    with located("DATA_CONFIG.POINT_CLOUD_RANGE"):
        grid = make_grid(VoxelSettings(size=size, range=bounds, arithmetic="float32"))
    x, y, z = grid.cells or ()
    step.require(DOUBLE_FLIP=False)
    caps = step.child("MAX_NUMBER_OF_VOXELS")
    caps.ignore("train")
    section = {"size": size, "range": bounds, "shape": [x, y, z + 1]}
    section["max_points"] = step.get("MAX_POINTS_PER_VOXEL", Count)
    section["max_voxels"] = caps.get("test", Count)
    return section


def _features(encoding: Module, loader: str) -> list[Any]:
    encoding.require(encoding_type="absolute_coordinates_encoding", filter_sweeps=False)
    encoding.ignore("max_sweeps")  # Only filter_sweeps reads it.
    special = {
        "intensity": {"field": "intensity", "expect": _INTENSITY.get(loader)},
        "timestamp": {"field": "time", "expect": [0, 0.5]},
    }
    others = [n for n in encoding.get("used_feature_list", list[str]) if n not in ("x", "y", "z")]
    return ["x", "y", "z", *(special.get(name, name) for name in others)]


def _dataset(data: Module, encoding: Module, loader: str) -> Entry:
    """What the data set's loader does to the points."""
    data.require(POINT_PAINTING=False, USE_PREDBOX=False, DISABLE_NLZ_FLAG_ON_POINTS=True)
    used = encoding.get("used_feature_list", list[str])
    columns = encoding.get("src_feature_list", list[str], used)
    if columns[:3] != ["x", "y", "z"] or not set(used) <= set(columns):
        raise encoding.error(
            "src_feature_list", "must start with x, y and z, and hold all of used_feature_list"
        )
    squashed = data.get("POINTS_TANH_DIM", list[int], [3][: len(columns) - 3] * (loader == _WAYMO))
    if not all(3 <= index < len(columns) for index in squashed):
        raise data.error("POINTS_TANH_DIM", "must name columns of src_feature_list after z")
    fields = [_FIELD_NAMES.get(name, name) for name in columns]
    return {
        "columns": fields,
        "camera_view": data.get("FOV_POINTS_ONLY", bool, False) and loader not in _UNCROPPED,
        "tanh": [fields[index] for index in squashed if columns[index] in used],
        "shift": data.get("SHIFT_COOR", tuple[Number, Number, Number], None),
    }


def _sweeps(data: Module) -> int:
    count = int(data.get("MAX_SWEEPS", Count, 1))
    if not data.get("SEQUENCE_CONFIG", dict[str, Any], {}).get("ENABLED"):
        return count
    sequence = data.child("SEQUENCE_CONFIG")
    sequence.require(ENABLED=True, ONEHOT_TIMESTAMP=False)
    first, last = sequence.get("SAMPLE_OFFSET", tuple[int, int])
    if first > 0 or last != 0:
        raise sequence.error("SAMPLE_OFFSET", "must run from an earlier sweep to 0, the newest")
    return int(1 - first)


def _check_height(image: Module, data: Module, cells: int) -> None:
    """The backbone's last heights become the channels of the neck, so training fixed them."""
    heights = cells
    for padding in (1, 1, 0, 0):  # Those of its four convolutions with kernel 3 and stride 2.
        heights = max((heights + 2 * padding - 3) // 2 + 1, 0)
    channels = heights * _BACKBONE_CHANNELS
    if (stated := image.get("NUM_BEV_FEATURES", Channels, channels)) != channels:
        usual = max(stated // _BACKBONE_CHANNELS, 1) * 16 + 8
        raise data.error(
            "POINT_CLOUD_RANGE",
            f"is {cells - 1} voxels high, which gives the neck {channels} channels, but "
            f"NUM_BEV_FEATURES is {stated}",
            f"That takes from {usual} to {usual + 15} voxels along z. Use the height and the "
            "VOXEL_SIZE that the model was trained with.",
        )


def _neck(model: Module) -> tuple[list[Entry], float]:
    """The dense image and BaseBEVBackbone, and how many voxels a cell of the result spans."""
    neck = model.child("BACKBONE_2D")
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
