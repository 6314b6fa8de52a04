"""The YAML here is written for these tests, in OpenPCDet's dialect."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

import spcli
from spcli.interop.configs import load_config
from spcli.io.files import guard_writes, guarding_inputs

DATA = """
DATASET: YardDataset
POINT_CLOUD_RANGE: [0, -9.6, -3, 19.2, 9.6, 5]
POINT_FEATURE_ENCODING: {used_feature_list: [x, y, z, timestamp, intensity]}
DATA_PROCESSOR:
  - {NAME: shuffle_points, SHUFFLE_ENABLED: {train: True, test: False}}
  - NAME: transform_points_to_voxels
    VOXEL_SIZE: [0.1, 0.1, 0.2]
    MAX_POINTS_PER_VOXEL: 3
    MAX_NUMBER_OF_VOXELS: {train: 100, test: 9000}
"""
ANCHORS = """
CLASS_NAMES: [forklift, pallet]
DATA_CONFIG:
  _BASE_CONFIG_: cfgs/dataset_configs/yard.yaml
  POINT_CLOUD_RANGE: [4.8, -3.2, -3, 8, 1.6, 5]
MODEL:
  NAME: SECONDNet
  VFE: {NAME: MeanVFE}
  BACKBONE_3D: {NAME: VoxelBackBone8x}
  MAP_TO_BEV: {NAME: HeightCompression, NUM_BEV_FEATURES: 256}
  BACKBONE_2D:
    NAME: BaseBEVBackbone
    LAYER_NUMS: [1, 0]
    LAYER_STRIDES: [1, 2]
    NUM_FILTERS: [8, 12]
    UPSAMPLE_STRIDES: [0.5, 1]
    NUM_UPSAMPLE_FILTERS: [5, 6]
  DENSE_HEAD:
    NAME: AnchorHeadSingle
    USE_DIRECTION_CLASSIFIER: True
    DIR_OFFSET: 0.5
    DIR_LIMIT_OFFSET: 0.25
    NUM_DIR_BINS: 4
    ANCHOR_GENERATOR_CONFIG:
      - {class_name: forklift, anchor_sizes: [[2, 1, 2], [3, 1, 2]], anchor_rotations: [0, 1], anchor_bottom_heights: [-1], feature_map_stride: 16}
      - {class_name: pallet, anchor_sizes: [[1, 0.8, 0.2]], anchor_rotations: [0, 2], anchor_bottom_heights: [-2], feature_map_stride: 16, align_center: True}
    TARGET_ASSIGNER_CONFIG: {NAME: AxisAlignedTargetAssigner, SAMPLE_SIZE: 64}
  POST_PROCESSING:
    SCORE_THRESH: 0.25
    NMS_CONFIG: {NMS_TYPE: nms_gpu, NMS_THRESH: 0.05, NMS_PRE_MAXSIZE: 70, NMS_POST_MAXSIZE: 30}
