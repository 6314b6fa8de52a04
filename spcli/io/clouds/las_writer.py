"""Writing LAS and LAZ. A cloud that came from such a file keeps its header, records and VLRs."""

import copy
import math
from collections.abc import Iterable
from typing import Any, BinaryIO

import laspy
import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError
from spcli.io.clouds.writers import Losses, flattened, widened

_COLOR_NAMES = dict(zip(COLORS, ("red", "green", "blue"), strict=True))
_CREATION_DATE = 90
_LONGEST_NAME = 32
_FINEST_EXPONENT = -7


def write(file: BinaryIO, cloud: PointCloud, rest: Iterable[PointCloud], compress: bool) -> Losses:
    """`rest` are further parts of the LAS file that `cloud` came from."""
    losses = Losses()
    data = _as_records(cloud, losses)
    header = data.header
    try:
        writer = laspy.LasWriter(file, header, do_compress=compress, closefd=False)
        writer.write_points(data.points)
        for part in rest:
            writer.write_points(_as_records(part, losses).points)
        _describe_extras(writer.header, cloud)
        if header.version.minor >= 4 and header.evlrs:
            writer.write_evlrs(header.evlrs)
        writer.close()
    except (laspy.LaspyException, NotImplementedError, UnicodeError) as error:
        raise SpcliError(f"laspy cannot write it: {error}") from None
    if cloud.details.las is None or cloud.details.las.header.creation_date is None:
        file.seek(_CREATION_DATE)
        file.write(bytes(4))  # Not today's, so that a job gives the same bytes on any day.
    return list(dict.fromkeys(losses))


def _describe_extras(header: Any, cloud: PointCloud) -> None:
    """laspy gives one point's value as a field's range. Keep the source's own, or state none."""
    source = cloud.details.las
    own: dict[str, Any] = {}
    for record in source.header.vlrs.get("ExtraBytesVlr") if source else ():
        own |= {entry.format_name(): entry for entry in record.extra_bytes_structs}
    for record in header.vlrs.get("ExtraBytesVlr"):
        for index, entry in enumerate(record.extra_bytes_structs):
            name = entry.format_name()
            if name in own and f"original_{name}" not in cloud.fields.keys() - own.keys():
                record.extra_bytes_structs[index] = own[name]
            elif entry.data_type != 0:
                entry.options &= ~(entry.MIN_BIT_MASK | entry.MAX_BIT_MASK)
                for end in ("_min", "_max"):
                    np.frombuffer(getattr(entry, end), np.uint8)[:] = 0


def _as_records(cloud: PointCloud, losses: Losses) -> Any:
    if cloud.details.las is not None:
        data, columns = _like_source(cloud, losses)
    else:
        if not (finite := cloud.finite).all():
            losses.append(f"{(~finite).sum():,} points without finite coordinates are left out")
            cloud = cloud.take(finite)
        data = _fresh(cloud, losses)
        columns = {
            name: values for name, values in cloud.fields.items() if name not in tuple(AXIS_NAMES)
        }
    extras: dict[str, Array] = {}
    for name, values in flattened(columns).items():
        key = _COLOR_NAMES.get(name, name) if cloud.color_scale else name
        if key in data.point_format.standard_dimension_names:
            extras |= _store_standard(data, key, values, losses)
        else:
            extras[name] = values
    _store_extras(data, extras, losses)
    return data


