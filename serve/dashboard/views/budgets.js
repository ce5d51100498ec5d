// The campaigns' budgets: how they stand today, and the form that sets one.

import { Action, Input, ValueInput, submitting, useWork } from "../components/controls.js";
import { Card, Failure, Panel, Warnings } from "../components/panel.js";
import { Table, actions, bars } from "../components/table.js";
import { ask, change } from "../lib/api.js";
import { money } from "../lib/format.js";
import { html, useRef, useState } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { filters, viewUrl } from "../lib/selection.js";
import { context, may } from "../lib/server.js";

/** @typedef {import("../lib/api.js").Json} Json */

const BLANK = { campaign_id: "", advertiser_id: "", currency: "", daily: "", total: "" };
const path = (/** @type {string} */ campaign) => `budgets/${encodeURIComponent(campaign)}`;

export function Budgets() {
  const [[form, setForm], [saved, setSaved], [run, isBusy, error]] = [useState(BLANK), useState(""), useWork()];
  const element = useRef(/** @type {HTMLFormElement | null} */ (null));
  if (!may("admin")) return html`<${BudgetTable} within=${[]} />`;
  const field = (/** @type {keyof typeof BLANK} */ name) => ({ value: form[name], onValue: (/** @type {string} */ value) => [setForm({ ...form, [name]: value }), setSaved("")] });
  const save = async () => {
    const { campaign_id, ...limits } = Object.fromEntries(Object.entries(form).map(([name, value]) => [name, value.trim() || undefined]));
        const [old] = (await ask("budgets", [["campaign_id", campaign_id]])).rows;
    const dropped = old && ["daily", "total"].filter((name) => old[name].budget !== null && !limits[name]).map((name) => `${name} limit of ${money(old[name].budget, old.currency)}`);
    if (old?.advertiser_id && !limits.advertiser_id) dropped.push(`restriction to ${old.advertiser_id}`);
    if (dropped?.length > 0 && !confirm(`This replaces the budget of ${campaign_id}, and removes its ${dropped.join(" and its ")}. Go ahead?`)) return;
    await change("PUT", path(campaign_id ?? ""), [], JSON.stringify(limits));
    setForm(BLANK);
    setSaved(`The budget of ${campaign_id} is set.`);
  };
  const edit = (/** @type {Json} */ it) => {
    setForm({ campaign_id: it.campaign_id, advertiser_id: it.advertiser_id ?? "", currency: it.currency, daily: it.daily.budget ?? "", total: it.total.budget ?? "" });
    element.current?.querySelector("input")?.focus();
  };
  const buttons = (/** @type {Json} */ it) => html`
    <button aria-label=${`Edit the budget of ${it.campaign_id}`} onClick=${() => edit(it)}>Edit</button>
    <${Action} aria-label=${`Remove the budget of ${it.campaign_id}`} question=${`Remove the budget of ${it.campaign_id}?`} work=${() => change("DELETE", path(it.campaign_id))}>Remove<//>`;
  const recent = [["last", "7d"]];
  return html`
    <${Card} title="Set a budget" isWide>
      <form class="row" ref=${element} onSubmit=${submitting(() => run(save))}>
        <${ValueInput} label="Campaign" required dimension="campaign_id" within=${recent} ...${field("campaign_id")} />
        <${ValueInput} label="Advertiser" placeholder="Any" dimension="advertiser_id" within=${recent} ...${field("advertiser_id")} />
        <${Input} label="A day" inputmode="decimal" placeholder="No limit" ...${field("daily")} />
        <${Input} label="In all" inputmode="decimal" placeholder="No limit" ...${field("total")} />
        <${Input} label="Currency" placeholder="The campaign's" ...${field("currency")} />
        <button class="primary" aria-disabled=${isBusy}>Set the budget</button>
      </form>
      ${error && html`<${Failure} error=${error} />`}<p role="status" class="good">${saved}</p>
    <//>
    <${BudgetTable} within=${[]} buttons=${buttons} />`;
}

/** Loads the budgets of the campaigns that `within` names, or in which its ads have run lately. @param {import("../lib/query.js").Get} get @param {string[][]} within */
async function loadBudgets(get, within) {
  const answer = await get("budgets", within.filter(([name]) => name === "campaign_id" || name === "advertiser_id"));
  const ads = within.filter(([name]) => name === "ad_id");
  if (ads.length === 0 || answer.rows.length === 0) return answer;
  const { values } = await get("values", [...ads, ["last", "31d"], ["field", "campaign_id"], ["limit", 10_000]]);
  return { ...answer, rows: answer.rows.filter((/** @type {Json} */ row) => values.includes(row.campaign_id)) };
}

/** Returns the larger of the shares that a campaign has spent of its two budgets. @param {Json} it */
const used = (it) => (it.exhausted ? 1 : Math.max(...[it.daily, it.total].map((part) => (part.budget === null ? 0 : part.spend / part.budget))));

/** @param {{within?: string[][], buttons?: (row: Json) => import("../lib/preact.js").Content}} props */
export function BudgetTable({ within = filters(), buttons }) {
  const query = useQuery(within, (get) => loadBudgets(get, within), { seconds: 1, isVolatile: true });
  const isNarrowed = context().advertiser_id !== null || within.some(([name]) => ["ad_id", "campaign_id", "advertiser_id"].includes(name));
  /** @type {(import("../components/table.js").Column | false)[]} */
  const columns = [
    ["Campaign", (it) => html`<a href=${viewUrl("detail", { campaign_id: it.campaign_id, ad_id: null })}>${it.campaign_id}</a>`],
    ["Spent today", (it) => money(it.daily.spend, it.currency), "number"], ["Daily budget", (it) => money(it.daily.budget, it.currency), "number"], bars(used),
    ["Projected", (it) => money(it.projected, it.currency), "number"], ["Left in all", (it) => money(it.total.remaining, it.currency), "number"],
    ["Pacing", (it) => (it.exhausted ? html`<span class="bad">exhausted</span>` : it.pacing.toFixed(2)), "number"], buttons ? actions(buttons) : false,
  ];
  return html`
    <${Panel} title="Budgets today" query=${query} isWide>
      ${(/** @type {Json} */ { rows }) => html`
        <${Table} name="Budgets" columns=${columns} rows=${rows} rowKey=${(/** @type {Json} */ it) => it.campaign_id}
          empty=${isNarrowed ? "None of these campaigns has a budget." : "No budget is set."} />
        <${Warnings} warnings=${rows.filter((/** @type {Json} */ it) => it.warning).map((/** @type {Json} */ it) => `${it.campaign_id}: ${it.warning}`)} />`}
    <//>`;
}
