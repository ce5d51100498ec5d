// Tests closing a day, invoices, the catalog and budgets against the API's figures.

import assert from "node:assert/strict";
import { test } from "node:test";
import { click, csv, parse, start } from "./harness.js";

const CATALOG = "ad_id,campaign_id,advertiser_id,price,pricing,currency\nshoes,spring,acme,0.125,cpc,EUR\nsocks,autumn,other,2,cpc,USD\n";

/** Starts a server that bills in New York, with eight clicks on shoes and two on socks on 28 May 2025. */
async function withBills(t, options) {
  const it = await start(t, '[billing]\ntz = "America/New_York"', options);
  await it.call("PUT", "catalog", CATALOG);
  const event = (n) => ({ click_id: `c${n}`, ad_id: n < 8 ? "shoes" : "socks", ts: "2025-05-29T02:00:00Z" });
  await it.post("clicks", ...Array.from({ length: 10 }, (_, n) => event(n)));
  it.traffic();
  return { ...it, event };
}

test("a day is closed after its doubts are shown, and its restatements stay current", async (t) => {
  const { page, visit, get, post, event, link, button, shows, figureIs, rowsAre, saved } = await withBills(t);
  await post("clicks", { ...event(10), ad_id: "hats", price: 1 });
  await visit("?view=days");
  await link("2025-05-28").click();
  await figureIs("The figures so far", "Cost in EUR", 1);
  await button("Check the day").click();
  await shows("Close the day", (await post("days/2025-05-28/close?dry_run")).warnings[0]);
  assert.deepEqual((await get("days")).closed, []);
    await page.getByLabel("Record these doubts").check();
  await post("clicks", { ...event(11), ad_id: "hats", price: 1 });
  await button("Close 2025-05-28").click();
  await shows("Close the day", "Nothing was done");
  await page.getByLabel("Record these doubts").check();
  await button("Close 2025-05-28").click();
  await shows("Restatements", "Nothing has moved");
  await post("corrections?id=dispute", { click_id: "c0", diff: -1 });
  await rowsAre("Restatements", [["correction dispute", "acme", "spring", "shoes", "−1", "−EUR 0.125"]], (row) => row.slice(1));
  const { totals, rows, forced } = await get("billing?day=2025-05-28");
  assert.equal(forced, false);
  await figureIs("Statement", "Today's figure, in EUR", totals.EUR.current.cost);
  await figureIs("Statement", "Closed at, in USD", totals.USD.total.cost);
  await rowsAre("Statement", rows.map((it) => [it.ad_id, it.billable_clicks, Number(it.cost)]), (row) => [row[2], parse(row[5]), parse(row[6])]);
  assert.equal((await saved(button("Export the restatements")))[0], "restatements_2025-05-28.csv");

  await link("Days").click();
  await page.getByRole("row", { name: "open" }).getByRole("link").first().click();
  await button("Check the day").click();
  await shows("Close the day", "The day is not ready");
  await page.getByLabel("Close it by force").check();
  await page.getByRole("button", { name: /^Close 2/ }).click();
  await shows("Statement", "by force");
});

