// The overview: figures, charts and tables. It shows live requests or those in shadow, and never adds the two.

function showOverview(data, view) {
  const { total, modes } = data;
  const lost = counted(total.lost_records, "lost record");
  const unreadable = counted(data.unreadable_lines, "unreadable line");
  put("gaps", total.lost_records + data.unreadable_lines > 0 && `Not counted: ${lost}, ${unreadable}.`);
  byId("modes").hidden = !modes.shadow.requests && view.mode === "live";
  showModeNotice(modes, view.mode);
  showFailures(data);
  byId("content").hidden = !total.requests;
  byId("empty").hidden = total.requests > 0;
  if (!total.requests) {
    showEmpty(data, view);
    return;
  }
  const shadow = view.mode === "shadow";
  showFigures(total, shadow);
  showHarm(total, shadow);
  showCharts(data, view);
  showGroups(data, view);
}

function showEmpty(data, view) {
  const filtered = FILTERS.some((name) => name in view);
  const widest = { ...Object.fromEntries(FILTERS.map((name) => [name, null])), hours: 0, mode: null };
  put("wider", (filtered || view.hours !== "0") && link(widest, "Look at the whole log"));
  byId("advice").hidden = filtered || data.output === "stdout";
}

function showFilters(view) {
  const chip = (name) => html("li", {}, link({ [name]: null }, `${name}: `, named(view[name]), " ✕"));
  put("filters", ...FILTERS.filter((name) => name in view).map(chip));
}

function showModeNotice({ live, shadow }, mode) {
  const notice = byId("mode-notice");
  notice.classList.toggle("bad", shadow.cost_saved < 0);
  const trial = `Shadow: ${counted(shadow.requests, "request")} went whole. ${trialOutcome(shadow)} `;
  if (mode === "shadow") {
    const others = live.requests > 0 && link({ mode: "live" }, `See ${counted(live.requests, "live request")}`);
    put("mode-notice", trial, "Every saving below is what would have been. ", others);
  } else if (shadow.requests) {
    put("mode-notice", trial, "No figure below includes the trial. ", link({ mode: "shadow" }, "See the trial"));
  } else {
    put("mode-notice");
  }
}

function trialOutcome({ cost_saved: saved, cost_without: without, tokens_saved: tokensSaved, tokens_in: tokensIn }) {
  if (!tokensIn) return "";
  if (!saved) return `Pruning would save ${percent(tokensSaved, tokensIn)} of the tokens.`;
  const change = saved < 0 ? "raise" : "lower";
  return `Pruning would ${change} the bill by ${percent(Math.abs(saved), without)}, or ${dollars(saved, true)}.`;
}

function showFailures({ total, failures, streak }) {
  const line = ({ status, error, requests, failure }) =>
    html(
      "li", {},
      listLink({ only: "errors", status, error: error ?? "" }, counted(requests, "request")),
      html("b", {}, `${BLAMED[failure.blame] ?? failure.blame}, ${status}`),
      html("span", {}, failure.cause),
    );
  put("failure-list", ...failures.map(line));
  byId("failures").hidden = !failures.length;
  const alarm = alarmOf(total, failures, streak);
  put("outage", alarm && `${alarm} `, alarm && listLink({ only: "errors" }, "See them"));
}

const ALARMING_STREAK = 5;

function alarmOf({ errors, requests }, [commonest], streak) {
  if (!errors) return null;
  if (errors === requests) return `Every request in this period failed. ${commonest.failure.cause}`;
  if (streak.requests >= ALARMING_STREAK) {
    return `The last ${whole(streak.requests)} requests failed. ${streak.failure.cause}`;
  }
  if (errors <= requests / 2) return null;
  return `${percent(errors, requests)} of requests in this period failed. ${commonest.failure.cause}`;
}

function figure(label, value, valueTone, ...detail) {
  return html(
    "div", {},
    html("dt", {}, label),
    html("dd", { class: `value ${valueTone}` }, value),
    html("dd", { class: "quiet" }, ...detail),
  );
}

