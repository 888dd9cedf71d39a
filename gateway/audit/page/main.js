// Loading: the address says what to show, and every control only changes the address.

// A refresh waits longer after a slow one, so that an open tab does not keep the gateway busy.
const SHORTEST_WAIT_MS = 5000;
const LONGEST_WAIT_MS = 20000;
const WAIT_FACTOR = 5;
const REQUEST_ID = /^[0-9a-f]{24}$/i;

// Only the newest load may show its answer.
const state = { loads: 0, timer: 0, shown: null };

async function load() {
  const turn = ++state.loads;
  const isCurrent = () => turn === state.loads;
  const id = requestInAddress();
  clearTimeout(state.timer);
  byId("overview").hidden = Boolean(id);
  byId("request").hidden = !id;
  await (id ? loadRequest(id, isCurrent) : loadOverview(isCurrent));
}

function requestInAddress() {
  const fragment = new URLSearchParams(`id=${location.hash.slice(1)}`);
  return fragment.get("id").trim().toLowerCase();
}

async function loadRequest(id, isCurrent) {
  showRequest(id, null, "Looking for it…");
  byId("request-title").focus();
  try {
    const request = await fetched(`requests/${encodeURIComponent(id)}`);
    if (isCurrent()) showRequest(id, request);
  } catch (error) {
    if (isCurrent()) showRequest(id, null, error.message);
  }
}

async function loadOverview(isCurrent) {
  const began = performance.now();
  const chosen = currentView();
  showChoices(chosen);
  showFilters(chosen);
  byId("refresh").textContent = "Refreshing…";
  try {
    // A search is of the whole log, so the period's figures would only stand between the box and its results.
    const { data, view } = chosen.q ? { data: null, view: chosen } : await fetchOverview(chosen);
    const list = await fetchList(view);
    if (!isCurrent()) return;
    put("load-failure");
    byId("overview").classList.toggle("searching", !data);
    if (data) showFetched(data, view);
    showList(list, view);
  } catch (error) {
    if (!isCurrent()) return;
    const stale = state.shown ? ` Those below are from ${moment(state.shown.data.time)}.` : "";
    put("load-failure", `The figures could not be loaded: ${error.message}.${stale}`);
  }
  byId("refresh").textContent = "Refresh";
  const wait = Math.max(SHORTEST_WAIT_MS, (performance.now() - began) * WAIT_FACTOR);
  state.timer = setTimeout(refresh, Math.min(wait, LONGEST_WAIT_MS));
}

function showFetched(data, view) {
  state.shown = { data, view };
  put("as-of", freshness(data, view));
  byId("elsewhere").hidden = data.output !== "stdout";
  showChoices(view);
  showOverview(data, view);
}

// Gives the view too, with the mode and the unit that suit the log where the reader has chosen none.
async function fetchOverview(chosen) {
  const offset = -60 * new Date().getTimezoneOffset();
  const fetchMode = (mode) => fetched("data", { ...picked(chosen, ["hours", "by", "order", ...FILTERS]), mode, offset });
  let mode = chosen.mode ?? "live";
  let data = await fetchMode(mode);
  if (!chosen.mode && !data.modes.live.tokens_in && data.modes.shadow.requests > data.modes.live.requests) {
    mode = "shadow";
    data = await fetchMode(mode);
  }
  const onlyTokens = !data.total.cost_without && data.total.tokens_in > 0;
  return { data, view: { unit: onlyTokens ? "tokens" : "money", ...chosen, mode } };
}

function fetchList(view) {
  const keys = view.q ? ["q", "page", "until"] : ["hours", "mode", ...FILTERS, ...LIST_KEYS];
  return fetched("requests", picked(view, keys));
}

function freshness({ time, modes }, { mode }) {
  const newest = modes[mode].newest;
  return `Figures from ${moment(time)}${newest ? `; newest request ${moment(newest)}` : ""}`;
}

function showChoices(view) {
  for (const input of document.querySelectorAll("[type=radio]")) {
    if (input.name in view) input.checked = view[input.name] === input.value;
  }
}

function refresh() {
  if (!document.hidden && !requestInAddress()) load();
}

function arrive() {
  byId("search").q.value = currentView().q ?? "";
  return load();
}

function go(to) {
  history.pushState(null, "", to);
  return arrive();
}

async function follow(event) {
  const anchor = event.target.closest("a[href]");
  if (!anchor || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const leavesRequest = Boolean(requestInAddress());
  await go(anchor.getAttribute("href"));
  if (anchor.dataset.shows) byId(anchor.dataset.shows).scrollIntoView();
  else if (leavesRequest) scrollTo(0, 0);
}

function choose({ target }) {
  if (target.type === "radio") go(address({ [target.name]: target.value, page: null, until: null }));
}

function search(event) {
  event.preventDefault();
  const words = byId("search").q.value.trim();
  go(REQUEST_ID.test(words) ? address({}, words) : address({ ...WHOLE_LIST, q: words || null }));
}

function redraw() {
  if (requestInAddress()) showMap();
  else if (state.shown?.data.total.requests) showCharts(state.shown.data, state.shown.view);
}

document.onclick = follow;
document.onchange = choose;
document.onvisibilitychange = refresh;
window.onpopstate = arrive;
byId("search").onsubmit = search;
byId("refresh").onclick = load;
byId("base").textContent = HERE.replace(/dashboard$/, "v1");
new ResizeObserver(redraw).observe(document.querySelector("header"));
arrive();
