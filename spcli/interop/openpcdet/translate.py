"""Translating an OpenPCDet config: its data set, backbone, neck and head."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from spcli.config.boxes import BRANCHES, RESIDUALS, BoxCount, Share
from spcli.config.config import Config, config_from_text
from spcli.config.document import Section, parse_document
from spcli.config.overrides import apply_override
from spcli.config.schema import FORMAT_VERSION
from spcli.data.settings import Channels, Count, Length, Number
from spcli.errors import listing, located
from spcli.inputs.grid import VoxelSettings, make_grid
from spcli.interop.openpcdet.files import TOP_KEYS, Module, with_bases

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
_ASSIGNER = "TARGET_ASSIGNER_CONFIG"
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
_HARMLESS_IN_HEAD = "LOSS_CONFIG GAUSSIAN_RATIO GAUSSIAN_TYPE BN_MOM"
_HARMLESS_IN_STEPS = {
    "mask_points_and_boxes_outside_range": "REMOVE_OUTSIDE_BOXES USE_CENTER_TO_FILTER "
    "min_num_corners",
    "shuffle_points": "SHUFFLE_ENABLED",  # The file's order is one of those that it may draw.
    _VOXELIZER: "",
}

_SWEEP_PERIODS = {"NuScenesDataset": 0.05, "LyftDataset": 0.2, _WAYMO: 0.1}  # In seconds.
_INTENSITY = {_KITTI: [0, 1], _WAYMO: [0, 1], "NuScenesDataset": [0, 255]}

_Entry = dict[str, Any]  # A layer or a section of the translated config.
_StageDepth = Annotated[int, Meta(ge=0, le=1000)]
_BranchDepth = Annotated[int, Meta(ge=1, le=100)]


def read_config(text: str, source: str, overrides: Sequence[str], path: Path) -> Config | None:
    """The config in `text`, or None if that is not in OpenPCDet's dialect.

    `source` names it in messages, and bases are looked for around `path`. Overrides may name
    OpenPCDet's keys or spcli's.
    """
    openpcdet_keys = [each for each in overrides if each.lstrip().startswith(TOP_KEYS)]
    with located(source):
        document = parse_document(text)
        if not isinstance(document, Section) or document.keys().isdisjoint(TOP_KEYS):
            return None
        merged = with_bases(document, path)
        for assignment in openpcdet_keys:
            apply_override(merged, assignment)
        translation = json.dumps(_config(Module(merged)), ensure_ascii=False)
    spcli_keys = [each for each in overrides if each not in openpcdet_keys]
    config = config_from_text(translation, source, spcli_keys, path)
    return replace(config, places=dict.fromkeys(config.places, "MODEL"))


def _config(root: Module) -> _Entry:
    model = root.child("MODEL")
    backbone = _check_modules(model)
    classes = [str(name) for name in root.get("CLASS_NAMES", list[str | int])]
    data = root.child("DATA_CONFIG")
    loader, encoding = data.get("DATASET", str, ""), data.child("POINT_FEATURE_ENCODING")
    voxelize = _voxelize(data) | {"features": _features(encoding, loader)}
    layers, stride = ([], _BACKBONE_STRIDE) if backbone == _VOXELNEXT else _neck(model)
    if backbone != _VOXELNEXT:
        _check_height(model.child("MAP_TO_BEV"), data, voxelize["shape"][2])
    head, boxes = _head(model, classes, stride)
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


def _backbone_params(backbone: Module, name: str) -> _Entry:
    if name == _VOXELNEXT:
        backbone.require(SPCONV_KERNEL_SIZES=[3] * 4, CHANNELS=[16, 32, 64, 128, 128])
        backbone.require(OUT_CHANNEL=128)
        return {}
    backbone.require(last_pad=0)
    return {"bias": backbone.get("USE_BIAS", bool, True)} if _PRESETS[name] == "centerpoint" else {}


def _voxelize(data: Module) -> _Entry:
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


def _dataset(data: Module, encoding: Module, loader: str) -> _Entry:
    """What the data set's loader does to the points."""
    data.require(POINT_PAINTING=False, USE_PREDBOX=False, DISABLE_NLZ_FLAG_ON_POINTS=True)
    used = encoding.get("used_feature_list", list[str])
    columns = encoding.get("src_feature_list", list[str], used)
    if columns[:3] != ["x", "y", "z"] or not set(used) <= set(columns):
        raise encoding.error(
            "src_feature_list", "must start with x, y and z, and hold all of used_feature_list"
        )
    default = [3] if loader == _WAYMO and len(columns) > 3 else []
    squashed = data.get("POINTS_TANH_DIM", list[int], default)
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


