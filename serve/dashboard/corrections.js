// The corrections view: uploads, lists and reverts corrections. A diff file always gets a dry run before it is applied.

import { ask } from "./api.js";
import { Panel, action, figures, h, labeled, mark, minute, money, note, number, second, signed, spaced, table } from "./dom.js";

/** @typedef {import("./api.js").Json} Json */

/** @param {AbortSignal} signal */
export function corrections(signal) {
  const [outcome, list] = [new Panel("What it moves", true), new Panel("Corrections", true)];
  const input = h("input", { type: "file" });
  const name = h("input", { placeholder: "A hash of its rows", autocomplete: "off" });
  /**
   * The bytes of the file that was previewed, kept so that exactly these are applied.
   * @type {ArrayBuffer | undefined}
   */
  let body;
  const post = (/** @type {boolean} */ isDry) => ask("corrections", [["id", name.value.trim()], ["dry_run", String(isDry)]], { method: "POST", body });
  const finish = async (/** @type {Promise<Json>} */ answer) => {
    outcome.show(...report(await answer));
    await list.load(listed);
  };
  const tryIt = () => outcome.load(async () => {
    outcome.show(note("Trying it…"));
    const answer = await post(true);
    const apply = action("Apply", () => finish(post(false)), "primary");
    return [...report(answer), answer.status === "dry_run" && h("div", { className: "actions" }, apply)];
  });
  const take = async () => {
    body = await input.files?.[0]?.arrayBuffer();
    if (body) tryIt();
  };
  const revert = async (/** @type {string} */ id) => {
    if (confirm(`Revert ${id}? Its id cannot be used again.`)) await finish(ask(`corrections/${encodeURIComponent(id)}`, [], { method: "DELETE" }));
  };
  const listed = async () => [table(
    [
      ["Id", (it) => it.id], ["Arrived", (it) => second(it.arrived)], ["Rows", (it) => contents(it.contents)], ["Status", (it) => it.status],
      ["", (it) => it.status === "applied" && action("Revert", () => revert(it.id))],
    ],
    await newest(),
    "None has been applied.",
  )];

  const form = h("form", { className: "drop" }, labeled("Drop a diff file here, or choose one", input), labeled("Its id", name));
  input.onchange = take;
  name.onchange = () => body && tryIt();
  form.onsubmit = (event) => event.preventDefault();
  form.ondragover = form.ondragleave = (event) => [event.preventDefault(), form.classList.toggle("over", event.type === "dragover")];
  form.ondrop = (event) => {
    event.preventDefault();
    form.classList.remove("over");
    input.files = event.dataTransfer?.files ?? null;
    take();
  };
  outcome.show(note("A dry run shows here first. Nothing changes until you apply it."));
  return [form, outcome.element, list.poll(signal, 10, listed)];
}

/** Fetches the latest 1,000 corrections, newest first. */
async function newest() {
  /** @type {Json[]} */
  let all = [];
  for (let more = true; more; ) {
    const page = await ask("corrections", [["after", String(all.at(-1)?.epoch ?? 0)]]);
    [all, more] = [[...all, ...page.corrections].slice(-1000), page.more];
  }
  return all.reverse();
}

/** Describes a correction's rows by kind, such as "2 voids, 1 assert". @param {Record<string, number>} counts */
function contents(counts) {
  return Object.entries(counts).filter(([, rows]) => rows > 0).map(([sort, rows]) => `${number(rows)} ${rows === 1 ? sort.slice(0, -1) : sort}`).join(", ");
}

/** Returns the elements that show what a correction changes. @param {Json} answer */
function report({ id, status, moved, rows, rows_moved, warnings }) {
  return [
    h("p", { role: "status" }, mark(status === "applied" ? "good" : "", spaced(status)), `: ${id}`),
    figures([["Clicks", signed(moved.clicks)], ["Billable", signed(moved.billable_clicks)], ["Cost", money(moved.cost)], ["Ad-minutes", number(rows_moved)]]),
    ...warnings.map((/** @type {string} */ warning) => h("p", { className: "bad" }, warning)),
    table(
      [
        ["Ad", (it) => it.ad_id], ["Time", (it) => minute(it.time)], ["Clicks", (it) => signed(it.clicks), "number"],
        ["Invalid", (it) => signed(it.invalid_clicks), "number"], ["Cost", (it) => money(it.cost), "number"],
      ],
      rows,
      "No count moves.",
    ),
  ];
}