def _like_source(cloud: PointCloud, losses: Losses) -> tuple[Any, dict[str, Array]]:
    """The source's records, and the fields that differ from them."""
    assert cloud.details.las is not None
    header = copy.deepcopy(cloud.details.las.header)
    for records in (header.vlrs, header.evlrs or []):
        # An index of where points lie in the old file would be wrong in the new one.
        records[:] = [record for record in records if record.user_id != "copc"]
    if any(record.user_id == "copc" for record in cloud.details.las.header.vlrs):
        losses.append("it is not COPC: the points are kept, and their index is not")
    if str(header.version) == "1.0":
        header.version = laspy.header.Version(1, 1)
        losses.append("it is LAS 1.1, since 1.0 cannot be written")
    if header.global_encoding.waveform_data_packets_internal and header.version.minor < 4:
        header.global_encoding.waveform_data_packets_internal = False
        header.start_of_waveform_data_packet_record = 0
        losses.append("the waveforms are left out")
    data = laspy.LasData(
        header, laspy.PackedPointRecord(cloud.details.las.records.copy(), header.point_format)
    )
    changed = {}
    for name, values in cloud.fields.items():
        key = _COLOR_NAMES.get(name, name) if cloud.color_scale else name
        known = name in tuple(AXIS_NAMES) or key in header.point_format.dimension_names
        if not known or not np.array_equal(np.asarray(data[key]), values, equal_nan=True):
            changed[name] = values
    return data, changed


def _fresh(cloud: PointCloud, losses: Losses) -> Any:
    point_format = 6 if not cloud.color_scale else 8 if "nir" in cloud.fields else 7
    header, xyz = laspy.LasHeader(point_format=point_format, version="1.4"), cloud.xyz.astype("f8")
    if len(xyz):
        header.offsets = np.round((xyz.min(axis=0) + xyz.max(axis=0)) / 2)
    moved = xyz - header.offsets
    reach = max(float(np.abs(moved).max(initial=0)), 1)
    finest = max(_FINEST_EXPONENT, math.ceil(math.log10(reach / 2e9)))
    # The coarsest grid that holds every coordinate compresses best.
    for exponent in range(max(-2, finest), finest - 1, -1):
        error = np.abs(moved - np.round(moved / 10.0**exponent) * 10.0**exponent).max(initial=0)
        if error < 1e-9:
            break
    else:
        losses.append(f"coordinates are rounded to multiples of {10.0**exponent:g}")
    header.scales = np.full(3, 10.0**exponent)
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    data.x, data.y, data.z = xyz.T
    data.return_number = data.number_of_returns = np.ones(len(xyz), np.uint8)
    return data


def _store_standard(data: Any, key: str, values: Array, losses: Losses) -> dict[str, Array]:
    """Values that the format's own field cannot hold are returned, for an extra one."""
    dimension = data.point_format.dimension_by_name(key)
    if dimension.kind == laspy.DimensionKind.FloatingPoint:
        data[key] = values
        return {}
    whole = np.clip(np.rint(np.nan_to_num(values.astype(np.float64))), dimension.min, dimension.max)
    stored = dimension.dtype or np.uint8
    if np.array_equal(whole, values):
        data[key] = values.astype(stored)
        return {}
    if key == "classification":
        raise SpcliError(
            f"point format {data.point_format.id} holds the classes 0 to {dimension.max}, "
            f"and not {values[whole != values][0]}",
            "Write them to another field with --label-field, or convert the input to LAS 1.4.",
        )
    is_share = dimension.max == 65535 and ((values >= 0) & (values <= 1)).all()
    data[key] = (np.rint(values.astype(np.float64) * 65535) if is_share else whole).astype(stored)
    how = "scaled to" if is_share else "rounded into"
    losses.append(f"'{key}' is {how} 0 to {dimension.max}, and its own values are in 'exact_{key}'")
    return {f"exact_{key}": values}


def _store_extras(data: Any, extras: dict[str, Array], losses: Losses) -> None:
    named: dict[str, Array] = {}
    for name, values in extras.items():
        short = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
        if short in named or short in data.point_format.standard_dimension_names:
            raise SpcliError(f"two fields would be named '{short}'")
        losses += [f"'{name}' is named '{short}'"] * (short != name)
        named[short] = widened(values)
    if replaced := [name for name in named if name in data.point_format.extra_dimension_names]:
        data.remove_extra_dims(replaced)
    if named:
        data.add_extra_dims(
            [laspy.ExtraBytesParams(n, values.dtype) for n, values in named.items()]
        )
    for name, values in named.items():
        data.points.array[name] = values
