"""Small detectors, boxes, and drives with known poses."""

import json
from pathlib import Path

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from spcli.data.boxes import Boxes


def small_detector(head="centers", path="detector.yaml", **selection):
    """A map of 24 x 16 cells of 1 x 0.75 metres, over the terrain of `support.jobs`."""

    def branch(name, out):
        hidden = [{"op": "subm_conv", "out": 5, "kernel": 3, "bias": True}, {"op": "relu"}]
        last = {"op": "subm_conv", "out": out, "kernel": 3, "bias": True}
        return {"name": name, "from": "neck", "layers": [*hidden, last]}

    layers = [
        {"op": "conv", "out": 4, "kernel": 3, "stride": 2, "padding": 1},
        {"op": "bev", "reduce": "mean"},
        {"name": "image", "op": "densify"},
        {"name": "neck", "op": "subm_conv", "out": 3, "kernel": 3, "bias": True},
    ]
    if head == "centers":
        groups = {"a": ["car"], "b": ["bus", "van"]}
        for group, names in groups.items():
            widths = {"hm": len(names), "center": 2, "center_z": 1, "dim": 3, "rot": 2, "vel": 2}
            layers += [branch(f"{group}.{name}", out) for name, out in widths.items()]
        boxes = {"groups": [{"from": g, "classes": c} for g, c in groups.items()], "velocity": True}
    else:
        layers += [branch("cls", 6), branch("box", 21), branch("dir", 6)]
        boxes = {
            "classes": ["car", "bus"],
            "scores": "cls",
            "residuals": "box",
            "directions": "dir",
        }
        boxes["anchors"] = [
            {"size": [2, 1, 1.5], "bottom": -1, "headings": [0, 1.57]},
            {"size": [3, 2, 1], "bottom": 0.5, "headings": [0.3], "centered": True},
        ]
    config = {
        "voxelize": {
            "size": [0.5, 0.375, 0.5],
            "range": [-10, -5, -2, 14, 7, 2],
            "features": ["z / 4", "intensity / 32"],
        },
        "layers": layers,
        "boxes": {"head": head, "nms_iou": 0.2, "max_candidates": 60, **boxes, **selection},
    }
    Path(path).write_text(json.dumps(config))
    return path


def box(name="car", score=0.9, center=(0, 0, 0), size=(4, 2, 1.5), heading=0.0, **more):
    place = {"center": list(center), "size": list(size), "heading": heading}
    return {"class": name, "score": score, **place, **more}


def random_boxes(seed, count, spread=6.0):
    rng = np.random.default_rng(seed)
    return Boxes(
        np.array(["car"] * count, object),
        np.sort(rng.random(count))[::-1],
        rng.uniform(-spread, spread, (count, 3)),
        rng.uniform(0.3, 5, (count, 3)),
        rng.uniform(-7, 7, count),
    )


def pose(yaw=0.0, position=(0, 0, 0), roll=0.0):
    """The 4x4 matrix, and the same as x y z qx qy qz qw."""
    (c, cr), (s, sr) = np.cos([yaw, roll]), np.sin([yaw, roll])
    matrix = np.eye(4)
    matrix[:3] = np.column_stack(
        [[[c, -s * cr, s * sr], [s, c * cr, -c * sr], [0, sr, cr]], position]
    )
    (c, cr), (s, sr) = np.cos([yaw / 2, roll / 2]), np.sin([yaw / 2, roll / 2])
    return matrix, [*map(float, position), c * sr, s * sr, s * cr, c * cr]


def vehicle_at(seconds):
    """Its speed and its rate of turn are constant, so interpolating between poses is exact."""
    return pose(0.8 * seconds - 0.2, (100 + 9 * seconds, -40 + 2 * seconds, 1))


MOUNTING = pose(1.2, (0.9, -0.1, 1.8), roll=0.05)
LANDMARKS = np.array([[106, -37, 2], [96, -45, 0.5], [110, -41, 3], [101, -33, 1.5]])
START = 1_700_000_000 * 10**9


def sweep_at(seconds, mounting=MOUNTING[0]):
    """The landmarks as the sensor sees them, then a point on the vehicle. Intensity counts rows."""
    to_sensor = np.linalg.inv(vehicle_at(seconds)[0] @ mounting)
    xyz = np.vstack([LANDMARKS @ to_sensor[:3, :3].T + to_sensor[:3, 3], [0.5, -0.9, -1]])
    return np.column_stack([xyz, np.arange(len(xyz))]).astype(np.float32)


