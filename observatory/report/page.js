// Hands the charts of charts.py to uPlot. A record's text only ever becomes textContent, or is drawn on a canvas.
"use strict";

const { charts, marks } = JSON.parse(document.getElementById("data").textContent);
const HEIGHT = 210;
const NEAR = 8; // pixels within which the pointer is on a mark
const GREY = "#5a6575";
const reset = document.getElementById("reset");
const tip = document.getElementById("tip");
const plots = [];
const zoomed = new Map(); // by the name of the x axis, so that the charts which share one move together
const whole = new Map();

function number(value, hasExponent = Math.abs(value) < 1e-3 || Math.abs(value) >= 1e12) {
  if (value && hasExponent) return Number(value.toPrecision(6)).toExponential();
  return value.toLocaleString("en", Math.abs(value) >= 1e5 ? {} : { maximumSignificantDigits: 6 });
}

// All in one notation, and narrow enough for the axis.
function tickLabels(_, ticks) {
  const hasExponent = ticks.some((tick) => tick && (Math.abs(tick) < 1e-3 || Math.abs(tick) >= 1e6));
  return ticks.map((tick) => number(tick, hasExponent));
}

function zoom(axis, range) {
  if (range) zoomed.set(axis, range);
  else zoomed.delete(axis);
  const [min, max] = range ?? whole.get(axis);
  for (const { chart, plot } of plots) if (chart.axis === axis) plot.setScale("x", { min, max });
  reset.hidden = !zoomed.size;
}

function zoomToSelection(plot, chart) {
  const { left, width } = plot.select;
  plot.setSelect({ left: 0, width: 0 }, false);
  const [min, max] = [left, left + width].map((x) => plot.posToVal(x, "x"));
  if (width > NEAR) zoom(chart.axis, [min, Math.max(max, min + (chart.axis === "step" ? 2 : 0.01))]);
}

// uPlot knows only the mouse.
function zoomByTouch(plot, chart) {
  let start;
  const at = (event) => Math.max(0, Math.min(event.offsetX, plot.over.clientWidth));
  const on = (type, act) => plot.over.addEventListener(type, (event) => event.pointerType === "touch" && act(at(event)));
  const select = (left, width) => plot.setSelect({ left, width, top: 0, height: plot.over.clientHeight }, false);
  on("pointerdown", (x) => (start = x));
  on("pointermove", (x) => select(Math.min(start, x), Math.abs(x - start)));
  on("pointerup", () => zoomToSelection(plot, chart));
  on("pointercancel", () => select(0, 0));
}

// The last line comes first: each is the sum of those up to it, and the next is painted over it.
function stacked(lines, isShown = () => true) {
  const sums = lines[0].x.map(() => 0);
  const layers = lines.map((line, i) => line.y.map((y, at) => (sums[at] += isShown(lines.length - i) ? y : 0)));
  return [lines[0].x, ...layers.reverse()];
}

function series(chart, line) {
  const common = { label: line.label, stroke: line.colour };
  const filled = { ...common, fill: line.colour, width: 0, points: { show: false } };
  if (chart.form === "areas") return { ...filled, paths: uPlot.paths.stepped({ align: -1 }) };
  if (chart.form === "bars") return { ...filled, paths: uPlot.paths.bars({ size: [0.7, 80] }) };
  if (line.style === "limit") return { ...common, width: 1, dash: [5, 4], points: { show: false } };
  if (line.style === "held") return { ...common, width: 1.5, paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } };
  const alpha = chart.lines.length > 1 && line.x.length > 500 ? 0.6 : 1; // noise makes bands, which would hide each other
  return { ...common, alpha, width: 1.5, points: { show: line.x.length < 40, size: 5, fill: line.colour } };
}

function marksOf(chart) {
  return [...chart.marks, ...(marks[chart.axis] ?? [])];
}

function drawMarks(plot, chart) {
  const { ctx, bbox } = plot;
  const unit = uPlot.pxRatio;
  ctx.save();
  ctx.lineWidth = unit;
  for (const mark of marksOf(chart)) {
    const x = Math.round(plot.valToPos(mark.x, "x", true));
    if (x < bbox.left || x > bbox.left + bbox.width) continue;
    ctx.strokeStyle = ctx.fillStyle = mark.colour;
    ctx.setLineDash([2 * unit, 3 * unit]);
    ctx.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
    ctx.fill(new Path2D(`M${x} ${bbox.top}l${-4 * unit} ${-7 * unit}h${8 * unit}z`));
  }
  ctx.restore();
}

function row(text, colour) {
  const line = document.createElement("div");
  if (colour) line.appendChild(document.createElement("i")).style.background = colour;
  line.append(text);
  return line;
}

function place(chart, xs, at) {
  if (chart.form === "bars") return `${chart.axis} ${chart.names[at]}`;
  if (chart.form === "lines") return chart.axis === "step" ? `step ${number(xs[at])}` : `${number(xs[at])} s`;
  const [first, last] = [Math.ceil(xs[at - 1]), Math.floor(xs[at])];
  return first >= last ? `step ${number(last)}` : `steps ${number(first)} to ${number(last)}, each`;
}

