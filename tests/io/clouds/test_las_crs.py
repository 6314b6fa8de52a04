"""The coordinate system of a LAS file: WKT, GeoTIFF keys and a `.prj` beside it."""

import shutil
from pathlib import Path

import laspy
import pyproj
import pytest
from support.clouds import CASES, new_las
from support.las import with_geo_keys

import spcli
from spcli.io.clouds.writers import write_cloud

XYZ = {"x": [0.5, 1, 2], "y": [3, 4, 5.25], "z": [6, 7, 8]}


def with_both(wkt, code, wkt_bit):
    data = new_las(point_format=1, version="1.2")
    data.header.add_crs(pyproj.CRS(code))
    data.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(wkt).to_wkt()))
    data.header.global_encoding.wkt = wkt_bit
    data.write("a.las")
    return str(spcli.read_cloud("a.las").units)


def test_the_wkt_bit_decides_between_two_crss():
    assert str(spcli.read_cloud(CASES / "stale_wkt.las").units) == "US survey foot"
    assert with_both("EPSG:32618", 2263, wkt_bit=True) == "metre"
    assert with_both("EPSG:2263", 32618, wkt_bit=False) == "metre"
    assert with_both("EPSG:32618+6360", 32618, wkt_bit=False) == "metre, with z in US survey foot"


@pytest.mark.parametrize("name", ["a.laz", "a.xyz"])
def test_a_prj_gives_the_crs_and_a_new_las_holds_it(cli, name):
    write_cloud(Path(name), spcli.PointCloud(XYZ))
    shutil.copy(CASES / "b_nocrs.prj", "a.prj")
    assert str(spcli.read_cloud(name).units) == "US survey foot"
    assert cli("convert", name, "out.las", "--json").json["losses"] == []
    assert "North Carolina" in laspy.read("out.las").header.parse_crs().name


def test_a_files_own_crs_comes_before_a_prj():
    shutil.copy(CASES / "b_nocrs.prj", "a.prj")
    assert with_both("EPSG:32618", 32618, wkt_bit=True) == "metre"


def going_up(cli, keys):
    with_geo_keys(new_las(1, "1.2"), keys).write("old.las")
    assert cli("convert", "old.las", "new.las", "--las-version=1.4", "--json").json["losses"] == []
    header = laspy.read("new.las").header
    assert header.global_encoding.wkt and [vlr.record_id for vlr in header.vlrs] == [2112]
    return header.parse_crs()


@pytest.mark.parametrize(
    ("keys", "codes"),
    [
        ({1024: 1, 3072: 26915, 4096: 5703}, [26915, 5703]),
        ({1024: 1, 3072: 26915, 4096: 5703, 4099: 9003}, [26915, 6360]),
        ({1024: 1, 3072: 32119, 3076: 9001, 4099: 9001}, [32119]),
        ({1024: 2, 2048: 4269, 2054: 9102, 4096: 5703}, [4269, 5703]),
        ({1024: 3, 2048: 4978}, [4978]),
    ],
)
def test_geotiff_keys_become_the_same_system_in_wkt(cli, keys, codes):
    crs = going_up(cli, keys)
    assert [part.to_epsg() for part in crs.sub_crs_list or [crs]] == codes


@pytest.mark.parametrize(
    ("keys", "datum"),
    [
        ({4096: 4979}, "Ellipsoid"),
        ({4096: 5103, 4098: 32767}, "North American Vertical Datum 1988"),
        ({4096: 9999}, "GeoTIFF code 9999"),
        ({3073: "UTM", 4096: 32767, 4097: "Harbour datum"}, "Harbour datum"),
    ],
)
def test_a_vertical_datum_without_a_crs_code_is_kept(cli, keys, datum):
    assert going_up(cli, {1024: 1, 3072: 26915} | keys).sub_crs_list[1].datum.name == datum
    new_las(1, "1.2").write("plain.las")
    cli("merge", "plain.las", "old.las", "-o", "both.las")
    with_geo_keys(new_las(1, "1.2"), {1024: 1, 3072: 26915, 4096: 5773}).write("other.las")
    cli.refuses("merge", "both.las", "other.las", "-o", "c.las", says=["vertical datums", datum])


