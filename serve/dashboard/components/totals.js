// Shows the totals of a selection beside those of the period before.

import { METRICS, MISSING, growth, money, span } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { useQuery } from "../lib/query.js";
import { filters, range, rangeParams, selected, selectionParams } from "../lib/selection.js";
import { context } from "../lib/server.js";
import { Figures } from "./controls.js";
import { Failure, Note, Panel, Warnings } from "./panel.js";

/** @typedef {import("../lib/api.js").Json} Json */

/** @param {{title: string, metrics: string[]}} props */
export function Totals({ title, metrics }) {
  const asked = ["metrics", metrics.join()];
  const now = useQuery(selected(), (get) => get("table", [...selectionParams(), asked]));
  const before = useQuery(selected(), (get) => get("table", [...rangeParams(range().before), ...filters(), asked]), { seconds: 10 });
  return html`
    <${Panel} title=${title} query=${now} isWide>
      ${(/** @type {Json} */ data) => html`
        <${Figures} figures=${metrics.flatMap((metric) => figures(metric, data, before.error ? undefined : before.data))} />
        <${Warnings} warnings=${data.warnings?.filter(isNews)} />
        ${before.error ? html`<${Failure} error=${`The period before cannot be shown: ${before.error.message}`} />`
          : html`<${Note}>The period before is ${before.data ? span({ from: before.data.from ?? 0, to: before.data.to ?? 0 }) : "loading"}.<//>`}`}
    <//>`;
}

/** Returns whether a warning is about the data. That the rules are off is a choice, which needs no alarm. @param {string} warning */
export const isNews = (warning) => !warning.includes("while the rules are off");

/** Returns a metric's figures. Money has one for each currency. @param {string} metric @param {Json} now @param {Json} [before] */
function figures(metric, now, before) {
  const [title, format] = METRICS[metric];
  const figure = (/** @type {string} */ name, /** @type {string} */ currency, /** @type {any} */ value, /** @type {any} */ earlier) => {
    const remark = before ? `${value === null ? MISSING : growth(value, earlier)}\nwas ${format(earlier, currency)}` : "\u00a0\n\u00a0";
    return [name, format(value, currency), remark];
  };
  if (format !== money) return [figure(title, "", now.total[metric], before?.total[metric])];
  const currencies = [...new Set(Object.keys({ ...now.costs, ...before?.costs }))].sort();
  // A row's ratios may include events without a price, which count under the deployment's currency.
  const of = (/** @type {Json | undefined} */ answer, /** @type {string} */ code) =>
    answer?.rows.find((/** @type {Json} */ row) => row.currency === code)?.[metric] ?? (metric === "cost" ? "0" : null);
  const filtered = filters().find(([name]) => name === "currency")?.[1].toUpperCase();
  const shown = currencies.length > 0 ? currencies : [/^[A-Z]{3}$/.test(filtered ?? "") ? filtered : context().currencies[0]];
  return shown.map((code) => figure(shown.length > 1 ? `${title} in ${code}` : title, code, of(now, code), of(before, code)));
}
