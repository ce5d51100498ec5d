// The explorer: a table of any metrics by any dimensions, which is sorted, searched and paged on the server.

import { Action, Checkbox, Input, Select, submitting } from "../components/controls.js";
import { NoClicks } from "../components/no-clicks.js";
import { Note, Panel, Warnings } from "../components/panel.js";
import { Pager, Table } from "../components/table.js";
import { isNews } from "../components/totals.js";
import { download } from "../lib/api.js";
import { METRICS, MISSING, counted, growth, label, money, number, spaced } from "../lib/format.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { useKept, useQuery } from "../lib/query.js";
import { dimensions, filters, range, rangeParams, selected, selectionNames, selectionParams, viewUrl } from "../lib/selection.js";
import { context } from "../lib/server.js";
import { address, go, url } from "../lib/url.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {{by: string[], metrics: string[], sort: string, order: string, search: string, page: number}} Layout */

const PAGE_ROWS = 50;
/** The order in which a drill-down goes through the dimensions. The declared ones follow. */
const DRILL = ["advertiser_id", "campaign_id", "ad_id", "publisher_id", "country", "device"];

/** @returns {Record<string, string>} */
const groupings = () => ({ ...dimensions(), reason: "Invalid reason" });

/** Returns the table that the address asks for, with defaults for whatever it lacks or misnames. @returns {Layout} */
function askedLayout() {
  const params = address.value;
  const list = (/** @type {string} */ name, /** @type {object} */ known, /** @type {string[]} */ otherwise) => {
    const given = [...new Set(params.get(name)?.split(","))].filter((it) => Object.hasOwn(known, it));
    return given.length > 0 ? given : otherwise;
  };
  const [by, metrics] = [list("by", groupings(), ["campaign_id"]).slice(0, 2), list("metrics", METRICS, ["clicks", "billable_clicks", "impressions", "cost", "ctr"])];
  const sort = [...metrics, ...by].find((name) => name === params.get("sort")) ?? metrics[0];
  const order = ["asc", "desc"].find((it) => it === params.get("order")) ?? (by.includes(sort) ? "asc" : "desc");
  return { by, metrics, sort, order, search: params.get("search") ?? "", page: Math.max(Math.floor(Number(params.get("page"))) || 1, 1) };
}

/** @param {Layout} layout @returns {import("../lib/api.js").Params} */
const layoutParams = ({ by, metrics, sort, order, search }) => [["by", by.join()], ["metrics", metrics.join()], ["sort", sort], ["order", order], ["search", search]];

/** Returns the metric that is compared with the period before. @param {Layout} layout */
const compared = ({ metrics, sort }) => (metrics.includes(sort) ? sort : metrics[0]);

/** Loads a page, and the same rows in the period before. @param {import("../lib/query.js").Get} get @param {Layout} layout */
async function load(get, layout) {
  const { by, metrics, page } = layout;
  const [earlier, given] = [range().before, filters()];
  const now = await get("table", [...selectionParams(), ...layoutParams(layout), ["offset", (page - 1) * PAGE_ROWS], ["limit", PAGE_ROWS]]);
  const filterable = by.filter((name) => name !== "reason");
  const own = filterable.flatMap((name) => [...new Set(now.rows.map((/** @type {Json} */ row) => row[name]))].map((value) => [name, value]));
  const params = [...rangeParams(earlier), ...given.filter(([name]) => !by.includes(name)), ...own, ["by", by.join()], ["metrics", metrics.join()], ["limit", 10_000]];
  // The comparison is an extra, so the table is shown without it if it fails.
  const before = now.rows.length > 0 ? await get("table", params).catch(() => null) : null;
  return { ...now, layout, before: before?.rows };
}

export function Explore() {
  const layout = askedLayout();
  const scans = layout.metrics.includes("unique_users");
  const query = useKept(useQuery([selected(), layout], (get) => load(get, layout), { seconds: scans ? 30 : 1, isSlow: scans }));
  return html`<${Panel} title="Table" query=${query} tools=${html`<${Tools} layout=${layout} />`} isWide>${Results}<//>`;
}

