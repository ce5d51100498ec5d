// The controls for the range, the zone and the filters. They change only the address.

import { label, span } from "../lib/format.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { RANGES } from "../lib/ranges.js";
import { NO_RANGE, askedRange, askedZone, dimensions, filters, rangeParams, zone } from "../lib/selection.js";
import { context } from "../lib/server.js";
import { address, go, url } from "../lib/url.js";
import { MINUTE, instant, localTime, withOffset } from "../lib/zones.js";
import { Input, Select, ValueInput, submitting } from "./controls.js";
import { Failure } from "./panel.js";

/** Changes the selection. The address then names its zone, and a table starts at its first page. @param {import("../lib/url.js").Changes} changes */
const select = (changes) => go(url({ tz: zone(), page: null, ...changes }));

/** Returns the changes that select a fixed range. @param {number} from @param {number} to */
export const fixedRange = (from, to) => ({ ...NO_RANGE, from: withOffset(from, zone()), to: withOffset(to, zone()), tz: zone() });

export function SelectionBar() {
  const [params, range] = [address.value, askedRange()];
  const isFixed = !params.has("range") && (params.has("from") || params.has("to"));
  const chosen = isFixed ? "" : params.has("range") ? `range=${params.get("range")}` : `last=${params.get("last") ?? "1h"}`;
  const other = chosen && !Object.hasOwn(RANGES, chosen) ? [[chosen, chosen.replace("last=", "Last ").replace("range=", "")]] : [];
  const now = Date.parse(context().now) + MINUTE;
  const { from, to } = typeof range === "string" ? { from: now - 60 * MINUTE, to: now } : range;
  const choose = (/** @type {string} */ query) => select(query ? { ...NO_RANGE, ...Object.fromEntries(new URLSearchParams(query)) } : fixedRange(from, to));
  return html`
    <div class="selection" role="search" aria-label="Range and filters">
      <div class="row">
        <${Select} label="Range" value=${chosen} options=${[...Object.entries(RANGES), ...other, ["", "From and to…"]]} onValue=${choose} />
        ${useMemo(() => html`<${ZoneSelect} />`, [zone()])}
        ${isFixed && html`<${Edges} key=${[params.get("from"), params.get("to"), zone()].join()} from=${from} to=${to} />`}
        <${NewFilter} within=${rangeParams({ from, to })} />
      </div>
      <div class="row chips">
        ${typeof range !== "string" && html`<span class="quiet">${span(range)}</span>`}
        ${filters().map(([name, value]) => html`<${Chip} key=${`${name}=${value}`} name=${name} value=${value} />`)}
      </div>
      ${askedZone() !== zone() && html`<${Failure} error=${`“${askedZone()}” is not a time zone that this browser knows, so times are in UTC.`} />`}
      ${typeof range === "string" && html`<${Failure} error=${range} />`}
    </div>`;
}

function ZoneSelect() {
  const zones = new Set([context().tz, Intl.DateTimeFormat().resolvedOptions().timeZone, "UTC", ...Intl.supportedValuesOf("timeZone"), zone()]);
  const options = [...zones].map((name) => [name, name.replaceAll("_", " ")]);
  return html`<${Select} label="Time zone" value=${zone()} options=${options} onValue=${(/** @type {string} */ tz) => select({ tz })} />`;
}

/** @param {{from: number, to: number}} props */
function Edges(props) {
  const text = (/** @type {number} */ ms) => localTime(ms, zone()).slice(0, 16).replace(" ", "T");
  const [[from, setFrom], [to, setTo]] = [useState(text(props.from)), useState(text(props.to))];
  // A local time occurs twice when the clocks go back, so an end that was not edited keeps its instant.
  const read = (/** @type {string} */ typed, /** @type {number} */ ms) => (typed === text(ms) ? ms : instant(typed, zone()));
  const common = { type: "datetime-local", required: true, min: "1971-01-01T00:00", max: "8999-01-01T00:00" };
  return html`
    <form class="row" onSubmit=${submitting(() => select(fixedRange(read(from, props.from), read(to, props.to))))}>
      <${Input} label="From" value=${from} onValue=${setFrom} ...${common} />
      <${Input} label="Until" value=${to} onValue=${setTo} ...${common} />
      <button>Show</button>
    </form>`;
}

/** @param {{within: import("../lib/api.js").Params}} props */
function NewFilter({ within }) {
  const [[name, setName], [value, setValue]] = [useState("ad_id"), useState("")];
  const add = () => {
    select({ [name]: [...new Set([...address.value.getAll(name), value.trim()])] });
    setValue("");
  };
  return html`
    <form class="row" onSubmit=${submitting(add)}>
      <${Select} label="Filter by" value=${name} options=${Object.entries(dimensions())} onValue=${setName} />
      <${ValueInput} label="Value" required dimension=${name} within=${within} value=${value} onValue=${setValue} />
      <button>Add filter</button>
    </form>`;
}

/** @param {{name: string, value: string}} props */
function Chip({ name, value }) {
  const [text, others] = [`${dimensions()[name]}: ${label(value)}`, address.value.getAll(name).filter((it) => it !== value)];
  return html`<a class="chip" href=${url({ [name]: others, page: null })} aria-label=${`Remove the filter ${text}`}>${text} ×</a>`;
}
