"""The clouds in a bag: PointCloud2 messages, or Livox's CustomMsg."""

import os
import threading
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from spcli.data.cloud import CloudDetails
from spcli.errors import SpcliError, listing, option, suggest
from spcli.io.clouds.contents import Columns, Contents, ReadOptions
from spcli.io.clouds.pcd import unpack_colors
from spcli.io.ros.bags import (
    LIVOX_TYPES,
    Bag,
    Connection,
    Message,
    on_topic,
    open_bag,
    stamp_of,
    topics_of,
)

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