class Recorder:
    """Writes a bag of either ROS version. Times are in seconds after START."""

    def __init__(self, path, delay=1.02):
        self._delay = delay  # From a message's stamp to its recording.
        self._is_old = str(path).endswith(".bag")
        self._store = get_typestore(Stores.ROS1_NOETIC if self._is_old else Stores.ROS2_HUMBLE)
        transforms = "geometry_msgs/TransformStamped[] transforms"
        self._store.register(get_types_from_msg(transforms, "tf2_msgs/msg/TFMessage"))
        self._writer = rosbag1.Writer(path) if self._is_old else rosbag2.Writer(path, version=8)
        self._connections = {}

    def __enter__(self):
        self._writer.open()
        return self

    def __exit__(self, *_):
        self._writer.close()

    def _new(self, kind, *values):
        return self._store.types[kind.replace("/", "/msg/")](*values)

    def _header(self, seconds, frame):
        time = self._new("builtin_interfaces/Time", *divmod(START + round(seconds * 1e9), 10**9))
        return self._new("std_msgs/Header", *([0] if self._is_old else []), time, frame)

    def _write(self, topic, seconds, message, recorded=None):
        kind, store = message.__msgtype__, self._store
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(topic, kind, typestore=store)
        raw = (store.serialize_ros1 if self._is_old else store.serialize_cdr)(message, kind)
        logged = START + round((seconds + self._delay if recorded is None else recorded) * 1e9)
        self._writer.write(self._connections[topic], logged, raw)

    def cloud(self, seconds, rows, frame="lidar", topic="/points"):
        names = enumerate(["x", "y", "z", "intensity"])
        fields = [self._new("sensor_msgs/PointField", name, 4 * i, 7, 1) for i, name in names]
        layout = 1, len(rows), fields, False, 16, rows.nbytes, rows.view("u1").ravel(), True
        header = self._header(seconds, frame)
        self._write(topic, seconds, self._new("sensor_msgs/PointCloud2", header, *layout))

    def transform(self, seconds, parent, child, numbers, topic="/tf", recorded=None):
        move = self._new("geometry_msgs/Vector3", *numbers[:3])
        turn = self._new("geometry_msgs/Quaternion", *numbers[3:])
        parts = (
            self._header(seconds, parent),
            child,
            self._new("geometry_msgs/Transform", move, turn),
        )
        stamped = self._new("geometry_msgs/TransformStamped", *parts)
        self._write(topic, seconds, self._new("tf2_msgs/TFMessage", [stamped]), recorded)

    def odometry(self, seconds, numbers, topic="/odom", world="odom"):
        place = self._new("geometry_msgs/Point", *numbers[:3])
        stated = self._new(
            "geometry_msgs/Pose", place, self._new("geometry_msgs/Quaternion", *numbers[3:])
        )
        zero = self._new("geometry_msgs/Vector3", 0.0, 0.0, 0.0)
        twist = self._new("geometry_msgs/Twist", zero, zero)
        parts = (
            self._new("geometry_msgs/PoseWithCovariance", stated, np.zeros(36)),
            self._new("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
        )
        header = self._header(seconds, world)
        self._write(topic, seconds, self._new("nav_msgs/Odometry", header, "base_link", *parts))


SWEEP_TIMES = (0.0, 0.05, 0.11, 0.15)


def record_drive(path, poses=("tf",), mounted=True, pose_times=(0.02, 0.09, 0.13)):
    """No pose has a sweep's stamp, and the first and last sweeps lie just outside the poses."""
    with Recorder(path) as bag:
        if mounted:
            bag.transform(-1, "base_link", "/lidar", MOUNTING[1], "/tf_static")
        for index, seconds in enumerate(pose_times):
            numbers = vehicle_at(seconds)[1]
            numbers[3:] = [value * (-1) ** index for value in numbers[3:]]  # The same rotation.
            if "tf" in poses:
                bag.transform(seconds, "odom", "base_link", numbers)
                bag.transform(seconds, "map", "odom", pose(0, (50 * index, 0, 0))[1])  # It jumps.
            for topic in set(poses) - {"tf"}:
                bag.odometry(seconds, numbers, topic)
        for seconds in SWEEP_TIMES:
            bag.cloud(seconds, sweep_at(seconds))
    return path