test("an invoice is previewed, issued and printed, with what an earlier one carries", async (t) => {
  const { page, visit, get, post, label, link, button, shows, rowsAre, panel, saved } = await withBills(t);
  await post("invoices?advertiser_id=acme&from=2025-05-01&to=2025-06-01");
  await post("corrections?id=dispute", { click_id: "c0", diff: -1 });
  await post("clicks", ...Array.from({ length: 400 }, (_, n) => ({ click_id: `j${n}`, ad_id: `ad-${n}`, advertiser_id: "acme", price: "0.5", pricing: "cpc", currency: "EUR", ts: "2025-07-01T03:00:00Z" })));
  await visit("?view=invoices");
  for (const [name, value] of [["Advertiser", "acme"], ["First day", "2025-06-01"], ["Last day", "2025-06-29"]]) await label(name).fill(value);
  await button("Preview").click();
  await shows("Issue an invoice", "−EUR 0.125");
  await label("Last day").fill("2025-06-30");
  assert.equal(await button("Issue the invoice").count(), 0);
  await button("Preview").click();
  await shows("Issue an invoice", "EUR 199.875");
  assert.equal((await get("invoices")).invoices.length, 1);
    await post("clicks", { click_id: "stray", ad_id: "unknown", price: "1", pricing: "cpc", ts: "2025-06-15T03:00:00Z" });
  await button("Issue the invoice").click();
  await page.getByLabel("Issue it despite the warnings").check();
  await button("Issue the invoice").click();
  await shows("Issue an invoice", "Issued as");
  const { invoices } = await get("invoices?order=desc");
  await rowsAre("Issued invoices", invoices.map((it) => [it.id, Number(it.total.cost)]), (row) => [row[0], parse(row[5])]);
  assert.equal(invoices[0].total.cost, "199.875");

  await panel("Issued invoices").getByRole("link", { name: invoices[0].id }).click();
  await page.getByText("2025-06-01 through 2025-06-30 (America/New_York)").waitFor();
  assert.equal((await saved(button("Export CSV")))[0], `invoice_${invoices[0].id}_acme_EUR.csv`);
  assert.ok(String(await page.pdf()).match(/\/Type\s*\/Page\b/g).length > 8);
  await page.emulateMedia({ media: "print" });
  const amounts = await page.locator("tbody td:last-child").allTextContents();
  assert.equal(amounts.map(parse).reduce((a, b) => a + b), 199.875);
  assert.deepEqual([await link("Overview").isVisible(), await button("Print").isVisible()], [false, false]);
});

test("the catalog changes only after its dry run, and a budget is set, edited and removed", async (t) => {
  const { page, visit, call, get, post, label, link, button, shows, figureIs, rowsAre } = await withBills(t);
  await visit("?view=catalog");
  await rowsAre("Ads", [["shoes", "EUR 0.125"], ["socks", "USD 2.00"]], (row) => [row[0], row[4]]);
  await page.locator("[type=file]").setInputFiles(csv("new.csv", CATALOG.replace("0.125", "0.5").replace(/socks.*\n/, "")));
  await figureIs("Change the catalog", "Cost", 3);
  await label("It replaces").selectOption("PUT");
  await figureIs("Change the catalog", "Cost in USD", -4);
  await shows("Change the catalog", "onto no bill");
  await label("It replaces").selectOption("PATCH");
  await shows("Change the catalog", "changes 1 ad, and leaves 2 ads");
  assert.equal((await get("catalog")).rows[0].price, "0.125");
    await call("PATCH", "catalog", CATALOG.replace("0.125", "9"));
  await button("Change the catalog").click();
  await figureIs("Change the catalog", "Cost", -68);
  await button("Change the catalog").click();
  await rowsAre("Ads", ["EUR 0.50", "USD 2.00"], (row) => row[4]);

  await post("clicks", click("today", "shoes"));
  await link("Budgets").click();
  await label("Campaign").fill("spring");
  await label("A day").fill("much");
  await button("Set the budget").click();
  await page.getByRole("alert").getByText("daily").waitFor();
  await label("A day").fill("40");
  await button("Set the budget").click();
  await rowsAre("Budgets today", [["spring", "EUR 0.50", "EUR 40.00"]], (row) => row.slice(0, 3));
  await button("Edit the budget of spring").click();
  await label("In all").fill("4.5");
  await page.keyboard.press("Enter");
  await rowsAre("Budgets today", [["EUR 40.00", "EUR 0.00", "exhausted"]], (row) => [row[2], row[5], row[6]]);
  assert.equal((await get("budgets")).rows[0].exhausted, true);
    await label("Campaign").fill("spring");
  await label("A day").fill("7");
  const [question] = await Promise.all([page.waitForEvent("dialog"), button("Set the budget").click()]);
  assert.match(question.message(), /removes its total limit of EUR.4.50/);
  await rowsAre("Budgets today", ["EUR 7.00"], (row) => row[2]);
  await button("Remove the budget of spring").click();
  await shows("Budgets today", "No budget is set");
});
