// Invalid traffic by reason, publisher and network over time, the blocking of a network, and what the model has scored.

import { bucketing } from "../components/chart.js";
import { Figures, Input, submitting } from "../components/controls.js";
import { Card, Failure, Note, Panel, Warnings } from "../components/panel.js";
import { DryRun } from "../components/proposal.js";
import { Table, actions, bars, numbers } from "../components/table.js";
import { Totals } from "../components/totals.js";
import { label, minute, number, percent, spaced } from "../lib/format.js";
import { html, useEffect, useMemo, useRef, useState } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { filters, range, rangeParams, selected, selectionParams, viewUrl, zone } from "../lib/selection.js";
import { may } from "../lib/server.js";
import { Corrected, correctionProposal } from "./corrections.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../components/table.js").Column} Column */
/** @typedef {{network: string, fromMs: number}} Block */

const LISTED = 15;

export function Invalid() {
  const [block, setBlock] = useState(/** @type {Block | null} */ (null));
  const propose = (/** @type {string} */ network) => setBlock({ network, fromMs: range().from });
  return html`
    <${Totals} title="Totals" metrics=${["clicks", "invalid_clicks", "impressions", "invalid_impressions"]} />
    <${Ranking} title="By reason" by="reason" name=${["Reason", (/** @type {Json} */ it) => spaced(it.reason)]} />
    <${Ranking} title="By publisher" by="publisher_id"
      name=${["Publisher", (/** @type {Json} */ it) => html`<a href=${viewUrl("invalid", { publisher_id: it.publisher_id })}>${label(it.publisher_id)}</a>`]} />
    ${may("read") && html`<${Networks} onBlock=${propose} />`}
    ${may("admin") && html`<${Blocking} block=${block} onBlock=${propose} />`}
    ${may("read") && html`<${Model} />`}`;
}

/** Returns the parameters that divide the range into buckets. */
const buckets = () => [["step", bucketing()[0]], ["tz", zone()]];

/** Returns the column that draws each row's `times`, which holds a count for the start of each bucket. @param {Json} span @returns {Column} */
function overTime({ from, to }) {
  const [start, end, [, unit, , stepMs]] = [Date.parse(from), Date.parse(to), bucketing()];
  const cell = (/** @type {Json} */ { times }) => {
    const entries = /** @type {[string, number][]} */ (Object.entries(times).filter(([, count]) => count > 0));
    const peak = entries.reduce((most, it) => (it[1] > most[1] ? it : most), entries[0]);
    const bar = (/** @type {[string, number]} */ [time, count]) => {
      const height = Math.max(count / peak[1], 0.06);
      return html`<rect x=${(Date.parse(time) - start) / (end - start)} width=${(0.8 * stepMs) / (end - start)} y=${1 - height} height=${height} />`;
    };
    return peak && html`<svg class="trend" viewBox="0 0 1 1" preserveAspectRatio="none" role="img"><title>At most ${number(peak[1])}, in the ${unit} from ${minute(peak[0])}</title>${entries.map(bar)}</svg>`;
  };
  return [`By ${unit}`, cell];
}

/** @type {Column} */
const SHARE = ["Of its clicks", (it) => percent(it.invalid_clicks / it.clicks), "number"];

/** Lists the values of `by` with the most invalid clicks. @param {{title: string, by: string, name: Column}} props */
function Ranking({ title, by, name }) {
  const query = useQuery(selected(), async (get) => {
    const top = await get("table", [...selectionParams(), ["by", by], ["metrics", "invalid_clicks,clicks"], ["sort", "invalid_clicks"], ["limit", LISTED]]);
    const rows = top.rows.filter((/** @type {Json} */ it) => it.invalid_clicks > 0);
    const only = by === "reason" ? filters() : [...filters().filter(([other]) => other !== by), ...rows.map((/** @type {Json} */ it) => [by, it[by]])];
    const series = rows.length > 0 ? (await get("counts", [...rangeParams(), ...only, ...buckets(), ["by", by], ["metrics", "invalid_clicks"]])).rows : [];
    const times = (/** @type {Json} */ row) => Object.fromEntries(series.filter((/** @type {Json} */ it) => it[by] === row[by]).map((/** @type {Json} */ it) => [it.time, it.invalid_clicks]));
    return { ...top, rows: rows.map((/** @type {Json} */ row) => ({ ...row, times: times(row) })) };
  }, { seconds: 3 });
  return html`
    <${Panel} title=${title} query=${query}>
      ${(/** @type {Json} */ it) => html`
        <${Table} name=${`Invalid clicks ${title.toLowerCase()}`} columns=${[name, numbers("Invalid", "invalid_clicks"), by !== "reason" && SHARE, overTime(it)]}
          rows=${it.rows} rowKey=${(/** @type {Json} */ row) => row[by]} empty="No click in this range is invalid." />
        <${Warnings} warnings=${by === "reason" ? it.warnings : []} />`}
    <//>`;
}

