"""A report as people read it. Live requests and those in shadow have a part each, and share no figure."""

from collections.abc import Mapping

from gateway.audit.queries import PERCENTILES, Mode, Report, Row
from gateway.audit.wording import UNKNOWN, counted, dollars, milliseconds, money_saved, percent, shortened, table

MOST_ROWS = 100
NAME_WIDTH = 48
LEGEND = "~ marks an estimate. Costs are of input only. Tokens are Winnow's own count."

Line = tuple[str, str]


def as_text(reports: Mapping[Mode, Report], by: str, unreadable_lines: int) -> str:
    parts = []
    for mode, report in reports.items():
        summary = _shadow_summary(report.total) if mode == "shadow" else _live_summary(report.total)
        parts.append(table(summary, "<<"))
        parts.append(_groups(report, by, mode))
    lost = sum(report.total["lost_records"] for report in reports.values())
    if lost or unreadable_lines:
        unreadable = counted(unreadable_lines, "line")
        parts.append(f"Not counted: {counted(lost, 'lost record')}, {unreadable} torn or unreadable")
    return "\n\n".join([*parts, LEGEND])


def _live_summary(total: Row) -> list[Line]:
    saved = f"{total['tokens_saved']:,} saved ({percent(total['tokens_saved'], total['tokens_in'])})"
    return [
        _requests(total),
        *_money(total),
        ("Tokens", f"{total['tokens_in']:,} in, {total['tokens_out']:,} forwarded, {saved}"),
        _asks(total),
        _rereads(total),
        *_losses(total, "cost"),
        *_service(total),
    ]


def _shadow_summary(total: Row) -> list[Line]:
    requests = counted(total["shadow_requests"], "request")
    tokens = f"{total['tokens_saved']:,} tokens ({percent(total['tokens_saved'], total['tokens_in'])})"
    money = money_saved(total["cost_saved"], total["cost_without"])
    lines = [("Shadow", f"{requests} went whole; would have saved {tokens}, money: {money}")]
    if (total["cost_saved"] or 0) < 0:
        rise = percent(-total["cost_saved"], total["cost_without"])
        lines.append(("Warning", f"pruning would raise the bill by {rise}"))
    return [
        *lines,
        _requests(total),
        ("Asks", "cannot be seen in shadow, where the model gets everything"),
        ("Re-reads", f"{counted(total['rereads'], 'tool result')} read again that would have been stubbed"),
        *_losses(total, "would have cost"),
        *_service(total),
    ]


def _requests(total: Row) -> Line:
    errors = counted(total["errors"], "error")
    fallbacks = counted(total["fallbacks"], "fallback")
    return "Requests", f"{total['requests']:,} ({errors}, {fallbacks}, {total['cancelled']:,} cancelled)"


def _money(total: Row) -> list[Line]:
    if total["cost"] is None:
        return [("Cost", f"{UNKNOWN}: give the route a `price`" if total["unpriced_requests"] else "none was billed")]
    parts = []
    if total["measured_requests"]:
        parts.append(f"{dollars(total['cost_measured'])} measured for {counted(total['measured_requests'], 'request')}")
    if total["estimated_requests"]:
        amount = dollars(total["cost_estimated"], estimated=True)
        parts.append(f"{amount} estimated for {counted(total['estimated_requests'], 'request')}")
    if total["unpriced_requests"]:
        parts.append(f"price {UNKNOWN} for {total['unpriced_requests']:,}")
    amount = money_saved(abs(total["cost_saved"]), total["cost_without"])
    without = dollars(total["cost_without"], estimated=True)
    net_of = "caching and of asks" if total["discarded_cost"] else "caching"
    label = "Money lost" if total["cost_saved"] < 0 else "Money saved"
    return [("Cost", ", ".join(parts)), (label, f"{amount} against {without} without Winnow, net of {net_of}")]


def _asks(total: Row) -> Line:
    pruned = counted(total["pruned_requests"], "pruned request")
    words = f"the model asked for more in {total['asking_requests']:,} of {pruned}"
    if total["asking_requests"]:
        words += f" ({total['ask_share']:.1%})"
    if total["discarded_cost"]:
        words += f"; its discarded output cost {dollars(total['discarded_cost'], estimated=True)}"
    return "Asks", words


def _rereads(total: Row) -> Line:
    words = f"{counted(total['rereads'], 'tool result')} read again after being stubbed"
    return "Re-reads", f"{words}; the saving is net of them" if total["rereads"] else words


def _losses(total: Row, verb: str) -> list[Line]:
    if not total["conversations"]:
        return []
    conversations = counted(total["conversations"], "conversation")
    words = f"{total['losing_conversations']:,} of {conversations} {verb} more than without Winnow"
    if total["losing_conversations"]:
        words += f", by {dollars(total['losing_cost'], estimated=True)} in all"
    return [("Losses", words)]


def _service(total: Row) -> list[Line]:
    hits = total["cache_hit_share"]
    lines = [("Cache hits", "not reported" if hits is None else f"{percent(hits)} of the prompt tokens reported")]
    for label, name in (("First token", "ttft"), ("Overhead", "overhead")):
        times = [f"p{each} {milliseconds(total[f'{name}_p{each}_ms'])} ms" for each in PERCENTILES]
        lines.append((label, ", ".join(times)))
    return lines


def _groups(report: Report, by: str, mode: Mode) -> str:
    shown = report.groups[-MOST_ROWS:] if by == "day" else report.groups[:MOST_ROWS]
    saved = "would save" if mode == "shadow" else "saved"
    cost = "would cost" if mode == "shadow" else "cost"
    headings = [
        by,
        "requests",
        cost,
        saved,
        "tokens in",
        saved,
        "asks",
        "re-reads",
        "cache hits",
        "first token",
        "errors",
    ]
    text = table([headings, *(_group(row, mode) for row in shown)], "<" + ">" * len(headings))
    hidden = len(report.groups) - len(shown)
    return f"{text}\nand {hidden:,} more, which --csv and --json list" if hidden else text


def _group(row: Row, mode: Mode) -> list[str]:
    cost = dollars(row["cost"], estimated=row["estimated_requests"] > 0)
    saved = money_saved(row["cost_saved"], row["cost_without"])
    if row["cost"] is None and not row["unpriced_requests"]:
        cost = saved = "-"
    elif row["cost"] is not None and row["unpriced_requests"]:
        cost += f" + {UNKNOWN}"
    return [
        shortened(row["key"] or "(none)", NAME_WIDTH),
        f"{row['requests']:,}",
        cost,
        saved,
        f"{row['tokens_in']:,}",
        percent(row["tokens_saved"], row["tokens_in"]),
        "-" if mode == "shadow" else percent(row["ask_share"]),
        f"{row['rereads']:,}",
        percent(row["cache_hit_share"]),
        "-" if row["ttft_p50_ms"] is None else f"{milliseconds(row['ttft_p50_ms'])} ms",
        f"{row['errors']:,}",
    ]
