// Subscribes to a query's time series, keeps its rows up to date, and draws its clicks as a bar chart.

import { follow } from "./api.js";
import { failure, h, minute, note, number } from "./dom.js";

/** @typedef {import("./api.js").Json} Json */
/** @typedef {{time: string, before: number, after: number, cause: string}} Move A settled bucket that changed. */

const METRICS = ["clicks", "invalid_clicks", "billable_clicks", "impressions", "conversions", "cost"];
const STEP_SECONDS = /** @type {Record<string, number>} */ ({ "1m": 60, "1h": 3600, "1d": 86_400 });
const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
const MAX_MOVES = 50;
const MAX_BUCKETS = 4000;

/**
 * The rows of a streamed time series by bucket, and the recent changes that late events or corrections made to them.
 */
export class Series {
  /** @type {Map<string, Json>} */
  rows = new Map();
  /** The latest changes to past buckets, newest first. @type {Move[]} */
  moves = [];
  /** @type {Json} */
  heading = {};

  /** Applies a `snapshot` or a `diff` event. @param {string} name @param {Json} data */
  take(name, data) {
    const [before, hasSlid] = [new Map(this.rows), data.from !== this.heading.from];
    if (name === "snapshot") this.rows.clear();
    for (const row of data.rows) {
      if (row.diff < 0) this.rows.delete(row.time);
      else this.rows.set(row.time, row);
    }
    for (const time of name === "diff" ? new Set(data.rows.map((/** @type {Json} */ row) => row.time)) : []) {
      const [old, now] = [before.get(time), this.rows.get(time)];
      const hasLeft = hasSlid && time < data.from;
      if (!hasLeft && old?.clicks !== now?.clicks && (data.cause || (old ?? now)?.settled)) {
        this.moves.unshift({ time, before: old?.clicks ?? 0, after: now?.clicks ?? 0, cause: data.cause ?? "late events" });
      }
    }
    this.moves.splice(MAX_MOVES);
    this.heading = data;
  }

  /** @param {string} metric */
  total(metric) {
    return [...this.rows.values()].reduce((sum, row) => sum + Number(row[metric]), 0);
  }

  /** Returns the start of every bucket to draw, in Unix seconds. */
  times() {
    const [step, known] = [STEP_SECONDS[this.heading.step], [...this.rows.keys()].map((time) => Date.parse(time) / 1000)];
    const end = Date.parse(this.heading.to) / 1000 || Math.max(...known) + step;
    const start = Math.max(Date.parse(this.heading.from) / 1000 || Math.min(...known), end - MAX_BUCKETS * step);
    const first = Math.floor(start / step) * step;
    return Array.from({ length: Math.ceil((end - first) / step) }, (_, index) => first + index * step);
  }
}

/**
 * Draws a live chart of a selection's clicks in `panel`, and calls `changed` at most once per animation frame.
 * @param {import("./dom.js").Panel} panel
 * @param {import("./dom.js").Panel[]} others The panels that `changed` fills.
 * @param {import("./api.js").Words} words @param {AbortSignal} signal
 * @param {(series: Series) => void} changed @param {() => Promise<import("./dom.js").Child[]>} whenEmpty
 */
