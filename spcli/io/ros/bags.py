"""Reading a bag: its topics and messages, whichever way they are stored, and the clouds in them.

Each storage file is asked for its own topics. Recorders and `ros2 bag reindex` often leave
`metadata.yaml` incomplete, so it only gives the order of the files.
"""

import os
import re
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import yaml
import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from spcli.data.cloud import CloudDetails
from spcli.errors import SpcliError, listing, option, suggest
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.pcd import unpack_colors
from spcli.io.files import read_head, read_small_text

_MCAP_MAGIC = b"\x89MCAP0\r\n"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_MAX_METADATA_BYTES = 1 << 26

# Livox's drivers all send this layout, under several package names.
_LIVOX_POINT = "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\n"
_LIVOX_POINT += "uint8 reflectivity\nuint8 tag\nuint8 line"
_LIVOX_MESSAGE = "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\n"
_LIVOX_MESSAGE += "uint8[3] rsvd\nCustomPoint[] points"
_LIVOX_PACKAGES = ("livox_ros_driver", "livox_ros_driver2", "livox_interfaces")
LIVOX_TYPES = tuple(f"{package}/msg/CustomMsg" for package in _LIVOX_PACKAGES)
TRANSFORM_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")


class Connection(NamedTuple):
    """The messages of one type on one topic."""

    topic: str
    msgtype: str  # As ROS 2 spells it: sensor_msgs/msg/PointCloud2.
    encoding: str  # Only "ros1" and "cdr" can be decoded.


class Message(NamedTuple):
    """A message as it is stored, with the time of its recording in nanoseconds."""

    connection: Connection
    recorded: int
    raw: bytes

    def decode(self) -> Any:
        raw, (_, msgtype, encoding) = self.raw, self.connection
        with _reporting_damage():
            if encoding == "ros1":
                return _types(Stores.ROS1_NOETIC).deserialize_ros1(raw, msgtype)
            if encoding != "cdr":
                raise SpcliError(f"its messages are encoded as '{encoding}', not as ROS does")
            if raw[:4] == _ZSTD_MAGIC:  # The recorder compressed each message.
                raw = zstandard.ZstdDecompressor().decompressobj().decompress(raw)
            return _types(Stores.LATEST).deserialize_cdr(raw, msgtype)


class Bag:
    """An open bag. `connections` counts the messages of each connection."""

    def __init__(self) -> None:
        self.connections: Counter[Connection] = Counter()
        self._readers: list[Callable[[set[str]], Iterator[Message]]] = []  # One for each file.

    def of_types(self, *msgtypes: str) -> list[Connection]:
        return [each for each in self.connections if each.msgtype in msgtypes]

    def messages(self, connections: Collection[Connection]) -> Iterator[Message]:
        """The messages of these connections, in the order of their recording."""
        topics = {each.topic for each in connections}
        for read in self._readers if topics else ():
            yield from (each for each in read(topics) if each.connection in connections)

    def add_file(self, path: Path, stack: ExitStack) -> None:
        """Open a storage file, which `stack` closes."""
        head = read_head(path)
        if head.startswith(_ZSTD_MAGIC):  # The recorder compressed each file.
            expanded = Path(stack.enter_context(TemporaryDirectory()), "expanded")
            with zstandard.open(path, "rb") as source, expanded.open("wb") as target:
                shutil.copyfileobj(source, target)
            path, head = expanded, read_head(expanded)
        if head.startswith(_MCAP_MAGIC):
            self._add_mcap(stack.enter_context(path.open("rb")))
        elif head.startswith(b"#ROSBAG"):
            self._add_rosbag(stack.enter_context(rosbag1.Reader(path)), "ros1")
        elif head.startswith(b"SQLite"):
            link = Path(stack.enter_context(TemporaryDirectory()), "bag.db3")
            link.symlink_to(path.resolve())  # rosbags goes by the file's name.
            self._add_rosbag(stack.enter_context(rosbag2.Reader(link)), "cdr")
        else:
            raise SpcliError(f"{path.name} does not start as a ROS 1 bag, MCAP or SQLite does")

    def _add_rosbag(self, reader: Any, encoding: str) -> None:
        def read(topics: set[str]) -> Iterator[Message]:
            if chosen := [each for each in reader.connections if each.topic in topics]:
                for each, recorded, raw in reader.messages(chosen):
                    yield Message(Connection(each.topic, each.msgtype, encoding), recorded, raw)

        self._readers.append(read)
        for each in reader.connections:
            self.connections[Connection(each.topic, each.msgtype, encoding)] += each.msgcount

    def _add_mcap(self, file: BinaryIO) -> None:
        """rosbags reads only ROS 2's profile, and skips chunks that have no message index."""
        from mcap.reader import NonSeekingReader, SeekingReader

        file.seek(-len(_MCAP_MAGIC), 2)
        if file.read() != _MCAP_MAGIC:
            raise SpcliError(
                "the MCAP file is cut short: it ends without a footer",
                "`mcap recover` saves the messages that are whole.",
            )
        file.seek(0)
        indexed = SeekingReader(file, validate_crcs=True)
        summary = indexed.get_summary()
        summary = summary if summary and summary.channels and summary.schemas else None

        def read(topics: set[str] | None) -> Iterator[Message]:
            if summary and summary.chunk_indexes:
                records = indexed.iter_messages(topics)
            else:  # Sorting by time would load all the messages.
                file.seek(0)
                stream = NonSeekingReader(file, validate_crcs=True)
                records = stream.iter_messages(topics, log_time_order=False)
            for schema, channel, message in records:
                yield Message(_mcap_connection(schema, channel), message.log_time, message.data)

        self._readers.append(read)
        if summary and summary.statistics and (counts := summary.statistics.channel_message_counts):
            for channel in summary.channels.values():
                connection = _mcap_connection(summary.schemas.get(channel.schema_id), channel)
                self.connections[connection] += counts.get(channel.id, 0)
        else:
            self.connections.update(message.connection for message in read(None))


