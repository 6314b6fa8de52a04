"""Whether the files of a mosaic share one coordinate system."""

from collections.abc import Sequence

from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, listing, option, warn


def check_common_frame(clouds: Sequence[PointCloud], what: str | None = None) -> None:
    """Refuse CRSs that differ in meaning. Units that the user states override every CRS."""
    stated, unstated = [], []
    for cloud in clouds:
        crs, units = cloud.details.crs, cloud.units
        if crs is not None and units is not None and units.crs:
            stated.append((cloud.source, crs))
        else:
            unstated.append(cloud)
    if not stated:
        return
    (first, first_crs), *others = stated
    for source, crs in others:
        if not crs.same_as(first_crs):
            raise SpcliError(
                f"{what or option('mosaic')} needs one CRS, but {first} is in {first_crs.name} "
                f"and {source} in {crs.name}",
                "Reproject them, or run them apart.",
            )
    if not unstated:
        return
    problem = (
        f"the mosaic mixes files with and without a CRS: {first} is in {first_crs.name}, but "
        f"there is none for {listing((cloud.source for cloud in unstated), 3)}, whose "
        "coordinates count as metres"
    )
    fix = f"Put a .prj beside each, or pass {option('units')}"
    if what is None and first_crs.units and first_crs.units.metres != (1, 1, 1):
        raise SpcliError(problem, f"{fix}.")  # They would not even be neighbours.
    warn(f"{problem}. {fix}")