// The index of the line's point under the pointer, or -1 outside its span. Areas have their edges for x.
function pointAt(plot, chart, { x: xs, y: ys, style }) {
  const x = plot.posToVal(plot.cursor.left, "x");
  const next = xs.findIndex((each) => each >= x);
  if (chart.form === "areas") return next || -1;
  if (next > 0 && style !== "plain") return xs[next] === Math.round(x) ? next : next - 1;
  // Of many in a pixel or two, the one at the pointer's height, so that a spike can be read.
  const crowd = [...xs.keys()].filter((at) => ys[at] !== null && Math.abs(plot.valToPos(xs[at], "x") - plot.cursor.left) <= 2);
  const height = (at) => Math.abs(plot.valToPos(ys[at], "y") - plot.cursor.top);
  if (crowd.length > 3) return crowd.reduce((best, at) => (height(at) < height(best) ? at : best));
  if (next > 0) return xs[next] - x < x - xs[next - 1] ? next : next - 1;
  const end = next ? xs.length - 1 : 0;
  return chart.form === "bars" || Math.abs(plot.valToPos(xs[end], "x") - plot.cursor.left) <= 3 * NEAR ? end : -1;
}

function showValues(plot, chart, lines) {
  const { left, top } = plot.cursor;
  const rows = [];
  let heading;
  lines.forEach((line, i) => {
    const at = left >= 0 && plot.series[i + 1].show ? pointAt(plot, chart, line) : -1;
    if (at < 0 || (chart.form !== "lines" && !line.y[at])) return;
    const since = line.style === "held" ? "since " : "";
    const where = line.style === "limit" ? heading : since + place(chart, line.x, at);
    if (where !== heading) rows.push(Object.assign(row((heading = where)), { className: "where" }));
    const value = line.y[at] === null ? "no finite value" : `${number(line.y[at])} ${chart.unit}`.trim();
    rows.push(row(`${line.label}: ${value}`, line.colour));
  });
  const isNear = (mark) => left >= 0 && Math.abs(plot.valToPos(mark.x, "x") - left) <= NEAR;
  const near = marksOf(chart).filter(isNear);
  rows.push(...near.slice(0, 5).map((mark) => row(mark.label, mark.colour)));
  if (near.length > 5) rows.push(row(`and ${near.length - 5} more`));
  if (!rows.length && tip.plot !== plot) return;
  tip.plot = plot;
  tip.replaceChildren(...rows);
  tip.hidden = !rows.length;
  const box = plot.over.getBoundingClientRect();
  const x = box.left + left;
  const fits = x + 14 + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${scrollX + Math.max(4, fits ? x + 14 : x - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${scrollY + box.top + top + 14}px`;
}

function axes(chart) {
  const look = { stroke: GREY, font: "11px system-ui, sans-serif", ticks: { show: false }, grid: { stroke: "#eceff3", width: 1 } };
  const wholeNumbers = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) => [1, 2, 5].map((each) => each * 10 ** power));
  const x = { ...look, size: 24, space: 64, label: chart.axis, labelSize: 14, labelFont: look.font, grid: { show: false } };
  x.values = (_, ticks) => ticks.map((tick) => (chart.form === "bars" ? (chart.names[tick] ?? "") : number(tick)));
  if (chart.axis !== "seconds") x.incrs = wholeNumbers;
  if (chart.form === "bars") x.space = 20;
  if (chart.names.some((name) => name.length > 3)) Object.assign(x, { rotate: 25, size: 56 });
  return [x, { ...look, size: 58, values: tickLabels }];
}

function draw(chart, holder) {
  const isStacked = chart.form !== "lines";
  const lines = isStacked ? [...chart.lines].reverse() : chart.lines;
  const canZoom = chart.form !== "bars";
  const restack = (plot) => plot.setData(stacked(chart.lines, (i) => plot.series[i].show));
  const fromZero = (_, __, max) => [0, 1.05 * max || 1];
  const options = {
    width: holder.clientWidth,
    height: HEIGHT,
    padding: [10, 28, 0, 0],
    series: [{}, ...lines.map((line) => series(chart, line))],
    axes: axes(chart),
    scales: {
      x: { time: false, range: () => zoomed.get(chart.axis) ?? whole.get(chart.axis) },
      y: chart.unit ? { range: fromZero } : {},
    },
    legend: { live: false, show: lines.length > 1 || lines[0].label !== chart.title, markers: { fill: (_, i) => lines[i - 1].colour } },
    cursor: {
      y: false,
      points: { show: false },
      drag: { x: canZoom, setScale: false },
      bind: { dblclick: () => () => zoom(chart.axis, null) },
    },
    hooks: {
      draw: [(plot) => drawMarks(plot, chart)],
      setCursor: [(plot) => showValues(plot, chart, lines)],
      setSelect: [(plot) => zoomToSelection(plot, chart)],
      setSeries: isStacked ? [restack] : [],
    },
  };
  const data = isStacked ? stacked(chart.lines) : uPlot.join(lines.map((line) => [line.x, line.y]));
  const plot = new uPlot(options, data, holder);
  if (canZoom) zoomByTouch(plot, chart);
  new ResizeObserver(() => plot.setSize({ width: holder.clientWidth, height: HEIGHT })).observe(holder.previousElementSibling);
  return plot;
}

for (const { axis, lines, form } of charts) {
  const margin = form === "bars" ? 0.5 : 0;
  const ends = [...lines.flatMap(({ x }) => [x[0] - margin, x.at(-1) + margin]), ...(whole.get(axis) ?? [])];
  ends.push(...(marks[axis] ?? []).map((mark) => mark.x));
  whole.set(axis, [Math.min(...ends), Math.max(...ends, Math.min(...ends) + (axis === "seconds" ? 0.01 : 1))]);
}
document.querySelectorAll(".chart").forEach((holder, i) => plots.push({ chart: charts[i], plot: draw(charts[i], holder) }));
reset.addEventListener("click", () => [...zoomed.keys()].forEach((axis) => zoom(axis, null)));
