// The corrections view: tries a diff file, applies it, and lists and reverts corrections.

import { Action, FilePicker, Input } from "../components/controls.js";
import { FileZone, Moved } from "../components/moved.js";
import { Card, Note, Panel } from "../components/panel.js";
import { DryRun } from "../components/proposal.js";
import { Pager, Table, actions, usePages } from "../components/table.js";
import { change } from "../lib/api.js";
import { counted, minute, second } from "../lib/format.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { useKept, useQuery } from "../lib/query.js";
import { may } from "../lib/server.js";

/** @typedef {import("../lib/api.js").Json} Json */

/** @type {import("../components/table.js").Column[]} */
const LABELS = [["Ad", (it) => it.ad_id], ["Minute", (it) => minute(it.time)]];

export function Corrections() {
  const [reverted, setReverted] = useState(/** @type {Json | null} */ (null));
  return html`
    ${may("admin") && html`<${Upload} />`}
    <${List} onReverted=${setReverted} />
    ${reverted && html`<${Card} title=${`Reverted ${reverted.id}`} isWide><div role="status"><${Moved} answer=${reverted} labels=${LABELS} /></div><//>`}`;
}

/** Returns some of `ids`, for a sentence. @param {string[]} ids @param {number} all */
const examples = (ids, all = ids.length) => ids.slice(0, 5).join(", ") + (all > 5 ? " and more" : "");

/**
 * Returns the proposal to apply a diff file under the id that its dry run shows.
 * @param {Promise<BodyInit>} body @param {import("../lib/api.js").Params} params @returns {import("../components/proposal.js").Proposal}
 */
export function correctionProposal(body, params) {
  return {
    method: "POST", path: "corrections", params, body,
    button: (tried) => (tried.status === "dry_run" ? "Apply" : null),
    gist: (tried) => [tried.status, tried.same_as, tried.revived, tried.unknown],
    // What a block moves grows with the traffic, so a file of blocks alone is not expected to stay the same.
    figures: ({ contents, moved, moved_cost }) => Object.entries(contents).some(([kind, rows]) => kind !== "blocks" && rows > 0) && [moved, moved_cost],
    questions: (tried) => [
      tried.same_as.length > 0 && `The same rows are already in force as ${examples(tried.same_as)}. Apply them a second time.`,
      tried.revived > 0 && `This brings back ${counted(tried.revived, "voided event")}: ${examples(tried.revived_ids, tried.revived)}. Count them again.`,
      // Each of the two questions above has a warning that says the same.
      tried.warnings.length > Number(tried.same_as.length > 0) + Number(tried.revived > 0) && "Apply it despite the warnings.",
    ],
    guards: (tried) => [["expect", tried.digest]],
  };
}

/** Shows the answer to a correction of the rows that `subject` names. @param {{answer: Json, subject: string}} props */
export function Corrected({ answer, subject }) {
  const outcome = {
    dry_run: `A dry run of ${subject}. Nothing has changed yet.`,
    applied: `Applied ${subject} as ${answer.id}.`,
    already_applied: `The rows of ${subject} were already applied as ${answer.id}, so nothing moves. To apply them a second time, give them a new id.`,
  }[/** @type {string} */ (answer.status)];
  return html`
    <p role="status" class=${answer.status === "applied" ? "good" : ""}>${outcome}</p>
    <${Note}>It has ${contents(answer.contents)}${answer.replaces && `, and replaces ${answer.replaces}`}.
      ${answer.unknown > 0 && ` No event has the id of ${counted(answer.unknown, "void")}: ${examples(answer.unknown_ids, answer.unknown)}.`}<//>
    ${answer.status !== "already_applied" && html`<${Moved} answer=${answer} labels=${LABELS} />`}`;
}

function Upload() {
  const [file, setFile] = useState(/** @type {import("../components/controls.js").ChosenFile | undefined} */ (undefined));
  const [[id, setId], [replaces, setReplaces], [tz, setTz]] = [useState(""), useState(""), useState("")];
  const params = Object.entries({ id: id.trim(), replaces: replaces.trim(), tz }).filter(([, value]) => value);
  const proposal = useMemo(() => file && correctionProposal(file.bytes, params), [file, JSON.stringify(params)]);
  return html`
    <${Card} title="Apply a diff file" isWide>
      <${FilePicker} label="Drop a diff file here, or choose one" file=${file} onFile=${setFile} />
      <div class="row">
        <${Input} label="Its id" placeholder="A hash of its rows" value=${id} onValue=${setId} />
        <${Input} label="It replaces" placeholder="No other correction" value=${replaces} onValue=${setReplaces} />
        <${FileZone} value=${tz} onValue=${setTz} />
      </div>
      ${file && proposal
        ? html`<${DryRun} proposal=${proposal}>${(/** @type {Json} */ answer) => html`<${Corrected} answer=${answer} subject=${file.name} />`}<//>`
        : html`<${Note}>A dry run shows here first. Nothing changes until you apply it.<//>`}
    <//>`;
}

/** Describes a correction's rows by kind, such as "2 voids, 1 assert". @param {Record<string, number>} counts */
const contents = (counts) => Object.entries(counts).filter(([, rows]) => rows > 0).map(([kind, rows]) => counted(rows, kind.slice(0, -1))).join(", ");

/** @param {{onReverted: (answer: Json) => void}} props */
function List({ onReverted }) {
  const pages = usePages(null);
  const query = useKept(useQuery([pages.cursor], (get) => get("corrections", [["order", "desc"], ["after", pages.cursor], ["limit", 50]])));
  const revert = (/** @type {Json} */ { id }) => html`
    <${Action} aria-label=${`Revert ${id}`} question=${`Revert ${id}? Its id cannot be used again.`}
      work=${async () => onReverted(await change("DELETE", `corrections/${encodeURIComponent(id)}`))}>Revert<//>`;
  const columns = [
    ["Id", (/** @type {Json} */ it) => it.id], ["Arrived", (/** @type {Json} */ it) => second(it.arrived)], ["By", (/** @type {Json} */ it) => it.by],
    ["Rows", (/** @type {Json} */ it) => contents(it.contents)], ["Status", (/** @type {Json} */ it) => it.status + (it.reverted_by ? ` by ${it.reverted_by}` : "")],
    may("admin") && actions((it) => it.status === "applied" && revert(it)),
  ];
  return html`
    <${Panel} title="History" query=${query} isWide>
      ${(/** @type {Json} */ { corrections, more }) => html`
        <${Table} name="Corrections, newest first" columns=${columns} rows=${corrections} rowKey=${(/** @type {Json} */ it) => it.id} empty="No correction has been applied." />
        <${Pager} previous=${pages.previous} next=${more && (() => pages.next(corrections.at(-1).epoch))} />`}
    <//>`;
}
