// Tests the ranges against known instants, around the changes of the clocks.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { resolveRange } from "../lib/ranges.js";
import { instant, withOffset } from "../lib/zones.js";

function resolved(query, zone, now) {
  const range = resolveRange(new URLSearchParams(query), zone, Date.parse(now));
  return typeof range === "string" ? range : [range.before.from, range.before.to, range.from, range.to].map((ms) => new Date(ms).toISOString().slice(5, 16)).join(" ");
}

test("a named range follows the zone's calendar, beside as much of the period before", () => {
  // Berlin's clocks went forward on Sunday 29 March 2026. It is 00:29 on Monday there.
  const inBerlin = (query) => resolved(query, "Europe/Berlin", "2026-03-29T22:29Z");
  assert.equal(inBerlin("range=today"), "03-28T23:00 03-28T23:30 03-29T22:00 03-30T22:00");
  assert.equal(inBerlin("range=yesterday"), "03-27T23:00 03-28T23:00 03-28T23:00 03-29T22:00");
  assert.equal(inBerlin("range=this-week"), "03-22T23:00 03-22T23:30 03-29T22:00 04-05T22:00");
  assert.equal(inBerlin("range=last-week"), "03-15T23:00 03-22T23:00 03-22T23:00 03-29T22:00");
  assert.equal(inBerlin("range=this-month"), "01-31T23:00 02-28T23:00 02-28T23:00 03-31T22:00");
  assert.equal(inBerlin("range=last-month"), "12-31T23:00 01-31T23:00 01-31T23:00 02-28T23:00");
  assert.equal(inBerlin("last=5m"), "03-29T22:20 03-29T22:25 03-29T22:25 03-29T22:30");
  assert.equal(inBerlin("from=2026-03-29&to=2026-03-30"), inBerlin("range=yesterday"));
  assert.equal(inBerlin("from=2026-03-01T10:00:30+05:30&to=1772341201"), "03-01T03:59 03-01T04:30 03-01T04:30 03-01T05:01");
  for (const query of ["range=soon", "last=5", "from=x", "from=2026-02-30", "from=20261228", "from=2026-03-02&to=2026-03-01"]) assert.match(inBerlin(query), /not|needs/);
});

test("a local time that is skipped or repeated is one instant", () => {
  const at = (local, zone) => withOffset(instant(local, zone), zone);
  assert.equal(at("2026-09-06", "America/Santiago"), "2026-09-06T01:00:00-03:00");
  assert.equal(at("2026-10-25T02:30", "Europe/Berlin"), "2026-10-25T02:30:00+02:00");
  assert.equal(at("2026-05-28", "Asia/Kathmandu"), "2026-05-28T00:00:00+05:45");
});

test("the vendored libraries are those that the lock file names", () => {
  for (const path of ["uplot/dist/uPlot.iife.min.js", "uplot/dist/uPlot.min.css", "preact/dist/preact.umd.js", "preact/hooks/dist/hooks.umd.js", "htm/dist/htm.umd.js"]) {
    assert.equal(readFileSync(`vendor/${path.split("/").at(-1)}`, "utf8"), readFileSync(`node_modules/${path}`, "utf8"));
  }
});
