// The rejected rows, with who sent them, by reason and a page at a time.

import { Select } from "../components/controls.js";
import { Note, Panel } from "../components/panel.js";
import { Pager, Table, usePages } from "../components/table.js";
import { counted, number, second, spaced } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { useKept, useQuery } from "../lib/query.js";

/** @typedef {import("../lib/api.js").Json} Json */

/** @param {Json} it */
function sender(it) {
  if (it.partition !== null) return `${it.source}, partition ${it.partition}, offset ${it.offset}`;
  return `${it.sender ?? it.file ?? it.source}${it.line > 0 ? `, line ${it.line}` : ""}`;
}

/** @type {import("../components/table.js").Column[]} */
const COLUMNS = [
  ["Arrived", (it) => second(it.arrived)], ["Sender", sender], ["Reason", (it) => spaced(it.reason)], ["Why", (it) => it.message, "prose"],
  ["Row", (it) => html`<code>${it.row}</code>`, "prose"],
];

export function DeadLetters() {
  const [reason, setReason] = useState("");
  const pages = usePages(reason);
  const query = useKept(useQuery([reason, pages.cursor], (get) => get("rejects", [["reason", reason || undefined], ["cursor", pages.cursor], ["limit", 25]])));
  const { total = 0, reasons = {} } = query.data ?? {};
  const options = [["", `All (${number(total)})`], ...Object.entries(reasons).map(([name, rows]) => [name, `${spaced(name)} (${number(rows)})`])];
  const tools = total > 0 && html`<div class="row"><${Select} label="Reason" value=${reason} options=${options} onValue=${setReason} /></div>`;
  return html`
    <${Panel} title="Dead letters" query=${query} tools=${tools} isWide>
      ${(/** @type {Json} */ { rejects, cursor, total, kept }) => html`
        <${Table} name="Rejected rows, newest first" columns=${COLUMNS} rows=${rejects} empty=${total > 0 ? "None of these rows is still kept." : "No row has been rejected."} />
        <${Pager} previous=${pages.previous} next=${cursor && (() => pages.next(cursor))} />
        ${total > kept && html`<${Note}>Of ${counted(total, "rejected row")}, the latest ${number(kept)} are kept.<//>`}`}
    <//>`;
}
