// Shows what a correction or a change of the catalog moves, and asks for the zone of its file's dates.

import { counted, exactMoney, number, signed } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { context } from "../lib/server.js";
import { Figures, Select } from "./controls.js";
import { Note, Warnings } from "./panel.js";
import { Table } from "./table.js";

/** @typedef {import("../lib/api.js").Json} Json */

/** `labels` are the columns that say which row has moved. @param {{answer: Json, labels: import("./table.js").Column[]}} props */
export function Moved({ answer: { moved, moved_cost, rows, rows_moved, warnings }, labels }) {
  const [currency] = context().currencies;
  const costs = Object.entries(moved_cost ?? {});
  const others = [["impressions", "Impressions"], ["conversions", "Conversions"], ["deliveries", "Deliveries"]].filter(([name]) => moved[name]);
  const figures = [
    ["Clicks", signed(moved.clicks)], ["Billable", signed(moved.billable_clicks)], ...others.map(([name, title]) => [title, signed(moved[name])]),
    ...(costs.length > 0 ? costs : [[currency, moved.cost]]).map(([code, cost]) => [costs.length > 1 ? `Cost in ${code}` : "Cost", exactMoney(cost, code)]),
  ];
  /** @type {import("./table.js").Column[]} */
  const columns = [
    ...labels, ["Clicks", (it) => signed(it.clicks), "number"], ["Billable", (it) => signed(it.billable_clicks), "number"],
    ["Cost", (it) => exactMoney(it.cost, it.currency ?? currency), "number"],
  ];
  return html`
    <${Figures} figures=${figures} />
    <${Warnings} warnings=${warnings} />
    <${Table} name="The rows that move" columns=${columns} rows=${rows} empty="No count moves." />
    ${rows_moved > rows.length && html`<${Note}>These are the first ${number(rows.length)} of ${counted(rows_moved, "row")}.<//>`}`;
}

/** The choice of the `tz` parameter, which is needed only if the billing zone is not UTC. @param {{value: string, onValue: (value: string) => void}} props */
export function FileZone(props) {
  const options = [["", "UTC"], ["billing", `${context().tz}, the billing zone`]];
  return context().tz !== "UTC" && html`<${Select} label="Dates without a zone are in" options=${options} ...${props} />`;
}