def _neck(model: Module) -> tuple[list[_Entry], float]:
    """The dense image and BaseBEVBackbone, and how many voxels a cell of the result spans."""
    neck = model.child("BACKBONE_2D")
    stages = _columns(neck, LAYER_NUMS=_StageDepth, LAYER_STRIDES=Count, NUM_FILTERS=Channels)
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


def _stage(depth: int, stride: int, width: int) -> list[_Entry]:
    layers = _convolution(width, 3, eps=1e-3, op="conv", stride=stride, padding=1)
    layers += _convolution(width, 3, eps=1e-3) * depth
    # OpenPCDet's layer 0 pads, and has no weights.
    return [layer | {"name": str(number)} for number, layer in enumerate(layers, 1)]


def _upsample(factor: float, width: int, plain: bool) -> list[_Entry]:
    if factor > 1 or (factor == 1 and not plain):
        op, step = "conv_transpose", round(factor)
    else:
        op, step = "conv", round(1 / factor)
    return _convolution(width, step, eps=1e-3, op=op, stride=step)


def _convolution(out: int, kernel: int, eps: float, **settings: Any) -> list[_Entry]:
    """A convolution with its batch norm and ReLU."""
    first = {"op": "subm_conv", "out": out, "kernel": kernel, **settings}
    return [first, {"op": "batch_norm", "eps": eps}, {"op": "relu"}]


def _head(model: Module, classes: list[str], stride: float) -> tuple[list[_Entry], _Entry]:
    """The head's layers and the `boxes` section. A cell of its input spans `stride` voxels."""
    head = model.child("DENSE_HEAD")
    head.ignore(*_HARMLESS_IN_HEAD.split())
    head.require(CLASS_AGNOSTIC=False)
    head.child(_ASSIGNER).ignore_others()
    if head.get("NAME", str) == "AnchorHeadSingle":
        return _anchor_head(head, model.child("POST_PROCESSING"), classes, stride)
    model.ignore("POST_PROCESSING")  # A centre head has one inside.
    return _center_head(head, classes, stride)


def _check_stride(module: Module, key: str, stride: float) -> None:
    if (stated := module.get(key, Length)) != stride:
        raise module.error(key, f"is {stated:g}, but the head's map has stride {stride:g}")


def _nms(post: Module) -> tuple[int, _Entry]:
    post.ignore("RECALL_THRESH_LIST", "EVAL_METRIC")
    nms = post.child("NMS_CONFIG")
    nms.require(NMS_TYPE="nms_gpu", MULTI_CLASSES_NMS=False)
    return nms.get("NMS_PRE_MAXSIZE", BoxCount), {
        "min_score": post.get("SCORE_THRESH", Share, 0.0),
        "nms_iou": nms.get("NMS_THRESH", Share),
        "max_boxes": nms.get("NMS_POST_MAXSIZE", BoxCount),
    }


def _anchor_head(
    head: Module, post: Module, classes: list[str], stride: float
) -> tuple[list[_Entry], _Entry]:
    head.require(USE_MULTIHEAD=False)
    post.require(OUTPUT_RAW_SCORE=False)
    assigner = head.child(_ASSIGNER)
    assigner.require(BOX_CODER="ResidualCoder")
    if assigner.get("BOX_CODER_CONFIG", dict, {}):
        coder = assigner.child("BOX_CODER_CONFIG")
        coder.require(code_size=RESIDUALS, encode_angle_by_sincos=False)
    kinds = head.children("ANCHOR_GENERATOR_CONFIG")
    anchors = [anchor for kind in kinds for anchor in _anchors(kind, stride)]
    candidates, boxes = _nms(post)
    boxes |= {"head": "anchors", "classes": classes, "anchors": anchors}
    boxes |= {"scores": "dense_head.conv_cls", "residuals": "dense_head.conv_box"}
    widths = {"conv_cls": len(classes), "conv_box": RESIDUALS}
    head.ignore("NUM_DIR_BINS", "DIR_OFFSET", "DIR_LIMIT_OFFSET")
    # OpenPCDet builds the classifier whenever the key is there, even where it says False.
    if head.get("USE_DIRECTION_CLASSIFIER", bool, None) is not None:
        widths["conv_dir_cls"] = boxes["direction_bins"] = head.get("NUM_DIR_BINS", Count)
        boxes["directions"] = "dense_head.conv_dir_cls"
        boxes["direction_offset"] = head.get("DIR_OFFSET", Number)
        boxes["direction_limit_offset"] = head.get("DIR_LIMIT_OFFSET", Number)
    count = sum(len(anchor["headings"]) for anchor in anchors)
    layer = {"op": "subm_conv", "from": "input", "kernel": 1, "bias": True}
    layers = [layer | {"name": name, "out": count * width} for name, width in widths.items()]
    return layers, boxes | {"max_candidates": candidates}


