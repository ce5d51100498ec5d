// The detail view of an ad or campaign: its history, its rates, its budget, and the individual clicks behind its count.

import { ask, download } from "./api.js";
import { watch } from "./chart.js";
import { Panel, action, counted, figures, h, mark, money, note, number, percent, second, signed, spaced, table } from "./dom.js";
import { filterForm, filters, link, range, selection, state } from "./filters.js";

/** @typedef {import("./api.js").Json} Json */

const PAGE = "100";
const EXPORTED = "clicks,invalid_clicks,billable_clicks,impressions,conversions,cost";

/** @param {AbortSignal} signal */
export function detail(signal) {
  const [ad, campaign] = ["ad_id", "campaign_id"].map((name) => state().getAll(name).join(" and "));
  const [rates, chart] = [new Panel("Rates", true), new Panel("Clicks", true)];
  watch(chart, [rates], selection(), signal, (series) => {
    const [clicks, billable, impressions, conversions, cost] = ["clicks", "billable_clicks", "impressions", "conversions", "cost"].map((it) => series.total(it));
    rates.show(figures([
      ["Clicks", number(clicks)], ["Click-through rate", percent(billable, impressions)], ["Conversion rate", percent(conversions, billable)],
      ["eCPM", impressions > 0 ? money((cost / impressions) * 1000) : "–"], ["Spend", money(cost)],
    ]));
  });
  chart.element.append(h("div", { className: "actions" }, action("Export CSV", () => download("clicktally.csv", "counts", [...selection(), ["metrics", EXPORTED]]))));
  return [
    h("h1", {}, ad ? `Ad ${ad}` : campaign ? `Campaign ${campaign}` : "All ads"), filterForm(), rates.element, chart.element,
    new Panel("Invalid traffic").poll(signal, 5, invalidTraffic),
    new Panel("Conversions credited").poll(signal, 30, credited),
    new Panel("Budget", true).poll(signal, 3, budgetTable),
    clicksBehind(),
  ];
}

async function invalidTraffic() {
  const { rows, total } = await ask("counts", [...selection(), ["by", "reason"], ["step", "all"]]);
  const invalid = rows.filter((/** @type {Json} */ row) => row.reason);
  return [table([["Reason", (it) => spaced(it.reason)], counted("Clicks", "clicks"), ["Share", (it) => percent(it.clicks, total.clicks), "number"]], invalid, "No click is invalid.")];
}

async function credited() {
  const { total } = await ask("attribution", [...selection(), ["by", "none"], ["limit", "0"]]);
    const { billable_clicks } = (await ask("counts", [...selection(), ["step", "all"], ["metrics", "billable_clicks"]])).total;
  return [figures([
    ["By click id", number(total.by_click_id)], ["By the user's last click", number(total.by_user)],
    ["Rate, by these", percent(total.by_click_id + total.by_user, billable_clicks)], ["Unattributed", number(total.unattributed)],
  ])];
}

/** Returns the table of budgets for the campaigns that the filters name, or in which the filtered ad has run. */
export async function budgetTable() {
  const owners = filters().filter(([name]) => name === "campaign_id" || name === "advertiser_id");
  let { rows } = await ask("budgets", owners);
  if (state().has("ad_id") && rows.length > 0) {
    const { values } = await ask("values", [...range(), ...filters(), ["field", "campaign_id"]]);
    rows = rows.filter((/** @type {Json} */ row) => values.includes(row.campaign_id));
  }
  const limit = (/** @type {string | null} */ amount) => (amount === null ? "–" : money(amount));
  const tighter = (/** @type {Json} */ it) => Math.max(...[it.daily, it.total].map((part) => (part.budget === null ? 0 : part.spend / part.budget || 0)));
  return [table(
    [
      ["Campaign", (it) => link(it.campaign_id, { view: "detail", campaign_id: it.campaign_id, ad_id: "" })],
      ["Spent", (it) => money(it.daily.spend), "number"], ["Daily budget", (it) => limit(it.daily.budget), "number"],
      ["Used", (it) => h("progress", { value: Math.min(tighter(it), 1), ariaLabel: percent(tighter(it), 1) })],
      ["Projected", (it) => money(it.projected), "number"], ["Left in all", (it) => limit(it.total.remaining), "number"],
      ["Pacing", (it) => (it.exhausted ? mark("bad", "exhausted") : it.pacing.toFixed(2)), "number"],
    ],
    rows,
    "No budget is set.",
  )];
}

/** Returns the panel that pages through the clicks and adjustments behind the selection's count. */
function clicksBehind() {
  const panel = new Panel("The clicks behind the number", true);
  /** @type {(cursor: string | null) => Promise<void>} */
  const turn = (cursor) => panel.load(async () => {
    const page = await ask("explain", [...selection(), ["limit", PAGE], ...(cursor ? [["cursor", cursor]] : [])]);
    const { counted: valid, invalid, adjustments } = page.made_of;
    const sum = `At epoch ${page.epoch}: ${number(page.clicks)} = ${number(valid)} counted + ${number(invalid)} invalid + ${number(adjustments)} from adjustments; ${number(page.voided)} voided.`;
    const adjusted = page.adjustments.map((/** @type {Json} */ it) => ({ ...it, ts: it.time, status: `adjustment ${signed(it.clicks)}` }));
    const clicks = table(
      [
        ["Time", (it) => second(it.ts)], ["Click", (it) => it.click_id ?? ""], ["Ad", (it) => it.ad_id],
        ["Status", (it) => mark(it.status === "counted" ? "" : "bad", it.reason ? `invalid: ${spaced(it.reason)}` : it.status)],
        ["Copies", (it) => String(it.copies ?? ""), "number"], ["Arrived", (it) => second(it.arrived) + (it.late ? ", late" : "")],
        ["Source", (it) => it.source ?? ""], ["Correction", (it) => it.correction ?? ""],
      ],
      [...adjusted, ...page.events],
      "There is no click in this range.",
    );
    const buttons = [action(cursor ? "First page" : "Refresh", () => turn(null)), page.cursor && action("Next page", () => turn(page.cursor))];
    return [note(sum), clicks, h("div", { className: "actions" }, ...buttons)];
  });
  turn(null);
  return panel.element;
}