def _mcap_connection(schema: Any, channel: Any) -> Connection:
    msgtype = re.sub(r"^(\w+)/(\w+)$", r"\1/msg/\2", schema.name) if schema else "no schema"
    return Connection(channel.topic, msgtype, channel.message_encoding)


def topics_of(connections: Collection[Connection]) -> list[str]:
    return list(dict.fromkeys(each.topic for each in connections))


def on_topic(connections: Collection[Connection], topic: str) -> list[Connection]:
    """The connections of a topic, whose leading slash is optional."""
    return [each for each in connections if each.topic.lstrip("/") == topic.lstrip("/")]


def stamp_of(message: Any) -> int:
    """The stamp in a message's header, in nanoseconds."""
    stamp = message.header.stamp
    return int(stamp.sec * 10**9 + stamp.nanosec)


@cache
def _types(version: Stores) -> Any:
    store = get_typestore(version)
    for name in TRANSFORM_TYPES:  # ROS 1's store lacks them.
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", name))
    for package in _LIVOX_PACKAGES:
        store.register(get_types_from_msg(_LIVOX_POINT, f"{package}/msg/CustomPoint"))
        store.register(get_types_from_msg(_LIVOX_MESSAGE, f"{package}/msg/CustomMsg"))
    return store


@contextmanager
def open_bag(path: Path) -> Iterator[Bag]:
    """Open a ROS 1 bag, a ROS 2 bag's folder, or one of its storage files."""
    bag = Bag()
    with _reporting_damage(), ExitStack() as stack:
        for file in _storage_files(path) if path.is_dir() else [path]:
            bag.add_file(file, stack)
        yield bag


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (SpcliError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Each storage and compression has errors of its own.
        cause = str(error)[:200] or type(error).__name__
        raise SpcliError(f"cannot read the bag: {cause}") from None


def _storage_files(folder: Path) -> list[Path]:
    match yaml.safe_load(read_small_text(folder / "metadata.yaml", _MAX_METADATA_BYTES)):
        case {"rosbag2_bagfile_information": {"relative_file_paths": names}} if names:
            files = [folder / PurePath(name).name for name in names]
            if missing := [file.name for file in files if not file.is_file()]:
                raise SpcliError(f"its metadata.yaml lists {missing[0]}, which is not there")
            return files
    raise SpcliError("its metadata.yaml lists no files", "Name a .db3 or .mcap in it instead.")


_CLOUD = "sensor_msgs/msg/PointCloud2"
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))
_LIVOX_FIELDS = {"x": "f4", "y": "f4", "z": "f4", "reflectivity": "u1", "tag": "u1", "line": "u1"}
_LIVOX_FIELDS["offset_time"] = "u4"


