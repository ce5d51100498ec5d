// Tests that the page stays usable under traffic, and that it says only what is so.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { click, eventually, parse, start } from "./harness.js";

test("the first-run page shows rejected rows, and leads to old events once they come", async (t) => {
  const { page, url, visit, post, shows, figureIs, rowsAre } = await start(t);
  await visit();
  await shows("Send your first clicks", `curl ${url}v1/clicks`);
  await fetch(`${url}v1/clicks`, { method: "POST", body: "click_id,ad_id,ts\n1,shoes,soon" });
  await rowsAre("Dead letters", [["127.0.0.1, line 2", "bad timestamp"]], (row) => row.slice(1, 3));
  await post("clicks", { click_id: "1", ad_id: "shoes", ts: "2024-02-10T08:00:00Z" });
  await page.getByRole("link", { name: "Show 2024-02-10" }).waitFor();
  await post("clicks", ...["2", "3"].map((click_id) => ({ click_id, ad_id: "shoes", ts: "2024-03-05T08:00:00Z" })));
  await page.getByRole("link", { name: "Show 2024-03-05" }).click();
  await figureIs("Totals", "Clicks", 2);
  await page.locator("canvas").waitFor();
});

test("rows that trade places keep a click, the focus and a selection", async (t) => {
  const { page, visit, traffic, link, panel, rows, shows, get, rowsAre } = await start(t);
  // The leader changes about every half second.
  const stop = traffic((n) => Array.from({ length: n + 1 }, (_, index) => click(`${n}-${index}`, "abc"[Math.floor(n / 5) % 3])));
  await visit();
  const changes = async () => {
    const before = JSON.stringify(await rows("Top ads"));
    await eventually(async () => assert.notEqual(JSON.stringify(await rows("Top ads")), before));
  };
  await link("c").waitFor();
  await changes();

  await page.keyboard.press("Tab");
  await link("b").focus();
  await shows("Top ads", "Paused while you use it");
  await page.waitForTimeout(2000);
  assert.equal(await page.evaluate(() => document.activeElement.textContent), "b");
  await link("b").blur();
  await changes();

  await panel("Totals").locator("dd").first().selectText();
  const selected = () => page.evaluate(() => String(getSelection()));
  const text = await selected();
  await changes();
  assert.ok(parse(text) > 0 && (await selected()) === text);

  await link("a").hover();
  await page.mouse.down();
  await page.waitForTimeout(3000);
  await page.mouse.up();
  await page.getByRole("heading", { name: "Ad a" }).waitFor();

  await page.goBack();
  await page.mouse.move(0, 0);
  await stop();
  await rowsAre("Top ads", (await get("top")).rows.map((row) => [row.ad_id, row.clicks]), ([ad, clicks]) => [ad, parse(clicks)]);
});

test("ten tabs stay live", async (t) => {
  const { open, post, traffic, get } = await start(t);
  await post("clicks", click("first", "live"));
  const [tabs, stop] = [[], traffic()];
  for (const query of [...Array(8).fill(""), "?view=detail", "?view=integrity"]) {
    tabs.push(await open());
    await tabs.at(-1).visit(query);
  }
  await stop();
  for (const more of [1, 2]) {
    await post("clicks", click(`more-${more}`, "live"));
    const [{ total }, { epoch }] = [await get("counts"), await get("status")];
    await Promise.all(tabs.slice(0, 9).map((tab, index) => tab.figureIs(index < 8 ? "Totals" : "Rates", "Clicks", total.clicks)));
    await eventually(async () => assert.ok(parse((await tabs[9].figures("Sources and lag")).Epoch[0]) >= epoch));
  }
  await Promise.all(tabs.map((tab) => tab.page.getByText("● Live").waitFor()));
});

test("a server that hangs or dies is not called live, and the page recovers", async (t) => {
  const { page, visit, post, figureIs, shows, signal, kill, launch } = await start(t);
  await post("clicks", click("0", "shoes"));
  await visit();
  for (const [index, [fail, mend]] of [[() => signal("SIGSTOP"), () => signal("SIGCONT")], [kill, launch]].entries()) {
    await figureIs("Totals", "Clicks", index + 1);
    await page.getByText("● Live").waitFor();
    await fail();
    await page.getByText("No answer since").waitFor();
    await shows("Totals", "Stale since");
    await mend();
    await post("clicks", click(`after-${index}`, "shoes"));
  }
  await figureIs("Totals", "Clicks", 3);
  assert.equal(await page.getByText("Stale since").count(), 0);
});

