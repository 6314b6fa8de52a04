from pathlib import Path

import numpy as np
import pytest

import spcli

NAMES = ["x", "y", "z", "intensity"]
ROWS = [[6277500.125, -2.5, 3, 10], [-4.25, 1005.5, 0.001, 200], [7, 8.75, -9.5, 0]]


def text(separator=",", header=True, cell=str, order=range(4), above=(), between=(), newline="\n"):
    rows = [separator.join(cell(row[i]) for i in order) for row in ROWS]
    top = (
        [header] if isinstance(header, str) else [separator.join(NAMES[i] for i in order)] * header
    )
    return newline.join([*above, *top, *between, *rows, ""])


def comma(value):
    return str(value).replace(".", ",")


def read(content, name="a.txt", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return spcli.read_cloud(name, **options)


SAVED = [
    *(text(separator) for separator in (",", ";", "\t", " ", "|", ", ", "   ", " ; ")),
    *(text(separator, cell=comma) for separator in (";", "\t", " ")),
    *(text().encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
    *(text(newline=newline) for newline in ("\r\n", "\r", "\n\n", "\n,,,\n", ",\n", " \n")),
    text(cell=lambda v: f'"{v}"', header='"X","Y","Z","Intensity"'),
    text(cell=lambda v: f'"{comma(v)}"'),
    text(cell=lambda v: f'"{v:,}"'),
    text(";", cell=lambda v: f"{v:,}".translate(str.maketrans(",.", ".,"))),
    text(cell=lambda v: f"{v:+.12e}"),
    text(" ", cell=lambda v: f"{v:14}"),
    text(order=[3, 2, 0, 1]),
    text(above=["Survey of 2024, part 2", "", "3"]),
    text(above=["sep=,"], between=["3"]),
    text(above=["Scan 1,,,"], between=["m,m,m,-"]),
    text(" ", above=["My point cloud here"], between=["Made on a Tuesday"]),
    text(above=["H\N{LATIN SMALL LETTER O WITH DIAERESIS}he"]).encode("cp1252"),
    text(above=["# Columns are x, y and z in metres"], header="# x, y, z, intensity"),
    text(header="# x y z intensity"),
    text(" ", header="//X Y Z Intensity"),
    text(" ", header="% X [m] Y [m] Z [m] intensity"),
    text(header="Easting,Northing,Elevation,intensity"),
    text().replace("\n-4", "\n# A remark, with 1, 2, 3\n-4") + "# The end",
    text().replace("\n-4", "\nx,y,z,intensity\n-4"),
    text().rstrip(),
    "," + text(newline="\n5,").removesuffix("5,"),
]


@pytest.mark.filterwarnings("ignore:.*without a newline")
@pytest.mark.parametrize("content", SAVED, ids=repr)
@pytest.mark.parametrize("name", ["a.csv", "lying.bin"])
def test_as_people_save_it(content, name):
    cloud = read(content, name)
    assert sorted(cloud.fields) == sorted(NAMES)
    np.testing.assert_array_equal(np.stack([cloud[name] for name in NAMES], 1), ROWS)


@pytest.mark.parametrize("separator", [",", " ", ";"])
@pytest.mark.parametrize("above", [[], ["A title"], ["# A remark"], ["3"]])
def test_without_a_header(separator, above):
    content = text(separator, header=False, above=above, cell=comma if separator == ";" else str)
    assert list(read(content).fields) == ["x", "y", "z", "column3"]
    assert read(content, "a.pts")["intensity"].tolist() == [10, 200, 0]
    assert read(content, fields="_,z,y,x").xyz.tolist() == [row[:0:-1] for row in ROWS]


def test_types_gaps_and_columns_of_text():
    cloud = read('kind,x,y,z,time,gap\n"a, b",1,2,3,1700000000000000001,\ntree,4,nan,6,2,0.5\n')
    assert cloud.details.unread == ("the column 'kind'",)
    assert (cloud["x"].dtype, cloud["time"][0]) == (np.float64, 1700000000000000001)
    np.testing.assert_array_equal([cloud["y"], cloud["gap"]], [[2, np.nan], [np.nan, 0.5]])


def test_several_scans_in_a_pts_and_units_in_a_header():
    assert len(read("2\n1 2 3\n4 5 6\n1\n7 8 9\n", "a.pts")) == 3
    assert read("X (ft),Y (ft),Z (m)\n1,2,3\n").units.metres == (0.3048, 0.3048, 1)
    assert len(read("x,y,z\n")) == 0


def test_units_in_a_row_in_degrees_or_on_too_few_axes(cli):
    assert read("x,y,z\n[ft],[ft],[m]\n1,2,3\n").units.metres == (0.3048, 0.3048, 1)
    read("x (deg),y (deg),z (m)\n1,2,3\n")
    cli.refuses("voxelize", "a.txt", "--size", 1, says=["degrees"])
    assert read("x,y,z (m)\n1,2,3\n").units is None
    for header in ("x,y,z (ft)", "x (m),y (ft),z (m)"):
        with pytest.warns(spcli.SpcliWarning, match="in ft.*no common unit"):
            read(f"{header}\n1,2,3\n")
        assert read(f"{header}\n1,2,3\n", units="ft").units.metres == (0.3048,) * 3


def test_a_row_with_many_empty_cells_is_a_point_and_no_title():
    assert read("1.5;2;3;;;\n").xyz.tolist() == [[1.5, 2, 3]]
    assert read("x,y,z,a,b,c\n1,2,3,,,\n4,5,6,7,8,9\n")["x"].tolist() == [1, 4]
    assert read("a,b,x,y,z\nNA,,1,2,3\ntree,,4,5,\n,8,7,8,9\n")["x"].tolist() == [1, 4, 7]


@pytest.mark.parametrize("empty_rows", [3, 300])
def test_a_mostly_empty_column_is_judged_by_its_first_value(empty_rows):
    cloud = read(
        "x,y,z,note,n\n" + "1,2,3,,\n" * empty_rows + "4,5,6,tree #1,7\n4,5,6,,NA # A remark\n"
    )
    assert cloud.details.unread == ("the column 'note'",)
    np.testing.assert_array_equal(cloud["n"][-3:], [np.nan, 7, np.nan])
    assert list(read("1.5,2,3,\n" * empty_rows).fields) == ["x", "y", "z"]
    assert read("1.5,2,3,\n" * empty_rows + "4,5,6,7\n")["column3"][-1] == 7


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (text() + "1,2", "line 5 has 2 values"),
        (text(" ") + "1  2 3\n", "line 5 has 3 values"),
        (text() + "1,2,3,4,5\n", "line 5 has 5 values"),
        (text().replace("8.75", "8.7S"), "line 4 has '8.7S'"),
        (text(header=False).replace("-2.5", "abc"), "line 1 has 'abc'"),
        (text(";", cell=comma).replace("8,75", "8.75"), "line 4 has '8.75'"),
        (text().replace("-4.25", "#DIV/0!"), "line 3 has '#DIV/0!'"),
        (text(above=["5"]), "declares 5 points, but the file holds 3"),
        (text(header="x,y,z"), "4 values, but 3"),
        (text(header="x,y,z,z"), "two columns"),
        (text(header="a,b,c,d"), "which columns are x, y and z"),
        (text(header="lat,lon,alt,i"), "Reproject"),
        (text(header="0,1,2,3"), "could be a point, or the column numbers"),
        ("x,y,z\n1,5,2,5,3,5\n", "decimal commas"),
        ("1,05,2,5,3,5\n", "decimal commas"),
        ("1,234;2;3\n987;2;3\n", "could be 1.234 or 1234"),
        ("".join(f"{i} 0.5 1.5 2.5\n" for i in range(1, 9)), "could be x, or the points' numbers"),
        ("Nothing to see here.\n", "no rows"),
    ],
)
def test_two_readings_or_none_get_a_message(content, says):
    with pytest.raises(spcli.SpcliError, match=r"a\.txt") as refused:
        read(content)
    assert says in str(refused.value)


