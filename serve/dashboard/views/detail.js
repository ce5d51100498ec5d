// The detail view of a selection, such as one ad: its rates, its history, its budget, and the clicks behind its count.

import { ClicksChart } from "../components/chart.js";
import { Figures, Input, submitting } from "../components/controls.js";
import { NoClicks } from "../components/no-clicks.js";
import { Note, Panel, Warnings } from "../components/panel.js";
import { Pager, Table, numbers, usePages } from "../components/table.js";
import { Totals } from "../components/totals.js";
import { number, percent, second, signed, spaced } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { useKept, useQuery } from "../lib/query.js";
import { filters, selected, selectionParams } from "../lib/selection.js";
import { address } from "../lib/url.js";
import { BudgetTable } from "./budgets.js";

/** @typedef {import("../lib/api.js").Json} Json */

export function detailTitle() {
  const [ad, campaign] = ["ad_id", "campaign_id"].map((name) => address.value.getAll(name).join(" and "));
  return ad ? `Ad ${ad}` : campaign ? `Campaign ${campaign}` : "Detail";
}

export function Detail() {
  return html`
    <${Totals} title="Rates" metrics=${["clicks", "ctr", "cvr", "cpc", "ecpm", "cost"]} />
    <${ClicksChart} empty=${html`<${NoClicks} />`} />
    <${InvalidTraffic} />
    <${Credited} />
    <${BudgetTable} />
    <${Clicks} />`;
}

function InvalidTraffic() {
  const query = useQuery(selected(), (get) => get("table", [...selectionParams(), ["by", "reason"]]), { seconds: 2 });
  /** @type {(all: number) => import("../components/table.js").Column[]} */
  const columns = (all) => [["Reason", (it) => spaced(it.reason)], numbers("Clicks", "clicks"), ["Of all clicks", (it) => percent(it.clicks / all), "number"]];
  return html`
    <${Panel} title="Invalid traffic" query=${query}>
      ${(/** @type {Json} */ { rows, total, warnings }) => html`
        <${Table} name="Invalid clicks by reason" columns=${columns(total.clicks)} rows=${rows.filter((/** @type {Json} */ it) => it.reason)}
          rowKey=${(/** @type {Json} */ it) => it.reason} empty="No click in this range is invalid." />
        <${Warnings} warnings=${warnings} />`}
    <//>`;
}

function Credited() {
  const query = useQuery(selected(), async (get) => {
    const { total } = await get("attribution", [...selectionParams(), ["by", "none"], ["limit", 0]]);
    return { ...total, ...(await get("counts", [...selectionParams(), ["step", "all"], ["metrics", "billable_clicks"]])).total };
  }, { seconds: 30, isSlow: true });
  return html`
    <${Panel} title="Conversions credited" query=${query}>
      ${(/** @type {Json} */ it) => (it.conversions === 0 ? html`<${Note}>There is no conversion in this range.<//>` : html`
        <${Figures} figures=${[
          ["By click id", number(it.by_click_id)], ["By user", number(it.by_user)],
          ["Rate, by these", percent((it.by_click_id + it.by_user) / it.billable_clicks)], ["Unattributed", number(it.unattributed)],
        ]} />`)}
    <//>`;
}

/** @type {import("../components/table.js").Column[]} */
const CLICKS = [
  ["Time", (it) => second(it.ts)], ["Click", (it) => it.click_id], ["Ad", (it) => it.ad_id],
  ["Status", (it) => html`<span class=${it.status === "counted" ? "" : "bad"}>${it.reason ? `invalid: ${spaced(it.reason)}` : it.status}</span>`],
  ["Copies", (it) => it.copies, "number"], ["Arrived", (it) => it.arrived && second(it.arrived) + (it.late ? ", late" : "")],
  ["Source", (it) => it.source], ["Correction", (it) => it.correction],
];

/** Pages through the clicks and adjustments behind the selection's count, or finds one click by its id. */
function Clicks() {
  const [[typed, setTyped], [id, setId]] = [useState(""), useState("")];
  const pages = usePages([selected(), id]);
  const params = () => (id ? [...filters(), ["click_id", id]] : [...selectionParams(), ["limit", 100], ["cursor", pages.cursor]]);
  const query = useKept(useQuery([selected(), id, pages.cursor], (get) => get("explain", params()), { seconds: 3, isSlow: true }));
  const tools = html`
    <form class="row" onSubmit=${submitting(() => setId(typed.trim()))}>
      <${Input} label="Find a click of any time by its id" type="search" value=${typed} onValue=${(/** @type {string} */ text) => [setTyped(text), text || setId("")]} />
      <button>Find</button>
    </form>`;
  const rows = (/** @type {Json} */ page) => [
    ...page.adjustments.map((/** @type {Json} */ it, /** @type {number} */ index) => ({ ...it, index, ts: it.time, status: `adjustment ${signed(it.clicks)}` })),
    ...page.events,
  ];
  return html`
    <${Panel} title="The clicks behind the number" query=${query} tools=${tools} isWide>
      ${(/** @type {Json} */ page) => html`
        <${Note}>${number(page.clicks)} = ${number(page.made_of.counted)} counted + ${number(page.made_of.invalid)} invalid${" "}
          + ${number(page.made_of.adjustments)} from adjustments; ${number(page.voided)} voided.<//>
        <${Warnings} warnings=${page.warnings} />
        <${Table} name="Clicks" columns=${CLICKS} rows=${rows(page)} rowKey=${(/** @type {Json} */ it) => it.index ?? it.click_id}
          empty=${id ? "No click that matches the filters has this id." : "There is no click in this range."} />
        <${Pager} previous=${pages.previous} next=${page.cursor && (() => pages.next(page.cursor))} />`}
    <//>`;
}
