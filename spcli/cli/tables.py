"""Laying out tables. rich takes a tenth of a short command's time, so plain ones do without it."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence

Row = Sequence[str]

_WIDTH_OF_A_PIPE = 10_000  # It has none, and a name cut in two could not be searched for.


def table_text(headers: Row, rows: Sequence[Row], total: Row, styles: Mapping[str, str]) -> str:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_OF_A_PIPE
    cells = {cell for row in (headers, *rows, total) for cell in row}
    is_plain = all(cell.isascii() and "\n" not in cell and cell not in styles for cell in cells)
    if is_plain and (sys.stdout.encoding or "utf-8").lower().startswith("utf"):
        lines = _plain_lines(headers, rows, total)
        if max(map(len, lines)) <= width:
            return _joined(lines, has_total=bool(total))
    return _rich_text(headers, rows, total, styles, width)


def _plain_lines(headers: Row, rows: Sequence[Row], total: Row) -> list[str]:
    table = [[header.removesuffix(">") for header in headers], *rows, *([total] if total else [])]
    columns = []
    for index, header in enumerate(headers):
        cells = [row[index] if index < len(row) else "" for row in table]
        width, align = max(map(len, cells)), str.rjust if header.endswith(">") else str.ljust
        columns.append([align(cell, width) for cell in cells])
    head, *body = ("  ".join(row) for row in zip(*columns, strict=True))
    rule = "\u2500" * len(head)
    return [head, rule, *body[:-1], rule, body[-1]] if total else [head, rule, *body]


def _joined(lines: list[str], has_total: bool) -> str:
    lines = [line.rstrip() for line in lines]
    if sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        for index in (0, -1) if has_total else (0,):
            lines[index] = f"\x1b[1m{lines[index]}\x1b[0m"  # Bold.
    return "\n".join(lines)


def _rich_text(
    headers: Row, rows: Sequence[Row], total: Row, styles: Mapping[str, str], width: int
) -> str:
    """It wraps and colours cells, and knows how wide each character is."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def styled(cell: str) -> Text:
        return Text(cell, style=styles.get(cell, ""))

    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=bool(total))
    table.padding = (0, 1, 0, 0)
    for index, header in enumerate(headers):
        table.add_column(
            Text(header.removesuffix(">")),
            styled(total[index] if total else ""),
            justify="right" if header.endswith(">") else "left",
            overflow="fold",
            no_wrap=header.endswith(">"),
        )
    for row in rows:
        table.add_row(*map(styled, row))
    console = Console(width=width)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
