// Converts between instants, in Unix milliseconds, and the time that a zone's clocks show.

export const MINUTE = 60_000;
export const DAY = 1440 * MINUTE;

/** @type {Map<string, Intl.DateTimeFormat>} */
const formats = new Map();

/** Returns the time in `zone` as `YYYY-MM-DD hh:mm:ss`. Throws if the zone is unknown. @param {number} ms @param {string} zone */
export function localTime(ms, zone) {
  // The Swedish locale writes dates and times as ISO 8601 does.
  const format = formats.get(zone) ?? new Intl.DateTimeFormat("sv", { timeZone: zone, dateStyle: "short", timeStyle: "medium" });
  formats.set(zone, format);
  return format.format(ms);
}

/** @param {string} zone */
export function isZone(zone) {
  try {
    return Boolean(localTime(0, zone));
  } catch {
    return false;
  }
}

/** Returns the date in `zone` as `YYYY-MM-DD`. @param {number} ms @param {string} zone */
export const localDate = (ms, zone) => localTime(ms, zone).slice(0, 10);

/** Returns how far the zone's clocks are ahead of UTC. @param {number} ms @param {string} zone */
const offset = (ms, zone) => Date.parse(`${localTime(ms, zone).replace(" ", "T")}Z`) - Math.floor(ms / 1000) * 1000;

/**
 * Returns the first instant at which the zone's clocks show `local`, a date or `YYYY-MM-DDThh:mm`. A time that they skip
 * is read with the offset from before the change. Returns NaN for any other text.
 * @param {string} local @param {string} zone
 */
export function instant(local, zone) {
  const utc = Date.parse(local.length === 10 ? local : `${local}Z`);
  if (Number.isNaN(utc)) return NaN;
  const candidates = [-DAY, DAY].map((shift) => utc - offset(utc + shift, zone));
  return candidates.find((ms) => ms + offset(ms, zone) === utc) ?? candidates[0];
}

/** Returns an instant with the zone's offset, as in `2026-05-28T20:26:00+02:00`. @param {number} ms @param {string} zone */
export function withOffset(ms, zone) {
  const ahead = offset(ms, zone);
  const suffix = ahead === 0 ? "Z" : (ahead > 0 ? "+" : "-") + new Date(Math.abs(ahead)).toISOString().slice(11, 16);
  return localTime(ms, zone).replace(" ", "T") + suffix;
}

/** Returns the date that is some days and months after `date`. @param {string} date @param {number} days */
export function shiftDate(date, days, months = 0) {
  const [year, month, day] = date.split("-").map(Number);
  return new Date(Date.UTC(year, month - 1 + months, day + days)).toISOString().slice(0, 10);
}
