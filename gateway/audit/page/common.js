// What every part of the page uses: elements, wording, and the view. All the scripts share one scope.

// Strings only ever become text nodes or attribute values, never markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}

const SVG = "http://www.w3.org/2000/svg";
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);
const byId = (id) => document.getElementById(id);

// Gives an element its content, and hides it if there is none. What has not changed is left alone, so that a refresh
// neither moves the focus nor makes a screen reader repeat an alert.
function put(id, ...children) {
  const node = byId(id);
  const fresh = filled(node.cloneNode(), {}, children);
  if (!fresh.isEqualNode(node)) {
    const focused = node.contains(document.activeElement) ? document.activeElement.href : null;
    node.replaceChildren(...fresh.childNodes);
    const links = [...node.querySelectorAll("a")];
    links.find((link) => link.href === focused)?.focus({ preventScroll: true });
  }
  node.hidden = !node.hasChildNodes();
}

const NONE = "–";
const whole = (number) => number.toLocaleString("en-US");
const short = (number) => number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

function percent(part, all = 1) {
  if (part == null || !all) return NONE;
  const hundredths = (100 * part) / all;
  if (hundredths > 0 && hundredths < 1) return "<1%";
  return `${Math.round(hundredths)}%`;
}

function duration(milliseconds) {
  if (milliseconds == null) return NONE;
  if (milliseconds >= 1000) return `${Number((milliseconds / 1000).toPrecision(3))} s`;
  return `${Number(milliseconds.toPrecision(milliseconds < 100 ? 2 : 3))} ms`;
}

function dollars(amount, estimated = false) {
  const size = Math.abs(amount);
  const cents = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  const significant = { minimumSignificantDigits: 2, maximumSignificantDigits: 2 };
  const digits = size >= 0.1 || size === 0 ? cents : significant;
  return `${estimated && size ? "~" : ""}$${size.toLocaleString("en-US", digits)}`;
}

// Always an estimate, since the request that it is compared with was never sent.
function moneySaved(saved, without) {
  const share = saved && without ? ` (${percent(Math.abs(saved), without)})` : "";
  return `${dollars(saved, true)}${saved < 0 ? " lost" : ""}${share}`;
}

function tone(saved) {
  if (saved > 0) return "good";
  return saved < 0 ? "bad" : "";
}

const DATE = { month: "short", day: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const moment = (seconds) => new Date(seconds * 1000).toLocaleString([], { ...DATE, ...CLOCK, second: "2-digit" });

const BLAMED = { client: "Client", upstream: "Provider", winnow: "Winnow" };
const FALLBACKS = {
  error: "The policy failed, so the history went whole, or its newest turns if it did not fit.",
  deadline: "The policy took too long, so the history went whole, or its newest turns if it did not fit.",
  store: "The cache failed, so the policy worked from memory.",
};

// The view is all that the reader has chosen. It lives in the address: the query, and a request's id as the fragment.
const DEFAULTS = { hours: "720", by: "model", order: "busiest", page: "1" };
const FILTERS = ["model", "policy", "client", "session"];
// These choose among the requests of the list, and leave the figures alone.
const LIST_KEYS = ["q", "only", "status", "error", "page", "until"];

const currentView = () => ({ ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.search)) });

function picked(view, keys) {
  const present = keys.filter((key) => view[key] != null);
  return Object.fromEntries(present.map((key) => [key, view[key]]));
}

// The address of the current view with some changes, where null removes a key. It is relative, because a browser lets
// a page go only to addresses with the same user name and password as its own.
function address(changes = {}, requestId = "") {
  const view = Object.entries({ ...currentView(), ...changes });
  const chosen = view.filter(([key, value]) => value != null && String(value) !== DEFAULTS[key]);
  return `?${new URLSearchParams(chosen)}${requestId ? `#${encodeURIComponent(requestId)}` : ""}`;
}

const WHOLE_LIST = Object.fromEntries(LIST_KEYS.map((key) => [key, null]));
const link = (changes, ...children) => html("a", { href: address({ ...WHOLE_LIST, ...changes }) }, ...children);
const listLink = (changes, ...children) => filled(link(changes, ...children), { "data-shows": "list" }, []);

// A relative address would inherit a key typed into the address bar, and fetch refuses those.
const HERE = location.origin + location.pathname;

async function fetched(path, parameters = {}) {
  const response = await fetch(`${HERE}/${path}?${new URLSearchParams(parameters)}`);
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  const detail = Array.isArray(body.detail) ? `the address has a bad "${body.detail[0].loc.at(-1)}"` : body.detail;
  throw new Error(detail ?? body.error?.message ?? `status ${response.status}`);
}

function legend(id, entries) {
  put(id, ...entries.map(({ kind, label }) => html("li", { class: kind }, label)));
}
