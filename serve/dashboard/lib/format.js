// Formats numbers, money and times for people. An amount is formatted from its decimal digits, never through a float.

import { zone } from "./selection.js";
import { localTime } from "./zones.js";

export const MISSING = "–";

/** @type {Map<string, Intl.NumberFormat>} */
const formats = new Map();

/** @param {any} value @param {Intl.NumberFormatOptions} options */
function format(value, options) {
  if (value === null || value === undefined) return MISSING;
  const key = JSON.stringify(options);
  const known = formats.get(key) ?? new Intl.NumberFormat("en", options);
  formats.set(key, known);
  return known.format(value).replace("-", "−");
}

/** @param {number | null | undefined} value */
export const number = (value) => format(value, {});
/** @param {number} value */
export const signed = (value) => format(value, { signDisplay: "exceptZero" });
/** @param {number | null} share */
export const percent = (share) => format(Number.isFinite(share) ? share : null, { style: "percent", minimumFractionDigits: 2 });
/** Returns a count with its noun. @param {number} count @param {string} noun */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Formats an amount for a report: in cents, or more finely if it is under 1. @param {string | null} amount @param {string} currency */
export const money = (amount, currency) =>
  format(amount, { style: "currency", currency, currencyDisplay: "code", maximumFractionDigits: Math.abs(Number(amount)) < 1 ? 4 : 2 });

/** Formats an amount with all its digits, for whatever is billed. @param {string} amount @param {string} currency */
export const exactMoney = (amount, currency) => format(amount, { style: "currency", currency, currencyDisplay: "code", maximumFractionDigits: 9 });

/** Formats the change from `before` to `now` in percent. @param {number | string} now @param {number | string} before */
export function growth(now, before) {
  const change = Number(before) > 0 ? Number(now) / Number(before) - 1 : null;
  return format(change, { style: "percent", minimumFractionDigits: 1, signDisplay: "exceptZero" });
}

/** Formats a time as `YYYY-MM-DD hh:mm:ss`. @param {string | number | null} time */
export const second = (time, inZone = zone()) => (time === null ? MISSING : localTime(new Date(time).getTime(), inZone));
/** Formats a time as `YYYY-MM-DD hh:mm`. @param {string | number | null} time */
export const minute = (time, inZone = zone()) => second(time, inZone).slice(0, 16);
/** Formats a time as `hh:mm:ss`. @param {number} ms */
export const clock = (ms) => second(ms).slice(11);
/** @param {{from: string | number, to: string | number}} span */
export const span = ({ from, to }, inZone = zone()) => `${minute(from, inZone)} to ${minute(to, inZone)}`;

/** @param {string} word */
export const spaced = (word) => word.replaceAll("_", " ");
/** Formats a dimension's value, which may be empty. @param {string} value */
export const label = (value) => value || "(none)";

/** The metrics, each with its title and its format. @type {Record<string, [string, (value: any, currency: string) => string]>} */
export const METRICS = {
  clicks: ["Clicks", number], billable_clicks: ["Billable", number], invalid_clicks: ["Invalid", number],
  impressions: ["Impressions", number], invalid_impressions: ["Invalid impressions", number],
  deliveries: ["Deliveries", number], conversions: ["Conversions", number],
  unique_users: ["Unique users", number], cost: ["Spend", money], ctr: ["CTR", percent], cvr: ["CVR", percent],
  cpc: ["CPC", money], ecpm: ["eCPM", money],
};
