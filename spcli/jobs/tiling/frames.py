"""Whether the files of a mosaic share one coordinate system."""

from collections.abc import Sequence

from spcli.data.cloud import PointCloud
from spcli.errors import SpcliError, option


def check_common_frame(clouds: Sequence[PointCloud]) -> None:
    stated = {c.units.crs: c.source for c in clouds if c.units and c.units.crs}
    if len(stated) > 1:
        (crs, source), (other_crs, other) = list(stated.items())[:2]
        raise SpcliError(
            f"{option('mosaic')} needs one CRS, but {source} is in {crs} and {other} in {other_crs}",
            "Reproject them, or run them apart.",
        )
