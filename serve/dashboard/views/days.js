// The billing days: lists them, closes one after a dry run, and shows a closed day's statement and restatements.

import { Action, Figures, Input, submitting } from "../components/controls.js";
import { Card, Note, Panel, Warnings } from "../components/panel.js";
import { DryRun } from "../components/proposal.js";
import { Table, numbers } from "../components/table.js";
import { download } from "../lib/api.js";
import { exactMoney, label, number, second, signed, span } from "../lib/format.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { viewUrl } from "../lib/selection.js";
import { context, may } from "../lib/server.js";
import { address, go } from "../lib/url.js";
import { localDate, shiftDate } from "../lib/zones.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../components/table.js").Column} Column */

const RECENT_DAYS = 62;

export const daysTitle = () => (address.value.has("day") ? `Day ${address.value.get("day")}` : "Days");

export function Days() {
  const day = address.value.get("day");
  return day ? html`<${Day} key=${day} day=${day} />` : html`<${List} />`;
}

/** Loads the closed days, and the last days that have events. @param {import("../lib/query.js").Get} get */
async function loadDays(get) {
  const [{ closed }, { tz }] = [await get("days"), context()];
  const metrics = ["metrics", "clicks,impressions,conversions"];
  const latest = (await get("counts", [["from", "2000-01-01"], ["step", "1d"], metrics])).rows.at(-RECENT_DAYS)?.time;
  const { rows } = await get("counts", [["from", latest ? localDate(Date.parse(latest), tz) : "2000-01-01"], ["step", "1d"], ["tz", tz], metrics]);
  const days = new Map(rows.map((/** @type {Json} */ row) => [localDate(Date.parse(row.time), tz), row]));
  closed.forEach((/** @type {Json} */ it) => days.set(it.day, { ...days.get(it.day), ...it }));
  return { days: [...days].sort(([a], [b]) => b.localeCompare(a)).map(([day, it]) => ({ ...it, day })) };
}

/** @param {Json} day */
function state({ closed, forced, settled, by }) {
  if (!closed) return settled ? "settled, and not closed" : "open";
  return html`<span class="good">closed ${second(closed)}${by && ` by ${by}`}${forced && ", by force"}</span>`;
}

function List() {
  const [query, [day, setDay]] = [useQuery(null, loadDays, { seconds: 3 }), useState("")];
  /** @type {(Column | false)[]} */
  const columns = [
    ["Day", (it) => html`<a href=${viewUrl("days", { day: it.day })}>${it.day}</a>`], ["State", state], numbers("Clicks now", "clicks"),
    may("read") && numbers("Times restated", "times_restated"),
    may("read") && ["Doubts", (it) => it.warnings?.length > 0 && html`<span class="bad">${number(it.warnings.length)}</span>`, "number"],
  ];
  const tools = html`
    <form class="row" onSubmit=${submitting(() => go(viewUrl("days", { day })))}>
      <${Input} label="Another day" type="date" required value=${day} onValue=${setDay} /><button>Show</button>
    </form>`;
  return html`
    <${Panel} title=${`Days in ${context().tz}`} query=${query} tools=${tools} isWide>
      ${(/** @type {Json} */ { days }) => html`<${Table} name="Days, newest first" columns=${columns} rows=${days} rowKey=${(/** @type {Json} */ it) => it.day} isTall empty="No day has events or is closed." />`}
    <//>`;
}

/** @param {{day: string}} props */
function Day({ day }) {
  const query = useQuery(day, async (get) => {
    const isClosed = (await get("days")).closed.some((/** @type {Json} */ it) => it.day === day);
    if (isClosed) return get("billing", [["day", day]]);
    const next = /^\d{4}-\d\d-\d\d$/.test(day) ? shiftDate(day, 1) : day;
    return get("table", [["from", day], ["to", next], ["tz", context().tz], ["metrics", "clicks,invalid_clicks,billable_clicks,cost"]]);
  }, { seconds: 2 });
    const isOpen = query.data && !query.data.closed;
  // The card that had the focus goes when the day closes.
  useEffect(() => void (isOpen === false && document.activeElement === document.body && document.querySelector("main")?.focus()), [isOpen]);
  return html`
    <${Panel} title=${isOpen ? "The figures so far" : "Statement"} query=${query} isWide>${(/** @type {Json} */ it) => (it.closed ? Statement(it) : SoFar(it))}<//>
    ${isOpen && may("admin") && html`<${Close} day=${day} />`}
    ${query.data?.closed && html`<${Panel} title="Restatements" query=${query} isWide>${Restatements}<//>`}`;
}

