"""Pairing a prediction with its truth: the files by name, and their points by position."""

import glob
import itertools
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from spcli.data.tensor import Array, repeated_rows
from spcli.errors import SpcliError, listing, located
from spcli.inputs.sources import walk, without_incidental
from spcli.inputs.store import DiskArray, save_arrays
from spcli.io.clouds.formats import EXTENSIONS, files_read, is_cloud_folder
from spcli.io.files import note_inputs, resolved

LIDARSEG_ENDING = "_lidarseg.bin"  # nuScenes' labels, with a byte for each point.
_KITTI_FOLDERS = ("labels", "predictions", "velodyne")

RECORD = np.dtype([("xyz", "f8", 3), ("code", "i4"), ("origin", "u2"), ("withheld", "u2")])
SAME_POINTS = "Both need the same points."

# Lengths are in tolerances. The search widens by steps, so dense scans have few candidates.
_RADII = (1 / 1024, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1)
_WIDEST = 3  # For the few points whose partner went to a neighbour that was equally near.
_FAR_AWAY = 1e15  # Stands for a coordinate that is not finite.
_MOST_CANDIDATES = 8_000_000
_SAMPLE_STEP = 256
_PRIMES = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def is_label_file(name: str) -> bool:
    """Whether the file holds labels without positions, as SemanticKITTI's and nuScenes' do."""
    return name.lower().endswith((".label", LIDARSEG_ENDING))


def pair_files(predicted: str, truth: str) -> list[tuple[str, str]]:
    """Each predicted file with its truth. Both arguments are a file, a folder or a glob.

    Two single files may have any names.
    """
    pairs = [(predicted, truth)]
    if is_many(predicted) or is_many(truth):
        a, b = _labelled_files(predicted, "predictions"), _labelled_files(truth, "labels")
        pairs = pair_by_name(a, b, predicted, truth)
    for name in (name for pair in pairs for name in pair):
        with located(name):
            note_inputs(files_read(Path(name)))
    return pairs


def pair_by_name(
    a: list[Path],
    b: list[Path],
    predicted: str,
    truth: str,
    how_to_select: str = "name its folder or a glob on both sides",
) -> list[tuple[str, str]]:
    """Pair up the files that two arguments stand for. A file without a partner is refused."""
    # One folder may lie inside the other.
    shared = {*map(resolved, a)} & {*map(resolved, b)}
    a, b = ([path for path in side if resolved(path) not in shared] or side for side in (a, b))
    # Where names repeat, as few of their parent folders are added as make them unique.
    parts = {path: _name_parts(path) for path in (*a, *b)}
    depth = 2 if all(any(map(_is_in_sequence, side)) for side in (a, b)) else 1
    while twins := _twins(a, parts, depth) or _twins(b, parts, depth):
        if parts[twins[0]] == parts[twins[1]]:
            raise SpcliError(
                f"{twins[0]} and {twins[1]} have the same name",
                "Choose one kind with a quoted glob, such as 'tiles/*.laz'.",
            )
        depth += 1
    named_a, named_b = ({parts[path][-depth:]: path for path in side} for side in (a, b))
    for side, other, where in ((named_a, named_b, truth), (named_b, named_a, predicted)):
        if lone := [path for name, path in side.items() if name not in other]:
            raise SpcliError(
                f"{where} has no file that pairs with {listing(lone, 3)}",
                f"Files pair up by name. To score a part, {how_to_select}.",
            )
    return [(str(path), str(named_b[name])) for name, path in named_a.items()]


def is_many(argument: str) -> bool:
    """Whether the argument is a folder of files, or a glob."""
    with located(argument):
        if (path := Path(argument)).is_dir():
            return not is_cloud_folder(path)
        return not path.exists() and any(mark in argument for mark in "*?[")


def files_of(argument: str, suffixes: Collection[str]) -> list[Path]:
    """The one file that is named, or those with these suffixes in a folder or a glob."""
    if not is_many(argument):
        return [Path(argument)]
    names = [argument] if Path(argument).is_dir() else glob.glob(argument, recursive=True)  # noqa: PTH207
    with located(argument):
        found = {
            file
            for path in map(Path, names)
            for file in (walk(path) if path.is_dir() and not is_cloud_folder(path) else [path])
            if file.suffix.lower() in suffixes or file.is_dir()
        }
    return sorted(found)


