// DOM helpers and formatters. Strings only ever become text nodes, so user data is never parsed as markup.

import { ApiError, pause } from "./api.js";

/** @typedef {import("./api.js").Json} Json */
/** @typedef {Node | string | null | false} Child */
/** @typedef {[title: string, cell: (row: Json) => Child, style?: "number" | "prose"]} Column */

/**
 * Creates an element with these properties and children. A child that is `null` or `false` is skipped.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

/** @param {string} text */
export const note = (text) => h("p", { className: "quiet" }, text);
/** @param {string} style @param {string} text */
export const mark = (style, text) => h("span", { className: style }, text);
/** @param {string} text @param {Node[]} controls */
export const labeled = (text, ...controls) => h("label", {}, text, ...controls);
/** @param {unknown} error */
export const failure = (error) => h("p", { className: "bad", role: "alert" }, error instanceof Error ? error.message : String(error));

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");
/** @param {number} value */
export const signed = (value) => (value > 0 ? "+" : value < 0 ? "−" : "") + number(Math.abs(value));
/**
 * Formats an amount with two decimals. A decimal string is rounded from its own digits, not through a float.
 * @param {any} amount
 */
export const money = (amount) => new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 }).format(amount).replace("-", "−");
/** @param {number} part @param {number} whole */
export const percent = (part, whole) => (whole > 0 ? `${((100 * part) / whole).toFixed(2)}%` : "–");
/** Formats an ISO time as `YYYY-MM-DD hh:mm`. @param {string | null} time */
export const minute = (time) => time?.slice(0, 16).replace("T", " ") ?? "–";
/** Formats an ISO time as `MM-DD hh:mm:ss`. @param {string | null} time */
export const second = (time) => time?.slice(5, 19).replace("T", " ") ?? "–";
/** @param {string} word */
export const spaced = (word) => word.replaceAll("_", " ");

/**
 * Returns a column that shows each row's field `name` as a number.
 * @param {string} title @param {string} name @returns {Column}
 */
export const counted = (title, name) => [title, (row) => number(row[name]), "number"];

/**
 * Returns a scrollable table, or the note `empty` if there are no rows.
 * @param {Column[]} columns @param {Json[]} rows @param {string} empty
 */
export function table(columns, rows, empty) {
  if (rows.length === 0) return note(empty);
  const head = columns.map(([title, , className = ""]) => h("th", { scope: "col", className }, title));
  const cells = (/** @type {Json} */ row) => columns.map(([, cell, className = ""]) => h("td", { className }, cell(row)));
  const body = h("tbody", {}, ...rows.map((row) => h("tr", {}, ...cells(row))));
  return h("div", { className: "scroll", tabIndex: 0 }, h("table", {}, h("thead", {}, h("tr", {}, ...head)), body));
}

/** Returns a list of labelled headline figures. @param {[name: string, value: string][]} pairs */
export function figures(pairs) {
  return h("dl", { className: "figures" }, ...pairs.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

/**
 * Returns a button that is disabled while `work` runs, and shows the error beside itself if `work` fails.
 * @param {string} text @param {() => Promise<unknown>} work
 */
export function action(text, work, className = "") {
  /** @type {HTMLElement | undefined} */
  let shown;
  const onclick = async () => {
    shown?.remove();
    button.disabled = true;
    await work().catch((error) => button.after((shown = failure(error))));
    button.disabled = false;
  };
  const button = h("button", { type: "button", className, onclick }, text);
  return button;
}

/** A titled box, which says "Loading…" until it is given content. */
export class Panel {
  /** @param {string} title */
  constructor(title, isWide = false) {
    this.body = h("div", {}, note("Loading…"));
    this.element = h("section", { className: isWide ? "wide" : "", ariaLabel: title }, h("h2", {}, title), this.body);
  }

  /** Replaces the content, and keeps the scroll position and the keyboard focus. @param {Child[]} children */
  show(...children) {
    const stops = () => /** @type {HTMLElement[]} */ ([...this.body.querySelectorAll("a, button, .scroll")]);
    const focused = stops().findIndex((stop) => stop === document.activeElement);
    const { scrollTop = 0, scrollLeft = 0 } = this.body.querySelector(".scroll") ?? {};
    this.body.replaceChildren(...children.filter((child) => child !== null && child !== false));
    this.body.querySelector(".scroll")?.scrollTo(scrollLeft, scrollTop);
    stops()[focused]?.focus({ preventScroll: true });
  }

  /**
   * Shows the result of `load`, or its error. If the server is unreachable, the previous content stays.
   * @param {() => Promise<Child[]>} load
   */
  async load(load) {
    try {
      this.show(...(await load()));
    } catch (error) {
      const isAway = error instanceof ApiError && error.status === 0 && this.body.textContent !== "Loading…";
      if (!isAway) this.show(failure(error));
    }
  }

  /**
   * Reloads the panel every `seconds` while the tab is visible, and returns its element. Pauses at least ten times as
   * long as the last load took, so that polling never keeps the server busy.
   * @param {AbortSignal} signal @param {number} seconds @param {() => Promise<Child[]>} load
   */
  poll(signal, seconds, load) {
    const run = async () => {
      while (!signal.aborted) {
        const start = performance.now();
        if (!document.hidden) await this.load(load);
        await pause(document.hidden ? 500 : Math.max(seconds * 1000, 10 * (performance.now() - start)));
      }
    };
    run();
    return this.element;
  }
}
