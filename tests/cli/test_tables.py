"""A table looks the same whether or not rich lays it out."""

import re
import sys

import pytest

from spcli.cli.output import print_table

HEADERS = ("layer", "sites>", "", "note")
ROWS = [("stem", 1234567, "", "two words"), ("a.longer.name", None, "", ""), ("short row", 7)]


@pytest.mark.parametrize("total", [(), ("all", 12, "", "")])
@pytest.mark.parametrize("columns", [None, 80, 37, 36, 25])
def test_plain_tables_are_as_rich_prints_them(capsys, monkeypatch, total, columns):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: columns is not None)
    monkeypatch.setenv("COLUMNS", str(columns or 10))
    shown = []
    for styles in (None, {"stem": "red"}):  # Only rich colours cells.
        print_table(HEADERS, ROWS, total, styles)
        text = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
        shown.append([line.rstrip() for line in text.splitlines()])
    assert shown[0] == shown[1]
    assert max(map(len, shown[0])) <= (columns or 37)


def test_wide_characters_keep_columns_in_line(capsys):
    print_table(("file", "points>"), [("\u70b9\u7fa4.laz", 1)])
    assert capsys.readouterr().out.splitlines()[-1] == "\u70b9\u7fa4.laz       1"