def _labelled_files(argument: str, kitti_folder: str) -> list[Path]:
    if not (files := files_of(argument, (*EXTENSIONS, ".label"))):
        raise SpcliError(f"{argument}: there are no clouds or .label files")
    files = without_incidental(argument, files, files)
    if labels := [path for path in files if is_label_file(path.name)]:
        in_folder = [path for path in labels if path.parent.name == kitti_folder]
        scans = {path for path in files if path.suffix.lower() == ".bin"} - {*labels}
        return in_folder or [path for path in files if path not in scans]
    return files


def _is_in_sequence(path: Path) -> bool:
    """As in SemanticKITTI's sequences/08/labels/000000.label."""
    folder = path.absolute().parent
    return folder.name in _KITTI_FOLDERS and folder.parent.name.isdigit()


def _name_parts(path: Path) -> tuple[str, ...]:
    folders = path.absolute().parent.parts
    kept = folders[:-1] if folders[-1] in _KITTI_FOLDERS else folders
    return (*kept, path.stem.removesuffix(".copc"))


def _twins(files: list[Path], parts: dict[Path, tuple[str, ...]], depth: int) -> list[Path]:
    ((name, count),) = Counter(parts[path][-depth:] for path in files).most_common(1)
    return [path for path in files if parts[path][-depth:] == name] if count > 1 else []


def pair_points(
    parts: Iterator[tuple[Array, Array]], tolerance: Array, at_once: int, names: str
) -> Iterator[tuple[Array, Array]]:
    """Reorder the parts of two files, so that their records match row by row.

    Points pair up by their order while their positions agree. From there on they wait on the
    disk, and are matched in slabs along the cloud's longest axis.

    Args:
        parts: Records of both files.
        tolerance: For each axis, how far apart two copies of a point may lie.
        at_once: About how many points a slab holds.
        names: The two files, for messages.
    """
    for a, b in parts:
        if (np.abs(_scaled(a, tolerance) - _scaled(b, tolerance)) > 1).any():
            break
        yield a, b
    else:
        return
    axis = int(np.argmax(np.ptp(np.percentile(_scaled(a, tolerance), [5, 95], axis=0), 0)))

    def along(records: Array) -> Array:
        return _scaled(records, tolerance)[:, axis]

    with tempfile.TemporaryDirectory(prefix="spcli-") as folder:
        runs_a, runs_b = SortedRuns(Path(folder)), SortedRuns(Path(folder))
        for part_a, part_b in itertools.chain([(a, b)], parts):
            runs_a.add(along(part_a), part_a)
            runs_b.add(along(part_b), part_b)
        a = b = np.empty(0, RECORD)
        for low, high in itertools.pairwise([-np.inf, *runs_a.edges(at_once), np.inf]):
            a = _joined([a, runs_a.between(low, high)])
            b = _joined([b, runs_b.between(low, high)])
            with located(names):
                rows, partners = _match(a, b, tolerance)
            # A point near the edge may have a nearer partner in the next slab, so it waits.
            is_settled = along(a)[rows] < high - 4 * _WIDEST
            rows, partners = rows[is_settled], partners[is_settled]
            yield a.take(rows), b.take(partners)
            a, b = np.delete(a, rows), np.delete(b, partners)
            for left in (a, b):
                if len(lost := left[along(left) < high - 8 * _WIDEST]):
                    place = ", ".join(f"{value:.10g}" for value in lost["xyz"][0])
                    raise SpcliError(
                        f"{names}: at least {len(lost):,} points lie in only one of them, "
                        f"such as ({place})",
                        SAME_POINTS,
                    )


class SortedRuns:
    """Records that wait in a scratch folder, and are read back in slabs along a key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runs: list[list[DiskArray]] = []

    def add(self, keys: Array, records: Array) -> None:
        order = np.argsort(keys)
        self._runs.append(save_arrays(self._folder, keys[order], records.take(order)))

    def edges(self, at_once: int) -> Array:
        """The keys that divide the records into slabs of about `at_once`."""
        sample = np.concatenate([keys.open()[::_SAMPLE_STEP].copy() for keys, _ in self._runs])
        step = max(at_once // _SAMPLE_STEP, 1)
        return np.unique(np.sort(sample)[step::step])

    def between(self, low: float, high: float) -> Array:
        """The records whose keys are at least `low`, and below `high`."""
        spans = (slice(*keys.open().searchsorted([low, high])) for keys, _ in self._runs)
        runs = zip(self._runs, spans, strict=True)
        return _joined([records.open()[span].copy() for (_, records), span in runs])


def _joined(parts: list[Array]) -> Array:
    """NumPy would copy records field by field."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def _scaled(records: Array, tolerance: Array) -> Array:
    return np.asarray(np.nan_to_num(records["xyz"] / tolerance, False, *[_FAR_AWAY] * 3))