def test_the_decimal_mark_can_be_stated():
    content = "1,234;2;3\n987;2;3\n"
    assert [read(content, decimal=mark)["x"][0] for mark in ",."] == [1.234, 1234]


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_in_random_dialects(seed):
    rng = np.random.default_rng(seed)
    table = (rng.standard_normal((rng.choice([1, 3, 400]), 3)) * 10.0 ** rng.integers(7)).round(4)
    separator, mark = rng.choice(
        [(",", "."), (";", ","), (" ", ","), ("\t", "."), ("  ", "."), ("\t", ",")]
    )
    rows = [separator.join(f"{value:.4f}".replace(".", mark) for value in row) for row in table]
    np.testing.assert_array_equal(read("\n".join(rows)).xyz, table)


def test_stated_names_that_contradict_the_header_are_refused():
    with pytest.raises(spcli.SpcliError, match="contradicts its header: x, y, z, intensity"):
        read(text(), fields="y,x,z,intensity")
    assert read(text(), fields="x,y,z,intensity", dtype="f2")["x"][0] == ROWS[0][0]
    with pytest.warns(spcli.SpcliWarning, match="read by its header"):
        read(text(), fields="x,y,z,intensity,ring")


@pytest.mark.parametrize("name", ["a.csv", "tidied.csv", "a.parquet"])
def test_large_integers_beside_an_empty_cell_are_never_rounded(cli, name):
    import pyarrow.csv
    import pyarrow.parquet

    rows = "x,y,z,stamp\n1.5,2,3,1700000000123456789\n4.5,5,6,\n"
    Path("a.csv").write_text(rows)
    Path("tidied.csv").write_text(rows + "# A remark.\n")
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("a.csv"), "a.parquet")
    cli.refuses("convert", name, "out.ply", says=[name, "integers too large"])


