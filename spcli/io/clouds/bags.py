"""ROS 1 bags, ROS 2 bags and MCAP: each PointCloud2 message of one topic is a frame."""

import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from spcli.data.tensor import Array
from spcli.errors import SpcliError, listing, suggest
from spcli.io.clouds.pcd import unpack_colors
from spcli.io.clouds.records import count_mismatch
from spcli.io.files import read_head

_CLOUD = "sensor_msgs/msg/PointCloud2"
_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8", "?"), 1))


@contextmanager
def _opened(path: Path, topic: str | None) -> Iterator[tuple[Any, list[Any]]]:
    try:
        with ExitStack() as stack:
            head = b"" if path.is_dir() else read_head(path)
            is_storage = head.startswith((b"\x89MCAP", b"SQLite"))
            if is_storage:  # rosbags goes by the extension.
                link = Path(stack.enter_context(TemporaryDirectory()), "bag.db3")
                link = link.with_suffix(".mcap") if head.startswith(b"\x89") else link
                link.symlink_to(path.resolve())
                path = link
            kind: Any = rosbag2.Reader if is_storage or path.is_dir() else rosbag1.Reader
            reader = stack.enter_context(kind(path))
            clouds = [
                connection for connection in reader.connections if connection.msgtype == _CLOUD
            ]
            topics = list(dict.fromkeys(connection.topic for connection in clouds))
            if not topics:
                others = listing(f"{c.topic} ({c.msgtype})" for c in reader.connections)
                raise SpcliError(f"no topic holds PointCloud2 messages. The topics are: {others}")
            if topic is None and len(topics) > 1:
                raise SpcliError(
                    f"several topics hold clouds: {listing(topics)}", "Choose with --topic."
                )
            chosen = [
                c for c in clouds if topic is None or c.topic.lstrip("/") == topic.lstrip("/")
            ]
            if not chosen:
                raise SpcliError(
                    f"no topic '{topic}' holds clouds", suggest(topic, topics, "topics")
                )
            yield reader, chosen
    except SpcliError:
        raise
    except Exception as error:  # Each storage and compression has errors of its own.
        raise SpcliError(f"the bag is damaged or cut short ({str(error)[:200]})") from None


def count_frames(path: Path, topic: str | None) -> int:
    with _opened(path, topic) as (reader, connections):
        stated = sum(connection.msgcount for connection in connections)
        return stated or sum(1 for _ in reader.messages(connections))


def _messages(path: Path, topic: str | None) -> Generator[Any, bool, None]:
    """Send whether the next frame is wanted, and get it or None."""
    with _opened(path, topic) as (reader, connections):
        old = isinstance(reader, rosbag1.Reader)
        store = get_typestore(Stores.ROS1_NOETIC if old else Stores.LATEST)
        decode = store.deserialize_ros1 if old else store.deserialize_cdr
        wanted = yield None
        for _, _, raw in reader.messages(connections):
            wanted = yield decode(raw, _CLOUD) if wanted else None


class _Cursor(threading.local):
    """Frames are asked for in order, and starting over for each would take quadratic time."""

    key: object = None
    next_frame = 0
    messages: Generator[Any, bool, None]


_cursor = _Cursor()


def read(path: Path, topic: str | None, frame: int | None) -> dict[str, Array]:
    if frame is None and (count := count_frames(path, topic)) > 1:
        raise SpcliError(f"the bag holds {count:,} frames", "Choose one with --frame N, from 0.")
    frame, status = frame or 0, path.stat()
    key = path.resolve(), status.st_mtime_ns, status.st_size, topic
    resumes, _cursor.key = _cursor.key == key and _cursor.next_frame <= frame, None
    if not resumes:
        _cursor.messages, _cursor.next_frame = _messages(path, topic), 0
        next(_cursor.messages)
    try:
        for index in range(_cursor.next_frame, frame + 1):
            message = _cursor.messages.send(index == frame)
    except StopIteration:
        raise SpcliError(f"there is no frame {frame}: the bag holds {index:,}") from None
    _cursor.key, _cursor.next_frame = key, frame + 1
    return unpack_colors(_columns(message))


def _columns(message: Any) -> dict[str, Array]:
    data, rows, width, step = (
        message.data.tobytes(),
        message.height,
        message.width,
        message.point_step,
    )
    # Many drivers leave row_step at zero, or set it carelessly, for a single row.
    row_step = max(message.row_step, width * step) if rows > 1 else width * step
    if len(data) != rows * row_step and len(data) != rows * message.row_step:
        raise count_mismatch(rows * width, len(data) // max(step, 1))
    columns = {}
    for field in (field for field in message.fields if field.name not in ("", "_")):
        dtype = np.dtype(">"[: message.is_bigendian] + _TYPES.get(field.datatype, "V1"))
        count = max(field.count, 1)
        fits = field.offset + count * dtype.itemsize <= step and len(data) >= rows * row_step
        if dtype.kind == "V" or not fits or field.name in columns:
            raise SpcliError(
                f"the field '{field.name}' is repeated, of no known type, or outside its point"
            )
        strides, start = (row_step, step, dtype.itemsize), field.offset * bool(data)
        values = np.ndarray((rows, width, count), dtype, data, start, strides).reshape(-1, count)
        columns[field.name] = (values[:, 0] if count == 1 else values).astype(
            dtype.newbyteorder("="), copy=False
        )
    return columns
