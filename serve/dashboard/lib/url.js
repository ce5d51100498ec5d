// The page's address. It holds the view, the range, the zone and the filters, so every view can be shared and Back
// returns to it.

import { Store } from "./store.js";

/** @typedef {Record<string, string | string[] | null>} Changes New values of parameters. Null removes one. */

export const address = new Store(new URLSearchParams(location.search));

/** Returns the current query string with `changes` applied. @param {Changes} changes */
export function url(changes, base = address.value) {
  const next = new URLSearchParams(base);
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    [values ?? []].flat().forEach((value) => next.append(name, value));
  }
  return `?${next}`.replaceAll("%3A", ":").replaceAll("%2F", "/").replaceAll("%2C", ",");
}

/** Navigates to `href` without reloading the page. @param {string} href */
export function go(href, replaces = false) {
  history[replaces ? "replaceState" : "pushState"](null, "", href);
  address.set(new URLSearchParams(location.search));
}

/** Makes Back, Forward and the page's own links update `address`. */
export function followLinks() {
  addEventListener("popstate", () => address.set(new URLSearchParams(location.search)));
  addEventListener("click", (event) => {
    const href = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
    if (href && href.startsWith("?") && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
      event.preventDefault();
      go(href);
    }
  });
}
