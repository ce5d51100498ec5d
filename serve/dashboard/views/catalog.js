// The catalog: lists it, and changes it after a dry run.

import { Action, FilePicker, Input, Select, submitting } from "../components/controls.js";
import { FileZone, Moved } from "../components/moved.js";
import { Card, Note, Panel } from "../components/panel.js";
import { DryRun } from "../components/proposal.js";
import { Pager, Table, usePages } from "../components/table.js";
import { download } from "../lib/api.js";
import { counted, exactMoney, label, minute } from "../lib/format.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { useKept, useQuery } from "../lib/query.js";
import { context, may } from "../lib/server.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../components/table.js").Column} Column */

/** @type {Column[]} */
const LABELS = [["Ad", (it) => it.ad_id], ["Campaign", (it) => label(it.campaign_id)], ["Advertiser", (it) => label(it.advertiser_id)]];
const METHODS = [["PATCH", "Only the ads that it names"], ["PUT", "The whole catalog"]];

export const Catalog = () => html`${may("admin") && html`<${Upload} />`}<${List} />`;

function Upload() {
  const [file, setFile] = useState(/** @type {import("../components/controls.js").ChosenFile | undefined} */ (undefined));
  const [[method, setMethod], [tz, setTz]] = [useState("PATCH"), useState("")];
  /** @type {import("../components/proposal.js").Proposal | undefined} */
  const proposal = useMemo(() => file && {
    method, path: "catalog", params: [["tz", tz || undefined]], body: file.bytes,
    button: (tried) => (tried.changed_ads > 0 ? "Change the catalog" : null),
    // What a new price moves grows with the traffic, so only the catalog is expected to stay the same.
    gist: (tried) => tried.previous_epoch,
    figures: () => null,
    questions: (tried) => [tried.warnings.length > 0 && "Change it despite the warnings."],
  }, [file, method, tz]);
  const report = (/** @type {Json} */ answer, /** @type {boolean} */ isDone) => {
    const changes = `${counted(answer.changed_ads, "ad")}, and leaves ${counted(answer.ads, "ad")} in the catalog.`;
    if (answer.changed_ads === 0) return html`<p role="status">The catalog already has the rows of ${file?.name}, so nothing changes.</p>`;
    return html`
      <p role="status" class=${isDone ? "good" : ""}>${isDone ? `Applied ${file?.name}, which changes` : `A dry run of ${file?.name}, which changes`} ${changes}</p>
      <${Moved} answer=${answer} labels=${LABELS} />`;
  };
  return html`
    <${Card} title="Change the catalog" isWide>
      <${FilePicker} label="Drop a catalog here, or choose one" file=${file} onFile=${setFile} />
      <div class="row"><${Select} label="It replaces" value=${method} options=${METHODS} onValue=${setMethod} /><${FileZone} value=${tz} onValue=${setTz} /></div>
      ${proposal ? html`<${DryRun} proposal=${proposal}>${report}<//>`
        : html`<${Note}>A row has an ad_id, and any of from, campaign_id, advertiser_id, price, pricing and currency. Past counts follow a change, so a dry run shows here first.<//>`}
    <//>`;
}

function List() {
  const [[typed, setTyped], [ad, setAd]] = [useState(""), useState("")];
  const pages = usePages(ad);
  const query = useKept(useQuery([ad, pages.cursor], (get) => get("catalog", [["ad_id", ad || undefined], ["after", pages.cursor], ["limit", 50]]), { seconds: 2 }));
  /** @type {Column[]} */
  const columns = [
    ...LABELS, ["From", (it) => (it.from ? minute(it.from) : "always")],
    ...context().dimensions.map((/** @type {string} */ name) => [name, (/** @type {Json} */ it) => it[name]]),
    ["Price", (it) => (it.price ? exactMoney(it.price, it.currency || context().currencies[0]) : ""), "number"], ["Pricing", (it) => it.pricing],
  ];
  const tools = html`
    <form class="row" onSubmit=${submitting(() => setAd(typed.trim()))}>
      <${Input} label="Find an ad by its id" type="search" value=${typed} onValue=${(/** @type {string} */ text) => [setTyped(text), text || setAd("")]} /><button>Find</button>
    </form>`;
  const save = () => download(["catalog", context().time.slice(0, 10), context().advertiser_id], "catalog", []);
  return html`
    <${Panel} title="Ads" query=${query} tools=${tools} isWide>
      ${(/** @type {Json} */ { rows, more }) => html`
        <${Table} name="The catalog's rows" columns=${columns} rows=${rows} rowKey=${(/** @type {Json} */ it) => `${it.ad_id} ${it.from}`} isTall
          empty=${ad ? "The catalog does not have this ad." : "The catalog has no ads."} />
        <${Pager} previous=${pages.previous} next=${more && (() => pages.next(rows.at(-1).ad_id))}>${rows.length > 0 && html`<${Action} work=${save}>Export the catalog<//>`}<//>`}
    <//>`;
}