/** @param {Json} answer */
function SoFar({ total, costs, from, to }) {
  const spent = Object.entries(costs).map(([code, cost]) => [`Cost in ${code}`, exactMoney(cost, code)]);
  return html`
    <${Note}>${span({ from, to }, context().tz)} in ${context().tz}. The day is not closed, so these can still change.<//>
    <${Figures} figures=${[["Clicks", number(total.clicks)], ["Invalid", number(total.invalid_clicks)], ["Billable", number(total.billable_clicks)], ...spent]} />`;
}

/** @param {{day: string}} props */
function Close({ day }) {
  const [proposal, setProposal] = useState(/** @type {import("../components/proposal.js").Proposal | null} */ (null));
  const check = () => setProposal({
    method: "POST", path: `days/${encodeURIComponent(day)}/close`, params: [],
    button: (tried) => (tried.status === "dry_run" ? `Close ${day}` : null),
    gist: (tried) => [tried.status, tried.obstacle?.code, Object.keys(tried.doubts)],
    figures: (tried) => tried.doubts,
    questions: (tried) => [
      Boolean(tried.obstacle) && "Close it by force all the same.",
      tried.warnings.length > 0 && "Record these doubts with the statement.",
    ],
    guards: (tried) => [["force", Boolean(tried.obstacle)]],
  });
  const report = (/** @type {Json} */ { status, obstacle, warnings }) => html`
    ${obstacle && html`<p class="bad">The day is not ready: ${obstacle.message.replace(/;? ?(wait,|or add force|add force).*/, "")}.</p>`}
    <${Warnings} warnings=${warnings} />
    ${status === "dry_run" && !obstacle && warnings.length === 0 && html`<p class="good">The day has settled, its counts equal a recount, and nothing about it is doubtful.</p>`}`;
  return html`
    <${Card} title="Close the day" isWide>
      <${Note}>A close freezes the day's statement for good. Later changes are listed beside it as restatements.<//>
      <div class="actions"><button onClick=${check}>Check the day</button></div>
      ${proposal && html`<${DryRun} proposal=${proposal}>${report}<//>`}
    <//>`;
}

/** @type {Column[]} */
const LABELS = [["Advertiser", (it) => label(it.advertiser_id)], ["Campaign", (it) => label(it.campaign_id)], ["Ad", (it) => label(it.ad_id)]];

/** @param {string} day @param {string} of */
const save = (day, of) => () => download([of, day, context().advertiser_id], "billing", [["day", day], ["of", of]]);

/** @param {Json} statement */
function Statement({ day, tz, from, to, closed, forced, by, currency, total, totals, rows, warnings }) {
  const costs = Object.entries(totals).filter(([, it]) => Number(it.total.cost) || Number(it.restated.cost)).flatMap(([code, it]) => [
    [`Closed at, in ${code}`, exactMoney(it.total.cost, code)], [`Restated by, in ${code}`, exactMoney(it.restated.cost, code)],
    [`Today's figure, in ${code}`, exactMoney(it.current.cost, code)],
  ]);
  /** @type {Column[]} */
  const columns = [
    ...LABELS, numbers("Clicks", "clicks"), numbers("Invalid", "invalid_clicks"), numbers("Billable", "billable_clicks"),
    ["Cost", (it) => exactMoney(it.cost, it.currency ?? currency), "number"],
  ];
  return html`
    <${Note}>${span({ from, to }, tz)} in ${tz}. Closed ${second(closed, tz)}${by && ` by ${by}`}${forced && ", by force"}.<//>
    <${Warnings} warnings=${warnings} />
    <${Figures} figures=${[["Billable clicks", number(total.billable_clicks)], ...costs]} />
    <${Table} name="The statement's rows" columns=${columns} rows=${rows} isTall empty="The day had no events when it was closed." />
    <div class="actions"><${Action} work=${save(day, "statement")}>Export the statement<//><button onClick=${() => print()}>Print</button></div>`;
}

/** @param {Json} statement */
function Restatements({ day, tz, currency, restatements }) {
  /** @type {Column[]} */
  const columns = [
    ["Arrived", (it) => second(it.arrived, tz)], ["Cause", (it) => it.cause], ...LABELS, ["Billable", (it) => signed(it.billable_clicks), "number"],
    ["Cost", (it) => exactMoney(it.cost, it.currency ?? currency), "number"],
  ];
  const rows = restatements.map((/** @type {Json} */ it, /** @type {number} */ index) => ({ ...it, index })).reverse();
  return html`
    <${Table} name="Restatements, newest first" columns=${columns} rows=${rows} rowKey=${(/** @type {Json} */ it) => it.index} empty="Nothing has moved this day since it was closed." />
    ${rows.length > 0 && html`<div class="actions"><${Action} work=${save(day, "restatements")}>Export the restatements<//></div>`}`;
}