OPTIMIZATION: {LR: 1e-3}
"""  # noqa: E501
CENTERS = {
    "NAME": "CenterHead",
    "CLASS_NAMES_EACH_HEAD": [["pallet", "unused"], ["forklift"]],
    "SHARED_CONV_CHANNEL": 7,
    "NUM_HM_CONV": 3,
    "BN_EPS": 0.01,
    "SEPARATE_HEAD_CFG": {
        "HEAD_ORDER": ["center", "center_z", "dim", "rot"],
        "HEAD_DICT": {
            name: {"out_channels": out, "num_conv": 1}
            for name, out in (("center", 2), ("center_z", 1), ("dim", 3), ("rot", 2))
        },
    },
    "TARGET_ASSIGNER_CONFIG": {"FEATURE_MAP_STRIDE": 16},
    "POST_PROCESSING": {
        "SCORE_THRESH": 0.2,
        "POST_CENTER_LIMIT_RANGE": [-9, -8, -7, 9, 8, 7],
        "MAX_OBJ_PER_SAMPLE": 40,
        "NMS_CONFIG": {"NMS_THRESH": 0.3, "NMS_PRE_MAXSIZE": 20, "NMS_POST_MAXSIZE": 10},
    },
}
CONFIG, BASE = "repo/tools/cfgs/yard_models/net.yaml", "repo/tools/cfgs/dataset_configs/yard.yaml"


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    for path, text in ((CONFIG, ANCHORS), (BASE, DATA)):
        Path(path).parent.mkdir(parents=True)
        Path(path).write_text(text)


def layers_of(config):
    return {layer["name"]: layer for layer in config.resolved()["layers"]}


def test_a_users_own_range_neck_classes_and_anchors(cli):
    config = load_config(CONFIG)
    resolved, layers = config.resolved(), layers_of(config)
    assert config.grid.shape == (32, 48, 41)
    assert [feature.field for feature in config.grid.features] == [*"xyz", "time", "intensity"]
    assert (config.grid.settings.max_points, config.grid.settings.max_voxels) == (3, 9000)
    assert {
        name: (layer["op"], layer["out"], layer["kernel"], layer["stride"])
        for name, layer in layers.items()
        if "out" in layer and name.startswith(("backbone_2d", "dense_head"))
    } == {
        "backbone_2d.blocks.0.1": ("conv", 8, 3, 1),
        "backbone_2d.blocks.0.4": ("subm_conv", 8, 3, 1),
        "backbone_2d.deblocks.0.0": ("conv", 5, 2, 2),
        "backbone_2d.blocks.1.1": ("conv", 12, 3, 2),
        "backbone_2d.deblocks.1.0": ("conv_transpose", 6, 1, 1),
        "dense_head.conv_cls": ("subm_conv", 12, 1, 1),
        "dense_head.conv_box": ("subm_conv", 42, 1, 1),
        "dense_head.conv_dir_cls": ("subm_conv", 24, 1, 1),
    }
    assert [list(anchor.values()) for anchor in resolved["boxes"]["anchors"]] == [
        [[2, 1, 2], -1, [0, 1], False],
        [[3, 1, 2], -1, [0, 1], False],
        [[1, 0.8, 0.2], -2, [0, 2], True],
    ]
    limits = {"min_score": 0.25, "nms_iou": 0.05, "max_candidates": 70, "max_boxes": 30}
    assert limits.items() <= resolved["boxes"].items()
    cli("run", CONFIG, "sample:street", "--seed=0", "--field", "time=0", "-o", "boxes.json")
    boxes = json.loads(Path("boxes.json").read_text())["boxes"]
    assert boxes and {box["class"] for box in boxes} <= {"forklift", "pallet"}
    turns = (np.array([box["heading"] for box in boxes]) - 0.5) / (np.pi / 2)
    assert ((turns >= -0.25) & (turns < 3.75)).all()


def test_a_centre_head_on_a_base_that_has_a_base():
    Path("mine.yaml").write_text(f"_BASE_CONFIG_: {CONFIG}\nMODEL: {{NAME: CenterPoint}}")
    backbone = "{NAME: VoxelResBackBone8x, USE_BIAS: False}"
    changes = [f"MODEL.DENSE_HEAD={json.dumps(CENTERS)}", f"MODEL.BACKBONE_3D={backbone}"]
    config = load_config("mine.yaml", [*changes, "DATA_CONFIG.MAX_SWEEPS=3", "boxes.max_boxes=9"])
    layers, head = layers_of(config), config.boxes
    assert [group.classes for group in head.groups] == [("pallet",), ("forklift",)]
    assert (head.max_candidates, head.nms_candidates, head.max_boxes) == (40, 20, 9)
    assert (head.velocity, head.center_range, config.sweeps) == (False, (-9, -8, -7, 9, 8, 7), 3)
    assert layers["dense_head.heads_list.1.hm.1.1"]["eps"] == 0.01
    biased = [name for name, layer in layers.items() if layer.get("bias") and ".0." in name]
    assert [name.removeprefix("dense_head.heads_list.0.") for name in biased] == [
        *("hm.2", "center.0", "center_z.0", "dim.0", "rot.0")
    ]
    with guarding_inputs():
        load_config("mine.yaml")
        for base in (CONFIG, BASE):
            with pytest.raises(spcli.SpcliError, match="overwrite an input"):
                guard_writes([Path(base)])


def test_the_base_is_found_from_a_training_runs_copy_or_beside_the_config(cli):
    Path("repo/output/run").mkdir(parents=True)
    for copy in ("repo/output/run/net.yaml", "net.yaml"):
        Path(copy).write_text(ANCHORS)
    assert load_config("repo/output/run/net.yaml").grid.settings.max_points == 3
    cli.refuses("describe", "net.yaml", says=["line 4", "yard.yaml", "beside the config"])
    Path("yard.yaml").write_text(DATA.replace("VOXEL: 3", "VOXEL: 4"))
    assert load_config("net.yaml").grid.settings.max_points == 4
    Path("yard.yaml").write_text("_BASE_CONFIG_: net.yaml")
    cli.refuses("describe", "net.yaml", says=["circle"])


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("MeanVFE", "PillarVFE", ["line 8", "MODEL.VFE is PillarVFE", "MeanVFE"]),
        ("AnchorHeadSingle", "AnchorHeadMulti", ["AnchorHeadMulti"]),
        ("  VFE:", "  ROI_HEAD: {NAME: PVRCNNHead}\n  VFE:", ["ROI_HEAD is PVRCNNHead"]),
        ("SECONDNet", "MyNet", ["MODEL.NAME is MyNet"]),
        ("AnchorHeadSingle", "VoxelNeXtHead", ["cannot follow VoxelBackBone8x"]),
        ("NMS_TYPE: nms_gpu", "NMS_TYPE: circle_nms", ["NMS_CONFIG.NMS_TYPE is circle_nms"]),
        ("NMS_TYPE: nms_gpu", "MULTI_CLASSES_NMS: True", ["MULTI_CLASSES_NMS is True"]),
        ("DIR_OFFSET: 0.5", "DIR_OFFSET: 0.5\n    ATTENTION: 2", ["ATTENTION is a setting"]),
        ("SAMPLE_SIZE: 64", "BOX_CODER_CONFIG: {code_size: 9}", ["code_size is 9"]),
        ("[-1], feature_map_stride: 16", "[-1], feature_map_stride: 8", ["has stride 16"]),
        ("[-2]", "[-2, 0]", ["CONFIG[1].anchor_bottom_heights"]),
        ("[8, 12]", "[8]", ["NUM_FILTERS must have as many"]),
        ("NMS_THRESH: 0.05", "NMS_THRESH: high", ["NMS_THRESH is high"]),
        ("CLASS_NAMES: [forklift, pallet]", "", ["CLASS_NAMES is missing"]),
        ("DATASET:", "SCALE_COOR: 2\nDATASET:", ["DATA_CONFIG.SCALE_COOR is a", "COOR=null"]),
        ("OPTIMIZATION:", "DATA_CONFIG_TAR:", ["DATA_CONFIG_TAR is a setting"]),
        ("SHUFFLE_ENABLED", "DROP", ["DATA_PROCESSOR[0].DROP is a setting"]),
        ("{used_", "{normalize: True, used_", ["ENCODING.normalize is a setting"]),
        ("{used_", "{src_feature_list: [x, y, z], used_", ["src_feature_list must"]),
        ("DATASET:", "POINT_PAINTING: True\nDATASET:", ["POINT_PAINTING is True"]),
        ("DATASET:", "POINTS_TANH_DIM: [2]\nDATASET:", ["POINTS_TANH_DIM must"]),
        ("8, 1.6, 5]", "8, 1.6, 8.2]", ["RANGE is 56 voxels high", "384", "from 40 to 55"]),
        ("8, 1.6, 5]", "8, 1.6, 4.8]", ["RANGE is 39 voxels high", "128 channels"]),
        ("shuffle_points", "sample_points", ["of yard.yaml", "sample_points"]),
    ],
)
def test_what_we_lack_is_refused_by_name(cli, old, new, says):
    for path in map(Path, (CONFIG, BASE)):
        path.write_text(path.read_text().replace(old, new))
    cli.refuses("describe", CONFIG, says=["net.yaml", *says])


def test_a_range_that_is_no_multiple_of_the_strides_is_named(cli):
    neck = "MODEL.BACKBONE_2D.UPSAMPLE_STRIDES=1,2", "DATA_CONFIG.POINT_CLOUD_RANGE.3=8.8"
    Path(CONFIG).write_text(ANCHORS.replace("stride: 16", "stride: 8"))
    says = ["5x6 and 6x6", "POINT_CLOUD_RANGE", "multiple of 16 voxels"]
    cli.refuses("describe", CONFIG, *(f"--set={each}" for each in neck), says=says)
    cli.refuses("describe", "second_detector", "--set=voxelize.shape=1416,1600,41", says=says[1:])


def voxel_features(cloud, *settings):
    overrides = [f"DATA_CONFIG.{each}" for each in settings]
    model = spcli.Model.load(CONFIG, overrides=overrides)
    return model.voxelize(spcli.read_cloud(cloud)).tensor.features


def test_a_tables_columns_are_those_of_src_feature_list():
    np.save("scan.npy", np.float32([[5, 0, 0, 0.5, 9, 0.25]]))
    columns = "POINT_FEATURE_ENCODING.src_feature_list=x,y,z,intensity,ring,timestamp"
    assert voxel_features("scan.npy", columns).tolist() == [[5, 0, 0, 0.25, 0.5]]
    shifted = voxel_features("scan.npy", columns, "SHIFT_COOR=0,0,1.5")
    assert shifted.tolist() == [[5, 0, 1.5, 0.25, 0.5]]
    waymo = columns, "DATASET=WaymoDataset"
    for dimensions, expected in (
        ("null", [0.25, np.tanh(0.5)]),
        ("[]", [0.25, 0.5]),
        ("[3, 5]", np.tanh([0.25, 0.5])),
    ):
        features = voxel_features("scan.npy", *waymo, f"POINTS_TANH_DIM={dimensions}")
        np.testing.assert_allclose(features[0, 3:], expected, rtol=1e-7)


@pytest.mark.parametrize("calib", ["calib/7.txt", "calib.txt"])
def test_fov_points_only_crops_to_the_cameras_image(calib):
    """The camera looks along x. At 5 m, a metre to the right is 100 pixels from the middle."""
    for folder in ("velodyne", "calib", "image_2"):
        Path("kitti", folder).mkdir(parents=True)
    sideways = [-2.6, -2.4, -0.9, 0.9, 1.1]
    np.save(scan := "kitti/velodyne/7.npy", np.float32([[5, y, 0, 0, 0] for y in sideways]))
    kitti = "DATASET=KittiDataset", "FOV_POINTS_ONLY=true"
    with pytest.raises(spcli.SpcliError, match=r"(?s)FOV_POINTS_ONLY.*camera_view=false"):
        voxel_features(scan, *kitti)
    assert len(voxel_features(scan, kitti[1], "DATASET=CustomDataset")) == 5
    lidar = "Tr: 0 -1 0 0 0 0 -1 0 1 0 0 0"
    if "7" in calib:
        lidar = "R0_rect: -1 0 0 0 -1 0 0 0 1\nTr_velo_to_cam: 0 1 0 0 0 0 1 0 1 0 0 0"
    Path("kitti", calib).write_text(f"P2: 500 0 100 0 0 500 50 0 0 0 1 0\n{lidar}\n")
    Path("kitti/image_2/7.png").write_bytes(b"\x89PNG" + bytes(12) + struct.pack(">II", 350, 99))
    np.testing.assert_allclose(voxel_features(scan, *kitti)[:, 1], sideways[1:4], rtol=1e-6)