def _match(a: Array, b: Array, tolerance: Array) -> tuple[Array, Array]:
    """Rows of `a` and their partners in `b`, nearest first.

    Among points at one position those with equal codes pair up, so no order changes the result.
    """
    xyz_a, xyz_b = _scaled(a, tolerance), _scaled(b, tolerance)
    partner, is_free = np.full(len(a), -1), np.ones(len(b), bool)
    for radius in (None, 0, *_RADII, _WIDEST):
        free_a, free_b = np.flatnonzero(partner < 0), np.flatnonzero(is_free)
        are_many_left = radius == _WIDEST and len(free_a) > len(a) / 100
        if not len(free_a) or not len(free_b) or are_many_left:
            break
        keys_a = np.column_stack([xyz_a[free_a], a["code"][free_a]])
        keys_b = np.column_stack([xyz_b[free_b], b["code"][free_b]])
        if radius:
            rows, partners = _nearest(keys_a, keys_b, radius)
        else:
            width = 4 if radius is None else 3
            rows, partners = _equal(keys_a[:, :width], keys_b[:, :width])
        partner[free_a[rows]], is_free[free_b[partners]] = free_b[partners], False
    rows = np.flatnonzero(partner >= 0)
    return rows, partner[rows]


def _equal(a: Array, b: Array) -> tuple[Array, Array]:
    """The nth copy of a row in `a` pairs with its nth copy in `b`."""
    both = np.concatenate([a, b])
    order = np.lexsort(both.T)  # The sort is stable, so in each group `a` comes first.
    starts = np.flatnonzero(~repeated_rows(both.take(order, axis=0)))
    in_a = np.add.reduceat((order < len(a)).astype(np.int64), starts)
    pairs = np.minimum(in_a, np.diff(starts, append=len(both)) - in_a)
    return order[_ranges(starts, pairs)], order[_ranges(starts + in_a, pairs)] - len(a)


def _nearest(a: Array, b: Array, radius: float) -> tuple[Array, Array]:
    """Pair up mutual nearest neighbours, in rounds. Rows hold x, y, z and the code."""
    rows, partners = _candidates(a[:, :3], b[:, :3], radius)
    distance = np.abs(a[rows, :3] - b[partners, :3]).max(axis=1, initial=0)
    # Unless ties are shuffled, each round settles only one of many equal points.
    ties = np.random.default_rng(0).random(len(rows), np.float32)
    order = np.lexsort((ties, a[rows, 3] != b[partners, 3], distance))
    order = order[distance[order] <= radius]
    rows, partners = rows[order], partners[order]
    partner, is_free = np.full(len(a), -1), np.ones(len(b), bool)
    while len(rows):
        firsts = [np.unique(side, return_index=True)[1] for side in (rows, partners)]
        best = np.intersect1d(firsts[0], firsts[1])
        partner[rows[best]], is_free[partners[best]] = partners[best], False
        is_open = (partner[rows] < 0) & is_free[partners]
        rows, partners = rows[is_open], partners[is_open]
    rows = np.flatnonzero(partner >= 0)
    return rows, partner[rows]


def _candidates(a: Array, b: Array, radius: float) -> tuple[Array, Array]:
    """Every pair within the radius, and some more: a point's reach covers at most eight cells."""
    keys = _hashed(np.floor(b / (2 * radius)))
    order, corner = np.argsort(keys), np.floor(a / (2 * radius) - 0.5)
    keys, rows, partners, total = keys[order], [], [], 0
    for step in itertools.product((0, 1), repeat=3):
        queries = np.argsort(wanted := _hashed(corner + step))  # Sorted lookups are much faster.
        starts = keys.searchsorted(wanted[queries])
        counts = keys.searchsorted(wanted[queries], "right") - starts
        if (total := total + counts.sum()) > _MOST_CANDIDATES:
            raise SpcliError("their order differs, and their points are too close to match")
        rows.append(np.repeat(queries, counts))
        partners.append(order[_ranges(starts, counts)])
    return np.concatenate(rows), np.concatenate(partners)


def _hashed(cells: Array) -> Array:
    return np.asarray(cells.clip(-(2.0**62), 2.0**62).astype(np.int64).view(np.uint64) @ _PRIMES)


def _ranges(starts: Array, counts: Array) -> Array:
    """The concatenation of `range(start, start + count)` for each start and count."""
    return np.asarray(
        np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    )