// A count leads to its requests.
const countOf = (number, noun, kind) => (number ? listLink({ only: kind }, counted(number, noun)) : counted(0, noun));

function showFigures(total, shadow) {
  const tokens = `${short(total.tokens_saved)} of ${short(total.tokens_in)}`;
  const cancelled = total.cancelled ? [", ", listLink({ only: "cancelled" }, `${whole(total.cancelled)} cancelled`)] : [];
  const troubles = [countOf(total.errors, "error", "errors"), ", ", countOf(total.fallbacks, "fallback", "fallbacks")];
  const hits = total.cache_hit_share;
  const overhead = `Median; Winnow adds ${duration(total.overhead_p50_ms)}`;
  put(
    "figures",
    moneyFigure(total, shadow),
    figure(shadow ? "Tokens it would save" : "Tokens saved", percent(total.tokens_saved, total.tokens_in), "", tokens),
    figure("Requests", whole(total.requests), total.errors > total.requests / 2 ? "bad" : "", ...troubles, ...cancelled),
    figure("Cache hits", percent(hits), "", hits == null ? "Not reported" : "Of prompt tokens"),
    figure("First token", duration(total.ttft_p50_ms), "", total.ttft_p50_ms == null ? "No answers" : overhead),
  );
}

function moneyFigure(total, shadow) {
  const saved = total.cost_saved;
  const labels = shadow ? ["Money it would save", "Money it would lose"] : ["Money saved", "Money lost"];
  const label = saved < 0 ? labels[1] : labels[0];
  const unpriced = countOf(total.unpriced_requests, "unpriced request", "unpriced");
  if (saved == null && total.unpriced_requests) return figure(label, "unknown", "", unpriced, ". Give the route a price.");
  if (saved == null) return figure(label, NONE, "", "Nothing was billed");
  const change = `${percent(Math.abs(saved), total.cost_without)} ${saved < 0 ? "over" : "of"}`;
  const detail = total.cost_without ? `${change} the ${dollars(total.cost_without, true)} without Winnow` : "All free";
  const rest = total.unpriced_requests ? ["; ", unpriced] : [];
  return figure(label, dollars(saved, true), tone(saved), detail, ...rest);
}

function showHarm(total, shadow) {
  const warned = (count) => (count ? "warn" : "");
  const asking = [countOf(total.asking_requests, "request", "asks"), ` of ${whole(total.pruned_requests)} pruned`];
  const discarded = total.discarded_cost > 0 && `; discarded output cost ${dollars(total.discarded_cost, true)}`;
  const asks = shadow
    ? figure("The model asked for more", NONE, "", "Cannot be seen in shadow, where the model gets everything")
    : figure("The model asked for more", percent(total.ask_share), warned(total.asking_requests), ...asking, discarded);
  const results = countOf(total.rereads, "tool result", "rereads");
  const stubbed = shadow ? " that would have been stubbed" : " needed after being stubbed";
  const caveat = !shadow && total.rereads > 0 && ". The saving is net of them.";
  const losing = total.losing_conversations;
  const losers = listLink({ only: "losing", by: "session", order: "worst" }, counted(losing, "conversation"));
  const losses = losing
    ? [losers, ` of ${whole(total.conversations)}, by ${dollars(total.losing_cost, true)} in all`]
    : [total.conversations ? `Of ${whole(total.conversations)}` : "No priced request has a session"];
  const losingLabel = shadow ? "Conversations that would lose money" : "Conversations that lost money";
  put(
    "harm",
    asks,
    figure("Results read again", whole(total.rereads), warned(total.rereads), results, stubbed, caveat),
    figure(losingLabel, total.conversations ? whole(losing) : NONE, losing ? "bad" : "", ...losses),
  );
}

