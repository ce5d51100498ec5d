// Shows the dry run of a change, and then makes exactly that change. Corrections, the catalog, invoices and the close of
// a day all go through it.
//
// A proposal never changes. Its dry run, its answered questions and its button all belong to it, so none of them can
// outlast an edit of the form that it came from.

import { ask, change } from "../lib/api.js";
import { html, useEffect, useRef, useState } from "../lib/preact.js";
import { Checkbox, useWork } from "./controls.js";
import { Failure, Note, Warnings } from "./panel.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../lib/api.js").Params} Params */

/**
 * @typedef {object} Proposal
 * @property {string} method
 * @property {string} path
 * @property {Params} params
 * @property {Promise<BodyInit>} [body]
 * @property {(tried: Json) => string | null} button The text of the button, or null if there is nothing to do.
 * @property {(tried: Json) => unknown} gist What must still hold when the change is made.
 * @property {(tried: Json) => unknown} figures What must hold too, unless the user has seen it change and accepts that.
 * @property {(tried: Json) => (string | false)[]} [questions] What must be agreed to first.
 * @property {(tried: Json) => Params} [guards] More parameters for the real request.
 */
/** @typedef {{proposal: Proposal, children: (answer: Json, isDone: boolean) => import("../lib/preact.js").Content}} Props */

const DRIFT = "Go ahead even if new traffic changes the figures again.";

/** @type {WeakMap<Proposal, number>} */
const keys = new WeakMap();
let proposals = 0;

/** `children` renders an answer: first that of the dry run, and then the real one. @param {Props} props */
export function DryRun(props) {
  if (!keys.has(props.proposal)) keys.set(props.proposal, ++proposals);
  return html`<${Attempt} key=${keys.get(props.proposal)} ...${props} />`;
}

/** @param {Props} props */
function Attempt({ proposal, children }) {
  const { method, path, params, body, button, gist, figures, questions, guards } = proposal;
  const [{ answer, isDone, hasChanged }, setState] = useState(/** @type {{answer?: Json, isDone?: boolean, hasChanged?: boolean}} */ ({}));
  const [[agreed, setAgreed], [run, isBusy, error]] = [useState(/** @type {string[]} */ ([])), useWork()];
  const [wanted, outcome] = [useRef(new AbortController()).current, useRef(/** @type {HTMLElement | null} */ (null))];
  const tryIt = async () => ask(path, [...params, ["dry_run", true]], { method, body: await body, signal: wanted.signal });
  const preview = () => run(async () => setState({ answer: await tryIt() }));
  useEffect(() => {
    preview();
    return () => wanted.abort();
  }, []);
  useEffect(() => void ((isDone || hasChanged) && !isBusy && outcome.current?.focus()), [isBusy]);
  if (!answer) {
    return error ? html`<${Failure} error=${error} /><div class="actions"><button onClick=${preview}>Try again</button></div>` : html`<${Note}>Trying it…<//>`;
  }

  /** Returns what must not change. Warnings count without their numbers, which grow with the traffic. @param {Json} tried */
  const binding = (tried) => JSON.stringify([
    button(tried), questions?.(tried), tried.warnings?.map((/** @type {string} */ it) => it.replace(/[\d,.]+/g, "")), gist(tried), !agreed.includes(DRIFT) && figures(tried),
  ]);
  const apply = async () => {
    // Others may have made changes since the dry run, so it is repeated.
    const again = await tryIt();
    if (binding(again) !== binding(answer)) {
      setAgreed([]);
      return setState({ answer: again, hasChanged: true });
    }
    setState({ answer: await change(method, path, [...params, ...(guards?.(answer) ?? [])], await body), isDone: true });
  };
  const [text, asked] = [!isDone && button(answer), (questions?.(answer) ?? []).filter((question) => question !== false)];
  const isReady = !isBusy && asked.every((question) => agreed.includes(question));
  const agree = (/** @type {string} */ question) => (/** @type {boolean} */ does) => setAgreed(does ? [...agreed, question] : agreed.filter((it) => it !== question));
  return html`
    <div ref=${outcome} tabindex="-1" class="outcome">${children(answer, Boolean(isDone))}</div>
    <div role="alert"><${Warnings} warnings=${hasChanged ? ["Nothing was done, because the dry run now gives another result. It is shown above."] : []} /></div>
    ${error && html`<${Failure} error=${error} />`}
    ${text && html`
      ${asked.map((question) => html`<${Checkbox} checked=${agreed.includes(question)} onValue=${agree(question)}>${question}<//>`)}
            ${hasChanged && html`<${Checkbox} checked=${agreed.includes(DRIFT)} onValue=${agree(DRIFT)}>${DRIFT}<//>`}
      <div class="actions"><button class="primary" aria-disabled=${!isReady} onClick=${() => isReady && run(apply)}>${text}</button></div>`}
    ${isBusy && html`<${Waiting} />`}`;
}

/** Locks the page while a change is under way, since an edit of the form would discard its outcome. */
function Waiting() {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useEffect(() => dialog.current?.showModal(), []);
  return html`
    <dialog ref=${dialog} aria-label="Making the change" onCancel=${(/** @type {Event} */ event) => event.preventDefault()}>
      Making the change… It may be made even if you leave this page.
    </dialog>`;
}
