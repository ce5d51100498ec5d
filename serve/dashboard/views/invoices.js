// The invoices: lists them, issues one after a dry run, and shows one as a page that can be printed.

import { Action, Input, ValueInput, submitting } from "../components/controls.js";
import { Card, Note, Panel, Warnings } from "../components/panel.js";
import { DryRun } from "../components/proposal.js";
import { Pager, Table, numbers, usePages } from "../components/table.js";
import { download } from "../lib/api.js";
import { exactMoney, label, minute, number, second, signed, span } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { useKept, useQuery } from "../lib/query.js";
import { periodStart } from "../lib/ranges.js";
import { viewUrl } from "../lib/selection.js";
import { context, may } from "../lib/server.js";
import { address } from "../lib/url.js";
import { isZone, localDate, shiftDate } from "../lib/zones.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../components/table.js").Column} Column */

export const invoicesTitle = () => (address.value.has("invoice") ? `Invoice ${address.value.get("invoice")}` : "Invoices");

export function Invoices() {
  const id = address.value.get("invoice");
  return id ? html`<${One} id=${id} />` : html`${may("admin") && html`<${Issue} />`}<${List} />`;
}

/** Returns an invoice's range in its own zone, as its first and last day if it has whole days. @param {Json} invoice */
function period({ from, to, tz }) {
  const zone = isZone(tz) ? tz : "UTC";
  const [first, end] = [minute(from, zone), minute(to, zone)];
  const hasWholeDays = first.endsWith("00:00") && end.endsWith("00:00");
  return `${hasWholeDays ? `${first.slice(0, 10)} through ${shiftDate(end.slice(0, 10), -1)}` : span({ from, to }, zone)} (${zone})`;
}

/** @type {Column[]} */
const HEADINGS = [
  ["Invoice", (it) => html`<a href=${viewUrl("invoices", { invoice: it.id })}>${it.id}</a>`], ["Advertiser", (it) => it.advertiser_id], ["Period", period],
  ["Issued", (it) => minute(it.issued)], ["Billable", (it) => number(it.total.billable_clicks), "number"],
  ["Total", (it) => exactMoney(it.total.cost, it.currency), "number"],
];

function List() {
  const pages = usePages(null);
  const query = useKept(useQuery([pages.cursor], (get) => get("invoices", [["order", "desc"], ["after", pages.cursor], ["limit", 50]])));
  return html`
    <${Panel} title="Issued invoices" query=${query} isWide>
      ${(/** @type {Json} */ { invoices, more }) => html`
        <${Table} name="Invoices, newest first" columns=${HEADINGS} rows=${invoices} rowKey=${(/** @type {Json} */ it) => it.id} isTall empty="No invoice has been issued." />
        <${Pager} previous=${pages.previous} next=${more && (() => pages.next(invoices.at(-1).id))} />`}
    <//>`;
}

/** @param {Json} invoice */
const isRunning = ({ to }) => Date.parse(to) > Date.parse(context().now);

