// Drawing: the two charts over time, and the map of one request.

const MARGIN = { left: 56, right: 6, top: 8, bottom: 20 };
const DAY = 86400;
const LABEL_WIDTH = 110;

const largest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const smallest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((factor) => factor * unit >= value) * unit;
}

function timeLabel(start, step) {
  // The middle of a day has the right date on either side of a change of the clocks.
  if (step >= DAY) return new Date((start + DAY / 2) * 1000).toLocaleDateString([], DATE);
  if (step < 60) return moment(start);
  return new Date(start * 1000).toLocaleString([], { ...DATE, ...CLOCK });
}

// A scale has its ticks, and gives a value's height as a share of the chart's.
function linear(values) {
  const most = largest(values);
  if (!(most > 0)) return { ticks: [], share: () => 0 };
  const top = roundedUp(most);
  return { ticks: [0, top / 2, top], share: (value) => value / top };
}

// One slow request would flatten a linear chart of times.
function logarithmic(values) {
  if (!values.length) return linear([]);
  const power = (value) => Math.log10(Math.max(value, 0.1));
  const low = Math.floor(power(smallest(values)));
  const decades = Math.max(1, Math.ceil(power(largest(values))) - low);
  const ticks = Array.from({ length: decades + 1 }, (_, decade) => 10 ** (low + decade));
  return { ticks, share: (value) => (power(value) - low) / decades };
}

// Clears the chart, draws axes that span the whole period, and gives the positions of times and values.
function axes(chart, { first, last, step }, { ticks, share }, format) {
  const { width, height } = chart.getBoundingClientRect();
  const bars = (last - first) / step + 1;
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
  // From the right, so that the present always has a label.
  const barsToALabel = Math.ceil((step < DAY ? LABEL_WIDTH * 1.4 : LABEL_WIDTH * 0.7) / slot);
  for (let time = last; time >= first; time -= barsToALabel * step) {
    const place = time === last ? { x: width, "text-anchor": "end" } : { x: x(time), "text-anchor": "middle" };
    chart.append(svg("text", { class: "time", y: height - 3, ...place }, timeLabel(time, step)));
  }
  if (!ticks.length) chart.append(svg("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "No figures"));
  return { x, y, slot };
}

// Each layer has a `kind`, a `label` and the `value` of a row. The first is at the bottom.
function drawBars(chart, timeline, layers, format) {
  const heights = timeline.rows.map((row) => sum(layers.map((layer) => layer.value(row))));
  const { x, y, slot } = axes(chart, timeline, linear(heights), format);
  const width = Math.min(slot * 0.72, 30);
  for (const row of timeline.rows) {
    const bar = svg("g", {});
    const words = [timeLabel(row.start, timeline.step)];
    let below = 0;
    for (const { kind, label, value } of layers.filter((layer) => layer.value(row) > 0)) {
      const above = below + value(row);
      const box = { x: x(row.start) - width / 2, y: y(above), width, height: y(below) - y(above) };
      bar.append(svg("rect", { class: `solid ${kind}`, rx: 1.5, ...box }));
      words.push(`${label} ${format(value(row))}`);
      below = above;
    }
    bar.prepend(svg("title", {}, words.join("\n")));
    chart.append(bar);
  }
}

// Each line has a `kind`, a `label` and the `field` that it follows. It breaks where there were no requests.
function drawLines(chart, timeline, lines, format) {
  const values = lines.flatMap(({ field }) => timeline.rows.flatMap((row) => row[field] ?? []));
  const { x, y } = axes(chart, timeline, logarithmic(values), format);
  for (const { kind, label, field } of lines) {
    const rows = timeline.rows.filter((row) => row[field] != null);
    const moves = rows.map((row, place) => {
      const joined = rows[place - 1]?.start === row.start - timeline.step;
      return `${joined ? "L" : "M"}${x(row.start)},${y(row[field])}`;
    });
    chart.append(svg("path", { class: `curve ${kind}`, d: moves.join("") }));
    for (const row of rows) {
      const title = svg("title", {}, `${timeLabel(row.start, timeline.step)}\n${label} ${format(row[field])}`);
      chart.append(svg("circle", { class: `solid ${kind}`, cx: x(row.start), cy: y(row[field]), r: 2.2 }, title));
    }
  }
}

// The rarer fates are drawn last, and at least a pixel wide, so that they show in a conversation of any length.
const DRAWING_ORDER = ["dropped", "summarised", "labelled", "quoted", "stubbed", "kept", "recalled"];
const STRIP_HEIGHT = 26;

// A strip of every message's fate. Above it, if the plan has scores, is the curve of relevance with what was sent.
function drawMap(chart, messages) {
  const scores = messages.flatMap((message) => message.score ?? []);
  chart.classList.toggle("scored", scores.length > 0);
  const { width, height } = chart.getBoundingClientRect();
  const slot = width / messages.length;
  const stripBottom = height - 20;
  const stripTop = stripBottom - STRIP_HEIGHT;
  const floor = stripTop - 5;
  const low = smallest(scores);
  const spread = largest(scores) - low || 1;
  const x = (message) => (message.index + 0.5) * slot;
  const y = (message) => floor - 2 - (((message.score ?? low) - low) / spread) * (floor - 20);
  const thickness = slot > 6 ? slot - 2 : Math.max(slot, 1);
  const column = (message, top, bottom) => `M${x(message) - thickness / 2},${top}h${thickness}V${bottom}h${-thickness}Z`;
  chart.replaceChildren();
  if (scores.length) {
    const points = messages.map((message) => `L${x(message).toFixed(1)},${y(message).toFixed(1)}`);
    const line = `M0,${y(messages[0])}${points.join("")}H${width}`;
    chart.append(
      svg("path", { class: "faint dropped", d: `${line}V${floor}H0Z` }),
      svg("path", { class: "curve relevance", d: line }),
      svg("text", { x: 0, y: 11 }, "Relevance to the newest question"),
    );
  }
  for (const fate of DRAWING_ORDER) {
    const own = messages.filter((message) => message.fate === fate);
    const shapes = own.map((message) => column(message, stripTop, stripBottom));
    const rises = scores.length > 0 && (fate === "kept" || fate === "recalled");
    const columns = rises ? own.map((message) => column(message, y(message), floor)) : [];
    const d = [...shapes, ...columns].join("");
    if (d) chart.append(svg("path", { class: `solid ${fate}`, d, "shape-rendering": "crispEdges" }));
  }
  chart.append(
    svg("line", { id: "cursor", class: "cursor", y1: scores.length ? 14 : 0, y2: stripBottom + 5 }),
    svg("text", { x: 0, y: height - 4 }, "Oldest"),
    svg("text", { x: width, y: height - 4, "text-anchor": "end" }, "Newest"),
  );
}