// A bar is as tall as the dearer of the two: with Winnow and without.
function layersOf(unit, shadow) {
  const saved = { kind: shadow ? "would" : "saved", label: shadow ? "Would be saved" : "Saved" };
  if (unit === "tokens") {
    return [
      { kind: "sent", label: shadow ? "Would be forwarded" : "Forwarded", value: (row) => row.tokens_out },
      { ...saved, value: (row) => Math.max(0, row.tokens_saved) },
    ];
  }
  const gain = (row) => Math.max(0, row.cost_saved ?? 0);
  const loss = (row) => Math.max(0, -(row.cost_saved ?? 0));
  return [
    { kind: "sent", label: "Paid either way", value: (row) => (row.cost_without ?? 0) - gain(row) },
    { ...saved, value: gain },
    { kind: "lost", label: shadow ? "Would be lost" : "Lost", value: loss },
  ];
}

const LATENCIES = [
  { kind: "tail", label: "95th percentile", field: "ttft_p95_ms" },
  { kind: "median", label: "Median", field: "ttft_p50_ms" },
];

function showCharts({ total, timeline }, view) {
  const shadow = view.mode === "shadow";
  const inMoney = view.unit === "money";
  const layers = layersOf(view.unit, shadow);
  const title = shadow ? "What would be saved, over time" : "Savings over time";
  const inAll = inMoney ? moneySaved(total.cost_saved, total.cost_without) : `${short(total.tokens_saved)} tokens`;
  put("savings-title", title);
  drawBars(byId("savings"), timeline, layers, inMoney ? dollars : short);
  legend("savings-legend", layers.filter((layer) => timeline.rows.some((row) => layer.value(row) > 0)));
  byId("savings").ariaLabel = `${title}: ${inAll} in all`;
  drawLines(byId("latency"), timeline, LATENCIES, duration);
  const times = LATENCIES.map(({ label, field }) => `${label} ${duration(total[field])}`);
  byId("latency").ariaLabel = `Time to first token: ${times.join(", ")}`;
}

// Each column has a `label`, the `cell` of a row, and a `kind` unless it is a figure. On a phone a row is a card,
// which repeats the labels.
function showTable(id, columns, rows) {
  const heading = ({ label, kind = "" }) => html("th", { class: kind }, label);
  const cells = (row) =>
    columns.map(({ label, kind = "", cell }) => html("td", { class: kind, "data-label": label }, cell(row)));
  put(
    id,
    rows.length > 0 && html("thead", {}, html("tr", {}, ...columns.map(heading))),
    rows.length > 0 && html("tbody", {}, ...rows.map((row) => html("tr", {}, ...cells(row)))),
  );
}

const named = (name) => html("bdi", { title: name ?? "" }, name || "(none)");
const toned = (words, wordsTone) => html("span", { class: wordsTone }, words);

function savedCell(row, unpriced) {
  if (row.cost_saved == null) return unpriced ? "unknown" : NONE;
  return toned(moneySaved(row.cost_saved, row.cost_without), tone(row.cost_saved));
}

function costCell(row) {
  if (row.cost == null) return row.unpriced_requests ? "unknown" : NONE;
  return dollars(row.cost, row.estimated_requests > 0) + (row.unpriced_requests ? " + unknown" : "");
}

function showGroups({ groups, more_groups: more }, view) {
  const shadow = view.mode === "shadow";
  const filter = (row) => ({ [view.by]: row.key ?? "" });
  const leading = (row, count, kind, words) => {
    const marked = toned(words, kind === "errors" ? "bad" : "warn");
    return count ? listLink({ ...filter(row), only: kind }, marked) : words;
  };
  const name = view.by[0].toUpperCase() + view.by.slice(1);
  const columns = [
    { label: name, kind: "name lead", cell: (row) => link(filter(row), named(row.key)) },
    { label: shadow ? "Would save" : "Saved", kind: "wide", cell: (row) => savedCell(row, row.unpriced_requests) },
    { label: shadow ? "Would cost" : "Cost", cell: costCell },
    { label: "Requests", cell: (row) => whole(row.requests) },
    { label: "Tokens in", cell: (row) => short(row.tokens_in) },
    { label: "Fewer tokens", cell: (row) => percent(row.tokens_saved, row.tokens_in) },
    { label: "Asked", cell: (row) => (shadow ? NONE : leading(row, row.asking_requests, "asks", percent(row.ask_share))) },
    { label: "Re-reads", cell: (row) => leading(row, row.rereads, "rereads", whole(row.rereads)) },
    { label: "Cache hits", cell: (row) => percent(row.cache_hit_share) },
    { label: "First token", cell: (row) => duration(row.ttft_p50_ms) },
    { label: "Errors", cell: (row) => leading(row, row.errors, "errors", whole(row.errors)) },
  ];
  put("groups-title", `By ${view.by}`);
  showTable("groups", columns, groups);
  put("more-groups", more > 0 && `And ${whole(more)} more, which winnow report --by ${view.by} --csv lists.`);
}

