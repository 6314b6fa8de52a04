"""A bag's topics and messages, whichever way they are stored.

Each storage file is asked for its own topics. Recorders and `ros2 bag reindex` often leave
`metadata.yaml` incomplete, so it only gives the order of the files.
"""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import yaml
import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from spcli.errors import SpcliError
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


@dataclass(frozen=True)
class Connection:
    topic: str
    msgtype: str  # As ROS 2 spells it: sensor_msgs/msg/PointCloud2.
    encoding: str  # Only "ros1" and "cdr" can be decoded.
    msgcount: int


Message = tuple[Connection, int, bytes]  # With the time of its recording, in nanoseconds.


@dataclass(frozen=True)
class _Storage:
    connections: list[Connection]
    messages: Callable[[set[str]], Iterator[tuple[str, str, int, bytes]]]  # Of some topics.


class Bag:
    """An open bag. Messages come in the order of their recording."""

    def __init__(self, storages: Sequence[_Storage]) -> None:
        self._storages = storages
        counts: Counter[Connection] = Counter()
        for connection in (each for storage in storages for each in storage.connections):
            counts[replace(connection, msgcount=0)] += connection.msgcount
        self.connections = [replace(kind, msgcount=count) for kind, count in counts.items()]

    def messages(self, connections: Sequence[Connection]) -> Iterator[Message]:
        wanted = {(each.topic, each.msgtype): each for each in connections}
        for storage in self._storages:
            for topic, msgtype, time, raw in storage.messages({c.topic for c in connections}):
                if connection := wanted.get((topic, msgtype)):
                    yield connection, time, raw

    def decoded(self, connections: Sequence[Connection]) -> Iterator[tuple[Connection, int, Any]]:
        for connection, recorded, raw in self.messages(connections):
            yield connection, recorded, self.decode(raw, connection.msgtype)

    def decode(self, raw: bytes, msgtype: str) -> Any:
        encoding = next(each.encoding for each in self.connections if each.msgtype == msgtype)
        if encoding == "ros1":
            return _types(Stores.ROS1_NOETIC).deserialize_ros1(raw, msgtype)
        if encoding != "cdr":
            raise SpcliError(f"its messages are encoded as '{encoding}', not as ROS does")
        if raw[:4] == _ZSTD_MAGIC:  # The recorder compressed each message.
            raw = zstandard.ZstdDecompressor().decompressobj().decompress(raw)
        return _types(Stores.LATEST).deserialize_cdr(raw, msgtype)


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
    try:
        with ExitStack() as stack:
            files = _storage_files(path) if path.is_dir() else [path]
            yield Bag([_open_storage(file, stack) for file in files])
    except (SpcliError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Each storage and compression has errors of its own.
        cause = str(error)[:200] or type(error).__name__
        raise SpcliError(f"cannot read the bag: {cause}") from None


def _storage_files(folder: Path) -> list[Path]:
    metadata = yaml.safe_load(read_small_text(folder / "metadata.yaml", _MAX_METADATA_BYTES))
    information = (
        metadata.get("rosbag2_bagfile_information") if isinstance(metadata, dict) else None
    )
    names = information.get("relative_file_paths") if isinstance(information, dict) else None
    if not names:
        raise SpcliError("its metadata.yaml lists no files", "Name a .db3 or .mcap in it instead.")
    files = [folder / PurePath(name).name for name in names]
    if missing := [file.name for file in files if not file.is_file()]:
        raise SpcliError(f"its metadata.yaml lists {missing[0]}, which is not there")
    return files


def _open_storage(path: Path, stack: ExitStack) -> _Storage:
    head = read_head(path)
    if head.startswith(_ZSTD_MAGIC):  # The recorder compressed each file.
        expanded = Path(stack.enter_context(TemporaryDirectory()), "expanded")
        with zstandard.open(path, "rb") as source, expanded.open("wb") as target:
            shutil.copyfileobj(source, target)
        path, head = expanded, read_head(expanded)
    if head.startswith(_MCAP_MAGIC):
        return _mcap(stack.enter_context(path.open("rb")))
    if head.startswith(b"#ROSBAG"):
        return _rosbags(stack.enter_context(rosbag1.Reader(path)), "ros1")
    if not head.startswith(b"SQLite"):
        raise SpcliError(f"{path.name} does not start as a ROS 1 bag, MCAP or SQLite does")
    link = Path(stack.enter_context(TemporaryDirectory()), "bag.db3")  # rosbags goes by the name.
    link.symlink_to(path.resolve())
    return _rosbags(stack.enter_context(rosbag2.Reader(link)), "cdr")


def _rosbags(reader: Any, encoding: str) -> _Storage:
    def messages(topics: set[str]) -> Iterator[tuple[str, str, int, bytes]]:
        if chosen := [each for each in reader.connections if each.topic in topics]:
            for connection, time, raw in reader.messages(chosen):
                yield connection.topic, connection.msgtype, time, raw

    found = [Connection(c.topic, c.msgtype, encoding, c.msgcount) for c in reader.connections]
    return _Storage(found, messages)


def _mcap(file: Any) -> _Storage:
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

    def records(topics: set[str] | None) -> Iterator[Any]:
        if summary and summary.chunk_indexes and summary.channels and summary.schemas:
            return indexed.iter_messages(topics)
        file.seek(0)
        reader = NonSeekingReader(file, validate_crcs=True)
        return reader.iter_messages(topics, log_time_order=False)  # Sorting would load them all.

    def messages(topics: set[str]) -> Iterator[tuple[str, str, int, bytes]]:
        for schema, channel, message in records(topics):
            yield channel.topic, _type_name(schema), message.log_time, message.data

    counts = summary.statistics.channel_message_counts if summary and summary.statistics else None
    if summary and counts and summary.channels and summary.schemas:
        found = [
            _connection(summary.schemas.get(channel.schema_id), channel, counts.get(channel.id, 0))
            for channel in summary.channels.values()
        ]
    else:
        seen = Counter(_connection(schema, channel, 0) for schema, channel, _ in records(None))
        found = [replace(kind, msgcount=count) for kind, count in seen.items()]
    return _Storage(found, messages)


def _connection(schema: Any, channel: Any, count: int) -> Connection:
    return Connection(channel.topic, _type_name(schema), channel.message_encoding, count)


def _type_name(schema: Any) -> str:
    return re.sub(r"^(\w+)/(\w+)$", r"\1/msg/\2", schema.name) if schema else "no schema"
