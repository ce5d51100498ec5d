// Tables, and the buttons that page through them.

import { counted, number } from "../lib/format.js";
import { html, useEffect, useState } from "../lib/preact.js";
import { Note } from "./panel.js";

/** @typedef {import("../lib/api.js").Json} Json */
/** @typedef {import("../lib/preact.js").Content} Content */
/**
 * A column: its title, the content of its cell in a row, its style, and more attributes for its heading.
 * @typedef {[title: Content, cell: (row: Json) => Content, style?: "number" | "prose" | "bar" | "", heading?: Json]} Column
 */

/** How many rows a table has until all are asked for or it is printed. */
const FIRST_ROWS = 300;

/** Returns a column that shows the field `name` as a number. @param {string} title @param {string} name @returns {Column} */
export const numbers = (title, name) => [title, (row) => number(row[name]), "number"];

/** Returns a column that shows a share as a bar, beside a column that has its figure. @param {(row: Json) => number} share @returns {Column} */
export const bars = (share) => [html`<span class="hidden">Share</span>`, (row) => html`<progress aria-hidden="true" value=${share(row) || 0} />`, "bar"];

/** Returns a column of buttons. @param {(row: Json) => Content} cell @returns {Column} */
export const actions = (cell) => [html`<span class="hidden">Actions</span>`, cell];

/**
 * A table, or the note `empty` if it has no rows. A row keeps its elements for as long as `rowKey` is the same.
 * @param {{name: string, columns: (Column | false)[], rows: Json[], rowKey?: (row: Json) => unknown, empty: string, total?: Content[], isTall?: boolean}} props
 */
export function Table({ name, columns, rows, rowKey, empty, total, isTall }) {
  const [showsAll, setShowsAll] = useState(false);
  useEffect(() => {
    const showAll = () => setShowsAll(true);
    addEventListener("beforeprint", showAll);
    return () => removeEventListener("beforeprint", showAll);
  }, []);
  if (rows.length === 0) return html`<${Note}>${empty}<//>`;
  const [given, shown] = [columns.filter((column) => column !== false), showsAll ? rows : rows.slice(0, FIRST_ROWS)];
  // On a phone, each row of a wide table becomes a list of its cells, unless the headings are needed for sorting.
  const isStacked = !total && (given.length > 4 || given.some(([, , style]) => style === "prose"));
  const cells = (/** @type {Json} */ row) => given.map(([title, cell, style]) => html`<td class=${style} data-title=${typeof title === "string" ? title : null}>${cell(row)}</td>`);
  return html`
    <div class=${isTall ? "scroll tall" : "scroll"} tabindex="0" role="group" aria-label=${name}>
      <table class=${isStacked ? "stacked" : ""}>
        <thead><tr>${given.map(([title, , style, more]) => html`<th scope="col" class=${style} ...${more}>${title}</th>`)}</tr></thead>
        <tbody>
          ${shown.map((row) => html`<tr key=${rowKey?.(row)}>${cells(row)}</tr>`)}
        </tbody>
        ${total && html`<tfoot><tr>${given.map(([, , style], index) => html`<td class=${style}>${total[index]}</td>`)}</tr></tfoot>`}
      </table>
    </div>
    ${shown.length < rows.length && html`<div class="actions"><button onClick=${() => setShowsAll(true)}>Show all ${counted(rows.length, "row")}</button></div>`}`;
}

/**
 * Keeps the place in a list that is paged by cursors. It starts over when `key` changes.
 * @param {unknown} key @returns {{cursor: string | undefined, previous?: () => void, next: (cursor: string) => void}}
 */
export function usePages(key) {
  const [state, setState] = useState({ list: "", cursors: /** @type {string[]} */ ([]) });
  const list = JSON.stringify(key);
  const cursors = state.list === list ? state.cursors : [];
  return {
    cursor: cursors.at(-1),
    previous: cursors.length > 0 ? () => setState({ list, cursors: cursors.slice(0, -1) }) : undefined,
    next: (cursor) => cursor !== cursors.at(-1) && setState({ list, cursors: [...cursors, cursor] }),
  };
}

/**
 * The buttons for the previous and the next page. One that leads nowhere stays focusable, so that the keyboard keeps
 * its place on the last page.
 * @param {{previous?: (() => void) | false, next?: (() => void) | false, children?: Content}} props
 */
export function Pager({ previous, next, children }) {
  const button = (/** @type {string} */ text, /** @type {typeof next} */ turn) => html`<button aria-disabled=${!turn} onClick=${() => turn && turn()}>${text}</button>`;
  return (previous || next || children) && html`
    <div class="actions">${(previous || next) && [button("Previous page", previous), button("Next page", next)]}${children}</div>`;
}