@pytest.mark.parametrize(
    "row",
    [
        "{:>14} {:>9} {:>9} {:>6}\n",
        "{} {} {} {} \r\n",
        " {}\t{}  {} \t{}\t\n",
        "P7,{},{},{},{}\n",
        "  P7 {:>14} {} {} {}\n",
    ],
)
def test_common_forms_of_rows_need_no_tidying_line_by_line(monkeypatch, row):
    monkeypatch.delattr("spcli.io.clouds.text._tidy_rows")
    rows = [NAMES, *ROWS, [1, 2, 3, "NA"]]
    Path("a.txt").write_bytes("".join(row.format(*cells) for cells in rows).encode())
    cloud = spcli.read_cloud("a.txt")
    expected = np.transpose([*ROWS, [1, 2, 3, np.nan]])
    np.testing.assert_array_equal([cloud[name] for name in NAMES], expected)


def test_a_row_that_is_commented_out_is_left_out_where_rows_start_with_text():
    Path("a.csv").write_text("id,x,y,z\nP1,1,2,3\n#P2,4,5,6\nP3,7,8,9\n")
    assert spcli.read_cloud("a.csv").xyz.tolist() == [[1, 2, 3], [7, 8, 9]]


@pytest.mark.parametrize(("title", "name"), [("", ""), ("id ", "P1 ")])
def test_a_short_row_that_ends_in_a_space_is_refused(title, name):
    """Else its code, 7, would be read as its z."""
    rows = f"{name}1.5 2.5 3.5 GND\n" * 20 + f"{name}1.5 2.5 7 \n"
    Path("a.txt").write_text(f"{title}x y z code\n{rows}")
    with pytest.raises(spcli.SpcliError, match=r"line 22 has . values"):
        spcli.read_cloud("a.txt")
