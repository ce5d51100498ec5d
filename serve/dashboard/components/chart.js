// Draws a selection's clicks over time as bars, with the period before as a line.

import { download } from "../lib/api.js";
import { minute, number } from "../lib/format.js";
import { html, useLayoutEffect, useRef, useState } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { filters, range, rangeParams, selected, selectionNames, selectionParams, zone } from "../lib/selection.js";
import { DAY, MINUTE } from "../lib/zones.js";
import { Action } from "./controls.js";
import { Panel } from "./panel.js";

/** @typedef {import("../lib/api.js").Json} Json */

/** The steps, each with its name, the longest range that it is used for, and its usual length. @type {[string, string, number, number][]} */
const STEPS = [["1m", "minute", 360 * MINUTE, MINUTE], ["1h", "hour", 8 * DAY, 60 * MINUTE], ["1d", "day", 400 * DAY, DAY], ["1mo", "month", Infinity, 30 * DAY]];
const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((step) => step * 10 ** power)).flat();
const EXPORTED = "clicks,invalid_clicks,billable_clicks,impressions,conversions";

/** Returns the step that suits the selected range. */
export const bucketing = () => STEPS.find(([, , longest]) => range().to - range().from <= longest) ?? STEPS[0];

/** `empty` is shown in place of a chart without clicks. @param {{empty: import("../lib/preact.js").Content}} props */
export function ClicksChart({ empty }) {
  const [step, unit] = bucketing();
  const buckets = [["step", step], ["tz", zone()]];
  const query = useQuery([selected(), step], (get) => get("counts", [...selectionParams(), ...buckets, ["fill", "zero"]]));
  const before = useQuery([selected(), step], (get) => get("counts", [...rangeParams(range().before), ...filters(), ...buckets, ["fill", "zero"]]), { seconds: 10 });
  const save = () => download([`counts-by-${unit}`, ...selectionNames()], "counts", [...selectionParams(), ...buckets, ["metrics", EXPORTED]]);
  // The two answers may be of different minutes, so the line is placed by its distance in time from the bars.
  const shift = (/** @type {Json} */ now) => {
    if (step !== "1m" || !range().last || !before.data) return 0;
    return Math.round((Date.parse(now.from) - Date.parse(before.data.to)) / MINUTE);
  };
  return html`
    <${Panel} title=${`Clicks per ${unit}`} query=${query} isWide>
      ${(/** @type {Json} */ now) => (now.rows.some((/** @type {Json} */ row) => row.clicks !== 0) ? html`
        <${Bars} rows=${now.rows} before=${before.data?.rows.slice(Math.max(shift(now), 0)) ?? []} unit=${unit} total=${now.total.clicks} />
        <div class="actions"><${Action} work=${save}>Export CSV<//></div>` : empty)}
    <//>`;
}

/** @param {{rows: Json[], before: Json[], unit: string, total: number}} props */
function Bars({ rows, before, unit, total }) {
  const [element, plot] = [useRef(/** @type {HTMLElement | null} */ (null)), useRef(/** @type {uPlot | null} */ (null))];
  const [[hovered, setHovered], tick] = [useState(-1), useRef((/** @type {number} */ x) => String(x))];
  // The first bucket's x is its minute or hour of the day, so that the ticks fall on round times.
  const [hours, minutes] = minute(rows[0].time).slice(11).split(":").map(Number);
  const firstX = { minute: hours * 60 + minutes, hour: hours }[unit] ?? 0;
  tick.current = (x) => {
    const time = rows[x - firstX] ? minute(rows[x - firstX].time) : "";
    return unit === "month" ? time.slice(0, 7) : unit === "day" || time.endsWith("00:00") ? time.slice(5, 10) : time.slice(11);
  };
  useLayoutEffect(() => {
    const [parent, scheme] = [/** @type {HTMLElement} */ (element.current), matchMedia("(prefers-color-scheme: dark)")];
    const chart = (plot.current = createPlot(parent, unit, (x) => tick.current(x), setHovered));
    const [observer, redraw] = [new ResizeObserver(() => chart.setSize({ width: parent.clientWidth, height: chart.height })), () => chart.redraw()];
    observer.observe(parent);
    scheme.addEventListener("change", redraw);
    return () => [observer.disconnect(), scheme.removeEventListener("change", redraw), chart.destroy()];
  }, [unit]);
  useLayoutEffect(() => {
    const bars = [true, false].map((isSettled) => rows.map((row) => (row.settled === isSettled ? row.clicks : null)));
    const hasLine = before.some((row) => row.clicks !== 0);
    plot.current?.setData([rows.map((_, index) => firstX + index), ...bars, rows.map((_, index) => (hasLine ? (before[index]?.clicks ?? null) : null))]);
  }, [rows, before[0], before.length, unit]);
  const row = rows[hovered];
  return html`
    <div ref=${element} class="chart" role="img" aria-label=${`Clicks per ${unit}, ${number(total)} in all`}></div>
    <div class="legend">
      <span><i class="settled" />Settled</span><span><i class="open" />Open</span><span><i class="before" />The period before</span>
      <span class="hovered">${row && `${minute(row.time)}: ${number(row.clicks)}, and ${number(before[hovered]?.clicks)} before`}</span>
    </div>`;
}

/**
 * Creates a chart whose x values count the buckets, since days and months differ in length.
 * @param {HTMLElement} parent @param {string} unit @param {(x: number) => string} tick @param {(index: number) => void} hover
 */
function createPlot(parent, unit, tick, hover) {
  const color = (/** @type {string} */ name) => () => getComputedStyle(parent).getPropertyValue(`--${name}`);
  const bars = (/** @type {string} */ name) => ({ fill: color(name), width: 0, points: { show: false }, paths: uPlot.paths.bars?.({ size: [0.8, 60] }) });
  const axis = { stroke: color("quiet"), ticks: { show: false }, grid: { stroke: color("line"), width: 1 } };
  const incrs = unit === "minute" ? [1, 2, 5, 10, 15, 30, 60, 120] : unit === "hour" ? [1, 2, 3, 6, 12, 24, 48, 72] : WHOLE_STEPS;
  /** @type {uPlot.Options} */
  const options = {
    width: parent.clientWidth || 300,
    height: 240,
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
    scales: { x: { time: false, range: (_, min, max) => [min - 0.5, max + 0.5] }, y: { range: (_, min, max) => [Math.min(min, 0), Math.max(max * 1.08, 4)] } },
    axes: [
      { ...axis, size: 30, space: 64, incrs, grid: { show: false }, values: (_, xs) => xs.map(tick) },
      { ...axis, size: 48, incrs: WHOLE_STEPS, values: (_, values) => values.map((value) => value.toLocaleString("en", { notation: "compact" })) },
    ],
    series: [{}, bars("settled"), bars("open"), { stroke: color("before"), width: 1.5, points: { show: false } }],
    hooks: { setCursor: [({ cursor }) => hover(cursor.idx ?? -1)] },
  };
  return new uPlot(options, undefined, parent);
}
