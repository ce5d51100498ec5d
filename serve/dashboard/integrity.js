// The integrity view, which shows whether the counts can be trusted: alerts, row counts at each stage of the pipeline,
// lag, billing days and rejected rows.

import { ask, download } from "./api.js";
import { Panel, action, counted, figures, h, mark, minute, money, note, number, percent, second, signed, spaced, table } from "./dom.js";
import { filterForm, range } from "./filters.js";

/** @typedef {import("./api.js").Json} Json */

const DAYS = 14;

/**
 * Builds the view. A token that is limited to an advertiser gets only the panels that can be restricted to its data.
 * @param {AbortSignal} signal @param {boolean} seesAll
 */
export function integrity(signal, seesAll) {
  const [days, restated] = [new Panel("Days", true), new Panel("Restatements", true)];
  restated.element.hidden = true;
  return [
    filterForm(false),
    new Panel("Alerts", true).poll(signal, 15, alerts),
    seesAll && new Panel("Doubtful input", true).poll(signal, 10, doubtfulInput),
    seesAll && new Panel("Seams, by the hour of arrival", true).poll(signal, 15, seams),
    new Panel("Settling curve of clicks", !seesAll).poll(signal, 30, settling),
    seesAll && new Panel("Sources and lag").poll(signal, 3, lag),
    seesAll && new Panel("From auctions won to beacons billed", true).poll(signal, 30, bridge),
    days.poll(signal, 15, () => dayTable(restated)),
    restated.element,
    seesAll && new Panel("Dead letters", true).poll(signal, 10, deadLetters),
  ];
}

async function alerts() {
  const { alerts } = await ask("alerts");
  return [table([["Kind", (it) => mark("bad", spaced(it.kind))], ["Of", (it) => it.subject], ["What", (it) => it.message, "prose"]], alerts, "All is well.")];
}

async function doubtfulInput() {
  const { warnings } = await ask("status");
  return [table([["Warning", (it) => it.text, "prose"]], warnings.map((/** @type {string} */ text) => ({ text })), "No input has looked doubtful.")];
}

async function seams() {
  const hops = ["received", "refused", "rejected", "duplicate", "counted", "archived"].map((hop) => counted(hop[0].toUpperCase() + hop.slice(1), hop));
  const waiting = (/** @type {Json} */ it) => [it.archived < it.logged ? ["the archive"] : [], Object.keys(it.delivered).filter((sink) => it.delivered[sink] === null)].flat();
  const verdict = (/** @type {Json} */ it) => {
    if (it.flags.length > 0) return mark("bad", it.flags.join("; "));
    return waiting(it).length > 0 ? mark("quiet", `on its way to ${waiting(it).join(", ")}`) : mark("good", "adds up");
  };
  const { rows } = await ask("seams", range());
  return [table([["Hour", (it) => minute(it.time)], ["Source", (it) => it.source], ...hops, ["Check", verdict, "prose"]], rows.reverse(), "Nothing arrived in this range.")];
}

async function settling() {
  const { curve, now } = await ask("settling", range());
  return [table(
    [
      ["Known within", (it) => it.after], counted("Clicks", "known"), ["Of those known now", (it) => percent(it.known, now), "number"],
      ["", (it) => h("progress", { value: it.known, max: now, ariaHidden: "true" })],
    ],
    now > 0 ? curve : [],
    "There is no click in this range.",
  )];
}

async function lag() {
  const { epoch, watermark, sources, sinks, storage } = await ask("status");
  const behind = (/** @type {number | null} */ at) => (at === null ? "starting" : `${number(epoch - at)} epochs`);
  const rows = [
    ...sources.map((/** @type {Json} */ it) => ({ ...it, lag: it.state ? `${number(it.lag_records)} records, ${it.lag_seconds ?? "?"} s` : `last row ${second(it.last_arrived)}` })),
    { name: "archive", lag: behind(storage.archived_epoch), problem: storage.archive_problem },
    ...sinks.map((/** @type {Json} */ it) => ({ ...it, lag: behind(it.epoch) })),
  ];
  return [
    figures([["Epoch", number(epoch)], ["Watermark", watermark?.slice(11, 19) ?? "–"]]),
    table([["Name", (it) => it.name], ["Behind", (it) => it.lag], ["State", (it) => (it.problem ? mark("bad", it.problem) : mark("good", "ok"))]], rows, ""),
  ];
}

