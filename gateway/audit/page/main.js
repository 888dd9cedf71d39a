
// The page's state and wording.

const FATES = ["kept", "recalled", "summarised", "dropped"];
// A refresh reads the log, so it waits at least this long, and this many times as long as the last one took.
const REFRESH_MS = 5000;
const REFRESH_FACTOR = 30;
// A relative URL would inherit a key typed into the address bar, and fetch refuses those.
const HERE = location.origin + location.pathname;

const state = { data: null, request: null, cursor: 0, timer: 0, loads: 0, choices: 0 };
const byId = (id) => document.getElementById(id);
const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;

const whole = (number) => number.toLocaleString("en-US");
const short = (number) => number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, all = 1) => (part == null || !all ? "–" : `${Math.round((100 * part) / all)}%`);
const duration = (ms) => (ms == null ? "–" : ms < 1000 ? `${+ms.toPrecision(ms < 100 ? 2 : 3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);

function dollars(amount, estimated = false) {
  if (amount == null) return "unknown";
  const size = Math.abs(amount);
  const digits = size >= 0.1 || !size ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { minimumSignificantDigits: 2, maximumSignificantDigits: 2 };
  return `${estimated ? "~" : ""}$${size.toLocaleString("en-US", digits)}${amount < 0 ? " lost" : ""}`;
}

async function fetched(suffix) {
  const response = await fetch(HERE + suffix);
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Error(body.detail ?? body.error?.message ?? `status ${response.status}`);
}

function say(id, text) {
  byId(id).hidden = !text;
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

async function load() {
  const [turn, began] = [++state.loads, performance.now()];
  clearTimeout(state.timer);
  try {
    const data = await fetched(`/data?hours=${chosen("period")}`);
    if (turn !== state.loads) return;
    const changed = JSON.stringify(data) !== JSON.stringify(state.data);
    state.data = data;
    say("failure", "");
    if (changed) show();
  } catch (error) {
    if (turn !== state.loads) return;
    say("failure", `The figures could not be loaded: ${error.message}`);
  }
  const wait = Math.max(REFRESH_MS, state.data?.total.requests ? (performance.now() - began) * REFRESH_FACTOR : 0);
  state.timer = setTimeout(() => document.hidden || load(), wait);
}

function show() {
  const { total, recent, output, unreadable_lines: unreadable } = state.data;
  const missing = `Not counted: ${counted(total.lost_records, "lost record")}, ${counted(unreadable, "unreadable line")}.`;
  say("gaps", total.lost_records || unreadable ? missing : "");
  byId("empty").hidden = total.requests > 0;
  byId("content").hidden = !total.requests;
  byId("elsewhere").hidden = output !== "stdout";
  byId("advice").hidden = output === "stdout";
  if (!total.requests) return;
  showFigures(total);
  showCharts();
  showModels();
  showRecent();
  const pruned = recent.find((row) => row.tokens_out < row.tokens_in) ?? recent[0];
  if (!state.choices) select(location.hash.slice(1) || pruned.request_id);
}

function showFigures(total) {
  const figure = (label, value, detail, tone = "") =>
    html("div", {}, html("dt", {}, label), html("dd", { class: `value ${tone}` }, value), html("dd", { class: "quiet" }, detail));
  const tone = (saved) => (saved > 0 ? "good" : saved < 0 ? "bad" : "");
  const unpriced = total.unpriced_requests ? `; ${whole(total.unpriced_requests)} unpriced` : "";
  const money = total.cost == null ? "Give the route a price" : `Paid ${cost(total)}, not ${dollars(total.cost_without, true)}${unpriced}`;
  const would = `${short(total.shadow_tokens_saved)} tokens; money ${dollars(total.shadow_cost_saved, true)}`;
  byId("figures").replaceChildren(
    figure("Tokens saved", percent(total.tokens_saved, total.tokens_in), `${short(total.tokens_saved)} of ${short(total.tokens_in)}`, tone(total.tokens_saved)),
    figure("Money saved", dollars(total.cost_saved, true), money, tone(total.cost_saved)),
    ...(total.shadow_requests ? [figure("Shadow: would save", percent(total.shadow_tokens_saved, total.shadow_tokens_in), would)] : []),
    figure("Requests", whole(total.requests), `${counted(total.errors, "error")}, ${counted(total.fallbacks, "fallback")}`),
    figure("Cache hits", percent(total.cache_hit_share), total.cache_hit_share == null ? "Not reported" : "Of prompt tokens"),
    figure("First token", duration(total.ttft_p50_ms), `Median; Winnow adds ${duration(total.overhead_p50_ms)}`),
  );
}

const cost = (row) => dollars(row.cost, row.estimated_requests > 0);
const legend = (id, entries) => byId(id).replaceChildren(...entries.map(([kind, label]) => html("li", { class: kind }, label)));

// A bar is as tall as the dearer of what happened and what would have without Winnow.
const LAYERS = {
  tokens: [
    ["sent", "Forwarded", (row) => row.tokens_out - row.shadow_tokens_saved],
    ["would", "Forwarded in shadow, would be saved", (row) => row.shadow_tokens_saved],
    ["saved", "Saved", (row) => row.tokens_saved],
  ],
  cost: [
    ["sent", "Paid", (row) => Math.min(row.cost, row.cost_without) - Math.max(0, row.shadow_cost_saved)],
    ["would", "Paid in shadow, would be saved", (row) => row.shadow_cost_saved],
    ["saved", "Saved", (row) => row.cost_saved],
    ["lost", "Paid over the cost without Winnow", (row) => -row.cost_saved],
  ],
};

function showCharts() {
  const { data } = state;
  if (!data?.total.requests) return;
  const [unit, { total }] = [chosen("unit"), data];
  const format = unit === "cost" ? (amount) => dollars(amount) : short;
  drawBars(byId("savings"), data, LAYERS[unit], format);
  legend("savings-legend", LAYERS[unit].filter(([, , value]) => data.series.some((row) => value(row) > 0)));
  byId("savings").ariaLabel = `Savings over time: ${format(unit === "cost" ? total.cost_saved : total.tokens_saved)} in all`;
  drawLines(byId("latency"), data, [["tail", "95th percentile", "ttft_p95_ms"], ["median", "Median", "ttft_p50_ms"]], duration);
  byId("latency").ariaLabel = `Time to first token: median ${duration(total.ttft_p50_ms)}, 95th percentile ${duration(total.ttft_p95_ms)}`;
}

function meter(saved, all, shadow) {
  if (!all) return "–";
  const bar = html("i", { class: shadow ? "would" : "saved" });
  bar.style.width = `${Math.max(0, (100 * saved) / all)}%`;
  return html("span", {}, `${shadow ? "would be " : ""}${percent(saved, all)}`, html("span", { class: "meter" }, bar));
}

const cell = (content, kind = "") => html("td", { class: kind }, content);
const named = (name) => html("span", { class: "name", title: name ?? "" }, name ?? "(none)");

function showModels() {
  const { models, more_models: more } = state.data;
  say("more-models", more ? `And ${whole(more)} more, which winnow report lists` : "");
  const line = (row) => {
    const shadow = row.shadow_requests > 0 && row.shadow_tokens_in === row.tokens_in;
    const [tokens, money] = shadow ? [row.shadow_tokens_saved, row.shadow_cost_saved] : [row.tokens_saved, row.cost_saved];
    const share = row.cost_without ? ` (${percent(Math.abs(money), row.cost_without)})` : "";
    return html(
      "tr", {}, cell(named(row.key)), cell(whole(row.requests)), cell(short(row.tokens_in)),
      cell(meter(tokens, row.tokens_in, shadow)),
      cell(cost(row) + (row.cost != null && row.unpriced_requests ? " + unknown" : "")),
      cell(`${shadow && money != null ? "would be " : ""}${dollars(money, true)}${share}`, money < 0 ? "bad" : ""),
      cell(percent(row.cache_hit_share)), cell(duration(row.ttft_p50_ms)), cell(whole(row.errors), row.errors ? "bad" : ""),
    );
  };
  byId("models").replaceChildren(...models.map(line));
}

function showRecent() {
  const focused = document.activeElement.dataset.id;
  const line = (row) => {
    const when = new Date(row.time * 1000).toLocaleString([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
    const status = [row.status, row.error, row.fallback && `fallback: ${row.fallback}`].filter(Boolean).join(" ");
    const node = html(
      "tr", {}, cell(html("button", { "data-id": row.request_id }, when)), cell(named(row.model), "words"),
      cell(row.policy ?? "–", "words"), cell(status, row.status >= 400 ? "words bad" : "words"), cell(whole(row.tokens_in)),
      cell(row.served ? meter(row.tokens_in - row.tokens_out, row.tokens_in, row.shadow) : "–"),
      cell(row.served && row.tokens_in ? `${row.shadow && row.cost != null ? "would be " : ""}${dollars(row.cost, !row.measured)}` : "–"),
      cell(duration(row.ttft_ms)),
    );
    node.onclick = async () => {
      history.replaceState(null, "", `${HERE}#${row.request_id}`);
      await select(row.request_id);
      byId("request").scrollIntoView({ block: "nearest" });
      byId("map").focus({ preventScroll: true });
    };
    return node;
  };
  byId("recent").replaceChildren(...state.data.recent.map(line));
  markRecent().find((button) => button.dataset.id === focused)?.focus({ preventScroll: true });
}

