// Drawing. Strings only ever become text nodes or attribute values, never markup.

const SVG = "http://www.w3.org/2000/svg";
const MARGIN = { left: 50, right: 6, top: 8, bottom: 20 };
const FEWEST_BARS = 12;
const DAY = 86400;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => filled(document.createElementNS(SVG, tag), attributes, children);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const path = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= value) * unit;
}

function timeLabel(time, step) {
  const date = new Date(time * 1000);
  if (step >= DAY) return date.toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });
  const day = step >= 1800 ? { month: "short", day: "numeric" } : {};
  const seconds = step < 60 ? { second: "2-digit" } : {};
  return date.toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", ...seconds, hourCycle: "h23" });
}

// A scale has its ticks, and gives a value's height as a share of the chart's.
function linear(values) {
  const most = largest(values);
  const top = most > 0 ? roundedUp(most) : 1;
  return { ticks: most > 0 ? [0, top / 2, top] : [], share: (value) => value / top };
}

// One slow request would flatten a linear chart of times.
function logarithmic(values) {
  const power = (value) => Math.log10(Math.max(value, 0.1));
  const low = Math.floor(-largest(values.map((value) => -power(value))));
  const decades = values.length ? Math.max(1, Math.ceil(largest(values.map(power))) - low) : -1;
  const ticks = Array.from({ length: decades + 1 }, (_, decade) => 10 ** (low + decade));
  return { ticks, share: (value) => (power(value) - low) / decades };
}

// Clears the chart, draws its axes, and gives the positions of times and values.
function axes(chart, { series, step }, { ticks, share }, format) {
  const { width, height } = chart.getBoundingClientRect();
  const last = series.at(-1).key;
  const bars = Math.max(FEWEST_BARS, (last - series[0].key) / step + 1);
  const first = last - (bars - 1) * step;
  const slot = Math.max(1, width - MARGIN.left - MARGIN.right) / bars;
  const x = (time) => MARGIN.left + ((time - first) / step + 0.5) * slot;
  const y = (value) => MARGIN.top + (1 - share(value)) * (height - MARGIN.top - MARGIN.bottom);
  chart.replaceChildren();
  for (const value of ticks) {
    chart.append(
      svg("line", { class: "rule", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
    );
  }
  for (let bar = Math.ceil(20 / slot); x(first + bar * step) < width - 36; bar += Math.ceil(100 / slot)) {
    const time = first + bar * step;
    chart.append(svg("text", { x: x(time), y: height - 3, "text-anchor": "middle" }, timeLabel(time, step)));
  }
  if (!ticks.length) chart.append(svg("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "No figures"));
  return { x, y, slot };
}

// Each layer is [class, label, its value in a row], from the bottom up.
function drawBars(chart, data, layers, format) {
  const stack = (row) => layers.map(([, , value]) => Math.max(0, value(row) ?? 0));
  const heights = data.series.map((row) => stack(row).reduce((sum, value) => sum + value));
  const { x, y, slot } = axes(chart, data, linear(heights), format);
  const width = Math.min(slot * 0.72, 30);
  for (const row of data.series) {
    const values = stack(row);
    const words = values.flatMap((value, layer) => (value ? [`${layers[layer][1]} ${format(value)}`] : []));
    const bar = svg("g", {}, svg("title", {}, [timeLabel(row.key, data.step), ...words].join("\n")));
    let below = 0;
    values.forEach((value, layer) => {
      const box = { x: x(row.key) - width / 2, width, y: y(below + value), height: y(below) - y(below + value) };
      if (value) bar.append(svg("rect", { class: `solid ${layers[layer][0]}`, rx: 1.5, ...box }));
      below += value;
    });
    chart.append(bar);
  }
}

// Each line is [class, label, field]. It breaks where there were no requests.
function drawLines(chart, data, lines, format) {
  const values = lines.flatMap(([, , field]) => data.series.flatMap((row) => row[field] ?? []));
  const { x, y } = axes(chart, data, logarithmic(values), format);
  for (const [kind, label, field] of lines) {
    const rows = data.series.filter((row) => row[field] != null);
    const joined = (place) => place && rows[place].key - rows[place - 1].key === data.step;
    const d = rows.map((row, place) => `${joined(place) ? "L" : "M"}${x(row.key)},${y(row[field])}`).join("");
    chart.append(svg("path", { class: `curve ${kind}`, d }));
    for (const row of rows) {
      const title = svg("title", {}, `${timeLabel(row.key, data.step)}\n${label} ${format(row[field])}`);
      chart.append(svg("circle", { class: `solid ${kind}`, cx: x(row.key), cy: y(row[field]), r: 2.2 }, title));
    }
  }
}

// The relevance curve, with what was sent coloured beneath it, over a strip of every message's fate.
function drawMap(chart, messages) {
  const { width, height } = chart.getBoundingClientRect();
  const [top, floor, strip] = [18, height - 42, 18];
  const slot = width / messages.length;
  const scores = messages.filter((message) => message.score != null).map((message) => message.score);
  const [low, high] = [-largest(scores.map((score) => -score)), largest(scores)];
  const y = ({ score }) => floor - 2 - (((score ?? low) - low) / (high - low || 1)) * (floor - 2 - top);
  chart.replaceChildren(svg("line", { id: "cursor", class: "cursor", y1: top - 4, y2: floor + strip + 10 }));
  if (scores.length) {
    const points = messages.map((message) => [(message.index + 0.5) * slot, y(message)]);
    const line = path([[0, points[0][1]], ...points, [width, points.at(-1)[1]]]);
    chart.append(
      svg("path", { class: "faint dropped", d: `${line}V${floor}H0Z` }),
      svg("path", { class: "curve relevance", d: line }),
    );
  }
  const caption = scores.length ? "Relevance to the newest question" : "This plan needed no relevance scores";
  chart.append(svg("text", { x: 0, y: 11 }, caption));
  const wide = slot > 6 ? slot - 2 : Math.max(slot, 1);
  const column = ({ index }, from, to) => `M${(index + 0.5) * slot - wide / 2},${from}h${wide}V${to}h${-wide}Z`;
  // The rarer fates are drawn last, and at least a pixel wide, so that they show in a conversation of any length.
  for (const fate of ["dropped", "summarised", "kept", "recalled"]) {
    const own = messages.filter((message) => message.fate === fate);
    const cells = own.map((message) => column(message, floor + 5, floor + 5 + strip));
    const sent = scores.length && (fate === "kept" || fate === "recalled");
    const columns = sent ? own.map((message) => column(message, y(message), floor)) : [];
    const d = [...cells, ...columns].join("");
    if (d) chart.append(svg("path", { class: `solid ${fate}`, d, "shape-rendering": "crispEdges" }));
  }
  chart.append(
    svg("text", { x: 0, y: height - 4 }, "Oldest"),
    svg("text", { x: width, y: height - 4, "text-anchor": "end" }, "Newest"),
  );
}
