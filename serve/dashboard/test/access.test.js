// Tests what each kind of token is offered, and that every view is accessible, fits a phone and keeps text as text.

import assert from "node:assert/strict";
import { test } from "node:test";
import axe from "axe-core";
import { ADMIN, click, csv, eventually, start } from "./harness.js";

const [READER, ACME, INGEST] = ["a-read-only-token-for-tests", "an-advertiser-token-for-tests", "an-ingest-token-for-tests"];
const TOKENS = [[ADMIN, "admin", 'name = "ops"'], [READER, "read", ""], [ACME, "read", 'advertiser = "acme"'], [INGEST, "ingest", ""]]
  .map(([token, scope, more]) => `[[tokens]]\ntoken = "${token}"\nscopes = ["${scope}"]\n${more}\n`).join("");
const MARKUP = `<img src=x onerror="document.title='run'">${"wide".repeat(12)}`;
const [DAY, OPEN_DAY] = ["2025-05-28", "2025-05-27"];

/** Starts a server that has something in every view, and returns the address of each view too. */
async function withEverything(t, ad, options) {
  const it = await start(t, `${TOKENS}[fraud]`, options);
  const own = { campaign_id: ad, advertiser_id: "acme", price: "1234.5", pricing: "cpc" };
  await it.post("clicks", click("1", ad, 10, own), click("2", "theirs", 10, { advertiser_id: "other" }), { click_id: ad, ad_id: "a", ts: ad });
  await it.post("clicks", ...[DAY, OPEN_DAY].map((day) => ({ click_id: day, ad_id: ad, ts: `${day}T10:00:00Z`, ...own })));
  await it.call("PUT", "catalog", JSON.stringify({ ad_id: ad, ...own }));
  await it.call("PUT", `budgets/${encodeURIComponent(ad)}`, '{"daily": 1, "advertiser_id": "acme"}');
  await it.post(`days/${DAY}/close`);
  const { id } = await it.post("invoices?advertiser_id=acme&from=2025-05-01&to=2025-06-01");
  await it.post("corrections", { click_id: DAY, diff: -1 });
  it.traffic((n) => [click(`live-${n}`, "live", 0, { advertiser_id: "acme" })]);
  const views = ["overview&from=2025-05-01&to=2025-06-01", "overview", "explore", `detail&ad_id=${encodeURIComponent(ad)}`, "days", `days&day=${DAY}`, `days&day=${OPEN_DAY}`];
  const signIn = async (secret) => {
    await it.label("Token").fill(secret);
    await it.page.keyboard.press("Enter");
  };
  const load = async (view) => {
    await it.visit(`?view=${view}`);
    await it.page.getByText("● Live").waitFor();
    await eventually(async () => assert.equal(await it.page.locator("[aria-busy=true]").count(), 0));
  };
  return { ...it, signIn, load, views: [...views, "invoices", `invoices&invoice=${id}`, "invalid", "catalog", "budgets", "corrections", "integrity"] };
}

test("a token is offered only what it may do, and an advertiser sees only their own", async (t) => {
  const { page, url, visit, signIn, load, views, button, rowsAre } = await withEverything(t, "ours");
  const [urls, refused] = [[], []];
  page.on("request", (request) => urls.push(request.url()));
  page.on("response", (response) => response.status() === 403 && refused.push(response.url()));
  await visit();
  for (const [secret, problem] of [["a-wrong-token", "does not know that token"], [INGEST, "That token cannot read"]]) {
    await signIn(secret);
    await page.getByText(problem).waitFor();
  }
  for (const secret of [READER, ACME]) {
    await signIn(secret);
    await button("Sign out").waitFor();
    for (const view of views) {
      await load(view);
      const offered = await page.locator("main button, main [type=file]").allTextContents();
      assert.deepEqual(offered.filter((text) => !/^(Export|Print|Show|Find|Check$|Add filter|Previous page|Next page)/.test(text)), [], view);
      assert.deepEqual(await page.getByRole("alert").allTextContents(), [], view);
      assert.ok(secret === READER || !(await page.content()).includes("theirs"), view);
    }
    assert.equal((await page.locator("nav a").allTextContents()).includes("Corrections"), secret === READER);
    if (secret === READER) await rowsAre("Dead letters", ["ops at 127.0.0.1, line 3"], (row) => row[1]);
    await button("Sign out").click();
  }
  assert.deepEqual(refused, []);
  assert.ok(urls.every((it) => it.startsWith(url) && !it.includes("token")));
});

for (const [width, colorScheme] of [[360, "dark"], [1280, "light"]]) {
  test(`every view passes axe, fits ${width} px in ${colorScheme} mode, and shows markup as text`, async (t) => {
    const { page, visit, signIn, load, views, button } = await withEverything(t, MARKUP, { viewport: { width, height: 700 }, colorScheme });
    const check = async (view) => {
      await page.evaluate(axe.source);
      const { violations } = await page.evaluate(() => globalThis.axe.run());
      assert.deepEqual(violations.map((it) => `${it.id}: ${it.nodes[0].html}`), [], view);
      const outside = await page.locator("button, select, input, nav a, .chip").evaluateAll((controls) =>
        controls.filter((it) => it.getBoundingClientRect().right > innerWidth || it.getBoundingClientRect().left < 0).map((it) => it.outerHTML));
      assert.deepEqual([outside, await page.evaluate(() => document.documentElement.scrollWidth), await page.locator("main img").count()], [[], width, 0], view);
    };
    await visit();
    await button("Sign in").waitFor();
    await check("sign-in");
    await signIn(ADMIN);
    await button("Sign out ops").waitFor();
    for (const view of views) {
      await load(view);
      if (view === "corrections") {
        await page.locator("[type=file]").setInputFiles(csv(`${MARKUP}.csv`, "click_id,diff\n1,-1\n"));
        await button("Apply").waitFor();
      }
      await check(view);
    }
  });
}

test("the keyboard alone goes from the overview to a sorted table and to one ad", async (t) => {
  const { page, visit, signIn, rowsAre } = await withEverything(t, "ours");
  const press = async (text) => {
    await page.getByRole("link", { name: text, exact: true }).waitFor();
    await eventually(async () => {
      await page.keyboard.press("Tab");
      assert.equal(await page.evaluate(() => document.activeElement.closest("a")?.textContent), text);
    });
    await page.keyboard.press("Enter");
  };
  await visit();
  await signIn(READER);
  await press("Explore");
  await press("Campaign");
  await page.locator("[aria-sort=ascending]").waitFor();
  await rowsAre("Table", ["(none)", "ours"], (row) => row[0]);
  await page.keyboard.press("Enter");
  await rowsAre("Table", ["ours", "(none)"], (row) => row[0]);
  await press("ours");
  await rowsAre("Table", [["ours", "1"]], (row) => row.slice(0, 2));
  await press("Detail");
  await page.getByRole("heading", { name: "Campaign ours" }).waitFor();
});
