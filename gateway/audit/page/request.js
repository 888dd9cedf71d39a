// One request: its facts, its map, the notes that the model was sent, and its messages.

const FATES = ["kept", "recalled", "quoted", "stubbed", "labelled", "summarised", "dropped"];
const MESSAGES_AT_ONCE = 100;
const NOT_WHOLE = "not whole";

const opened = { request: null, cursor: 0, listed: MESSAGES_AT_ONCE };

const notice = (kind, ...children) => html("p", { class: `notice ${kind}` }, ...children);
// In shadow nothing really happened to a message.
const fateName = (fate) => (opened.request.shadow ? `would be ${fate}` : fate);

// Without a request, `problem` says why.
function showRequest(id, request, problem) {
  const messages = request?.messages ?? [];
  opened.request = request;
  byId("request-id").textContent = id;
  byId("back").href = address();
  byId("request-plan").hidden = !messages.length;
  put("request-notices", ...(request ? noticesOf(request) : [notice("", problem)]));
  put("request-facts", ...(request ? factsOf(request) : []));
  if (!messages.length) return;

  const counts = FATES.map((fate) => ({ fate, count: messages.filter((message) => message.fate === fate).length }));
  const present = counts.filter(({ count }) => count > 0);
  put("map-title", request.shadow || !request.served ? "What the model would get" : "What the model got");
  legend("map-legend", present.map(({ fate, count }) => ({ kind: fate, label: `${whole(count)} ${fateName(fate)}` })));
  const best = largest(messages.map((message) => message.score ?? -Infinity));
  opened.cursor = Math.max(0, messages.findIndex((message) => message.score === best));
  showMap();

  const note = ({ place, text }) => html("details", {}, html("summary", {}, place), html("pre", {}, text));
  put("note-list", ...request.notes.map(note));
  byId("notes").hidden = !request.notes.length;

  const option = (value, label) => html("option", { value }, label);
  const fates = present.map(({ fate }) => option(fate, fateName(fate)));
  put("message-fate", option("", "All messages"), option(NOT_WHOLE, "Those not sent whole"), ...fates);
  byId("message-fate").value = "";
  byId("message-search").value = "";
  byId("no-text").hidden = messages[0].text != null;
  byId("readout").classList.toggle("with-text", messages[0].text != null);
  byId("explain-command").textContent = `winnow explain ${request.request_id} --request FILE --full`;
  listMessages();
}

function noticesOf({ failure, shadow, served, fallback, asking, asks, messages }) {
  const notices = [];
  if (failure) notices.push(notice("bad", html("b", {}, `${BLAMED[failure.blame] ?? failure.blame}: `), failure.cause));
  if (shadow) notices.push(notice("", "Shadow: the request went whole. What follows is what would have happened."));
  if (!served && messages.length) {
    notices.push(notice("", "No model read this request. What follows is what was to be sent."));
  }
  if (fallback) notices.push(notice("bad", FALLBACKS[fallback] ?? `Fallback: ${fallback}`));
  if (asking) notices.push(notice(asks ? "warn" : "", asking));
  return notices;
}

