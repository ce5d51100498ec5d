// The first-run view, which says how to send events. The overview takes its place once one has been counted.

import { Card, Note } from "../components/panel.js";
import { token } from "../lib/api.js";
import { html } from "../lib/preact.js";
import { DeadLetters } from "./dead-letters.js";

export function Welcome() {
  const server = new URL(".", location.href).href.replace(/\/$/, "");
  const header = token.value ? ` \\\n  -H "Authorization: Bearer $CLICKTALLY_TOKEN"` : "";
  const click = `curl ${server}/v1/clicks${header} \\\n  -d '{"click_id": "first", "ad_id": "shoes", "ts": '$(date +%s)'}'`;
  return html`
    <${Card} title="Send your first clicks" isWide>
      <p>No event has been counted yet. This page shows the counts as soon as one is.</p>
      ${token.value && html`<p>Set <code>CLICKTALLY_TOKEN</code> to a token that has the ingest scope.</p>`}
      <h3>Post one click</h3>
      <pre tabindex="0">${click}</pre>
      <${Note}>A click needs an id, an ad and a time. It counts once, however often it is sent.<//>
      <h3>Send a file</h3>
      <pre tabindex="0">clicktally inspect clicks.csv${"\n"}clicktally send clicks.csv --url ${server}</pre>
      <${Note}>The file may be CSV, JSON, Parquet, Avro or a web server's log. <code>inspect</code> suggests the flags for its columns.<//>
      <h3>Keep it coming</h3>
      <p>Start the server with <code>--watch FOLDER</code> to count the files that land there, or name a Kafka topic in its settings.</p>
      <${Note}>To look around first, run <code>clicktally demo</code>.<//>
    <//>
    <${DeadLetters} />`;
}
