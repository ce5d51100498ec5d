// Tests that the page applies the correction that it shows, and no other.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { click, csv, start } from "./harness.js";

const UPLOAD = "Apply a diff file";

async function withClicks(t) {
  const it = await start(t);
  const first = click("0", "shoes", 20);
  await it.post("clicks", ...Array.from({ length: 30 }, (_, id) => ({ ...first, click_id: String(id) })));
  it.traffic();
  await it.visit("?view=corrections");
  const served = async () => (await it.get("counts?ad_id=shoes")).total.clicks;
  return { ...it, first, served, choose: (file) => it.page.locator("[type=file]").setInputFiles(file) };
}

const voids = (from, to) => `click_id,diff\n${Array.from({ length: to - from }, (_, index) => `${from + index},-1\n`).join("")}`;

test("a slow dry run of an earlier file neither shows nor applies", async (t) => {
  const { page, choose, figureIs, button, shows, served } = await withClicks(t);
  await page.evaluate(() => (globalThis.delayOf = (_, init) => (init.body?.byteLength < 30 ? 1500 : 0)));
  await choose(csv("one.csv", voids(0, 1)));
  await choose(csv("twenty.csv", voids(1, 21)));
  await figureIs(UPLOAD, "Clicks", -20);
  await page.waitForTimeout(2000);
  await shows(UPLOAD, "A dry run of twenty.csv");
  await figureIs(UPLOAD, "Clicks", -20);

  await choose(csv("one.csv", voids(0, 1)));
  await shows(UPLOAD, "Trying it");
  assert.equal(await button("Apply").count(), 0);
  await figureIs(UPLOAD, "Clicks", -1);
  assert.equal(await served(), 30);
  await button("Apply").dblclick();
  await shows(UPLOAD, "Applied one.csv");
  assert.equal(await served(), 29);
});

test("a file that is edited and chosen again is read again, and a revert undoes it", async (t) => {
  const { page, folder, choose, figureIs, button, shows, served, rowsAre, label } = await withClicks(t);
  const path = join(folder, "fix.csv");
  await label("Its id").fill("fix");
  for (const rows of [2, 5]) {
    writeFileSync(path, voids(0, rows));
    await choose(path);
    await figureIs(UPLOAD, "Clicks", -rows);
    assert.equal(await page.locator("[type=file]").inputValue(), "");
  }
  writeFileSync(path, voids(0, 9));
  await button("Apply").click();
  await shows(UPLOAD, "Applied fix.csv as fix");
  assert.equal(await served(), 25);
  await button("Revert fix").click();
  await figureIs("Reverted fix", "Clicks", 5);
  await rowsAre("History", [["fix", "5 voids", "reverted"]], (row) => [row[0], row[3], row[4]]);
  assert.equal(await served(), 30);
});

test("the same rows again, and a void that an assert undoes, need a yes", async (t) => {
  const { page, first, post, choose, button, shows, served, label } = await withClicks(t);
  const adjustment = csv("credit.csv", `ad_id,time,diff\nshoes,${first.ts},-3\n`);
  await choose(adjustment);
  await button("Apply").click();
  await shows(UPLOAD, "Applied credit.csv");
  await choose(adjustment);
  await shows(UPLOAD, "were already applied");
  assert.equal(await button("Apply").count(), 0);

  const applyAfter = async (question, before, after) => {
    await page.getByLabel(question).waitFor();
    await button("Apply").click({ force: true });
    await page.waitForTimeout(500);
    assert.equal(await served(), before);
    await page.getByLabel(question).check();
    await button("Apply").click();
    await shows(UPLOAD, "Applied");
    assert.equal(await served(), after);
  };
  await label("Its id").fill("again");
  await applyAfter("The same rows are already in force", 27, 24);
  await post("corrections", { click_id: "7", diff: -1 });
  await label("Its id").fill("back");
  await choose(csv("back.csv", `click_id,ad_id,ts,diff\n7,shoes,${first.ts},1\n`));
  await applyAfter("This brings back 1 voided event: 7", 23, 24);
});

test("a dry run that others have outdated is shown anew instead of applied", async (t) => {
  const { post, choose, figureIs, button, shows, served } = await withClicks(t);
  await choose(csv("fix.csv", voids(0, 4)));
  await figureIs(UPLOAD, "Clicks", -4);
  await post("corrections", { click_id: "0", diff: -1 });
  await button("Apply").click();
  await shows(UPLOAD, "Nothing was done");
  await figureIs(UPLOAD, "Clicks", -3);
  assert.equal(await served(), 29);
  await button("Apply").click();
  await shows(UPLOAD, "Applied");
  assert.equal(await served(), 26);
});

test("a void beside a block is held to its dry run, a warning needs a yes, and the page is locked meanwhile", async (t) => {
  const { page, first, post, choose, button, shows, served } = await withClicks(t);
  await choose(csv("mixed.csv", "click_id,block_ip,from,diff\nlate,,,-1\n,192.0.2.1,2025-01-01,1\n"));
  await shows(UPLOAD, "No count moves");
  await post("clicks", { ...first, click_id: "late" });
  for (const box of await page.getByRole("checkbox").all()) await box.check();
  await button("Apply").click();
  await shows(UPLOAD, "Nothing was done");
  assert.equal(await served(), 31);

  await post("corrections", { ad_id: "shoes", time: first.ts, diff: -3 });
  await choose(csv("twice.csv", `ad_id,time,diff\nshoes,${first.ts},-3\nsocks,${first.ts},1\n`));
  await page.getByLabel("Apply it despite the warnings").check();
  await page.evaluate(() => (globalThis.delayOf = (_, init) => (init.body ? 700 : 0)));
  await button("Apply").click();
  await page.locator("dialog:modal").waitFor();
  await shows(UPLOAD, "Applied twice.csv");
});
