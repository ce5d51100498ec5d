// Polls `/v1/context` once a second, to learn whether the server answers and whether anything has changed.
//
// The page keeps no stream open, because a browser has only six connections to a server for all its tabs.

import { ApiError, ask, token, writes } from "./api.js";
import { Store } from "./store.js";

const INTERVAL_MS = 1000;
/** How long the server may take to answer before the page says that it is not answering. */
const TIMEOUT_MS = 3000;

/**
 * The last answer of `/v1/context`, when it was asked for, and the error of the last attempt if that failed.
 * @type {Store<{context?: import("./api.js").Json, askedMs: number, error?: ApiError}>}
 */
export const server = new Store({ askedMs: 0 });

/** Returns the last context. A view is rendered only once there is one. */
export const context = () => /** @type {import("./api.js").Json} */ (server.value.context);

/** Returns whether the token has a scope for all advertisers. @param {"read" | "admin"} scope */
export const may = (scope) => context().scopes.includes(scope) && context().advertiser_id === null;

let timer = 0;
let polls = 0;

async function poll() {
  const [own, askedMs] = [++polls, Date.now()];
  clearTimeout(timer);
  if (document.hidden && server.value.context) return;
  const answer = ask("context", [], { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const next = await answer.then((context) => ({ context, askedMs }), (/** @type {ApiError} */ error) => ({ error }));
  if (own !== polls) return;
  const isRefused = "error" in next && next.error instanceof ApiError && next.error.status === 401;
  server.set({ ...server.value, error: undefined, ...next, ...(isRefused && { context: undefined }) });
  if (!isRefused) timer = setTimeout(poll, INTERVAL_MS);
}

export function startPolling() {
  token.subscribe(() => {
    server.set({ askedMs: 0 });
    poll();
  });
  writes.subscribe(poll);
  document.addEventListener("visibilitychange", poll);
  poll();
}