function factsOf(request) {
  const would = request.shadow ? "would be " : "";
  const mode = request.shadow ? "shadow" : "live";
  const filter = (name) => request[name] && link({ [name]: request[name], mode, hours: 0 }, named(request[name]));
  const size = `${would}${whole(request.tokens_in)} → ${whole(request.tokens_out)} tokens`;
  const without = dollars(request.cost_without, true);
  const cost = `${would}${dollars(request.cost, !request.measured)}, against ${without} without Winnow`;
  const facts = {
    Time: new Date(request.time).toLocaleString([], { year: "numeric", ...DATE, ...CLOCK, second: "2-digit" }),
    Client: filter("client"),
    Session: filter("session"),
    Model: filter("model"),
    Policy: filter("policy"),
    Status: [request.status, request.error].filter(Boolean).join(" "),
    Plan: request.reason ?? "none was made",
    Size: request.reason && size,
    Cost: request.cost != null && cost,
    "Discarded output": request.discarded_cost > 0 && dollars(request.discarded_cost, true),
    "Read from the cache": request.cached_tokens != null && `${whole(request.cached_tokens)} tokens`,
    "Read again": request.rereads > 0 && counted(request.rereads, "stubbed result"),
    "First token": request.ttft_ms != null && duration(request.ttft_ms),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  return known.map(([label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value)));
}

function verdictOf(message) {
  const score = message.score == null ? "" : `, score ${message.score.toFixed(2)}`;
  const got = opened.request.shadow || !opened.request.served ? "would get" : "got";
  return {
    title: `Message ${message.index} ${fateName(message.fate)}`,
    detail: ` (${message.role}${score}). The model ${got} ${message.got}. Why: ${message.reason}.`,
  };
}

function messageParts(message) {
  const { title, detail } = verdictOf(message);
  const parts = [html("p", {}, html("b", { class: `mark ${message.fate}` }, title), detail)];
  if (message.text) parts.push(html("pre", {}, message.text));
  if (message.opening) parts.push(html("p", { class: "quiet" }, "The log has only this opening of the message."));
  if (message.forwarded != null) {
    parts.push(html("p", { class: "quiet" }, "In its place:"), html("pre", {}, message.forwarded));
  }
  return parts;
}

function isWanted(message) {
  const fate = byId("message-fate").value;
  const words = byId("message-search").value.trim().toLowerCase();
  const ofFate = fate === NOT_WHOLE ? !message.whole : !fate || message.fate === fate;
  if (/^#\d+$/.test(words)) return ofFate && words === `#${message.index}`;
  const searched = [message.role, message.fate, message.reason, message.text, message.forwarded];
  return ofFate && searched.some((text) => text?.toLowerCase().includes(words));
}

function listMessages(most = MESSAGES_AT_ONCE) {
  const { messages } = opened.request;
  const wanted = messages.filter(isWanted);
  opened.listed = most;
  put("messages", ...wanted.slice(0, most).map((message) => html("li", {}, ...messageParts(message))));
  put("message-count", `${whole(wanted.length)} of ${counted(messages.length, "message")}`);
  byId("more-messages").hidden = wanted.length <= most;
}

function showMap() {
  if (!opened.request?.messages.length) return;
  drawMap(byId("map"), opened.request.messages);
  point(opened.cursor);
}

function point(index) {
  const map = byId("map");
  const { messages } = opened.request;
  opened.cursor = Math.max(0, Math.min(messages.length - 1, index));
  const message = messages[opened.cursor];
  const x = ((message.index + 0.5) * map.getBoundingClientRect().width) / messages.length;
  const { title, detail } = verdictOf(message);
  filled(byId("cursor"), { x1: x, x2: x }, []);
  map.ariaValueMax = messages.length - 1;
  map.ariaValueNow = message.index;
  map.ariaValueText = title + detail;
  put("readout", ...messageParts(message));
}

function pointAt(event) {
  const box = byId("map").getBoundingClientRect();
  point(Math.floor(((event.clientX - box.left) / box.width) * opened.request.messages.length));
}

function walk(event) {
  const { cursor, request } = opened;
  const sent = request.messages.filter((message) => message.whole).map((message) => message.index);
  const targets = {
    ArrowLeft: cursor - 1,
    ArrowRight: cursor + 1,
    ArrowUp: sent.find((index) => index > cursor) ?? cursor,
    ArrowDown: sent.findLast((index) => index < cursor) ?? cursor,
    Home: 0,
    End: request.messages.length - 1,
  };
  if (!(event.key in targets) || event.altKey || event.metaKey) return;
  event.preventDefault();
  point(targets[event.key]);
}

byId("map").onpointermove = pointAt;
byId("map").onpointerdown = pointAt;
byId("map").onkeydown = walk;
byId("earlier").onclick = () => point(opened.cursor - 1);
byId("later").onclick = () => point(opened.cursor + 1);
byId("message-search").oninput = () => listMessages();
byId("message-fate").onchange = () => listMessages();
byId("more-messages").onclick = () => listMessages(opened.listed + 5 * MESSAGES_AT_ONCE);
