"""Figures as people read them, and clients' text made safe to show."""

from gateway.audit.record import Record

UNKNOWN = "unknown"


def printable(text: str) -> str:
    """A terminal obeys control characters, and a newline would forge a line. Both are shown as escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(amount: float | None, estimated: bool = False) -> str:
    if amount is None:
        return UNKNOWN
    places = 2 if amount >= 0.1 or not amount else 4 if amount >= 0.001 else 6
    return f"{'~' * estimated}${amount:,.{places}f}"


def money_saved(saved: float | None, without: float | None) -> str:
    """Always an estimate, since the request that it is compared with was never sent."""
    if not (saved and without):
        return dollars(saved)
    return f"{dollars(abs(saved), estimated=True)}{' lost' * (saved < 0)} ({percent(abs(saved), without)})"


def percent(part: float | None, whole: float | None = 1) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else "-"


def milliseconds(time: float | None) -> str:
    return "-" if time is None else f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def saving(tokens_in: int, tokens_out: int) -> str:
    if tokens_in == tokens_out:
        return f"{tokens_in:,} tokens"
    return f"{tokens_in:,} -> {tokens_out:,} tokens ({percent(tokens_in - tokens_out, tokens_in)} saved)"


def console_line(record: Record) -> str:
    parts = [f"{record.time[11:19]}Z {record.status} {printable(record.model or '-')} {record.policy or '-'}"]
    if record.plan:
        parts.append(f"{'shadow, would be ' * record.shadow}{saving(record.tokens_in, record.tokens_out)}")
        parts.append(record.plan.reason)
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
