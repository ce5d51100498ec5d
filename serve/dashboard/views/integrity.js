// The integrity view, which shows whether the counts can be trusted: alerts, doubtful input, how soon events arrive, lag,
// row counts at each stage of the pipeline, and rejected rows.

import { Figures, Input, submitting } from "../components/controls.js";
import { Note, Panel, Warnings } from "../components/panel.js";
import { Table, bars, numbers } from "../components/table.js";
import { counted, minute, number, percent, second, signed, spaced } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { rangeParams, selected, selectionParams } from "../lib/selection.js";
import { may } from "../lib/server.js";
import { DeadLetters } from "./dead-letters.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../components/table.js").Column} Column */

/** A token that is limited to an advertiser gets only the panels that can be restricted to its data. */
export const Integrity = () => html`<${Alerts} />${may("read") ? html`<${Pipeline} />` : html`<${Settling} isWide />`}`;

function Pipeline() {
  const status = useQuery(null, (get) => get("status"), { seconds: 1, isVolatile: true });
  return html`
    <${Panel} title="Doubtful input" query=${status} isWide>
      ${(/** @type {Json} */ { warnings }) => (warnings.length > 0 ? html`<${Warnings} warnings=${warnings} />` : html`<${Note}>No input has looked doubtful.<//>`)}
    <//>
    <${Settling} />
    <${Panel} title="Sources and lag" query=${status}>${Lag}<//>
    <${DeadLetters} />
    <${Seams} />
    <${Bridge} />`;
}

export const useAlerts = () => useQuery(null, (get) => get("alerts"), { seconds: 3, isVolatile: true, isSlow: true });

/** @type {Column[]} */
const ALERTS = [["Kind", (it) => html`<span class="bad">${spaced(it.kind)}</span>`], ["Of", (it) => it.subject], ["What", (it) => it.message, "prose"]];

function Alerts() {
  return html`
    <${Panel} title="Alerts" query=${useAlerts()} isWide>
      ${(/** @type {Json} */ { alerts, total }) => html`
        <${Table} name="Alerts" columns=${ALERTS} rows=${alerts} empty="There is no alert." />
        ${total > alerts.length && html`<${Note}>These are the first ${number(alerts.length)} of ${number(total)}.<//>`}`}
    <//>`;
}

/** @param {Json} curve */
function verdict({ verdict, deficit, expected, recent }) {
  if (verdict === "complete") return html`<p class="good">Complete: all ${number(expected)} expected clicks are known${deficit < 0 && `, and ${number(-deficit)} more`}.</p>`;
  const missing = `${counted(deficit, "click")} of ${number(expected)} ${deficit === 1 ? "is" : "are"} missing`;
  if (verdict === "late") return html`<p class="warning">Late: ${missing}, and more may still come.</p>`;
  return verdict && html`<p class="bad">Lost: ${missing}, and none has arrived since ${second(recent.since)}.</p>`;
}

/** @param {{isWide?: boolean}} props */
function Settling({ isWide }) {
  const [[typed, setTyped], [expected, setExpected]] = [useState(""), useState("")];
  const params = () => [...selectionParams(), ["expected", expected || undefined]];
  // The verdict turns from late to lost as time passes, without any epoch.
  const query = useQuery([selected(), expected], (get) => get("settling", params()), { seconds: 15, isSlow: true, isVolatile: expected !== "" });
  const tools = html`
    <form class="row" onSubmit=${submitting(() => setExpected(typed.replace(/\D/g, "")))}>
      <${Input} label="Clicks expected in this range" inputmode="numeric" pattern="\\s*(\\d+|\\d{1,3}([, ]\\d{3})+)\\s*" title="A whole number" value=${typed} onValue=${setTyped} />
      <button>Check</button>
    </form>`;
  /** @type {(now: number) => Column[]} */
  const columns = (now) => [
    ["Known within", (it) => it.after + (it.final ? "" : ", so far")], numbers("Clicks", "known"),
    ["Of those known now", (it) => percent(it.known / now), "number"], bars((it) => it.known / now),
  ];
  return html`
    <${Panel} title="Settling curve" query=${query} tools=${tools} isWide=${isWide}>
      ${(/** @type {Json} */ it) => html`
        <div role="status">${verdict(it)}</div>
        <${Table} name="Clicks by their delay" columns=${columns(it.now)} rows=${it.now > 0 ? it.curve : []} empty="There is no click in this range." />
        ${it.now > 0 && html`<${Note}>${counted(it.now, "click")} known now, voided ones included. The last came at ${second(it.last_arrived)}.<//>`}`}
    <//>`;
}

/** @param {Json} status */
function Lag({ epoch, role, shared_log: log, watermark, sources, sinks, storage, unapplied_files, applying }) {
  const behind = (/** @type {number | null} */ at) => (at === null ? "starting" : counted(epoch - at, "epoch"));
  const rows = [
    ...sources.map((/** @type {Json} */ it) => ({ ...it, lag: it.state ? `${counted(it.lag_records, "record")}, ${it.lag_seconds ?? "?"} s` : `last row ${second(it.last_arrived)}` })),
    ...unapplied_files.map((/** @type {Json} */ it) => ({ name: it.file, lag: "refused", problem: it.problem })),
    { name: "data folder", lag: "", problem: storage.state_problem },
    { name: "archive", lag: behind(storage.archived_epoch), problem: storage.archive_problem },
    ...(log ? [{ name: `shared log, as ${role} in term ${log.term}`, lag: `${log.lag_seconds.toFixed(1)} s`, problem: log.problem ?? log.checkpoint_problem }] : []),
    ...sinks.map((/** @type {Json} */ it) => ({ ...it, lag: behind(it.epoch) })),
  ];
  /** @type {Column[]} */
  const columns = [["Name", (it) => it.name], ["Behind", (it) => it.lag], ["State", (it) => html`<span class=${it.problem ? "bad wrapped" : "good"}>${it.problem ?? it.state ?? "ok"}</span>`]];
  return html`
    <${Figures} figures=${[["Epoch", number(epoch)], ["Settled until", minute(watermark)]]} />
    <${Warnings} warnings=${applying ? [`Writes wait for ${applying.cause}, which is ${applying.percent}% done.`] : []} />
    <${Table} name="Sources, stores and sinks" columns=${columns} rows=${rows} />`;
}

/** @param {Json} it */
function seamCheck(it) {
  const waiting = [...(it.archived < it.logged ? ["the archive"] : []), ...Object.keys(it.delivered).filter((sink) => it.delivered[sink] === null)];
  if (it.flags.length > 0) return html`<span class="bad">${it.flags.join("; ")}</span>`;
  return waiting.length > 0 ? html`<span class="quiet">on its way to ${waiting.join(", ")}</span>` : html`<span class="good">adds up</span>`;
}

/** @type {Column[]} */
const SEAMS = [
  ["Hour", (it) => minute(it.time)], ["Source", (it) => it.source],
  ...["Received", "Refused", "Rejected", "Duplicate", "Counted", "Archived"].map((title) => numbers(title, title.toLowerCase())), ["Check", seamCheck, "prose"],
];

function Seams() {
  const query = useQuery(selected(), (get) => get("seams", rangeParams()), { seconds: 10, isSlow: true, isVolatile: true });
  return html`
    <${Panel} title="Seams, by the hour of arrival" query=${query} isWide>
      ${(/** @type {Json} */ { rows }) => html`
        <${Table} name="Rows at each stage, whatever the filters" columns=${SEAMS} rows=${rows.toReversed()} rowKey=${(/** @type {Json} */ it) => `${it.time} ${it.source}`} empty="Nothing arrived in this range." />`}
    <//>`;
}

/** @type {Column[]} */
const BRIDGE = [
  ["Step", (it) => spaced(it.step)], numbers("Count", "count"), ["Of the step before", (it) => (it.ratio === null ? "" : percent(it.ratio)), "number"],
  ["Differences", (it) => Object.entries(it.differences).map(([reason, by]) => `${spaced(reason)} ${signed(by)}`).join(", "), "prose"],
];

function Bridge() {
  const query = useQuery(selected(), (get) => get("bridge", [...selectionParams(), ["limit", 0]]), { seconds: 30, isSlow: true });
  return html`
    <${Panel} title="From auctions won to beacons billed" query=${query} isWide>
      ${(/** @type {Json} */ { steps }) => html`<${Table} name="The steps of the bridge" columns=${BRIDGE} rows=${steps[0].count > 0 ? steps : []} empty="No auction was won in this range." />`}
    <//>`;
}