def _anchors(kind: Module, stride: float) -> list[_Entry]:
    kind.ignore("class_name", "matched_threshold", "unmatched_threshold")
    _check_stride(kind, "feature_map_stride", stride)
    bottoms = kind.get("anchor_bottom_heights", list[Number])
    if len(bottoms) != 1:
        raise kind.error("anchor_bottom_heights", f"has {len(bottoms)} entries, not one")
    shared = {
        "bottom": bottoms[0],
        "headings": kind.get("anchor_rotations", list[Number]),
        "centered": kind.get("align_center", bool, False),
    }
    sizes = kind.get("anchor_sizes", list[tuple[Length, Length, Length]])
    return [{"size": size, **shared} for size in sizes]


def _center_head(head: Module, classes: list[str], stride: float) -> tuple[list[_Entry], _Entry]:
    head.require(IOU_BRANCH=False, DOUBLE_FLIP=False)
    _check_stride(head.child(_ASSIGNER), "FEATURE_MAP_STRIDE", stride)
    bias, layers = head.get("USE_BIAS_BEFORE_NORM", bool, False), list[_Entry]()
    if head.get("NAME", str) == "CenterHead":
        width, eps = head.get("SHARED_CONV_CHANNEL", Channels), head.get("BN_EPS", Share, 1e-5)
        hidden, last_kernel, source = _convolution(width, 3, eps, bias=bias), 3, "shared_conv"
        layers.append({"name": source, "layers": hidden})
    else:
        head.ignore("INPUT_FEATURES")
        width = head.get("SHARED_CONV_CHANNEL", Channels, 128)
        kernel = head.get("KERNEL_SIZE_HEAD", Count, 3)
        hidden, last_kernel, source = _convolution(width, kernel, 1e-5, bias=bias), 1, "input"

    def branch(name: str, out: int, depth: int) -> _Entry:
        last = {"op": "subm_conv", "out": out, "kernel": last_kernel, "bias": True}
        stack = [{"layers": hidden}] * (depth - 1)
        return {"name": name, "from": "input", "layers": [*stack, last]}

    shapes, velocity = _branches(head.child("SEPARATE_HEAD_CFG"))
    groups = []
    for index, names in enumerate(_groups(head, classes)):
        outputs = {"hm": (len(names), head.get("NUM_HM_CONV", _BranchDepth)), **shapes}
        branches = [branch(name, *shape) for name, shape in outputs.items()]
        layers.append({"name": f"heads_list.{index}", "from": source, "layers": branches})
        groups.append({"from": f"dense_head.heads_list.{index}", "classes": names})
    boxes = {"head": "centers", "groups": groups, "velocity": velocity}
    return layers, boxes | _center_selection(head.child("POST_PROCESSING"))


def _branches(settings: Module) -> tuple[dict[str, tuple[int, int]], bool]:
    """Each branch's channels and depth, and whether the boxes have a velocity."""
    stated = settings.child("HEAD_DICT")
    shapes = {}
    for name, _ in stated.items():
        branch = stated.child(name)
        shapes[name] = branch.get("out_channels", Channels), branch.get("num_conv", _BranchDepth)
    velocity = "vel" in settings.get("HEAD_ORDER", list[str])
    for name, channels in BRANCHES.items():
        if (name != "vel" or velocity) and shapes.get(name, (0,))[0] != channels:
            raise stated.error(name, f"must be a branch with {channels} out_channels")
    return shapes, velocity


def _groups(head: Module, classes: list[str]) -> list[list[str]]:
    stated = head.get("CLASS_NAMES_EACH_HEAD", list[list[str | int]])
    groups = [[name for name in map(str, names) if name in classes] for names in stated]
    if sorted(name for names in groups for name in names) != sorted(classes) or not all(groups):
        raise head.error(
            "CLASS_NAMES_EACH_HEAD", "must hold each of CLASS_NAMES once, and one in every head"
        )
    return groups


def _center_selection(post: Module) -> _Entry:
    post.require(USE_IOU_TO_RECTIFY_SCORE=False)
    post.ignore("IOU_RECTIFIER")
    nms_candidates, boxes = _nms(post)
    boxes["max_candidates"] = post.get("MAX_OBJ_PER_SAMPLE", BoxCount)
    if nms_candidates < boxes["max_candidates"]:
        boxes["nms_candidates"] = nms_candidates
    return boxes | {"center_range": post.get("POST_CENTER_LIMIT_RANGE", list[Number])}