function markRecent() {
  const buttons = [...byId("recent").querySelectorAll("button")];
  for (const button of buttons) button.ariaCurrent = button.dataset.id === state.request?.request_id;
  return buttons;
}

async function select(id) {
  const turn = ++state.choices;
  const answer = await fetched(`/requests/${encodeURIComponent(id)}`).catch((error) => error);
  if (turn !== state.choices) return;
  const request = (state.request = answer instanceof Error ? null : answer);
  const messages = request?.messages ?? [];
  byId("request-id").textContent = id;
  byId("request-facts").textContent = request ? facts(request) : answer.message;
  byId("request-plan").hidden = !messages.length;
  const counts = FATES.map((fate) => [fate, messages.filter((message) => message.fate === fate).length]);
  legend("map-legend", counts.filter(([, count]) => count).map(([fate, count]) => [fate, `${whole(count)} ${fate}`]));
  state.cursor = messages.reduce((best, message) => (message.score > messages[best].score ? message.index : best), 0);
  markRecent();
  showMap();
}

function facts(request) {
  const size = `${whole(request.tokens_in)} → ${whole(request.tokens_out)} tokens`;
  const plan = request.reason ? [request.shadow ? `shadow, would be ${size}` : size, request.reason] : ["no plan was made"];
  const trouble = [request.status >= 400 && `status ${request.status}`, request.error, request.fallback && `fallback: ${request.fallback}`];
  return [request.model, request.policy && `policy ${request.policy}`, ...plan, ...trouble].filter(Boolean).join(" · ");
}