export function watch(panel, others, words, signal, changed, whenEmpty = async () => []) {
  const [series, canvas, hovered] = [new Series(), h("div", { role: "img" }), h("output", { ariaLive: "off" })];
  const keys = [["settled", "Settled"], ["open", "Open"], ["moved", "Moved since you came"]];
  const legend = h("div", { className: "legend" }, ...keys.map(([className, text]) => h("span", {}, h("i", { className }), text)), hovered);
  /** @type {uPlot | undefined} */
  let plot;
  let frame = 0;
  const draw = () => {
    frame = 0;
    changed(series);
    if (series.rows.size === 0) {
      panel.show(note("There are no events in this range."));
      whenEmpty().then((more) => series.rows.size === 0 && panel.show(note("There are no events in this range."), ...more), () => {});
      return;
    }
    if (!canvas.isConnected) panel.show(canvas, legend);
    const unit = { "1m": "minute", "1h": "hour" }[/** @type {string} */ (series.heading.step)] ?? "day";
    canvas.ariaLabel = `Clicks per ${unit}, ${number(series.total("clicks"))} in all`;
    panel.element.firstChild?.replaceWith(h("h2", {}, `Clicks per ${unit} (UTC)`));
    plot ??= chart(canvas, hovered, STEP_SECONDS[series.heading.step], signal);
    plot.setData(columns(series));
  };
  const take = (/** @type {string} */ name, /** @type {Json} */ data) => {
    series.take(name, data);
    frame ||= requestAnimationFrame(draw);
  };
  follow([...words, ["metrics", METRICS.join()]], signal, take).catch((error) => {
        panel.show(failure(error));
    others.forEach((other) => other.show(note("–")));
  });
}

/** Formats Unix seconds as an ISO time, in the form that the API uses. @param {number} seconds */
const spell = (seconds) => new Date(seconds * 1000).toISOString().replace(".000", "");

/**
 * Returns uPlot's data: the bucket times, then the clicks of the settled, the open and the changed buckets.
 * @param {Series} series @returns {uPlot.AlignedData}
 */
function columns(series) {
  const [times, moved] = [series.times(), new Set(series.moves.map((move) => move.time))];
  const rows = times.map((time) => series.rows.get(spell(time)));
  const sort = (/** @type {Json} */ row) => (moved.has(row.time) ? 2 : row.settled ? 0 : 1);
  return [times, ...[0, 1, 2].map((index) => rows.map((row) => (row && sort(row) === index ? row.clicks : null)))];
}

/** @param {HTMLElement} canvas @param {HTMLElement} hovered @param {number} step @param {AbortSignal} signal */
function chart(canvas, hovered, step, signal) {
  const color = (/** @type {string} */ name) => () => getComputedStyle(canvas).getPropertyValue(`--${name}`);
  const bars = (/** @type {string} */ name) => ({ fill: color(name), width: 0, points: { show: false }, paths: uPlot.paths.bars?.({ size: [0.8, 60] }) });
  const axis = { stroke: color("quiet"), ticks: { show: false }, grid: { stroke: color("line"), width: 1 } };
  const setCursor = (/** @type {uPlot} */ { cursor: { idx }, data: [times, ...sorts] }) => {
    const clicks = typeof idx === "number" && (sorts.map((sort) => sort[idx]).find((value) => value !== null) ?? 0);
    hovered.textContent = typeof idx === "number" ? `${minute(spell(times[idx]))}: ${number(clicks || 0)} clicks` : "";
  };
  const size = () => ({ width: canvas.clientWidth || 300, height: 240 });
  const plot = new uPlot(
    {
      ...size(),
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
      scales: { x: { range: (_, min, max) => [min - step / 2, max + step / 2] }, y: { range: (_, min, max) => [Math.min(min, 0), Math.max(max * 1.08, 4)] } },
      tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC"),
      axes: [
        { ...axis, size: 30, space: 70, grid: { show: false }, values: (_, times) => times.map((time) => spell(time).slice(...(time % 86_400 ? [11, 16] : [5, 10]))) },
        { ...axis, size: 52, incrs: WHOLE_STEPS, values: (_, values) => values.map((value) => value.toLocaleString("en", { notation: "compact" })) },
      ],
      series: [{}, bars("settled"), bars("open"), bars("moved")],
      hooks: { setCursor: [setCursor] },
    },
    undefined,
    canvas,
  );
  const observer = new ResizeObserver(() => plot.setSize(size()));
  observer.observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw(), { signal });
  signal.addEventListener("abort", () => [observer.disconnect(), plot.destroy()]);
  return plot;
}
