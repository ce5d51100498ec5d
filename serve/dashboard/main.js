// The dashboard's entry point. Renders the view that the URL names, and handles sign-in and the connection indicator.

import { ApiError, ask, follow, pause, server, token } from "./api.js";
import { corrections } from "./corrections.js";
import { detail } from "./detail.js";
import { failure, h, labeled, note } from "./dom.js";
import { go, link, state } from "./filters.js";
import { integrity } from "./integrity.js";
import { live } from "./live.js";

/** @type {Record<string, (signal: AbortSignal, seesAll: boolean) => import("./dom.js").Child[]>} */
const VIEWS = { live, detail, corrections, integrity };
const [main, nav, connection] = ["main", "nav", "#connection"].map((it) => /** @type {HTMLElement} */ (document.querySelector(it)));

let shown = new AbortController();
/** Whether the token covers every advertiser. @type {boolean | undefined} */
let seesAll;

/** Aborts the current view's streams and polling, and returns the abort signal for the next view. */
function begin() {
  shown.abort();
  shown = new AbortController();
  return shown.signal;
}

async function render() {
  const signal = begin();
  while (seesAll === undefined) {
    main.replaceChildren(note("Connecting…"));
    const status = await ask("status").then(() => 200, (error) => (error instanceof ApiError ? error.status : 0));
    if (signal.aborted) return;
    if (status === 200 || status === 403) seesAll = status === 200;
    else await pause(1000);
  }
  const asked = state().get("view") ?? "";
  const name = Object.hasOwn(VIEWS, asked) && (seesAll || asked !== "corrections") ? asked : "live";
  const tabs = Object.entries({ live: "Live", detail: "Detail", corrections: "Corrections", integrity: "Integrity" });
  nav.replaceChildren(...tabs.filter(([view]) => seesAll || view !== "corrections").map(([view, text]) => {
    return Object.assign(link(text, { view: view === "live" ? "" : view }), { ariaCurrent: view === name ? "page" : null });
  }));
  if (token.get()) nav.append(h("a", { href: "#", onclick: () => [token.forget(), askForToken(), false][2] }, "Sign out"));
  document.title = `${Object.fromEntries(tabs)[name]} · clicktally`;
  const focused = main.contains(document.activeElement) && document.activeElement?.getAttribute("name");
  main.replaceChildren(...VIEWS[name](signal, seesAll).filter((child) => child !== null && child !== false));
  /** @type {HTMLElement} */ ((focused && main.querySelector(`[name="${focused}"]`)) || main).focus({ preventScroll: true });
  // These two views have no stream of their own, so open one just to drive the connection indicator.
  if (name === "corrections" || name === "integrity") follow([["last", "1m"]], signal, () => {}).catch(() => {});
}

function askForToken() {
  if (main.querySelector("[type=password]")) return;
  begin();
  const input = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  const form = h("form", {}, labeled("Token", input), h("button", { className: "primary" }, "Sign in"));
  form.onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    render();
  };
  const refusal = token.get() ? failure("The server does not know that token.") : null;
  seesAll = undefined;
  token.forget();
  [nav, connection].forEach((part) => part.replaceChildren());
  main.classList.remove("stale");
  main.replaceChildren(h("section", {}, h("h1", {}, "This server needs a token"), note("It is kept only in this tab."), refusal, form));
  input.focus();
}

server.addEventListener("unauthorized", askForToken);
for (const [event, className, text] of [["connected", "good", "● Live"], ["disconnected", "bad", "Disconnected; trying again…"]]) {
  server.addEventListener(event, () => {
    if (connection.textContent !== text) Object.assign(connection, { className, textContent: text });
    main.classList.toggle("stale", event === "disconnected");
  });
}
addEventListener("popstate", render);
addEventListener("click", (event) => {
  const href = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
  if (href && href.startsWith("?") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(href);
  }
});
render();