function showMap() {
  if (!state.request?.messages.length) return;
  drawMap(byId("map"), state.request.messages);
  point(state.cursor);
}

function point(index) {
  const [map, { messages }] = [byId("map"), state.request];
  const message = messages[(state.cursor = Math.max(0, Math.min(messages.length - 1, index)))];
  const x = ((message.index + 0.5) * map.getBoundingClientRect().width) / messages.length;
  filled(byId("cursor"), { x1: x, x2: x }, []);
  const score = message.score == null ? "" : `, score ${message.score.toFixed(2)}`;
  const words = [`Message ${message.index} ${message.fate}`, ` (${message.role}${score}): ${message.reason}`];
  const text = message.text == null ? [] : [html("q", {}, message.text)];
  byId("readout").replaceChildren(html("b", { class: message.fate }, words[0]), words[1], ...text);
  filled(map, { "aria-valuemax": messages.length - 1, "aria-valuenow": message.index, "aria-valuetext": words.join("") }, []);
}

byId("map").onpointermove = byId("map").onpointerdown = (event) => {
  const box = byId("map").getBoundingClientRect();
  point(Math.floor(((event.clientX - box.left) / box.width) * state.request.messages.length));
};
byId("map").onkeydown = (event) => {
  const { cursor, request: { messages } } = state;
  const sent = messages.filter(({ fate }) => fate === "kept" || fate === "recalled").map(({ index }) => index);
  const target = {
    ArrowLeft: cursor - 1, ArrowRight: cursor + 1, Home: 0, End: messages.length - 1,
    ArrowUp: sent.find((index) => index > cursor) ?? cursor,
    ArrowDown: sent.findLast((index) => index < cursor) ?? cursor,
  }[event.key];
  if (target === undefined || event.altKey || event.metaKey) return;
  event.preventDefault();
  point(target);
};
byId("period").onchange = load;
byId("unit").onchange = showCharts;
byId("base").textContent = HERE.replace(/dashboard$/, "v1");
onhashchange = () => location.hash && select(location.hash.slice(1));
document.onvisibilitychange = () => document.hidden || load();
new ResizeObserver(() => (showCharts(), showMap())).observe(byId("content"));
load();
