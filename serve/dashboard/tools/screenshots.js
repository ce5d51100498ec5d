// Saves a picture of every view of a running `clicktally demo`, wide and narrow, light and dark.
//
//     node tools/screenshots.js URL FOLDER

import { chromium } from "playwright-core";

const [url, folder] = process.argv.slice(2);
const get = async (path) => (await fetch(`${url}/v1/${path}`)).json();
const [{ closed }, { invoices }] = [await get("days"), await get("invoices")];
const views = {
  overview: "", explore: "view=explore&by=ad_id&last=3h", detail: "view=detail&ad_id=tents-banner&range=today&tz=Europe/Berlin", days: "view=days",
  statement: `view=days&day=${closed[0].day}`, invoices: "view=invoices", invoice: `view=invoices&invoice=${invoices.at(-1).id}`,
  invalid: "view=invalid", catalog: "view=catalog", budgets: "view=budgets", corrections: "view=corrections", integrity: "view=integrity",
};
const browser = await chromium.launch({ executablePath: process.env.CHROMIUM });
for (const [name, query] of Object.entries(views)) {
  const page = await browser.newPage();
  await page.goto(`${url}/?${query}`);
  await page.getByText("● Live").waitFor();
  await page.locator("[aria-busy=true]").first().waitFor({ state: "detached" });
  for (const [width, colorScheme] of [[1200, "light"], [1200, "dark"], [360, "light"], [360, "dark"]]) {
    await page.setViewportSize({ width, height: 500 });
    await page.emulateMedia({ colorScheme });
    await page.waitForTimeout(200);
    await page.screenshot({ path: `${folder}/${name}-${width}-${colorScheme}.png`, fullPage: true });
  }
  if (name === "invoice" || name === "statement") await page.pdf({ path: `${folder}/${name}.pdf` });
  await page.close();
}
await browser.close();