@pytest.mark.parametrize(
    ("keys", "metres"),
    [
        ({3072: 26915, 4099: 9002}, [1, 0.3048]),
        ({3072: 26915, 3076: 9002}, [0.3048, 0.3048]),
        ({3072: 26915, 3076: 9002, 4096: 5103, 4099: 9001}, [0.3048, 1]),
        ({3072: 26915, 3076: 9005}, [0.3047972654] * 2),
        ({3072: 26915, 3076: 32767, 3077: 0.5}, [0.5, 0.5]),
        ({3076: 9002, 4099: 9001}, [0.3048, 1]),
    ],
)
def test_the_keys_units_reach_the_wkt(cli, keys, metres):
    crs = going_up(cli, {1024: 1} | keys)
    assert [crs.axis_info[i].unit_conversion_factor for i in (0, -1)] == pytest.approx(metres)
    if 3072 in keys:  # The central meridian is 500 km east of the origin, in any unit.
        to_degrees = pyproj.Transformer.from_crs(crs, 4269, always_xy=True)
        assert to_degrees.transform(5e5 / metres[0], 4e6)[0] == pytest.approx(-93)


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({3072: 32767, 3075: 1, 3076: 9001, 3080: -93.5}, "user-defined"),
        ({2048: 4269, 3072: 32767, 3074: 16015, 3076: 9001, 3082: 5e5}, "user-defined"),
        ({3072: 26915, 5120: 2017.5}, "5120"),
    ],
)
def test_keys_that_cannot_become_wkt_are_refused_or_kept(cli, keys, says):
    with_geo_keys(new_las(1, "1.2"), {1024: 1} | keys).write("old.las")
    cli.refuses("convert", "old.las", "new.las", "--las-version=1.4", says=[says, "--crs"])
    cli("convert", "old.las", "new.las", "--las-version=1.4", "--crs=26915")
    cli("merge", "old.las", "old.las", "-o", "copy.laz")
    assert spcli.read_cloud("copy.laz").details.crs.keys[max(keys)] == (keys[max(keys)],)


def test_user_defined_projections_differ_by_their_parameters(cli):
    for name, meridian in (("a.las", -93.5), ("b.las", -90.5)):
        keys = {1024: 1, 3072: 32767, 3075: 1, 3076: 9001, 3080: meridian}
        with_geo_keys(new_las(1, "1.2"), keys).write(name)
    cli.refuses("merge", "a.las", "b.las", "-o", "c.las", says=["different coordinate systems"])


@pytest.mark.parametrize("dialect", ["WKT1_ESRI", "WKT2_2019", "WKT1_GDAL"])
@pytest.mark.parametrize("code", ["EPSG:2264", "EPSG:26915+5703"])
def test_a_stated_crs_is_written_as_ogc_wkt_1(cli, code, dialect):
    new_las().write("in.las")
    cli("convert", "in.las", "out.las", "--crs", pyproj.CRS(code).to_wkt(dialect))
    wkt = laspy.read("out.las").vlrs[0].string
    assert wkt.startswith(("PROJCS[", "COMPD_CS[")) and '"D_' not in wkt
    assert pyproj.CRS(wkt).equals(pyproj.CRS(code))


def test_a_crs_beyond_wkt_1(cli):
    new_las().write("in.las")
    try:
        pyproj.CRS(5516).to_wkt("WKT1_GDAL")  # Older releases of PROJ can.
    except pyproj.exceptions.CRSError:
        cli.refuses("convert", "in.las", "a.las", "--crs=EPSG:5516", says=["WKT 1", "Krovak"])
    cli("convert", "in.las", "a.las", "--crs=EPSG:5516", "--las-version=1.2")
    assert laspy.read("a.las").header.parse_crs().to_epsg() == 5516
    cli("convert", "in.las", "a.las", "--crs=EPSG:4979")
    assert laspy.read("a.las").vlrs[0].string.startswith("COMPD_CS[")
