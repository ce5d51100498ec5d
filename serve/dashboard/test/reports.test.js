// Tests the ranges and the explorer against the API's figures.

import assert from "node:assert/strict";
import { test } from "node:test";
import { eventually, parse, start } from "./harness.js";

/** Starts a server whose clock stands at 00:29 on 30 March 2026 in Berlin, with 120 ads and two currencies. */
async function withHistory(t) {
  const it = await start(t, 'clock = "event"\ndimensions = ["layout"]');
  const end = Date.parse("2026-03-29T22:29:30Z");
  const event = (n) => ({
    click_id: `c${n}`, ts: end - Math.round(((n * n * 7919) % (62 * 86_400_000)) / (1 + (n % 40))), ad_id: `ad-${(n * n) % 359 % 120}`, campaign_id: `camp-${n % 3}`,
    country: ["DE", "US", ""][n % 5 % 3], layout: ["video", "banner"][n % 2], price: (1 + (n % 9)) / 4, pricing: "cpc", currency: n % 3 === 0 ? "EUR" : "USD",
  });
  await it.post("clicks", ...Array.from({ length: 4000 }, (_, n) => event(n)));
  it.traffic((n) => [{ type: "delivery", event_id: `d${n}`, ad_id: "ad-0", ts: end }]);
  await eventually(async () => assert.equal((await it.get("context")).now, "2026-03-29T22:29:00Z"));
  return it;
}

test("each range, in a zone, has the API's figures beside those of the period before", async (t) => {
  const { page, visit, get, label, figures, button, saved } = await withHistory(t);
  await visit();
  await label("Time zone").selectOption("Europe/Berlin");
  const showsTotals = async (now, before) => {
    const totals = async (range) => {
      const { total, rows } = await get(`counts?${range}&tz=Europe/Berlin&step=all&by=currency&metrics=clicks,cost`);
      return [total.clicks, Number(rows.find((row) => row.currency === "EUR")?.cost ?? 0)];
    };
    const expected = [await totals(now), await totals(before)];
    await eventually(async () => {
      const shown = await figures("Totals");
      const both = [shown.Clicks, shown["Spend in EUR"]];
      assert.deepEqual([both.map(([value]) => parse(value)), both.map(([, remark]) => parse(remark.split("was")[1]))], expected);
      assert.match(both[1][0], /^EUR /);
    });
  };
  for (const [name, now, before] of [
    ["Last 5 minutes", "last=5m", "from=2026-03-30T00:20&to=2026-03-30T00:25"],
    ["Today", "from=2026-03-30", "from=2026-03-29&to=2026-03-29T00:30"],
    ["Yesterday", "from=2026-03-29&to=2026-03-30", "from=2026-03-28&to=2026-03-29"],
    ["Last week", "from=2026-03-23&to=2026-03-30", "from=2026-03-16&to=2026-03-23"],
    ["Last month", "from=2026-02-01&to=2026-03-01", "from=2026-01-01&to=2026-02-01"],
  ]) {
    await label("Range").selectOption({ label: name });
    await showsTotals(now, before);
  }
  await label("Range").selectOption({ label: "From and to…" });
  await label("From").fill("2026-03-29T01:00");
  await label("Until").fill("2026-03-29T05:00");
  await button("Show").click();
  const params = new URL(page.url()).searchParams;
  assert.deepEqual(["from", "to", "tz"].map((name) => params.get(name)), ["2026-03-29T01:00:00+01:00", "2026-03-29T05:00:00+02:00", "Europe/Berlin"]);
  await page.reload();
  await showsTotals("from=2026-03-29T01:00&to=2026-03-29T05:00", "from=2026-03-28T22:00&to=2026-03-29T01:00");
  const [name, text] = await saved(button("Export CSV"));
  assert.equal(name, "counts-by-minute_2026-03-29T0100_to_2026-03-29T0500_Europe-Berlin.csv");
  assert.match(text, /^time,clicks,invalid_clicks,.*\n2026-03-29T00:/);
});

test("the explorer sorts, pages, searches, drills down and exports", async (t) => {
  const { page, visit, get, label, link, button, rowsAre, rows, saved, shows } = await withHistory(t);
  await visit("?view=explore&range=last-week");
  const counts = async (query, range = "from=2026-03-16&to=2026-03-23") => (await get(`counts?${range}&step=all&${query}`)).rows;
  const byClicks = (all, name) => all.sort((a, b) => b.clicks - a.clicks || (a[name] < b[name] ? -1 : 1)).map((row) => [row[name] || "(none)", row.clicks]);
  const firstTwo = ([name, value]) => [name, parse(value)];

  const campaigns = (await counts("by=campaign_id,currency&metrics=clicks,cost")).sort((a, b) => b.cost - a.cost);
  const earlier = await counts("by=campaign_id,currency&metrics=cost", "from=2026-03-09&to=2026-03-16");
  await link("Spend").click();
  const expected = campaigns.map((it) => [it.campaign_id, it.currency, Number(it.cost), Number(earlier.find((row) => row.campaign_id === it.campaign_id).cost)]);
  await rowsAre("Table", expected, (row) => [row[0], row[4].slice(0, 3), parse(row[4]), parse(row[6])]);
  assert.match((await rows("Table", "tfoot"))[0][4], /^EUR [\d.,]+USD [\d.,]+$/);
  await link("Spend").click();
  await rowsAre("Table", expected.map(([name]) => name).reverse(), (row) => row[0]);

  await label("Spend").uncheck();
  await link("Clicks").waitFor();
  await label("Group by").selectOption("ad_id");
  const ads = byClicks(await counts("by=ad_id"), "ad_id");
  await page.getByRole("columnheader", { name: "Ad", exact: true }).waitFor();
  await link("Clicks").click();
  await rowsAre("Table", ads.slice(0, 50), firstTwo);
  await button("Next page").click();
  await rowsAre("Table", ads.slice(50, 100), firstTwo);
  await label("Search").pressSequentially("AD-11", { delay: 150 });
  const found = ads.filter(([ad]) => ad.includes("ad-11"));
  await rowsAre("Table", found, firstTwo);
  await shows("Table", `1 to ${found.length} of ${found.length} rows`);
  const [name, text] = await saved(button("Export CSV"));
  assert.equal(name, "by-ad_id_2026-03-16_to_2026-03-23_UTC_search-AD-11.csv");
  assert.deepEqual(text.trim().split("\n").slice(1).map((line) => firstTwo(line.split(","))), found);

  await link(found[0][0]).click();
  await label("Group by").selectOption("layout");
  const layouts = byClicks(await counts(`by=layout&ad_id=${found[0][0]}`), "layout");
  await rowsAre("Table", layouts, firstTwo);
  await link(`Remove the filter Ad: ${found[0][0]}`).click();
  await label("Group by").selectOption("country");
  await link("(none)").click();
  await rowsAre("Table", byClicks(await counts("by=device&country="), "device"), firstTwo);
});
