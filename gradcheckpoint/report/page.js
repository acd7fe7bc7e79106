// Draws the report in #data. The user's text goes only into textContent; Plotly, which reads markup in
// its labels, gets numbers and fixed words.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const element = (id) => document.getElementById(id);
const LABELS = ["Before", "After"];
const COLOURS = ["#7b8594", "#2a78d6"];
const MOST_POINTS = 1500; // of one line
const PANEL_ROWS = 8;
const PAGE_ROWS = 100;

function unitOf(bytes) {
  const power = [4, 3, 2, 1].find((power) => bytes >= 1024 ** power) ?? 0;
  return { name: ["B", "KiB", "MiB", "GiB", "TiB"][power], size: 1024 ** power };
}

function formatBytes(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / unit.size).toFixed(unit.size > 1 ? 1 : 0)} ${unit.name}`;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const total = (tensors) => tensors.reduce((sum, tensor) => sum + tensor.bytes, 0);
const highest = (series) => series.reduce((best, bytes, index) => (bytes > series[best] ? index : best), 0);

function make(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function tableRow(cells) {
  const row = document.createElement("tr");
  row.append(...cells.map((text) => make("td", text)));
  return row;
}

const words = data.strings;
const unit = unitOf(Math.max(...data.peaks));
const profiles = data.profiles.map((profile) => ({
  ops: profile.ops,
  memory: new Map(profile.memory),
  tensors: profile.tensors.map(([name, shape, bytes, reason, device, first, last]) => ({
    name: words[name], shape: words[shape], bytes, reason: words[reason], device: words[device], first, last,
  })),
}));

function layout(xaxis, yaxis, more) {
  const axis = { gridcolor: "#eceef1", zerolinecolor: "#c9ced6", rangemode: "tozero" };
  return {
    font: { family: "system-ui, sans-serif", size: 12, color: "#3c4450" },
    margin: { l: 56, r: 30, t: 34, b: 42 },
    legend: { orientation: "h", x: 0, y: 1.04, yanchor: "bottom" },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    ...more,
  };
}
const PLOT_OPTIONS = { responsive: true, displayModeBar: false, doubleClick: "reset" };

function showHeadline() {
  const [before, after] = data.peaks;
  const share = before ? ` (${Math.round((100 * after) / before)}%)` : "";
  element("headline").textContent =
    `Peak ${formatBytes(before)} \u2192 ${formatBytes(after)}${share}, ` +
    `for ${data.extraCompute.toFixed(2)} more forward passes`;
  element("notes").append(...data.notes.map((note) => make("p", note, { className: "note" })));
}

// Memory over the step, and what is alive at one point of it.

const seriesOf = (profile) => profile.memory.get(element("device").value) ?? profile.ops.map(() => 0);

function showAlive(side, position) {
  const profile = profiles[side];
  const series = seriesOf(profile);
  const device = element("device").value;
  const alive = profile.tensors.filter((t) => t.first <= position && position <= t.last && t.device === device);
  const rows = alive.slice(0, PANEL_ROWS).map((t) => [formatBytes(t.bytes), t.name, t.shape, t.reason]);
  const rest = alive.slice(PANEL_ROWS);
  if (rest.length) rows.push([formatBytes(total(rest)), `in ${rest.length.toLocaleString("en")} more`, "", ""]);
  const overhead = series[position] - total(alive);
  if (overhead > 0) rows.push([formatBytes(overhead), "working memory of the op", "", ""]);
  if (overhead < 0) rows.push([`\u2212${formatBytes(-overhead)}`, "as the op overwrites its input", "", ""]);
  const panel = element(`alive-${side}`);
  const where = position === highest(series) ? " at the peak" : "";
  panel.querySelector("h2").textContent =
    `${LABELS[side]}: ${formatBytes(series[position])}${where}, in ${counted(alive.length, "tensor")}`;
  panel.querySelector("p").textContent =
    `Op ${position + 1} of ${profile.ops.length}: ${words[profile.ops[position]]}`;
  panel.querySelector("tbody").replaceChildren(...rows.map(tableRow));
}

const showPeaks = () => profiles.forEach((profile, side) => showAlive(side, highest(seriesOf(profile))));

// The positions to draw between two percentages of the step: the highest of each stretch, so that no peak is lost.
function thinned(series, [from, to]) {
  const end = series.length - 1;
  const first = Math.max(0, Math.floor((from / 100) * end));
  const last = Math.min(end, Math.ceil((to / 100) * end));
  const stride = Math.max(1, Math.ceil((last - first + 1) / MOST_POINTS));
  const positions = [];
  for (let start = first; start <= last; start += stride) {
    positions.push(start + highest(series.slice(start, Math.min(start + stride, last + 1))));
  }
  return positions;
}

function memoryLines(range) {
  return profiles.map((profile, side) => {
    const series = seriesOf(profile);
    const positions = thinned(series, range);
    return {
      name: LABELS[side],
      x: positions.map((position) => (100 * position) / Math.max(series.length - 1, 1)),
      y: positions.map((position) => series[position] / unit.size),
      customdata: positions,
      mode: "lines",
      fill: "tozeroy",
      fillcolor: `${COLOURS[side]}26`,
      line: { color: COLOURS[side], width: 1.5 },
      hovertemplate: `%{y:.1f} ${unit.name}`,
    };
  });
}

async function showMemory() {
  const select = element("device");
  const devices = [...new Set(profiles.flatMap((profile) => [...profile.memory.keys()]))];
  const fullest = [...profiles[1].memory].find(([, series]) => series[highest(series)] === data.peaks[1]);
  select.append(...devices.map((device) => make("option", device, { value: device })));
  select.value = fullest?.[0] ?? devices[0];
  select.hidden = devices.length < 2;

  const chart = element("memory");
  const xaxis = { title: { text: "ops run" }, ticksuffix: "%", range: [0, 100], hoverformat: ".1f" };
  const yaxis = { title: { text: unit.name }, fixedrange: true };
  const more = { hovermode: "x", hoverdistance: -1 };
  await Plotly.newPlot(chart, memoryLines([0, 100]), layout(xaxis, yaxis, more), PLOT_OPTIONS);
  const redraw = () => {
    const lines = memoryLines(chart.layout.xaxis.range);
    const column = (key) => lines.map((line) => line[key]);
    Plotly.restyle(chart, { x: column("x"), y: column("y"), customdata: column("customdata") });
  };
  // The two lines have their points at different places, so each side takes its own point nearest to the pointer.
  const follow = ({ points: [{ x }] }) =>
    chart.data.forEach((line, side) => {
      if (line.x.length) showAlive(side, line.customdata[highest(line.x.map((other) => -Math.abs(other - x)))]);
    });
  let isHeld = false;
  chart.on("plotly_hover", (event) => isHeld || follow(event));
  chart.on("plotly_click", (event) => {
    isHeld = !isHeld;
    follow(event);
  });
  chart.addEventListener("mouseleave", () => isHeld || showPeaks());
  chart.on("plotly_relayout", redraw);
  select.addEventListener("change", () => {
    redraw();
    showPeaks();
  });
  showPeaks();
}

async function showCurve() {
  if (!data.curve.length) return;
  const known = /^(auto|min|[0-9.]+%)$/;
  const curve = {
    name: "plans",
    x: data.curve.map(([peak]) => peak / unit.size),
    y: data.curve.map(([, compute]) => compute),
    text: data.curve.map(([, , memory]) => (known.test(memory) ? memory : "")),
    mode: "lines+markers+text",
    textposition: "top right",
    cliponaxis: false,
    line: { color: COLOURS[0], width: 1.5 },
    hovertemplate: `memory=%{text}<br>%{x:.1f} ${unit.name}, %{y:.2f} more forward passes<extra></extra>`,
  };
  const chosen = {
    name: "this plan",
    x: [data.peaks[1] / unit.size],
    y: [data.extraCompute],
    mode: "markers",
    cliponaxis: false,
    marker: { color: COLOURS[1], size: 11 },
    hovertemplate: `%{x:.1f} ${unit.name}, %{y:.2f} more forward passes<extra></extra>`,
  };
  const xaxis = { title: { text: `peak, ${unit.name}` }, fixedrange: true };
  const yaxis = { title: { text: "more forward passes" }, fixedrange: true };
  await Plotly.newPlot(element("curve"), [curve, chosen], layout(xaxis, yaxis), PLOT_OPTIONS);
}

// The table. Only one page of it is ever in the document.

function showTable() {
  const rows = data.rows.map((row) => {
    const [name, shape, fate, reason] = [0, 1, 3, 4].map((index) => words[row[index]]);
    return { name, shape, bytes: row[2], fate, reason, text: `${name} ${shape} ${fate} ${reason}`.toLowerCase() };
  });
  const headers = [...document.querySelectorAll("#tensors th")];
  const { compare } = new Intl.Collator("en", { numeric: true });
  let found = rows;
  let start = 0;

  function turnTo(first) {
    start = first;
    const shown = found.slice(start, start + PAGE_ROWS);
    const cells = shown.map((row) => [formatBytes(row.bytes), row.name, row.shape, row.fate, row.reason]);
    document.querySelector("#tensors tbody").replaceChildren(...cells.map(tableRow));
    const part = shown.length < found.length ? `${start + 1} to ${start + shown.length} of ` : "";
    element("count").textContent = `${part}${counted(found.length, "tensor")}, ${formatBytes(total(found))}`;
    element("previous").disabled = start === 0;
    element("next").disabled = start + PAGE_ROWS >= found.length;
  }

  function search() {
    const terms = element("search").value.toLowerCase().split(/\s+/);
    found = rows.filter((row) => terms.every((term) => row.text.includes(term)));
    turnTo(0);
  }

  function sortBy(header) {
    const key = header.dataset.key;
    const was = header.getAttribute("aria-sort");
    const sign = (was ? was === "descending" : key !== "bytes") ? 1 : -1;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((a, b) => sign * (key === "bytes" ? a.bytes - b.bytes : compare(a[key], b[key])));
    search();
  }

  headers.forEach((header) => header.addEventListener("click", () => sortBy(header)));
  element("search").addEventListener("input", search);
  element("previous").addEventListener("click", () => turnTo(start - PAGE_ROWS));
  element("next").addEventListener("click", () => turnTo(start + PAGE_ROWS));
  sortBy(headers[0]);
}

element("curve-section").hidden = !data.curve.length;
showHeadline();
showTable();
Promise.all([showMemory(), showCurve()]).then(() => (document.body.dataset.ready = "true"));
