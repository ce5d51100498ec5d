// The zone, the range and the filters that the address selects, and their form as parameters of the API.

import { resolveRange } from "./ranges.js";
import { context } from "./server.js";
import { address, url } from "./url.js";
import { isZone, localTime } from "./zones.js";

/** @typedef {import("./api.js").Params} Params */

const BUILT_IN = { ad_id: "Ad", campaign_id: "Campaign", advertiser_id: "Advertiser", publisher_id: "Publisher", country: "Country", device: "Device", currency: "Currency" };
/** The changes that remove the range from an address. */
export const NO_RANGE = { last: null, range: null, from: null, to: null };

/** Returns the title of each dimension, by its name. @returns {Record<string, string>} */
export const dimensions = () => ({ ...BUILT_IN, ...Object.fromEntries(context().dimensions.map((/** @type {string} */ name) => [name, name])) });

/** Returns the zone that the address names, whether or not it exists. The default is the billing zone. */
export const askedZone = () => address.value.get("tz")?.replace(" ", "+") ?? context().tz;
/** Returns the zone in which times are shown. @returns {string} */
export const zone = () => (isZone(askedZone()) ? askedZone() : "UTC");

/** Returns the selected range by the server's clock, or a message if the address names none. */
export const askedRange = () => resolveRange(address.value, zone(), Date.parse(context().now));
/** Returns the selected range. A view that needs one is rendered only if there is one. */
export const range = () => /** @type {import("./ranges.js").Range} */ (askedRange());

/** @returns {string[][]} */
export const filters = () => [...address.value].filter(([name]) => Object.hasOwn(dimensions(), name));

/** Returns the selection as the address has it. It is a query's key, since it stays the same while a range slides. */
export const selected = () => [...[...address.value].filter(([name]) => name === "tz" || Object.hasOwn(NO_RANGE, name)), ...filters()];

/** @param {import("./ranges.js").Span & {last?: string}} span @returns {Params} */
export function rangeParams({ from, to, last } = range()) {
  return last ? [["last", last]] : [["from", new Date(from).toISOString()], ["to", new Date(to).toISOString()]];
}

/** @returns {Params} */
export const selectionParams = () => [...rangeParams(), ...filters()];

/** Returns the link to a view with the same selection, and these changes. @param {string} view @param {import("./url.js").Changes} changes */
export const viewUrl = (view, changes = {}) => url({ view: view === "overview" ? null : view, ...changes }, new URLSearchParams(selected()));

/** Returns the parts of a file's name that say which selection it holds. */
export function selectionNames() {
  const [from, to] = [range().from, range().to].map((ms) => localTime(ms, zone()).slice(0, 16).replace(" ", "T").replace(":", "").replace("T0000", ""));
  return [from, "to", to, zone(), ...filters().map(([name, value]) => `${name}-${value}`)];
}
