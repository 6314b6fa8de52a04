"""OpenPCDet's dense heads, as layers and a `boxes` section."""

from typing import Annotated, Any

from msgspec import Meta

from spcli.config.boxes import BRANCHES, RESIDUALS, BoxCount, Share
from spcli.data.settings import Channels, Count, Length, Number
from spcli.interop.openpcdet.files import Module

Entry = dict[str, Any]
_Depth = Annotated[int, Meta(ge=1, le=100)]
_FOR_TRAINING = ("LOSS_CONFIG", "GAUSSIAN_RATIO", "GAUSSIAN_TYPE", "BN_MOM")
_ASSIGNER = "TARGET_ASSIGNER_CONFIG"
_FOR_EVALUATION = ("RECALL_THRESH_LIST", "EVAL_METRIC")


def convolution(out: int, kernel: int, eps: float, **settings: Any) -> list[Entry]:
    """A convolution with its batch norm and ReLU."""
    first = {"op": "subm_conv", "out": out, "kernel": kernel, **settings}
    return [first, {"op": "batch_norm", "eps": eps}, {"op": "relu"}]


def translate(model: Module, classes: list[str], stride: float) -> tuple[list[Entry], Entry]:
    """The head's layers and the `boxes` section. A cell of its input spans `stride` voxels."""
    head = model.child("DENSE_HEAD")
    head.ignore(*_FOR_TRAINING)
    head.require(CLASS_AGNOSTIC=False)
    head.child(_ASSIGNER).ignore_others()
    if head.get("NAME", str) == "AnchorHeadSingle":
        return _anchor_head(head, model.child("POST_PROCESSING"), classes, stride)
    model.ignore("POST_PROCESSING")  # A centre head has one inside.
    return _center_head(head, classes, stride)


def _check_stride(module: Module, key: str, stride: float) -> None:
    if (stated := module.get(key, Length)) != stride:
        raise module.error(key, f"is {stated:g}, but the head's map has stride {stride:g}")


def _nms(post: Module) -> tuple[int, Entry]:
    post.ignore(*_FOR_EVALUATION)
    nms = post.child("NMS_CONFIG")
    nms.require(NMS_TYPE="nms_gpu", MULTI_CLASSES_NMS=False)
    return nms.get("NMS_PRE_MAXSIZE", BoxCount), {
        "min_score": post.get("SCORE_THRESH", Share, 0.0),
        "nms_iou": nms.get("NMS_THRESH", Share),
        "max_boxes": nms.get("NMS_POST_MAXSIZE", BoxCount),
    }


def _anchor_head(
    head: Module, post: Module, classes: list[str], stride: float
) -> tuple[list[Entry], Entry]:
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


def _anchors(kind: Module, stride: float) -> list[Entry]:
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


def _center_head(head: Module, classes: list[str], stride: float) -> tuple[list[Entry], Entry]:
    head.require(IOU_BRANCH=False, DOUBLE_FLIP=False)
    _check_stride(head.child(_ASSIGNER), "FEATURE_MAP_STRIDE", stride)
    bias, layers = head.get("USE_BIAS_BEFORE_NORM", bool, False), list[Entry]()
    if head.get("NAME", str) == "CenterHead":
        width, eps = head.get("SHARED_CONV_CHANNEL", Channels), head.get("BN_EPS", Share, 1e-5)
        hidden, last_kernel, source = convolution(width, 3, eps, bias=bias), 3, "shared_conv"
        layers.append({"name": source, "layers": hidden})
    else:
        head.ignore("INPUT_FEATURES")
        width = head.get("SHARED_CONV_CHANNEL", Channels, 128)
        kernel = head.get("KERNEL_SIZE_HEAD", Count, 3)
        hidden, last_kernel, source = convolution(width, kernel, 1e-5, bias=bias), 1, "input"

    def branch(name: str, out: int, depth: int) -> Entry:
        last = {"op": "subm_conv", "out": out, "kernel": last_kernel, "bias": True}
        stack = [{"layers": hidden}] * (depth - 1)
        return {"name": name, "from": "input", "layers": [*stack, last]}

    shapes, velocity = _branches(head.child("SEPARATE_HEAD_CFG"))
    groups = []
    for index, names in enumerate(_groups(head, classes)):
        outputs = {"hm": (len(names), head.get("NUM_HM_CONV", _Depth)), **shapes}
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
        shapes[name] = branch.get("out_channels", Channels), branch.get("num_conv", _Depth)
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


def _center_selection(post: Module) -> Entry:
    post.require(USE_IOU_TO_RECTIFY_SCORE=False)
    post.ignore("IOU_RECTIFIER")
    nms_candidates, boxes = _nms(post)
    boxes["max_candidates"] = post.get("MAX_OBJ_PER_SAMPLE", BoxCount)
    if nms_candidates < boxes["max_candidates"]:
        boxes["nms_candidates"] = nms_candidates
    return boxes | {"center_range": post.get("POST_CENTER_LIMIT_RANGE", list[Number])}
