"""A report as people read it."""

from gateway.audit.queries import PERCENTILES, Report, Row
from gateway.audit.wording import UNKNOWN, counted, dollars, milliseconds, money_saved, percent, table

MOST_ROWS = 100
NAME_WIDTH = 48
LEGEND = "~ marks an estimate. Costs are of input only. Tokens are Winnow's own count."


def as_text(report: Report, by: str) -> str:
    shown = report.groups[-MOST_ROWS:] if by == "day" else report.groups[:MOST_ROWS]
    shadowed = ["would save"] if report.total["shadow_requests"] else []
    headings = [by, "requests", "tokens in", "saved", "cost", "saved", *shadowed, "cache hits", "first token", "errors"]
    groups = table([headings, *(_group(row, bool(shadowed)) for row in shown)], "<" + ">" * len(headings))
    if hidden := len(report.groups) - len(shown):
        groups += f"\nand {hidden:,} more, which --csv and --json list"
    return "\n\n".join([table(_summary(report), "<<"), groups, LEGEND])


def _summary(report: Report) -> list[tuple[str, str]]:
    total = report.total
    troubles = counted(total["errors"], "error"), counted(total["fallbacks"], "fallback")
    saved = f"{total['tokens_saved']:,} saved ({percent(total['tokens_saved'], total['tokens_in'])})"
    lines = [
        ("Requests", f"{total['requests']:,} ({', '.join(troubles)}, {total['cancelled']:,} cancelled)"),
        ("Tokens", f"{total['tokens_in']:,} in, {total['tokens_out']:,} forwarded, {saved}"),
        *_money(total),
    ]
    if total["shadow_requests"]:
        tokens = f"{total['shadow_tokens_saved']:,} tokens"
        share = percent(total["shadow_tokens_saved"], total["shadow_tokens_in"])
        money = money_saved(total["shadow_cost_saved"], total["shadow_cost_without"])
        requests = counted(total["shadow_requests"], "request")
        lines.append(("Shadow", f"{requests} went whole; would have saved {tokens} ({share}), money: {money}"))
    hits = total["cache_hit_share"]
    lines.append(("Cache hits", "not reported" if hits is None else f"{percent(hits)} of the prompt tokens reported"))
    for label, name in (("First token", "ttft"), ("Overhead", "overhead")):
        lines.append((label, ", ".join(f"p{p} {milliseconds(total[f'{name}_p{p}_ms'])} ms" for p in PERCENTILES)))
    if total["lost_records"] or report.unreadable_lines:
        lost, unreadable = counted(total["lost_records"], "lost record"), counted(report.unreadable_lines, "line")
        lines.append(("Not counted", f"{lost}, {unreadable} torn or unreadable"))
    return lines


def _money(total: Row) -> list[tuple[str, str]]:
    if total["cost"] is None:
        return [("Cost", f"{UNKNOWN}: give the route a `price`" if total["unpriced_requests"] else UNKNOWN)]
    parts = [
        f"{dollars(total[f'cost_{kind}'], kind == 'estimated')} {kind} for {counted(requests, 'request')}"
        for kind in ("measured", "estimated")
        if (requests := total[f"{kind}_requests"])
    ]
    if total["unpriced_requests"]:
        parts.append(f"price {UNKNOWN} for {total['unpriced_requests']:,}")
    saved, without = total["cost_saved"], dollars(total["cost_without"], estimated=True)
    outcome = f"{money_saved(abs(saved), total['cost_without'])} against {without} without Winnow, net of caching"
    return [("Cost", ", ".join(parts)), ("Money lost" if saved < 0 else "Money saved", outcome)]


def _group(row: Row, shadowed: bool) -> list[str]:
    name = row["key"] or "(none)"
    cost = dollars(row["cost"], estimated=row["estimated_requests"] > 0)
    would = percent(row["shadow_tokens_saved"], row["shadow_tokens_in"])
    if row["shadow_requests"]:
        would = f"{would} of tokens, {money_saved(row['shadow_cost_saved'], row['shadow_cost_without'])}"
    return [
        name if len(name) <= NAME_WIDTH else f"{name[: NAME_WIDTH - 3]}...",
        f"{row['requests']:,}",
        f"{row['tokens_in']:,}",
        percent(row["tokens_saved"], row["tokens_in"]),
        f"{cost} + {UNKNOWN}" if row["cost"] is not None and row["unpriced_requests"] else cost,
        money_saved(row["cost_saved"], row["cost_without"]),
        *[would] * shadowed,
        percent(row["cache_hit_share"]),
        "-" if row["ttft_p50_ms"] is None else f"{milliseconds(row['ttft_p50_ms'])} ms",
        f"{row['errors']:,}",
    ]
