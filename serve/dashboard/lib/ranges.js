// Turns the ranges that people ask for into instants, each with the period before it.

import { DAY, MINUTE, instant, localDate, shiftDate } from "./zones.js";

/** @typedef {{from: number, to: number}} Span The instants from `from` until before `to`. */
/** @typedef {Span & {before: Span, last?: string}} Range `last` is the length of a range that slides with the clock. */

/** The ranges on offer, by their query string. */
export const RANGES = {
  "last=5m": "Last 5 minutes", "last=15m": "Last 15 minutes", "last=1h": "Last hour", "last=3h": "Last 3 hours",
  "last=24h": "Last 24 hours", "last=7d": "Last 7 days", "last=30d": "Last 30 days",
  "range=today": "Today", "range=yesterday": "Yesterday", "range=this-week": "This week", "range=last-week": "Last week",
  "range=this-month": "This month", "range=last-month": "Last month",
};

/** @type {Record<string, [unit: "day" | "week" | "month", ago: number]>} */
const PERIODS = {
  today: ["day", 0], yesterday: ["day", 1], "this-week": ["week", 0], "last-week": ["week", 1],
  "this-month": ["month", 0], "last-month": ["month", 1],
};

/** Returns the first date of the period `ago` periods before today's. @param {string} today @param {string} unit @param {number} ago */
export function periodStart(today, unit, ago) {
  if (unit === "month") return shiftDate(`${today.slice(0, 8)}01`, 0, -ago);
  return shiftDate(today, unit === "day" ? -ago : -7 * ago - ((new Date(today).getUTCDay() + 6) % 7));
}

/** Reads one end of a range as the API does. @param {string} text @param {string} zone */
function edge(text, zone) {
    if (/^\d{9,13}$/.test(text)) return Number(text) * (text.length < 12 ? 1000 : 1);
  if (!/^\d{4}-\d\d-\d\d/.test(text) || shiftDate(text.slice(0, 10), 0) !== text.slice(0, 10)) return NaN;
  // A `+` that was not escaped has been decoded as a space.
  const time = text.replace(/^(.{10}) /, "$1T").replace(" ", "+");
  return /T.*(Z|[+-]\d\d:?\d\d)$/.test(time) ? Date.parse(time) : instant(time, zone);
}

/**
 * Returns the range that the parameters `last`, `range`, or `from` and `to` name, or a message if they name none.
 * @param {URLSearchParams} params @param {string} zone @param {number} now The start of the current minute.
 * @returns {Range | string}
 */
export function resolveRange(params, zone, now) {
  const [name, from, to, end] = [params.get("range"), params.get("from"), params.get("to"), now + MINUTE];
  /** @type {(from: number, to: number) => Range} */
  const afterEqual = (from, to) => ({ from, to, before: { from: Math.max(2 * from - to, 0), to: from } });
  if (name !== null) {
    if (!Object.hasOwn(PERIODS, name)) return `“${name}” is not a range.`;
    const [unit, ago] = PERIODS[name];
    const [earlier, from, to] = [1, 0, -1].map((more) => instant(periodStart(localDate(now, zone), unit, ago + more), zone));
    // A period that is still running is compared with as much of the one before.
    return { from, to, before: { from: earlier, to: ago > 0 ? from : Math.min(earlier + end - from, from) } };
  }
  if (from !== null || to !== null) {
    const start = Math.floor((from ? edge(from, zone) : Date.UTC(2000, 0)) / MINUTE) * MINUTE;
    const stop = Math.ceil((to ? edge(to, zone) : end) / MINUTE) * MINUTE;
    if (!(start >= 0 && start < stop && stop < Date.UTC(9000, 0))) return "The range needs a start and a later end, such as 2026-05-28 or 2026-05-28T10:00Z.";
    const [first, last] = [start, stop].map((ms) => localDate(ms, zone));
    if (instant(first, zone) !== start || instant(last, zone) !== stop) return afterEqual(start, stop);
    // Whole days are compared with whole days, which differ in length when the clocks change.
    const earlier = instant(shiftDate(first, (Date.parse(first) - Date.parse(last)) / DAY), zone);
    return { from: start, to: stop, before: { from: Math.max(earlier || 0, 0), to: start } };
  }
  const last = params.get("last") ?? "1h";
  const [, count, unit] = /^([1-9]\d{0,4})([mhd])$/.exec(last) ?? [];
  if (!count) return `“${last}” is not a length of time, such as 5m, 1h or 7d.`;
  return { ...afterEqual(Math.max(end - Number(count) * ({ m: MINUTE, h: 60 * MINUTE }[unit] ?? DAY), 0), end), last };
}