const LIST_TITLES = {
  errors: "Requests that failed",
  cancelled: "Requests whose client left",
  fallbacks: "Requests with a fallback",
  unpriced: "Requests with no price",
  asks: "Requests in which the model asked for more",
  rereads: "Requests that read a stubbed result again",
  losing: "Requests of conversations that lost money",
};

function outcomeCell(row) {
  if (row.failure) {
    const words = `${BLAMED[row.failure.blame] ?? row.failure.blame}, ${row.status}: ${row.failure.cause}`;
    return toned(words, row.status === 499 ? "" : "bad");
  }
  const signs = [
    row.shadow && "shadow",
    row.fallback && `fallback: ${row.fallback}`,
    row.asks && counted(row.asks, "ask"),
    row.rereads && counted(row.rereads, "re-read"),
  ];
  return ["OK", ...signs.filter(Boolean)].join(", ");
}

function showList(list, view) {
  const { rows, count } = list;
  const shadow = view.mode === "shadow" && !view.q;
  const wasSent = (row) => row.served && row.tokens_in > 0;
  // A search finds both kinds, and then a request in shadow has saved nothing.
  const tokensSaved = (row) => (row.shadow && !shadow ? 0 : row.tokens_in - row.tokens_out);
  const opener = (row) => html("a", { href: address({}, row.request_id) }, html("code", {}, row.request_id));
  const columns = [
    { label: "Request", kind: "words lead", cell: opener },
    { label: "Time", kind: "words wide", cell: (row) => moment(row.time) },
    { label: "Client", kind: "name", cell: (row) => named(row.client) },
    { label: "Model", kind: "name", cell: (row) => named(row.model) },
    { label: "Outcome", kind: "outcome", cell: outcomeCell },
    { label: "Tokens in", cell: (row) => whole(row.tokens_in) },
    { label: "Fewer tokens", cell: (row) => (wasSent(row) ? percent(tokensSaved(row), row.tokens_in) : NONE) },
    { label: shadow ? "Would save" : "Saved", kind: "wide", cell: (row) => savedCell(row, wasSent(row)) },
  ];
  const status = view.status ? ` with status ${view.status}` : "";
  const kind = LIST_TITLES[view.only] ?? "Requests";
  const title = view.q ? `Requests that match “${view.q}”, in the whole log` : kind + status;
  const narrowed = Boolean(view.q || view.only || view.status);
  put("list-title", title, narrowed && " ", narrowed && listLink({}, "Show all"));
  showTable("requests", columns, rows);
  byId("list").hidden = !count && !narrowed;
  showPages(list, view);
}

// Later pages end at the time of the first, so that new requests do not push rows along.
function showPages({ rows, count, skipped, time }, view) {
  const page = Number(view.page);
  const until = view.until ?? time;
  const turn = (to, label) => {
    const href = address({ page: to, until: to > 1 ? until : null });
    return html("a", { href, "data-shows": "list" }, label);
  };
  const shown = skipped + rows.length;
  const place = rows.length ? `${whole(skipped + 1)}–${whole(shown)} of ${whole(count)}` : "None found";
  put(
    "pages",
    page > 1 && turn(page - 1, "← Newer"),
    html("span", { class: "quiet" }, place),
    shown < count && turn(page + 1, "Older →"),
  );
}