/** @param {{onBlock: (network: string) => void}} props */
function Networks({ onBlock }) {
  const query = useQuery(selected(), (get) => get("networks", [...selectionParams(), ...buckets(), ["n", LISTED]]), { seconds: 10, isSlow: true });
  const columns = (/** @type {Json} */ span) => [
    ["Network", (/** @type {Json} */ it) => it.network], numbers("Invalid", "invalid_clicks"), SHARE,
    ["Reasons", (/** @type {Json} */ it) => Object.keys(it.reasons).map(spaced).join(", ")], overTime(span),
    may("admin") && actions((it) => html`<button aria-label=${`Block ${it.network}`} onClick=${() => onBlock(it.network)}>Block…</button>`),
  ];
  return html`
    <${Panel} title="By network" query=${query} isWide>
      ${(/** @type {Json} */ it) => html`
        <${Table} name="Invalid clicks by network" columns=${columns(it)} rows=${it.rows} rowKey=${(/** @type {Json} */ row) => row.network} empty="No invalid click in this range has an address." />`}
    <//>`;
}

/** @param {{block: Block | null, onBlock: (network: string) => void}} props */
function Blocking({ block, onBlock }) {
  const [[typed, setTyped], form] = [useState(""), useRef(/** @type {HTMLElement | null} */ (null))];
  const row = block && JSON.stringify({ block_ip: block.network, from: new Date(block.fromMs).toISOString(), diff: 1 });
  const proposal = useMemo(() => row && correctionProposal(Promise.resolve(row), []), [block]);
  useEffect(() => {
    setTyped(block?.network ?? "");
    if (block) form.current?.querySelector("input")?.focus();
  }, [block]);
  return html`
    <${Card} title="Block a network" isWide>
      <form class="row" ref=${form} onSubmit=${submitting(() => onBlock(typed.trim()))}>
        <${Input} label="Address or network" required placeholder="203.0.113.0/24" value=${typed} onValue=${setTyped} />
        <button>Try it</button>
      </form>
      ${block && proposal && typed.trim() === block.network
        ? html`
          <${Note}>All its clicks from ${minute(block.fromMs)} on become invalid, whatever the filters. To end the block, revert it under Corrections.<//>
          <${DryRun} proposal=${proposal}>${(/** @type {Json} */ answer) => html`<${Corrected} answer=${answer} subject=${`the block of ${block.network}`} />`}<//>`
        : html`<${Note}>A block starts where the selected range does. A dry run shows here first.<//>`}
    <//>`;
}

function Model() {
  const query = useQuery(null, (get) => get("model"), { seconds: 3, isVolatile: true });
  const columns = (/** @type {number} */ all) => [["Score", (/** @type {Json} */ it) => it.range], numbers("Clicks", "clicks"), bars((it) => it.clicks / all)];
  const tenth = (/** @type {number} */ clicks, /** @type {number} */ index) => ({ range: `${(index / 10).toFixed(1)} to ${((index + 1) / 10).toFixed(1)}`, clicks });
  return html`
    <${Panel} title="The model" query=${query} isWide>
      ${(/** @type {Json} */ { model }) => (!model ? html`<${Note}>This server has no model.<//>` : html`
        <${Figures} figures=${[
          ["Model", model.name, model.shadow ? "In shadow: no bill moves" : "Its scores are logged"], ["Scored", number(model.scored), `until ${minute(model.scored_until)}`],
          [`At ${model.threshold} or more`, number(model.flagged), percent(model.flagged / model.scored)],
        ]} />
        ${model.problem && html`<${Failure} error=${model.problem} />`}
        <${Table} name="Clicks by score" columns=${columns(model.scored)} rows=${model.scored > 0 ? model.tenths.map(tenth) : []} empty="No minute has settled yet." />
        <${Note}>These are all clicks since the server started, whatever the range and the filters.<//>`)}
    <//>`;
}