/** @param {{layout: Layout}} props */
function Tools({ layout: { by, metrics, search } }) {
  const [typed, setTyped] = useState(search);
  const set = (/** @type {import("../lib/url.js").Changes} */ changes, replaces = false) => go(url({ page: null, ...changes }), replaces);
  const find = () => typed !== search && set({ search: typed || null }, search !== "");
  useEffect(() => setTyped(search), [search]);
  useEffect(() => {
    const timer = setTimeout(find, 300);
    return () => clearTimeout(timer);
  }, [typed, search]);
  const group = (/** @type {string[]} */ names) => set({ by: [...new Set(names)].filter(Boolean).join() });
  const toggle = (/** @type {string} */ name) => (/** @type {boolean} */ isOn) =>
    set({ metrics: Object.keys(METRICS).filter((it) => (it === name ? isOn : metrics.includes(it))).join() });
  const options = Object.entries(groupings());
  return html`
    <form class="row" onSubmit=${submitting(find)}>
      <${Select} label="Group by" value=${by[0]} options=${options} onValue=${(/** @type {string} */ name) => group([name, by[1]])} />
      <${Select} label="Then by" value=${by[1] ?? ""} options=${[["", "Nothing"], ...options.filter(([name]) => name !== by[0])]} onValue=${(/** @type {string} */ name) => group([by[0], name])} />
      <${Input} label="Search" type="search" value=${typed} onValue=${setTyped} />
    </form>
    <fieldset class="row">
      <legend>Metrics</legend>
      ${Object.entries(METRICS).map(([name, [title]]) => html`
        <${Checkbox} checked=${metrics.includes(name)} disabled=${metrics.join() === name} onValue=${toggle(name)}>${title}<//>`)}
    </fieldset>`;
}

/** Returns the link that narrows the selection to a row, and groups by the next dimension. @param {Layout} layout @param {Json} row */
function drillUrl({ by, metrics }, row) {
  const own = Object.fromEntries(by.filter((name) => name !== "reason").map((name) => [name, row[name]]));
  const all = [...DRILL, ...context().dimensions];
  const start = all.indexOf(by[0]) + 1;
  const next = [...all.slice(start), ...all.slice(0, start)].find((name) => !(name in own) && !address.value.has(name));
  return next ? viewUrl("explore", { ...own, by: next, metrics: metrics.join() }) : viewUrl("detail", own);
}

/** @param {Layout} layout @param {Json[] | undefined} before @returns {import("../components/table.js").Column[]} */
function columns(layout, before) {
  const { by, metrics, sort, order } = layout;
  /** @type {(name: string, title: string, cell: (row: Json) => any, style: "number" | "") => import("../components/table.js").Column} */
  const sortable = (name, title, cell, style) => {
    const href = url({ sort: name, order: name === sort ? (order === "asc" ? "desc" : "asc") : null, page: null });
    return [html`<a href=${href}>${title}</a>`, cell, style, { "aria-sort": name === sort ? `${order}ending` : undefined }];
  };
  const cell = (/** @type {string} */ name) => (/** @type {Json} */ row) =>
    (name === "reason" ? spaced(row.reason || "valid") : html`<a href=${drillUrl(layout, row)}>${label(row[name])}</a>`);
  const metric = compared(layout);
  const earlier = new Map(before?.map((row) => [rowKey(layout, row), row[metric]]));
  const was = (/** @type {Json} */ row) => earlier.get(rowKey(layout, row));
  return [
    ...by.map((name) => sortable(name, groupings()[name], cell(name), "")),
    ...metrics.map((name) => sortable(name, METRICS[name][0], (row) => METRICS[name][1](row[name], row.currency), "number")),
    [`${METRICS[metric][0]} before`, (row) => METRICS[metric][1](was(row), row.currency), "number"],
    ["Change", (row) => (row[metric] === null ? MISSING : growth(row[metric], was(row))), "number"],
  ];
}

/** @param {Layout} layout @param {Json} row */
const rowKey = ({ by }, row) => JSON.stringify([...by.map((name) => row[name]), row.currency]);

/** @param {Json} data */
function Results({ layout, rows, before, matched, total, costs, warnings }) {
  const { by, metrics, search, page } = layout;
  if (matched === 0) return search ? html`<${Note}>No row contains “${search}”.<//>` : html`<${NoClicks} />`;
  const currencies = Object.keys(costs);
  const sum = (/** @type {string} */ name) => (name === "cost" && currencies.length > 1
    ? currencies.map((code) => html`<div>${money(costs[code], code)}</div>`)
    : METRICS[name][1](total[name], currencies[0] ?? rows[0]?.currency ?? context().currencies[0]));
  const [first, turn] = [(page - 1) * PAGE_ROWS, (/** @type {number} */ page) => () => go(url({ page: page > 1 ? String(page) : null }))];
  const names = [`by-${by.join("-")}`, ...selectionNames(), search && `search-${search}`];
  const save = () => download(names, "table", [...selectionParams(), ...layoutParams(layout)]);
  return html`
    <${Warnings} warnings=${warnings?.filter(isNews)} />
    <${Table} name="Rows" columns=${columns(layout, before)} rows=${rows} rowKey=${(/** @type {Json} */ row) => rowKey(layout, row)} isTall
      total=${[...by.map((/** @type {string} */ _, /** @type {number} */ index) => (index === 0 ? "All rows" : "")), ...metrics.map(sum)]} empty="This page is past the last row." />
    <${Pager} previous=${page > 1 && turn(Math.min(page - 1, Math.ceil(matched / PAGE_ROWS)))} next=${first + rows.length < matched && turn(page + 1)}>
      <${Action} work=${save}>Export CSV<//>
      <span class="quiet">${rows.length > 0 && `${number(first + 1)} to ${number(first + rows.length)} of `}${counted(matched, "row")}</span>
    <//>`;
}
