// The time range and the filters. They are stored only in the URL, so every view can be shared and Back returns to it.

import { ask } from "./api.js";
import { h, labeled } from "./dom.js";

/** @typedef {import("./api.js").Words} Words */

const DIMENSIONS = { ad_id: "Ad", campaign_id: "Campaign", advertiser_id: "Advertiser", publisher_id: "Publisher", country: "Country", device: "Device" };
const RANGES = { "15m": "Last 15 minutes", "1h": "Last hour", "3h": "Last 3 hours", "24h": "Last 24 hours", "7d": "Last 7 days", "30d": "Last 30 days" };
const RANGE = ["last", "from", "to"];

export const state = () => new URLSearchParams(location.search);

/** @returns {Words} */
export const filters = () => [...state()].filter(([name]) => Object.hasOwn(DIMENSIONS, name));

/** @returns {Words} */
export function range() {
  const given = [...state()].filter(([name]) => RANGE.includes(name));
  return given.length > 0 ? given : [["last", "1h"]];
}

/** @returns {Words} */
export const selection = () => [...range(), ...filters()];

/**
 * Returns the current query string with `changes` applied. An empty value removes its parameter, and a change to any
 * range parameter replaces the whole range.
 * @param {Record<string, string>} changes
 */
export function url(changes) {
  const next = state();
  if (RANGE.some((name) => name in changes)) RANGE.forEach((name) => next.delete(name));
  Object.entries(changes).forEach(([name, value]) => (value ? next.set(name, value) : next.delete(name)));
  return `?${next}`;
}

/** Navigates to `href` without reloading the page. @param {string} href */
export function go(href) {
  history.pushState(null, "", href);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** @param {string} text @param {Record<string, string>} changes */
export const link = (text, changes) => h("a", { href: url(changes) }, text);

export function filterForm(hasDimensions = true) {
  const now = state();
  const last = now.has("from") || now.has("to") ? "" : (now.get("last") ?? "1h");
  const choices = Object.entries({ ...RANGES, ...(last && !Object.hasOwn(RANGES, last) ? { [last]: `Last ${last}` } : {}), "": "From and to…" });
  const select = h("select", { name: "last" }, ...choices.map(([value, text]) => h("option", { value, selected: value === last }, text)));
  const edges = Object.entries({ from: "From (UTC)", to: "To (UTC)" }).map(([name, text]) => {
    const given = last ? String(Date.now() - (name === "from" ? 3_600_000 : 0)) : (now.get(name) ?? "");
    const time = new Date(/^\d+$/.test(given) ? Number(given) * (given.length < 12 ? 1000 : 1) : given);
    const value = Number.isNaN(time.getTime()) ? "" : time.toISOString().slice(0, 16);
    return h("label", { hidden: last !== "" }, text, h("input", { name, type: "datetime-local", value }));
  });
  const fields = hasDimensions ? Object.entries(DIMENSIONS).map(([name, text]) => field(name, text)) : [];
  const form = h("form", { ariaLabel: "Filters" }, labeled("Range", select), ...edges, ...fields, h("button", {}, "Apply"));
  select.onchange = () => (select.value ? form.requestSubmit() : edges.forEach((edge) => (edge.hidden = false)));
  form.onsubmit = (event) => {
    event.preventDefault();
    const given = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]));
    const [from, to] = [given.from, given.to].map((time) => (time && !given.last ? `${time}:00Z` : ""));
    // A field shows only the first value of a repeated filter, so unchanged fields must not overwrite the URL.
    const changed = Object.entries(given).filter(([name, value]) => name === "last" || value !== now.get(name));
    go(url({ ...Object.fromEntries(changed), from, to }));
  };
  return form;
}

/**
 * Returns a labelled input that suggests the values of the dimension `name`.
 * @param {string} name @param {string} text
 */
function field(name, text) {
  const input = h("input", { name, value: state().get(name) ?? "", placeholder: "All", autocomplete: "off" });
  const values = h("datalist", { id: `${name}-values` });
  input.setAttribute("list", values.id);
  let timer = 0;
  const suggest = async () => {
    const answer = await ask("values", [...range(), ["field", name], ["prefix", input.value], ["limit", "20"]]).catch(() => ({ values: [] }));
    values.replaceChildren(...answer.values.map((/** @type {string} */ value) => h("option", { value })));
  };
  input.onfocus = input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(suggest, 200);
  };
  return labeled(text, input, values);
}
