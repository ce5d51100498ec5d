// The live view: clicks as they arrive, the top ads, spend, and the past minutes whose counts have changed.

import { ask, follow } from "./api.js";
import { watch } from "./chart.js";
import { budgetTable } from "./detail.js";
import { Panel, counted, failure, figures, h, minute, money, note, number, percent, signed, table } from "./dom.js";
import { filterForm, filters, link, selection } from "./filters.js";

/** @typedef {import("./api.js").Json} Json */

/** @param {AbortSignal} signal */
export function live(signal) {
  const [totals, chart, moves] = [new Panel("Totals", true), new Panel("Clicks", true), new Panel("Past minutes that moved")];
  const changed = (/** @type {import("./chart.js").Series} */ series) => {
    const [clicks, invalid, billable, impressions, conversions, cost] = ["clicks", "invalid_clicks", "billable_clicks", "impressions", "conversions", "cost"].map((it) => series.total(it));
    totals.show(figures([
      ["Clicks", number(clicks)], ["Billable", number(billable)], ["Invalid", percent(invalid, clicks)],
      ["Impressions", number(impressions)], ["Conversions", number(conversions)], ["Spend", money(cost)],
    ]));
    moves.show(table(
      [
        ["Time", (it) => minute(it.time)], counted("Was", "before"), counted("Is", "after"),
        ["By", (it) => signed(it.after - it.before), "number"], ["Why", (it) => it.cause],
      ],
      series.moves,
      "None since you came. A late click or a correction will show here.",
    ));
  };
  watch(chart, [totals, moves], selection(), signal, changed, offerOlder);
  const budgets = new Panel("Budgets today", true).poll(signal, 3, budgetTable);
  return [filterForm(), totals.element, chart.element, topAds(signal), moves.element, budgets];
}

/** @param {AbortSignal} signal */
function topAds(signal) {
  /** @type {Map<string, Json>} */
  const ads = new Map();
  const panel = new Panel("Top ads");
  const take = (/** @type {string} */ name, /** @type {Json} */ data) => {
    if (name === "snapshot") ads.clear();
    data.rows.forEach((/** @type {Json} */ row) => (row.diff < 0 ? ads.delete(row.ad_id) : ads.set(row.ad_id, row)));
    const rows = [...ads.values()].sort((a, b) => b.clicks - a.clicks || (a.ad_id < b.ad_id ? -1 : 1));
    panel.show(table(
      [
        ["Ad", (it) => link(it.ad_id, { view: "detail", ad_id: it.ad_id })], counted("Clicks", "clicks"),
        ["", (it) => h("progress", { value: it.clicks, max: rows[0].clicks, ariaHidden: "true" })],
      ],
      rows,
      "No ad has a click in this range.",
    ));
  };
  follow([...selection(), ["top", "10"]], signal, take).catch((error) => panel.show(failure(error)));
  return panel.element;
}

/** Returns a link to the latest day that has matching clicks, or a hint if there is no such day. */
async function offerOlder() {
  const day = (await ask("counts", [...filters(), ["from", "2000-01-01"], ["step", "1d"]])).rows.at(-1)?.time;
  if (!day) return [note(filters().length > 0 ? "No click has ever matched these filters." : "Post some to /v1/clicks, or load a file with clicktally send.")];
  const to = new Date(Date.parse(day) + 86_400_000).toISOString().replace(".000", "");
  return [h("p", {}, link(`Show ${day.slice(0, 10)}, the last day with clicks`, { from: day, to }))];
}
