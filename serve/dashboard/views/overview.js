// The overview: alerts, totals, clicks as they arrive, the top ads, the past minutes that have changed, and budgets.

import { ClicksChart } from "../components/chart.js";
import { NoClicks } from "../components/no-clicks.js";
import { Note, Panel } from "../components/panel.js";
import { Table, bars, numbers } from "../components/table.js";
import { Totals } from "../components/totals.js";
import { counted, label, minute, signed } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { selected, selectionParams, viewUrl } from "../lib/selection.js";
import { BudgetTable } from "./budgets.js";
import { useAlerts } from "./integrity.js";

/** @typedef {import("../lib/api.js").Json} Json */

export function Overview() {
  return html`
    <${Totals} title="Totals" metrics=${["clicks", "billable_clicks", "invalid_clicks", "impressions", "conversions", "cost"]} />
    <${ClicksChart} empty=${html`<${NoClicks} />`} />
    <${TopAds} />
    <${Moves} />
    <${BudgetTable} />`;
}

/** The link to the alerts, if there are any. It stands beside the title, so that the page does not shift when it comes. */
export function AlertLink() {
  const { data } = useAlerts();
  return data?.total > 0 && html`<a class="chip bad" href=${viewUrl("integrity")}>${counted(data?.total, "alert")}</a>`;
}

function TopAds() {
  const query = useQuery(selected(), (get) => get("top", [...selectionParams(), ["n", 10]]));
  /** @type {(rows: Json[]) => import("../components/table.js").Column[]} */
  const columns = (rows) => [
    ["Ad", (it) => html`<a href=${viewUrl("detail", { ad_id: it.ad_id })}>${label(it.ad_id)}</a>`], numbers("Clicks", "clicks"), bars((it) => it.clicks / rows[0].clicks),
  ];
  return html`
    <${Panel} title="Top ads" query=${query}>
      ${(/** @type {Json} */ { rows }) => html`<${Table} name="Ads by clicks" columns=${columns(rows)} rows=${rows} rowKey=${(/** @type {Json} */ it) => it.ad_id} empty="No ad has a click in this range." />`}
    <//>`;
}

/** @type {import("../components/table.js").Column[]} */
const MOVES = [
  ["Minute", (it) => minute(it.time)], ["Clicks", (it) => signed(it.clicks), "number"],
  ["Billable", (it) => signed(it.billable_clicks), "number"], ["Why", (it) => it.cause],
];

function Moves() {
  const query = useQuery(selected(), (get) => get("moves", [...selectionParams(), ["limit", 50]]), { seconds: 1 });
  return html`
    <${Panel} title="Past minutes that moved" query=${query}>
      ${(/** @type {Json} */ { moves, more, epoch, oldest_epoch }) => html`
        <${Table} name="Changes, newest first" columns=${MOVES} rows=${moves} rowKey=${(/** @type {Json} */ it) => `${it.epoch} ${it.time}`}
          empty="No late click or correction has moved this range lately." />
        <${Note}>${more ? `These are the latest ${moves.length} changes.` : `This covers the last ${counted(epoch - oldest_epoch, "epoch")}.`}<//>`}
    <//>`;
}