def cloud_connections(bag: Bag, topic: str | None) -> list[Connection]:
    """The connections of the named topic, or of the only topic that holds clouds."""
    clouds = bag.of_types(_CLOUD)
    if topic is not None or not clouds:
        clouds += bag.of_types(*LIVOX_TYPES)
    if not (topics := topics_of(clouds)):
        others = listing(f"{each.topic} ({each.msgtype})" for each in bag.connections)
        raise SpcliError(f"no topic holds PointCloud2 or Livox messages. The topics are: {others}")
    if topic is None and len(topics) > 1:
        raise SpcliError(
            f"several topics hold clouds: {listing(topics)}", f"Choose with {option('topic')}."
        )
    if not (chosen := clouds if topic is None else on_topic(clouds, topic)):
        raise SpcliError(f"no topic '{topic}' holds clouds", suggest(topic, topics, "topics"))
    return chosen


def count_frames(path: Path, topic: str | None) -> int:
    """How many clouds a bag has on the topic."""
    with open_bag(path) as bag:
        connections = cloud_connections(bag, topic)
        stated = sum(bag.connections[each] for each in connections)
        return stated or sum(1 for _ in bag.messages(connections))


def cloud_messages(path: Path, topic: str | None) -> Iterator[Message]:
    """The topic's clouds, not yet decoded."""
    with open_bag(path) as bag:
        yield from bag.messages(cloud_connections(bag, topic))


class _Cursor(threading.local):
    """Frames are asked for in order, and starting over for each would take quadratic time."""

    key: object = None
    next_frame = 0
    messages: Iterator[Message]

    def message(self, path: Path, topic: str | None, frame: int) -> Message:
        status = path.stat()
        key = os.getpid(), path.resolve(), status.st_mtime_ns, status.st_size, topic
        if key != self.key or frame < self.next_frame:
            self.messages, self.next_frame = cloud_messages(path, topic), 0
        self.key = None  # An error ends the iterator.
        for message in self.messages:
            self.next_frame += 1
            if self.next_frame > frame:
                self.key = key
                return message
        raise SpcliError(f"there is no frame {frame}: the bag holds {self.next_frame:,}")


_cursor = _Cursor()


def read(path: Path, options: ReadOptions) -> Contents:
    """One frame of a bag, with its stamp and frame_id."""
    if options.frame is None and (count := count_frames(path, options.topic)) > 1:
        raise SpcliError(
            f"the bag holds {count:,} frames", f"Choose one with {option('frame')}, from 0."
        )
    message = _cursor.message(path, options.topic, options.frame or 0).decode()
    details = CloudDetails(stamp=stamp_of(message), frame_id=message.header.frame_id)
    if message.__msgtype__ in LIVOX_TYPES:
        values = list(map(attrgetter(*_LIVOX_FIELDS), message.points))
        table = np.array(values, list(_LIVOX_FIELDS.items()))
        return Contents({name: table[name] for name in _LIVOX_FIELDS}, details)
    if message.height > 1:
        details.organized = message.width, message.height
    return Contents(unpack_colors(_columns(message)), details)


def _row_step(message: Any) -> int:
    """Many drivers leave `row_step` at zero, or set it to the size of the whole cloud."""
    size, rows, packed = len(message.data), message.height, message.width * message.point_step
    if size == rows * packed:
        return int(packed)
    if message.row_step > packed and size == rows * message.row_step:
        return int(message.row_step)
    raise SpcliError(
        f"the message declares {rows * message.width:,} points of {message.point_step} bytes, "
        f"but holds {size:,} bytes"
    )


def _columns(message: Any) -> Columns:
    data, step, row_step = message.data.tobytes(), message.point_step, _row_step(message)
    order, columns = ">" if message.is_bigendian else "<", {}
    for field in (field for field in message.fields if field.name not in ("", "_")):
        if field.datatype not in _TYPES:
            raise SpcliError(f"the field '{field.name}' has the unknown type {field.datatype}")
        if field.name in columns:
            raise SpcliError(f"the message has two fields named '{field.name}'")
        dtype, count = np.dtype(order + _TYPES[field.datatype]), max(field.count, 1)
        if field.offset + count * dtype.itemsize > step:
            raise SpcliError(f"the field '{field.name}' ends beyond a point's {step} bytes")
        shape, strides = (message.height, message.width, count), (row_step, step, dtype.itemsize)
        values = np.ndarray(shape, dtype, data, field.offset if data else 0, strides)
        values = values.reshape(-1, count).astype(dtype.newbyteorder("="), copy=False)
        columns[field.name] = values[:, 0] if count == 1 else values
    return columns
