// The dashboard's entry point. It renders the header, and the view that the address names.

import { Failure, Note } from "./components/panel.js";
import { SelectionBar } from "./components/selection-bar.js";
import { token } from "./lib/api.js";
import { clock } from "./lib/format.js";
import { html, render, useLayoutEffect, useRef } from "./lib/preact.js";
import { askedRange, viewUrl, zone } from "./lib/selection.js";
import { context, may, server, startPolling } from "./lib/server.js";
import { useStore } from "./lib/store.js";
import { address, followLinks } from "./lib/url.js";
import { Budgets } from "./views/budgets.js";
import { Catalog } from "./views/catalog.js";
import { Corrections } from "./views/corrections.js";
import { Days, daysTitle } from "./views/days.js";
import { Detail, detailTitle } from "./views/detail.js";
import { Explore } from "./views/explore.js";
import { Integrity } from "./views/integrity.js";
import { Invalid } from "./views/invalid.js";
import { Invoices, invoicesTitle } from "./views/invoices.js";
import { AlertLink, Overview } from "./views/overview.js";
import { SignIn } from "./views/sign-in.js";
import { Welcome } from "./views/welcome.js";

/**
 * @typedef {object} View
 * @property {string} tab
 * @property {() => import("./lib/preact.js").Content} Body
 * @property {() => string} [title] The heading, if it is not the tab's text.
 * @property {boolean} [hasRange] Whether the view shows the selected range and filters.
 * @property {boolean} [coversAll] Whether an advertiser's token cannot read it.
 */

/** @type {Record<string, View>} */
const VIEWS = {
  overview: { tab: "Overview", Body: Overview, hasRange: true },
  explore: { tab: "Explore", Body: Explore, hasRange: true },
  detail: { tab: "Detail", Body: Detail, title: detailTitle, hasRange: true },
  invalid: { tab: "Invalid traffic", Body: Invalid, hasRange: true },
  days: { tab: "Days", Body: Days, title: daysTitle },
  invoices: { tab: "Invoices", Body: Invoices, title: invoicesTitle },
  catalog: { tab: "Catalog", Body: Catalog },
  budgets: { tab: "Budgets", Body: Budgets },
  corrections: { tab: "Corrections", Body: Corrections, coversAll: true },
  integrity: { tab: "Integrity", Body: Integrity, hasRange: true },
};
/** @type {View} */
const WELCOME = { tab: "Welcome", Body: Welcome };

const offered = () => Object.keys(VIEWS).filter((name) => may("read") || !VIEWS[name].coversAll);

function App() {
  const [{ context: known, error }, params] = [useStore(server), useStore(address)];
  const isSignedIn = known?.scopes.includes("read");
  const name = (isSignedIn && offered().find((it) => it === params.get("view"))) || "overview";
  let content = error ? html`<${Failure} error=${`${error.message} Trying again…`} />` : html`<${Note}>Connecting…<//>`;
  if (isSignedIn) content = html`<${Page} view=${name === "overview" && context().is_empty ? WELCOME : VIEWS[name]} />`;
  else if (known) content = html`<${SignIn} problem="That token cannot read. It needs the read or the admin scope." />`;
  else if (error?.status === 401) content = html`<${SignIn} problem="The server does not know that token." />`;
  return html`
    <header>
      <span class="brand"><img src="dashboard/icon.svg" alt="" width="22" height="22" />clicktally</span>
      ${isSignedIn && html`
        <nav aria-label="Views">${offered().map((it) => html`<a key=${it} href=${viewUrl(it)} aria-current=${it === name ? "page" : undefined}>${VIEWS[it].tab}</a>`)}</nav>
        <${Connection} />`}
    </header>
    <main tabindex="-1">${content}</main>`;
}

function Connection() {
  const { error, askedMs } = server.value;
  return html`
    <span class="account">
      <span role="status" class=${error ? "bad" : "good"}>${error ? `${error.status === 0 ? "No answer" : "Unavailable"} since ${clock(askedMs)}` : "● Live"}</span>
      ${token.value && html`<button onClick=${() => token.set(null)}>Sign out${context().name && ` ${context().name}`}</button>`}
    </span>`;
}

/** @param {{view: View}} props */
function Page({ view: { tab, Body, title, hasRange } }) {
  const [text, heading, isFirst] = [title?.() ?? tab, useRef(/** @type {HTMLElement | null} */ (null)), useRef(true)];
  useLayoutEffect(() => {
    document.title = `${text} · clicktally`;
    if (!isFirst.current) scrollTo(0, 0);
  }, [text]);
  // A link that has been followed may be gone, and the keyboard would then have to start over in the header.
  useLayoutEffect(() => {
    if (!isFirst.current && document.activeElement === document.body) heading.current?.focus({ preventScroll: true });
    isFirst.current = false;
  }, [address.value]);
  const { error } = server.value;
  return html`
    <div class="title">
      <h1 ref=${heading} tabindex="-1">${text}</h1>
      ${Body === Overview && html`<${AlertLink} />`}${!hasRange && html`<span class="quiet unprinted">Times are in ${zone()}.</span>`}
    </div>
    ${error && error.status !== 0 && html`<${Failure} error=${error} />`}
    ${hasRange && html`<${SelectionBar} />`}
    ${!(hasRange && typeof askedRange() === "string") && html`<${Body} />`}`;
}

followLinks();
startPolling();
render(html`<${App} />`, /** @type {HTMLElement} */ (document.getElementById("app")));
