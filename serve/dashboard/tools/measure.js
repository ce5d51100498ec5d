// Measures the dashboard on an empty server, which it gives a catalog and a click for each of a million ads. It then
// sends 500 clicks a second, and prints the time until the overview is drawn, and the page's memory for ten minutes.
//
//     node tools/measure.js URL

import { setTimeout as pause } from "node:timers/promises";
import { chromium } from "playwright-core";

const [url, ADS, MINUTES] = [process.argv[2], 1_000_000, 10];
async function send(method, path, header, count, row) {
  const response = await fetch(`${url}/v1/${path}`, { method, body: `${header}\n${Array.from({ length: count }, (_, index) => row(index)).join("\n")}` });
  if (!response.ok) throw new Error(await response.text());
  await response.arrayBuffer();
}
let sent = 0;
const clicks = (count, spanMs) => send("POST", "clicks", "click_id,ad_id,ts", count, () => `c${++sent},ad-${sent % ADS},${Date.now() - ((sent * 7919) % spanMs)}`);

for (let first = 0; first < ADS; first += 200_000) {
  await send("PATCH", "catalog", "ad_id,campaign_id,advertiser_id,price,pricing", 200_000, (n) => `ad-${first + n},campaign-${n % 5000},advertiser-${n % 200},0.5,cpc`);
}
while (sent < ADS) await clicks(100_000, 3_000_000);
const traffic = setInterval(() => clicks(50, 5000), 100);
await pause(5000);

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
/** Opens a view with an empty cache, and returns its page and the milliseconds until all `selectors` are drawn. */
async function open(query, selectors) {
  const page = await browser.newPage();
  await page.goto(`${url}/${query}`, { waitUntil: "commit" });
  const drawn = await page.waitForFunction((all) => all.every((it) => document.querySelector(it)) && performance.now(), selectors);
  return [page, Math.round(await drawn.jsonValue())];
}
const OVERVIEW = ["", [".figures", "canvas", "td a"]];
for (const [name, view] of [["overview", OVERVIEW], ["explorer by ad", ["?view=explore&by=ad_id", ["td a"]]]]) {
  const times = [];
  while (times.length < 7) {
    const [page, ms] = await open(...view);
    times.push(ms);
    await page.close();
    await pause(1500);
  }
  console.log(`${name}: drawn in ${times.sort((a, b) => a - b).join(", ")} ms`);
}
const [page] = await open(...OVERVIEW);
const devtools = await page.context().newCDPSession(page);
for (let minute = 1; minute <= MINUTES; minute++) {
  await pause(60_000);
  await devtools.send("HeapProfiler.collectGarbage");
  const [{ usedSize }, { nodes, jsEventListeners }] = [await devtools.send("Runtime.getHeapUsage"), await devtools.send("Memory.getDOMCounters")];
  console.log(`minute ${minute}: heap ${(usedSize / 1e6).toFixed(2)} MB, ${nodes} nodes, ${jsEventListeners} listeners`);
}
clearInterval(traffic);
await browser.close();
