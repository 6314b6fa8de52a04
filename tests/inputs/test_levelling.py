"""Surveys whose CRS is not level or not true to scale. The oracle is the same survey in UTM."""

from pathlib import Path

import laspy
import numpy as np
import pyproj
import pytest
from support.jobs import UNET, terrain
from support.networks import write_config

import spcli
from spcli.inputs.levelling import in_metres, metres_per_unit

RUN = ("run", "net.yaml", "--seed", 0)
ALASKA, SYDNEY = (32606, 510_000, 6_760_000), (32756, 334_000, 6_250_000)
# At 60 degrees north, the meridian between zones 31 and 32 has about this easting.
ZONE_BORDER = (32631, 667_294, 6_655_205)


@pytest.fixture(autouse=True)
def _a_classifier(_in_an_empty_folder):
    write_config(UNET, voxelize={"size": 0.5, "features": ["z % 0.5", "x % 0.5"]})


def write(name, xyz, crs):
    header = laspy.LasHeader(point_format=6)
    header.scales, header.offsets = [0.001] * 3, xyz[0].round()
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(crs).to_wkt()))
    header.global_encoding.wkt = True
    data = laspy.LasData(header)
    data.x, data.y, data.z = xyz.T
    Path(name).parent.mkdir(exist_ok=True)
    data.write(name)
    return name


def survey(place, crs):
    """The points in UTM, and in the other CRS."""
    zone, east, north = place
    utm = terrain(0, 2000)[:, :3] + np.array([east, north, 40.0])
    if crs == "depth":
        return utm, utm * [1, 1, -1], f"EPSG:{zone}+5715"
    transformer = pyproj.Transformer.from_crs(pyproj.CRS(zone).to_3d(), crs, always_xy=True)
    return utm, np.column_stack(transformer.transform(*utm.T)), crs


@pytest.mark.parametrize("crs", [4978, 3857, 3395, 6933, "depth"])
@pytest.mark.parametrize("place", [ALASKA, (32719, 370_000, 4_100_000)])
def test_the_network_sees_the_survey_as_in_utm(place, crs):
    utm, xyz, crs = survey(place, crs)
    cloud = spcli.read_cloud(write("in.las", xyz, crs))
    np.testing.assert_allclose(in_metres(cloud).xyz, utm, rtol=0, atol=0.002)

    centred = spcli.adjust_cloud(cloud, recenter=xyz[5])
    np.testing.assert_allclose(in_metres(centred).xyz, utm - utm[5], atol=0.003)
    np.testing.assert_allclose(centred.xyz @ metres_per_unit(centred).T, utm - utm[5], atol=0.003)


@pytest.mark.parametrize(
    ("crs", "corner"),
    [(32756, SYDNEY[1:]), (2227, (6e6, 2.1e6)), (2154, (1.2e6, 6.1e6)), (3857, (1e6, 1e5))],
)
def test_ordinary_projections_only_change_their_unit(crs, corner):
    cloud = spcli.read_cloud(write("in.las", terrain(0)[:, :3] + [*corner, 0.0], crs))
    np.testing.assert_array_equal(in_metres(cloud).xyz, cloud.xyz * cloud.units.metres)


def test_points_at_zero_before_a_survey_do_not_choose_its_zone():
    utm, xyz, crs = survey(ALASKA, 3857)
    cloud = spcli.read_cloud(write("in.las", xyz, crs))
    padded = cloud.with_fields(dict(zip("xyz", np.r_[np.zeros((500, 3)), xyz].T, strict=True)))
    np.testing.assert_allclose(in_metres(padded).xyz[500:], utm, rtol=0, atol=0.002)


@pytest.mark.parametrize("crs", [2154, 4978])
def test_local_coordinates_under_a_wrong_crs_are_not_rescaled(crs):
    cloud = spcli.read_cloud(write("in.las", terrain(0)[:, :3].astype(float), crs))
    with pytest.warns(spcli.SpcliWarning, match="outside the area of its CRS"):
        np.testing.assert_array_equal(in_metres(cloud).xyz, cloud.xyz)


def test_a_projection_of_a_sphere():
    """At 60 degrees, Mercator's scale is 2."""
    north = 6_378_137 * np.log(np.tan(np.radians(75)))
    xyz = np.array([[0, 0, 0], [100, 0, 0], [0, 100, 0]]) + np.array([1e6, north, 0])
    metric = in_metres(spcli.read_cloud(write("in.las", xyz, "+proj=merc +R=6378137"))).xyz
    np.testing.assert_allclose(np.linalg.norm(metric[1:] - metric[0], axis=1), 50, atol=0.03)


def test_a_transform_puts_the_user_in_charge():
    cloud = spcli.read_cloud(write("in.las", *survey(ALASKA, 3857)[1:]))
    moved = spcli.adjust_cloud(cloud, transform=np.eye(4))
    np.testing.assert_array_equal(in_metres(moved).xyz, cloud.xyz)


@pytest.mark.parametrize("crs", [4978, 3857])
def test_whole_in_tiles_and_as_a_mosaic_across_two_zones(cli, crs):
    utm, xyz, _ = survey(ZONE_BORDER, crs)
    xyz = xyz[np.argsort(utm[:, 0])].round(3)
    longitudes = pyproj.Proj(ZONE_BORDER[0])(*utm[:, :2].T, inverse=True)[0]
    assert 0.2 < (longitudes < 6).mean() < 0.5
    cli(*RUN, write("in.las", xyz, crs), "-o", "whole.las")
    cli(*RUN, "in.las", "--tile", 10, "-o", "tiled.las")
    write("parts/a.las", xyz[:1000], crs)
    write("parts/b.las", xyz[1000:], crs)
    cli(*RUN, "parts", "--mosaic", "--format", "las", "-o", "mosaic")
    whole = laspy.read("whole.las")
    np.testing.assert_array_equal(whole.xyz, laspy.read("in.las").xyz)
    np.testing.assert_array_equal(laspy.read("tiled.las").confidence, whole.confidence)
    pieces = [laspy.read(f"mosaic/{name}.las").confidence for name in "ab"]
    np.testing.assert_array_equal(np.concatenate(pieces), whole.confidence)
