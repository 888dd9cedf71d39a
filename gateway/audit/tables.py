"""Rows as text, for a terminal or a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from gateway.audit.wording import printable

# A spreadsheet runs a cell that opens with one of these.
_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has `<` or `>` for each column. Nothing is wrapped or cut, so a figure is never shown in part."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        gap = " " * (width - cell_len(cell))
        return cell + gap if side == "<" else gap + cell

    return "\n".join("  ".join(map(padded, row, widths, alignment)).rstrip() for row in cells)


def spreadsheet(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """CSV. An unknown figure is an empty cell."""
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows([columns, *([_cell(row[c]) for c in columns] for row in rows)])
    return output.getvalue()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Where the list separator is a semicolon, a new cell starts after one.
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(_FORMULA) else part for part in printable(value).split(";")
    )