function Issue() {
  const today = localDate(Date.parse(context().now), context().tz);
  const [form, setForm] = useState({ advertiser: "", first: periodStart(today, "month", 1), last: shiftDate(periodStart(today, "month", 0), -1), currency: "" });
  const [proposal, setProposal] = useState(/** @type {import("../components/proposal.js").Proposal | null} */ (null));
  const field = (/** @type {keyof typeof form} */ name) => ({
    value: form[name], onValue: (/** @type {string} */ value) => [setForm({ ...form, [name]: value }), setProposal(null)],
  });
  const preview = () => setProposal({
    method: "POST", path: "invoices",
    params: [["advertiser_id", form.advertiser], ["from", form.first], ["to", shiftDate(form.last, 1)], ["currency", form.currency.trim() || undefined]],
    button: (tried) => (tried.id || isRunning(tried) ? null : "Issue the invoice"),
    gist: (tried) => [tried.id, tried.currency],
    figures: (tried) => [tried.total, tried.warnings],
    questions: (tried) => [tried.warnings?.length > 0 && "Issue it despite the warnings. An invoice cannot be withdrawn."],
  });
  const report = (/** @type {Json} */ invoice, /** @type {boolean} */ isDone) => html`
    <p role="status" class=${isDone ? "good" : ""}>
      ${invoice.id
        ? html`${isDone ? "Issued as" : "This period was already invoiced as"} <a href=${viewUrl("invoices", { invoice: invoice.id })}>${invoice.id}</a>.`
        : `A dry run. ${isRunning(invoice) ? "The invoice can be issued once the period has ended." : "Nothing has been issued yet."}`}
    </p>
    ${!isDone && Document(invoice)}`;
  return html`
    <${Card} title="Issue an invoice" isWide>
      <form class="row" onSubmit=${submitting(preview)}>
        <${ValueInput} label="Advertiser" required dimension="advertiser_id" within=${[["last", "62d"]]} ...${field("advertiser")} />
        <${Input} label="First day" type="date" required max=${form.last} ...${field("first")} />
        <${Input} label="Last day" type="date" required max="2999-12-31" ...${field("last")} />
        ${context().currencies.length > 1 && html`<${Input} label="Currency" placeholder="The advertiser's" ...${field("currency")} />`}
        <button>Preview</button>
      </form>
      ${proposal ? html`<${DryRun} proposal=${proposal}>${report}<//>` : html`<${Note}>The days are those of ${context().tz}. A dry run shows here first.<//>`}
    <//>`;
}

/** @param {{id: string}} props */
function One({ id }) {
  const path = `invoices/${encodeURIComponent(id)}`;
  const query = useQuery(id, (get) => get(path), { seconds: 3600 });
  const save = (/** @type {Json} */ it) => () => download(["invoice", it.id, it.advertiser_id, it.currency], path, []);
  // An invoice never changes, so it is current however long ago it was loaded.
  return html`
    <${Panel} title="Advertising services" query=${{ ...query, currentMs: Date.now() }} isWide>
      ${(/** @type {Json} */ it) => html`
        ${Document(it)}
        <div class="actions"><button onClick=${() => print()}>Print</button><${Action} work=${save(it)}>Export CSV<//></div>`}
    <//>`;
}

/** @param {Json} invoice */
function Document(invoice) {
  const { advertiser_id, issued, currency, lines, carried, total, warnings } = invoice;
  /** @type {Column[]} */
  const labels = [["Campaign", (it) => label(it.campaign_id)], ["Ad", (it) => label(it.ad_id)]];
  /** @type {Column} */
  const cost = ["Amount", (it) => exactMoney(it.cost, currency), "number"];
  /** @type {Column[]} */
  const earlier = [["Invoice", (it) => it.invoice], ["Cause", (it) => it.cause, "prose"], ...labels, ["Billable", (it) => signed(it.billable_clicks), "number"], cost];
  const facts = [["Billed to", advertiser_id], ["Period", period(invoice)], ...(issued ? [["Issued", second(issued, context().tz).slice(0, 10)]] : []), ["Currency", currency]];
  return html`
    <dl class="facts">${facts.map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>
    <${Warnings} warnings=${warnings} />
    <${Table} name="Lines" rows=${lines} isTall empty="The period has no events."
      columns=${[...labels, numbers("Clicks", "clicks"), numbers("Invalid", "invalid_clicks"), numbers("Billable", "billable_clicks"), cost]} />
    ${carried.length > 0 && html`<h3>Carried from earlier invoices</h3><${Table} name="Carried rows" columns=${earlier} rows=${carried} isTall />`}
    <dl class="facts due"><dt>Billable clicks</dt><dd>${number(total.billable_clicks)}</dd><dt>Total</dt><dd>${exactMoney(total.cost, currency)}</dd></dl>`;
}
