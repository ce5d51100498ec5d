// Asks for a token.

import { Input, submitting } from "../components/controls.js";
import { Card, Failure, Note } from "../components/panel.js";
import { token } from "../lib/api.js";
import { html, useEffect, useState } from "../lib/preact.js";

/** `problem` says why the current token will not do. @param {{problem: string}} props */
export function SignIn({ problem }) {
  const [secret, setSecret] = useState("");
  useEffect(() => document.querySelector("input")?.focus(), []);
  return html`
    <h1>Sign in</h1>
    <${Card} title="This server needs a token">
      <${Note}>It is kept only in this tab.<//>
      ${token.value && html`<${Failure} error=${problem} />`}
      <form class="row" onSubmit=${submitting(() => token.set(secret.trim()))}>
        <${Input} label="Token" type="password" required pattern="\\s*[!-~]+\\s*" value=${secret} onValue=${setSecret} />
        <button class="primary">Sign in</button>
      </form>
    <//>`;
}
