"""One cloud to draw from several, of a bounded size."""

from collections.abc import Iterable, Sequence

import numpy as np

from spcli.data.cloud import COLORS, PointCloud
from spcli.data.tensor import AXIS_NAMES, Array
from spcli.errors import SpcliError, located
from spcli.jobs.tiling.frames import check_common_frame
from spcli.view.profile import Profile

MOST_POINTS = 4_000_000  # A picture has a tenth as many pixels.
USUAL_FIELDS = ("classification", "label", *COLORS)


def gathered(
    clouds: Iterable[PointCloud], name: str, fields: Sequence[str], profile: Profile | None
) -> PointCloud:
    """It has those of the fields that all clouds have.

    Too many points are thinned evenly and at random, but those of the profile stay.
    """
    random, share, total = np.random.default_rng(0), 1.0, 0
    parts: list[tuple[dict[str, Array], Array]] = []
    frames: dict[str, PointCloud] = {}
    for cloud in clouds:
        shown = cloud.finite if (crop := cloud.details.selected) is None else cloud.finite & crop
        total += int(shown.sum())
        rank = np.where(shown, random.random(len(cloud), np.float32), np.float32(2))
        if profile is not None:
            rank[shown & profile.holds(cloud.xyz)] = -1
        parts.append((_columns(cloud, fields), rank))
        share = min(share, MOST_POINTS / max(total, 1))
        parts = [_thinned(*part, share) for part in parts]
        frames[cloud.source] = cloud.take(np.zeros(0, np.intp))
    if len(frames) > 1:
        check_common_frame(list(frames.values()), "one view")
    if not parts:
        raise SpcliError(f"{name}: there are no points to show")
    shared = [field for field in parts[0][0] if all(field in columns for columns, _ in parts)]
    joined = PointCloud({f: np.concatenate([part[f] for part, _ in parts]) for f in shared})
    joined.source = name if share == 1 else f"{name} (a sample of {total:,} points)"
    joined.color_scale = 1 if set(COLORS) <= set(shared) else None
    joined.details.adjustments = next(iter(frames.values())).details.adjustments
    return joined


def _columns(cloud: PointCloud, fields: Sequence[str]) -> dict[str, Array]:
    """Only the usual fields may be missing. Colours come on one scale, up to 1."""
    present = [name for name in fields if fields != USUAL_FIELDS or cloud.field_name(name)]
    with located(cloud.source):
        columns = {name: cloud[name] for name in (*AXIS_NAMES, *present)}
    if cloud.color_scale and set(COLORS) <= columns.keys():
        columns |= {name: columns[name] / np.float32(cloud.color_scale) for name in COLORS}
    return columns


def _thinned(
    columns: dict[str, Array], rank: Array, share: float
) -> tuple[dict[str, Array], Array]:
    kept = rank < share
    return {name: values[kept] for name, values in columns.items()}, rank[kept]
