// Starts the binary that `CLICKTALLY` names on the address `LISTEN`, and drives its dashboard in the browser `CHROMIUM`.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { chromium } from "playwright-core";

export const ADMIN = "an-admin-token-for-tests";

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-quic"] });
after(() => browser.close());

export const click = (click_id, ad_id, minutesAgo = 0, more = {}) => ({ click_id, ad_id, ts: Date.now() - minutesAgo * 60_000, ...more });
export const csv = (name, text) => ({ name, mimeType: "text/csv", buffer: Buffer.from(text) });
/** Returns the number that a figure or a cell shows. */
export const parse = (text) => Number(text.replace("−", "-").replace(/[^\d.-]/g, ""));

/** Runs `check` until it passes, and fails with its last error after `patienceMs`. */
export async function eventually(check, patienceMs = 20_000) {
  for (const end = Date.now() + patienceMs; ; await pause(50)) {
    try {
      return await check();
    } catch (error) {
      if (Date.now() > end) throw error;
    }
  }
}

/** Returns the ways to read and work one page. */
function drive(page) {
  const panel = (name) => page.getByRole("region", { name, exact: true });
  const texts = (rows) => rows.evaluateAll((all) => all.map((row) => [...row.children].map((cell) => cell.textContent.replaceAll("\u00a0", " ").trim())));
  const figures = async (name) => Object.fromEntries((await texts(panel(name).locator(".figures > div"))).map(([title, ...rest]) => [title, rest]));
  const rows = (name, part = "tbody") => texts(panel(name).locator(`${part} tr`));
  return {
    page, panel, figures, rows,
    button: (name) => page.getByRole("button", { name, exact: true }),
    link: (name) => page.getByRole("link", { name, exact: true }),
    label: (name) => page.getByLabel(name, { exact: true }),
    shows: (name, text) => panel(name).getByText(text).first().waitFor(),
    figureIs: (name, title, value) => eventually(async () => assert.equal(parse((await figures(name))[title][0]), Number(value))),
    rowsAre: (name, expected, pick = (row) => row) => eventually(async () => assert.deepEqual((await rows(name)).map(pick), expected)),
    /** Presses a button, and returns the name and the text of the file that it saves. */
    async saved(button) {
      const [file] = await Promise.all([page.waitForEvent("download"), button.click()]);
      return [file.suggestedFilename(), readFileSync(await file.path(), "utf8")];
    },
  };
}

/**
 * Starts a server and opens a page, whose every answer is delayed at random. Any error in a page fails the test,
 * including a violation of the Content Security Policy.
 */
export async function start(t, config = "", options = {}) {
  const folder = mkdtempSync(join(tmpdir(), "clicktally-"));
  const [url, errors, feeds] = [`http://${process.env.LISTEN}/`, [], new Set()];
  writeFileSync(join(folder, "c.toml"), config);
  mkdirSync(join(folder, "inbox"));
  let child;
  const launch = async () => {
    child = spawn(process.env.CLICKTALLY, ["serve", "--data-dir", "data", "--config", "c.toml", "--listen", process.env.LISTEN], { cwd: folder });
    let log = "";
    child.stderr.on("data", (text) => (log += text));
    await eventually(() => assert.match(log, /listening/));
  };
  const kill = () => child.kill("SIGKILL") && once(child, "exit");
  const context = await browser.newContext(options);
  t.after(async () => {
    await Promise.all([...feeds].map((stop) => stop()));
    await context.close();
    await kill();
    rmSync(folder, { recursive: true });
    assert.deepEqual(errors, []);
  });
  await launch();
  context.setDefaultTimeout(20_000);
  // The delay is added in the page, after the answer has come, so that the browser's own connections stay in play.
  await context.addInitScript(() => {
    const real = fetch;
    let seed = 1;
    globalThis.delayOf = () => (seed = (seed * 48_271) % 2_147_483_647) % 120;
    globalThis.fetch = async (target, init) => {
      const response = await real(target, init);
      await new Promise((resolve) => setTimeout(resolve, globalThis.delayOf(target, init)));
      return response;
    };
  });
  const open = async () => {
    const page = await context.newPage();
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("console", (message) => message.type() === "error" && !message.text().includes("Failed to load resource") && errors.push(message.text()));
    page.on("dialog", (dialog) => dialog.accept());
    return { ...drive(page), visit: (query = "") => page.goto(url + query) };
  };
  const call = async (method, path, body) => {
    const response = await fetch(`${url}v1/${path}`, { method, body, headers: { authorization: `Bearer ${ADMIN}`, connection: "close" } });
    const answer = await response.json();
    assert.equal(response.status, 200, JSON.stringify(answer));
    return answer;
  };
  const post = (path, ...rows) => call("POST", path, rows.map((row) => JSON.stringify(row)).join("\n"));
  /** Posts `rows(n)` for n = 0, 1, … until the returned function is called, or the test ends. */
  const traffic = (rows = (n) => [click(`live-${n}`, "live")]) => {
    let isOn = true;
    const running = (async () => {
      for (let n = 0; isOn; n++) await post("clicks", ...rows(n)).then(() => pause(100));
    })();
    const stop = () => ((isOn = false), running);
    feeds.add(stop);
    return stop;
  };
  return { ...(await open()), open, url, folder, call, post, get: (path) => call("GET", path), traffic, launch, kill, signal: (name) => child.kill(name) };
}
