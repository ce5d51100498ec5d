// Keeps the answer to a request up to date. Every panel gets its data from `useQuery`.
//
// A query belongs to one key, and has at most one request in flight. So an answer can neither overtake a newer one nor
// be shown for another request than its own.

import { ApiError, ask, writes } from "./api.js";
import { useLayoutEffect, useMemo, useRef } from "./preact.js";
import { server } from "./server.js";
import { Store, useStore } from "./store.js";

/** @typedef {import("./api.js").Json} Json */
/** @typedef {(path: string, params?: import("./api.js").Params) => Promise<Json>} Get */

/**
 * @typedef {object} Options
 * @property {number} [seconds] The least time between two loads. The default is as often as the server is polled.
 * @property {boolean} [isVolatile] Whether the answer can change without a new epoch.
 * @property {boolean} [isSlow] Whether the server may take long. Such loads take turns, which leaves connections free.
 */

/**
 * @typedef {object} Query
 * @property {string} version It changes with the key, and with the first load after a change that this tab has made.
 * @property {Json} [data]
 * @property {Error} [error] The error of the last load. `data` is then from an earlier one.
 * @property {number} currentMs The last time at which `data` is known to have been current.
 * @property {boolean} [isPrevious] Whether `data` belongs to the previous key, and the first load is still running.
 */

/** A query rests this many times as long as its last load took, so that a tab never keeps the server busy. */
const REST_FACTOR = 4;
const MAX_REST_MS = 60_000;

/** Runs `work` once no other slow load runs, in any tab if the browser has locks. @param {() => Promise<Json>} work */
function inTurn(work) {
  if (navigator.locks) return navigator.locks.request("slow reads", work);
  lastTurn = lastTurn.then(work, work);
  return lastTurn;
}
let lastTurn = Promise.resolve(/** @type {Json} */ ({}));

/**
 * Loads into `store` now, and again whenever the answer may have changed. Returns a function that ends this.
 * @param {Store<Query>} store @param {string} key @param {(get: Get) => Promise<Json>} load @param {Options} options
 */
function follow(store, key, load, { seconds = 0, isVolatile = false, isSlow = false }) {
  let [revision, written, dueMs] = ["", -1, 0];
  /** @type {AbortController | undefined} */
  let running;
  const run = async () => {
    const { signal } = (running = new AbortController());
    let startMs = Date.now();
    const timed = () => {
      [revision, written, startMs] = [server.value.context?.revision, writes.value, Date.now()];
      return load((path, params) => ask(path, params, { signal }));
    };
    const next = await (isSlow ? inTurn(timed) : timed()).then(
      (/** @type {Json} */ data) => ({ data, error: undefined, currentMs: startMs }),
      (/** @type {Error} */ error) => ({ error }),
    );
    if (signal.aborted) return;
    const restMs = Math.min(REST_FACTOR * (Date.now() - startMs), MAX_REST_MS);
    [running, dueMs] = [undefined, Date.now() + Math.max(next.error ? 1000 : seconds * 1000, restMs)];
    store.set({ ...store.value, ...next, version: `${key} ${written}` });
    if (written !== writes.value) run();
  };
  const check = () => {
    const { context, askedMs, error: silence } = server.value;
    // A load that began before the server fell silent may never end, and would block all later ones.
    if (silence?.status === 0) [running, revision] = [void running?.abort(), ""];
    if (running || silence) return;
    const { error } = store.value;
    const isPassing = error instanceof ApiError && (error.status === 0 || error.status === 429 || error.status >= 500);
    if (written !== writes.value) run();
    else if (revision === context?.revision && !isVolatile && !isPassing) store.set({ ...store.value, currentMs: error ? store.value.currentMs : askedMs });
    else if (Date.now() >= dueMs) run();
  };
  const ends = [server.subscribe(check), writes.subscribe(check), () => running?.abort()];
  run();
  return () => ends.forEach((end) => end());
}

/**
 * Returns the latest result of `load`. `key` is any JSON value that says what is loaded.
 * @param {unknown} key @param {(get: Get) => Promise<Json>} load @param {Options} options @returns {Query}
 */
export function useQuery(key, load, options = {}) {
  const [text, latest] = [JSON.stringify(key), useRef(load)];
  const store = useMemo(() => new Store(/** @type {Query} */ ({ version: text, currentMs: Date.now() })), [text]);
  latest.current = load;
  useLayoutEffect(() => follow(store, text, (get) => latest.current(get), options), [store]);
  return useStore(store);
}

/**
 * Returns `query`, with the data of the previous key until its own has come. A table then keeps its place and its focus
 * while another page or order loads.
 * @param {Query} query @returns {Query}
 */
export function useKept(query) {
  const kept = useRef(query.data);
  if (query.data || query.error) kept.current = query.data;
  return query.data || !kept.current ? query : { ...query, data: kept.current, isPrevious: true };
}
