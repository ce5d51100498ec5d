// The titled boxes that views are made of. A `Panel` shows a query: loading, failed, stale, or its data.

import { clock } from "../lib/format.js";
import { html, useErrorBoundary, useId, useRef } from "../lib/preact.js";
import { server } from "../lib/server.js";
import { useStore } from "../lib/store.js";

/** @typedef {import("../lib/preact.js").Content} Content */
/** @typedef {import("../lib/query.js").Query} Query */
/** @typedef {{title: string, isWide?: boolean, tools?: Content}} Frame `tools` stand between the title and the content. */

/** Data that may have been out of date for longer than this shows its time. */
const FRESH_MS = 5000;
/** How long a table stays still after the pointer has moved over it. */
const POINTING_MS = 2000;

/** @param {{children: Content}} props */
export const Note = ({ children }) => html`<p class="quiet">${children}</p>`;
/** @param {{error: unknown}} props */
export const Failure = ({ error }) => html`<p class="bad" role="alert">${error instanceof Error ? error.message : String(error)}</p>`;
/** @param {{warnings?: string[]}} props */
export const Warnings = ({ warnings = [] }) => warnings.map((warning) => html`<p class="warning">${warning}</p>`);

/** @param {Frame & {state?: Content, children: Content}} props */
export function Card({ title, isWide, tools, state, children }) {
  const id = useId();
  return html`
    <section class=${isWide ? "wide" : ""} aria-labelledby=${id} >
      <div class="heading"><h2 id=${id}>${title}</h2>${state}</div>
      ${tools}${children}
    </section>`;
}

/**
 * Returns the query to show. It stays as it was while somebody points at its rows, has the keyboard in them or selects
 * its text, because rows that move would swallow a click or end the selection.
 * @param {Query} query
 */
function useSteady(query) {
  const own = useRef({ shown: query, pointedMs: 0, body: /** @type {HTMLElement | null} */ (null) }).current;
  const selection = getSelection();
  const isInUse = Date.now() - own.pointedMs < POINTING_MS
    || own.body?.querySelector("tbody :focus-visible, tbody :active")
    || (selection?.isCollapsed === false && own.body?.contains(selection.anchorNode));
  if (!isInUse || own.shown.version !== query.version || own.shown.isPrevious || !own.shown.data) own.shown = query;
  const onPointerMove = (/** @type {PointerEvent} */ event) => {
    own.pointedMs = event.target instanceof Element && event.target.closest("tbody") ? Date.now() : 0;
  };
  const ref = (/** @type {HTMLElement | null} */ element) => void (own.body = element ?? own.body);
  return { shown: own.shown, watch: { ref, onPointerMove, onPointerLeave: () => (own.pointedMs = 0) } };
}

/** Renders the data, or the error if that fails, so that one panel cannot break the page. @param {{draw: () => Content}} props */
function Contained({ draw }) {
  const [error] = useErrorBoundary();
  return error ? html`<${Failure} error=${error} />` : html`<${Drawn} draw=${draw} />`;
}
const Drawn = (/** @type {{draw: () => Content}} */ { draw }) => draw();

/** @param {Frame & {query: Query, children: (data: import("../lib/api.js").Json) => Content}} props */
export function Panel({ query, children, ...frame }) {
  const [{ error: silence }, { shown, watch }] = [useStore(server), useSteady(query)];
  const { data, isPrevious, currentMs } = shown;
  const isStale = data && (query.error || silence);
  let state = "";
  if (isStale) state = `Stale since ${clock(currentMs)}`;
  else if (isPrevious) state = "Loading…";
  else if (data !== query.data) state = "Paused while you use it";
  else if (data && Date.now() - currentMs > FRESH_MS) state = `As of ${clock(currentMs)}`;
  const error = query.error ?? (data ? undefined : silence);
  return html`
    <${Card} ...${frame} state=${html`<span class=${isStale ? "state bad" : "state"}>${state}</span>`}>
      ${error && !(data && silence) && html`<${Failure} error=${error} />`}
      <div class=${isStale || isPrevious ? "outdated" : ""} aria-busy=${isPrevious || !(data || error)} ...${watch}>
        ${data ? html`<${Contained} draw=${() => children(data)} />` : !error && html`<${Note}>Loading…<//>`}
      </div>
    <//>`;
}
