// Tests the dashboard in headless Chromium, against the binary that `CLICKTALLY` names. `cargo test` runs this file.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { chromium } from "playwright-core";

const ADMIN = "an-admin-token-for-tests";
const ACME = "an-advertiser-token-for-tests";
const MARKUP = `<img src=x onerror="document.title='run'">`;

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-quic"] });
after(() => browser.close());

/**
 * Starts a server and opens a page. Any error in the page fails the test, including a Content Security Policy
 * violation.
 */
async function start(t, config = "", options = {}) {
  const folder = mkdtempSync(join(tmpdir(), "clicktally-"));
  writeFileSync(join(folder, "c.toml"), config);
  let child;
  const launch = async () => {
    child = spawn(process.env.CLICKTALLY, ["serve", "--data-dir", "data", "--config", "c.toml", "--listen", process.env.LISTEN], { cwd: folder });
    let log = "";
    while (!log.includes("listening")) log += await once(child.stderr, "data");
    child.stderr.resume();
  };
  const kill = () => child.kill("SIGKILL") && once(child, "exit");
  await launch();
  const url = `http://${process.env.LISTEN}/`;
  const page = await browser.newPage(options);
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (message) => message.type() === "error" && !message.text().includes("Failed to load resource") && errors.push(message.text()));
  t.after(async () => {
    await page.close();
    await kill();
    rmSync(folder, { recursive: true });
    assert.deepEqual(errors, []);
  });
  const post = async (path, ...rows) => {
    const headers = { authorization: `Bearer ${ADMIN}`, connection: "close" };
    assert.equal((await fetch(url + path, { method: "POST", headers, body: rows.map((row) => JSON.stringify(row)).join("\n") })).status, 200);
  };
  const panel = (name) => page.getByRole("region", { name, exact: true });
  const clicksAre = (count) => panel("Totals").locator("dd").first().getByText(String(count), { exact: true }).waitFor();
  return { page, url, post, panel, clicksAre, launch, kill };
}

const click = (click_id, ad_id, minutesAgo = 0, more = {}) => ({ click_id, ad_id, ts: Date.now() - minutesAgo * 60_000, ...more });

test("a posted click appears without a reload, also after the server has restarted", async (t) => {
  const { page, url, post, panel, clicksAre, launch, kill } = await start(t);
  await page.goto(url);
  await page.getByText("Post some to /v1/clicks").waitFor();
  await post("v1/clicks", click("1", "shoes"));
  await clicksAre(1);
  await panel("Top ads").getByText("shoes").waitFor();
  await page.locator("canvas").waitFor();
  await kill();
  await page.getByText("Disconnected").waitFor();
  await launch();
  await post("v1/clicks", click("2", "shoes"));
  await clicksAre(2);
  await page.getByText("● Live").waitFor();
});

test("a correction lowers a past minute and says why; a file is tried, applied and reverted", async (t) => {
  const { page, url, post, panel, clicksAre } = await start(t);
  const first = click("1", "shoes", 20);
  await post("v1/clicks", first, { ...first, click_id: "2" }, { ...first, click_id: "3" });
  await page.goto(url);
  await clicksAre(3);
  await post("v1/corrections?id=fix-1", { click_id: "1", diff: -1 });
  await clicksAre(2);
  const newest = async () => (await panel("Past minutes that moved").locator("tbody tr").first().locator("td").allTextContents()).slice(1);
  assert.deepEqual(await newest(), ["3", "2", "−1", "correction fix-1"]);
  await post("v1/clicks", { ...first, click_id: "4" });
  await clicksAre(3);
  assert.deepEqual(await newest(), ["2", "3", "+1", "late events"]);

  const served = async () => (await (await fetch(`${url}v1/counts`)).json()).total.clicks;
  await page.getByRole("link", { name: "Corrections" }).click();
  await page.getByLabel("Drop a diff file").setInputFiles({ name: "fix.csv", mimeType: "text/csv", buffer: Buffer.from("click_id,diff\n2,-1\n3,-1\n") });
  await panel("What it moves").getByText("dry run:").waitFor();
  assert.equal(await served(), 3);
  await page.getByRole("button", { name: "Apply" }).click();
  await panel("Corrections").getByText("2 voids").waitFor();
  assert.equal(await served(), 1);
  page.on("dialog", (dialog) => dialog.accept());
  await page.getByRole("button", { name: "Revert" }).first().click();
  await panel("Corrections").getByText("reverted").waitFor();
  assert.equal(await served(), 3);
});

test("an ad id that holds markup is text in every view, by keyboard and on a phone", async (t) => {
  const { page, url, post, panel } = await start(t, "", { viewport: { width: 360, height: 700 }, colorScheme: "dark" });
  await post("v1/clicks", click(MARKUP, MARKUP), { ...click(MARKUP, "other"), ts: Date.now() + 60_000 }, { click_id: MARKUP, ad_id: "a", ts: MARKUP });
  const isSound = async () => {
    assert.equal(await page.locator("main img").count(), 0);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  };
  await page.goto(url);
  await page.getByRole("link", { name: MARKUP }).focus();
  await isSound();
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: `Ad ${MARKUP}` }).waitFor();
  await panel("The clicks behind the number").getByText("1 = 1 counted").waitFor();
  assert.equal(new URL(page.url()).searchParams.get("ad_id"), MARKUP);
  await isSound();
  const [saved] = await Promise.all([page.waitForEvent("download"), page.getByRole("button", { name: "Export CSV" }).click()]);
  assert.match(readFileSync(await saved.path(), "utf8"), /^time,clicks,.*\n.*Z,1,0,1,/);
  await page.getByRole("link", { name: "Integrity" }).click();
  await panel("Dead letters").getByText("onerror").first().waitFor();
  await panel("Alerts").getByText("dead letters").waitFor();
  await panel("Doubtful input").getByText("copies of one id conflict").waitFor();
  await isSound();
});

test("a token is asked for and kept out of URLs, an advertiser sees their own, and older data is offered", async (t) => {
  const config = `[[tokens]]\ntoken = "${ADMIN}"\nscopes = ["admin"]\n[[tokens]]\ntoken = "${ACME}"\nscopes = ["read"]\nadvertiser = "acme"\n`;
  const { page, url, post, panel, clicksAre } = await start(t, config);
  await post("v1/clicks", click("1", "ours", 5000, { advertiser_id: "acme" }), click("2", "theirs", 5000, { advertiser_id: "other" }));
  const urls = [];
  page.on("request", (request) => urls.push(request.url()));
  await page.goto(url);
  for (const secret of ["a-wrong-token", ACME]) {
    await page.getByLabel("Token").fill(secret);
    await page.keyboard.press("Enter");
    if (secret !== ACME) await page.getByText("does not know that token").waitFor();
  }
  await page.getByRole("link", { name: "the last day with clicks" }).click();
  await clicksAre(1);
  await panel("Top ads").getByText("ours").waitFor();
  assert.deepEqual(await page.locator("nav a").allTextContents(), ["Live", "Detail", "Integrity", "Sign out"]);
  assert.ok(!(await page.content()).includes("theirs"));
  assert.ok(urls.every((it) => it.startsWith(url) && !it.includes(ACME)));
});

test("the chart library is the one that the lock file names", () => {
  for (const name of ["uPlot.iife.min.js", "uPlot.min.css"]) {
    assert.equal(readFileSync(`vendor/${name}`, "utf8"), readFileSync(`node_modules/uplot/dist/${name}`, "utf8"));
  }
});