async function bridge() {
  const { steps } = await ask("bridge", [...range(), ["limit", "0"]]);
  const differences = (/** @type {Json} */ it) => Object.entries(it.differences).map(([reason, by]) => `${spaced(reason)} ${signed(by)}`).join(", ");
  return [table(
    [["Step", (it) => spaced(it.step)], counted("Count", "count"), ["Of the step before", (it) => (it.ratio === null ? "" : percent(it.ratio, 1)), "number"], ["Differences", differences, "prose"]],
    steps[0].count > 0 ? steps : [],
    "No auction was won in this range.",
  )];
}

/** Returns the table of the days that have recent clicks or are closed, newest first. @param {Panel} restated */
async function dayTable(restated) {
  const { tz, closed } = await ask("days");
  const { rows } = await ask("counts", [["last", `${DAYS}d`], ["step", "1d"], ["tz", tz]]);
  /** @type {Map<string, Json>} */
  const days = new Map();
  // The Swedish locale formats a date as ISO 8601 does.
  rows.forEach((/** @type {Json} */ row) => days.set(new Date(row.time).toLocaleDateString("sv", { timeZone: tz }), row));
  closed.forEach((/** @type {Json} */ day) => days.set(day.day, day));
  const open = async (/** @type {string} */ day) => {
    restated.element.hidden = false;
    await restated.load(() => restatements(day));
    restated.element.scrollIntoView({ block: "nearest" });
  };
  return [table(
    [
      [`Day (${tz})`, (it) => it.day],
      ["State", (it) => (it.closed ? mark("good", `closed ${second(it.closed)}${it.forced ? ", by force" : ""}`) : it.settled ? "open, settled" : "open")],
      ["Times restated", (it) => it.times_restated?.toLocaleString("en") ?? "", "number"],
      ["", (it) => (it.closed ? action("Statement", () => open(it.day)) : null)],
    ],
    [...days].sort(([a], [b]) => b.localeCompare(a)).map(([day, it]) => ({ ...it, day })),
    `There is no click in the last ${DAYS} days.`,
  )];
}

/** @param {string} day */
async function restatements(day) {
  const { total, restated, current, currency, restatements, warnings = [] } = await ask("billing", [["day", day]]);
  const save = (/** @type {string} */ of) => action(`Export the ${of}`, () => download(`${of}-${day}.csv`, "billing", [["day", day], ["of", of]]));
  return [
    note(`${day}, in ${currency}`),
    ...warnings.map((/** @type {string} */ warning) => h("p", { className: "bad" }, warning)),
    figures([["Statement", money(total.cost)], ["Restated by", money(restated.cost)], ["Today's figure", money(current.cost)], ["Billable clicks, as closed", number(total.billable_clicks)]]),
    table(
      [
        ["Arrived", (it) => second(it.arrived)], ["Cause", (it) => it.cause], ["Ad", (it) => it.ad_id],
        ["Billable", (it) => signed(it.billable_clicks), "number"], ["Cost", (it) => money(it.cost), "number"],
      ],
      restatements.slice(-1000).reverse(),
      "Nothing has moved this day since it was closed.",
    ),
    h("div", { className: "actions" }, save("statement"), save("restatements")),
  ];
}

async function deadLetters() {
  const { rejects, total } = await ask("rejects", [["limit", "50"]]);
  /** @type {import("./dom.js").Column[]} */
  const columns = [["Arrived", (it) => second(it.arrived)], ["Source", (it) => it.source], ["Why", (it) => it.message, "prose"], ["Row", (it) => it.row, "prose"]];
  return [total > rejects.length && note(`The latest ${rejects.length} of ${number(total)}.`), table(columns, rejects, "No row has been rejected.")];
}
