// Tests that a browser's click on a signed link is counted once, and that invalid traffic can be seen and blocked.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { click, eventually, start } from "./harness.js";

const SECRET = "a-link-secret-for-tests";

test("a browser follows a link to the landing page, and its click counts once", async (t) => {
  const config = `link_secrets = ["${SECRET}"]\n[fraud]\nrules = ["prefetch", "repeat"]`;
  const { page, url, get } = await start(t, config);
  const sign = (...flags) => execFileSync(process.env.CLICKTALLY, ["link", "--url", url, "--link-secret", SECRET, ...flags], { encoding: "utf8" }).trim();
  const pages = {};
  const site = createServer((request, response) => response.setHeader("content-type", "text/html").end(pages[request.url] ?? ""));
  await once(site.listen(0, "127.0.0.1"), "listening");
  t.after(() => site.close().closeAllConnections());
  const origin = `http://localhost:${site.address().port}`;
  const link = sign("--to", `${origin}/shoes?size=42&colour=red`, "--set", "ad_id=shoes,click_id=c1,user_id=u,price=0.25,pricing=cpc");
  pages["/news"] = `<link rel="prefetch" href="${link}"><a href="${link}">Buy</a><img src="${sign("--pixel", "--set", "ad_id=shoes,event_id=i1")}">`;
  pages["/shoes?size=42&colour=red"] = "<h1>Shoes</h1>";
  const totals = async () => (await get("counts?metrics=billable_clicks,invalid_clicks,impressions,cost")).total;

  await page.goto(`${origin}/news`);
  assert.equal(await page.locator("img").evaluate((image) => image.naturalWidth), 1);
  await eventually(async () => assert.deepEqual(await totals(), { billable_clicks: 0, invalid_clicks: 1, impressions: 1, cost: "0" }));
  for (let turn = 0; turn < 2; turn++) {
    await page.getByText("Buy").click();
    await page.getByRole("heading", { name: "Shoes" }).waitFor();
    await page.goBack();
  }
  await eventually(async () => assert.ok((await get("status")).duplicates >= 1));
  await eventually(async () => assert.deepEqual(await totals(), { billable_clicks: 1, invalid_clicks: 1, impressions: 1, cost: "0.25" }));
});

test("invalid clicks are shown by reason, publisher and network, and a network is blocked after a dry run", async (t) => {
  const { post, get, visit, rowsAre, button, label, shows, figureIs, panel } = await start(t, "[fraud]\nip_rate = 3");
  const first = click("", "shoes", 10);
  const from = (ip, publisher_id, count, more) => Array.from({ length: count }, (_, n) => ({ ...first, click_id: `${ip} ${n}`, ip, publisher_id, ...more }));
  await post("clicks", ...from("10.0.0.1", "farm", 6), ...from("10.0.0.2", "farm", 2), ...from("10.0.1.1", "news", 1, { user_agent: "curl/8" }), ...from("10.0.2.1", "blog", 2));
  await visit("?view=invalid");
  await rowsAre("By reason", [["ip rate", "6"], ["bot", "1"]], (row) => row.slice(0, 2));
  await rowsAre("By publisher", [["farm", "6", "75.00%"], ["news", "1", "100.00%"]], (row) => row.slice(0, 3));
  await rowsAre("By network", [["10.0.0.0/24", "6", "75.00%", "ip rate"], ["10.0.1.0/24", "1", "100.00%", "bot"]], (row) => row.slice(0, 4));
  for (const name of ["By reason", "By publisher", "By network"]) await panel(name).getByRole("img", { name: /At most 6, in the minute/ }).waitFor();

  const invalid = async () => (await get("counts?metrics=invalid_clicks")).total.invalid_clicks;
  await button("Block 10.0.1.0/24").click();
  await shows("Block a network", "A dry run of the block of 10.0.1.0/24");
  await label("Address or network").fill("10.0");
  assert.equal(await button("Apply").count(), 0);
  await button("Block 10.0.0.0/24").click();
  await figureIs("Block a network", "Billable", -2);
  assert.equal(await invalid(), 7);
  await button("Apply").click();
  await shows("Block a network", "Applied the block of 10.0.0.0/24");
  assert.equal(await invalid(), 9);
  await rowsAre("By reason", [["blocked", "8"], ["bot", "1"]], (row) => row.slice(0, 2));
});