test("a panel shows that it is loading, has failed or is stale, and the others go on", async (t) => {
  const { page, visit, post, traffic, shows, link, panel } = await start(t);
  await post("clicks", click("0", "shoes"));
  traffic();
  const held = [];
  const fail = (route) => route.fulfill({ status: 500, json: { error: { message: "the disk is on fire" } } });
  // After a request that was held, the panel rests for four times as long, up to a minute.
  const request = (index) => eventually(() => held[index] ?? assert.fail(`request ${index} has not come`), 80_000);
  await page.route("**/v1/top?*", (route) => held.push(route));
  await visit();
  await shows("Totals", "Billable");
  await shows("Top ads", "Loading…");
  await fail(await request(0));
  await shows("Top ads", "the disk is on fire");
  await (await request(1)).continue();
  await link("shoes").waitFor();
  await shows("Top ads", "As of");
  await fail(await request(2));
  await shows("Top ads", "Stale since");
  assert.equal(await panel("Totals").getByText("Stale").count(), 0);
  await (await request(3)).continue();
  await panel("Top ads").getByText("Stale since").waitFor({ state: "detached" });
});

test("past minutes, budgets and the list of clicks follow what others do", async (t) => {
  const { visit, open, post, call, traffic, rowsAre, shows } = await start(t);
  const first = click("1", "shoes", 20, { campaign_id: "spring" });
  await post("clicks", first, { ...first, click_id: "2" });
  traffic();
  await post("corrections?id=fix-1", { click_id: "1", diff: -1 });
  const detail = await open();
  await Promise.all([visit(), detail.visit("?view=detail&ad_id=shoes")]);
  const moves = [["−1", "correction fix-1"], ["+2", "late events"]];
  await rowsAre("Past minutes that moved", moves, (row) => [row[1], row[3]]);
  await detail.rowsAre("The clicks behind the number", [["1", "voided"], ["2", "counted"]], (row) => [row[1], row[3]]);
  await shows("Budgets today", "No budget is set");

  await call("PUT", "budgets/autumn", '{"daily": "5"}');
  await post("clicks", { ...first, click_id: "3" });
  await call("DELETE", "corrections/fix-1");
  await rowsAre("Past minutes that moved", [["+1", "revert of fix-1"], ["+1", "late events"], ...moves], (row) => [row[1], row[3]]);
  await detail.rowsAre("The clicks behind the number", ["counted", "counted", "counted"], (row) => row[3]);
  await rowsAre("Budgets today", [["autumn", "USD 0.00", "USD 5.00"]], (row) => row.slice(0, 3));
  await detail.shows("Budgets today", "None of these campaigns has a budget");
  await call("PUT", "budgets/spring", '{"total": "7"}');
  await detail.rowsAre("Budgets today", ["spring"], (row) => row[0]);
});

test("integrity shows a refused file, doubtful input, pages of dead letters and a verdict", async (t) => {
  const { page, folder, visit, call, get, post, traffic, shows, rowsAre, label, button, link } = await start(t, 'watch = "inbox"');
  const old = click("1", "shoes", 200);
  await post("clicks", old, { ...old, click_id: "2" });
  traffic();
  const [from, to] = [old.ts - 60_000, old.ts + 60_000].map((ms) => new Date(ms).toISOString());
  await visit(`?view=integrity&from=${from}&to=${to}`);
  await shows("Alerts", "There is no alert");
  await shows("Doubtful input", "No input has looked doubtful");
  writeFileSync(join(folder, "inbox", "bad.csv"), "click_id,diff\n1,seven\n");
  await rowsAre("Alerts", [["refused file", "bad.csv"]], (row) => row.slice(0, 2));
  await post("clicks", { ...old, ad_id: "socks" });
  await shows("Doubtful input", (await get("status")).warnings[0]);

  await call("POST", "clicks", `click_id,ad_id,ts\nok,a,${Date.now()}\nno-ad,,${Date.now()}\n${Array.from({ length: 30 }, (_, n) => `bad-${n},a,soon\n`).join("")}`);
  await page.getByRole("combobox", { name: "Reason" }).selectOption({ label: "bad timestamp (30)" });
  const letters = (await get("rejects?reason=bad_timestamp")).rejects.map((it) => it.row);
  await rowsAre("Dead letters", letters.slice(0, 25), (row) => row[4]);
  await button("Next page").click();
  await call("POST", "clicks", `click_id,ad_id,ts\nok,a,${Date.now()}\nnewer,a,soon`);
  await shows("Dead letters", "bad-0");
  await page.getByRole("option", { name: "bad timestamp (31)" }).waitFor({ state: "attached" });
  await rowsAre("Dead letters", letters.slice(25), (row) => row[4]);

  const curve = await get(`settling?from=${from}&to=${to}`);
  await rowsAre("Settling curve", curve.curve.map((it) => it.known), (row) => parse(row[1]));
  for (const [expected, verdict] of [["2", "Complete: all 2"], ["1,005", "Late: 1,003 clicks of 1,005 are missing"]]) {
    await label("Clicks expected in this range").fill(expected);
    await page.keyboard.press("Enter");
    await shows("Settling curve", verdict);
  }
  await label("Range").selectOption("range=last-month");
  await shows("Settling curve", "Lost: 1,00");
  await link("Overview").click();
  await link(`${(await get("alerts")).total} alerts`).waitFor();
});
