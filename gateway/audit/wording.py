"""Figures and tables as people read them, and clients' text made safe to show."""

import csv
import io
import sys
from collections.abc import Iterable, Mapping, Sequence

from gateway.audit.record import Record

UNKNOWN = "unknown"
# A spreadsheet runs a cell that opens with one of these.
_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def printable(text: str) -> str:
    """A terminal obeys control characters, and a newline would forge a line. Both are shown as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def dollars(amount: float | None, estimated: bool = False) -> str:
    if amount is None:
        return UNKNOWN
    if amount >= 0.1 or not amount:
        places = 2
    elif amount >= 0.001:
        places = 4
    else:
        places = 6
    mark = "~" if estimated else ""
    return f"{mark}${amount:,.{places}f}"


def money_saved(saved: float | None, without: float | None) -> str:
    """Always an estimate, since the request that it is compared with was never sent."""
    if not saved:
        return dollars(saved)
    words = dollars(abs(saved), estimated=True)
    if saved < 0:
        words += " lost"
    return f"{words} ({percent(abs(saved), without)})" if without else words


def percent(part: float | None, whole: float | None = 1) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else "-"


def milliseconds(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def saving(tokens_in: int, tokens_out: int) -> str:
    if tokens_in == tokens_out:
        return f"{tokens_in:,} tokens"
    return f"{tokens_in:,} -> {tokens_out:,} tokens ({percent(tokens_in - tokens_out, tokens_in)} saved)"


def console_line(record: Record) -> str:
    clock = record.time[11:19]
    model = printable(record.model or "-")
    parts = [f"{clock}Z {record.status} {model} {record.policy or '-'}"]
    if record.plan:
        size = saving(record.tokens_in, record.tokens_out)
        parts.append(f"shadow, would be {size}" if record.shadow else size)
        parts.append(record.plan.reason)
    if record.asks:
        parts.append(counted(record.asks, "ask"))
    if record.cost is not None:
        parts.append(dollars(record.cost, not record.measured))
    parts.append(f"+{milliseconds(record.overhead_ms)} ms")
    if record.ttft_ms is not None:
        parts.append(f"first token {milliseconds(record.ttft_ms)} ms")
    if record.fallback:
        parts.append(f"fallback: {record.fallback}")
    if record.error:
        parts.append(f"error: {record.error}")
    return f"{'  '.join(parts)}  {record.request_id}\n"


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has `<` or `>` for each column. Nothing is wrapped or cut, so a figure is never shown in part."""
    # The server imports this module, and prints no tables.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for _, side in zip(rows[0] if rows else (), alignment, strict=False):
        grid.add_column(justify="left" if side == "<" else "right", no_wrap=True)
    for row in rows:
        # Rich would read a plain string as markup.
        grid.add_row(*(Text(printable(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def spreadsheet(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    """CSV. An unknown figure is an empty cell."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(_inert(row[column]) for column in columns)
    return output.getvalue()


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    # Where the list separator is a semicolon, a new cell starts after one.
    parts = printable(cell).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA) else part for part in parts)
