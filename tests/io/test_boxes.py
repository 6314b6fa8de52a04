import json
from pathlib import Path

import pytest
from support.detectors import box

from spcli import SpcliError
from spcli.io.boxes import holds_boxes, parse_boxes, read_boxes, write_boxes

STORED = Path(__file__).parents[1] / "fixtures/boxes1"


def test_files_of_format_version_1_open_whole():
    content, found = (
        json.loads((STORED / "boxes.json").read_text()),
        read_boxes(STORED / "boxes.json"),
    )
    assert found.boxes.records() == content["boxes"] != []
    assert read_boxes(STORED / "boxes.csv").boxes.records() == content["boxes"]
    write_boxes(Path("again.json"), found)
    assert content.items() <= json.loads(Path("again.json").read_text()).items()


@pytest.mark.parametrize("name", ["=1+1", "'=1", "-", "'tis", 'a,"b"\nc', "Fußgänger", "007"])
def test_a_class_name_stays_text(name):
    write_boxes(Path("boxes.csv"), parse_boxes([box(name)]))
    assert Path("boxes.csv").read_text().splitlines()[1][0] not in "=-"
    assert read_boxes(Path("boxes.csv")).boxes.records() == [box(name)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_a_spreadsheet_saved(encoding):
    text = "score;class;x;y;z;dx;dy;dz;heading;note\r\n0,9;car;0;0;0;4;2;1,5;0;mine\r\n\r\n"
    Path("boxes.csv").write_bytes(text.encode(encoding))
    assert holds_boxes(Path("boxes.csv"))
    assert read_boxes(Path("boxes.csv")).boxes.records() == [box()]


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("a.json", '{"boxes": [', "not valid JSON"),
        pytest.param("a.json", "[" * 100_000, "nests too deeply", id="nested"),
        ("a.json", '{"format_version": 2, "boxes": []}', "format version 2"),
        ("a.json", '{"results": {}}', "boxes"),
        ("a.json", json.dumps([box(center=(1, 2))]), r"boxes\[0\].center"),
        ("a.json", json.dumps([box(), box(heading=float("nan"))]), "box 2 .* not finite"),
        ("a.json", json.dumps([box(velocity=[0, 0]), box()]), "velocity"),
        ("a.csv", "", "columns class, score"),
        ("a.csv", "class,score,x,y,z,dx,dy,dz,heading\ncar,1,2", "box 1 has 3 values"),
        ("a.csv", "class,score,x,y,z,dx,dy,dz,heading\ncar,1,2,3,4,5,6,7,up", "box 1: .*'up'"),
    ],
)
def test_refusals(name, text, says):
    Path(name).write_text(text)
    with pytest.raises(SpcliError, match=f"^{name}: .*{says}"):
        read_boxes(Path(name))
