// The client for the public HTTP API. The token is kept in this tab's session storage, and is sent only in a header.

/** @typedef {Record<string, any>} Json */
/** @typedef {string[][]} Words A query's parameters, as pairs. */

export class ApiError extends Error {
  /** @param {number} status The HTTP status, or 0 if there was no response. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The source of the connection events `unauthorized`, `connected` and `disconnected`. */
export const server = new EventTarget();

export const token = {
  get: () => sessionStorage.getItem("token"),
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem("token", secret),
  forget: () => sessionStorage.removeItem("token"),
};

/**
 * Sends a request to `v1/<path>` with the token. Throws an `ApiError` unless the response is a success.
 * @param {string} path @param {Words} words @param {RequestInit} init @returns {Promise<Response>}
 */
async function call(path, words, init) {
  const headers = new Headers(token.get() ? { authorization: `Bearer ${token.get()}` } : {});
  const response = await fetch(`v1/${path}?${new URLSearchParams(words)}`, { ...init, headers }).catch((error) => {
    throw init.signal?.aborted ? error : new ApiError(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) server.dispatchEvent(new Event("unauthorized"));
  const answer = await response.json().catch(() => ({}));
  throw new ApiError(response.status, answer.error?.message ?? `The server answered ${response.status}.`);
}

/**
 * Calls a route and returns its JSON response.
 * @param {string} path @param {Words} words @param {RequestInit} init @returns {Promise<Json>}
 */
export async function ask(path, words = [], init = {}) {
  return (await call(path, words, init)).json();
}

/**
 * Saves a route's response as a CSV file. It is fetched first, because a plain link could not send the token.
 * @param {string} name @param {string} path @param {Words} words
 */
export async function download(name, path, words) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await call(path, [...words, ["format", "csv"]], {})).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** @param {number} ms @returns {Promise<void>} */
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Passes each event of `/v1/changes` to `take` until `signal` aborts, and reconnects when the stream ends. Throws on a
 * 4xx other than 429. It uses `fetch`, because `EventSource` cannot send the token's header.
 * @param {Words} words @param {AbortSignal} signal @param {(name: string, data: Json) => void} take
 */
export async function follow(words, signal, take) {
  while (!signal.aborted) {
    try {
      const reader = (await call("changes", words, { signal })).body?.pipeThrough(new TextDecoderStream()).getReader();
      server.dispatchEvent(new Event("connected"));
      let rest = "";
      while (reader) {
        // The server sends something at least every 15 s, so a longer silence means that the connection is dead.
        const timer = setTimeout(() => reader.cancel(), 40_000);
        const { done, value } = await reader.read().finally(() => clearTimeout(timer));
        if (done) break;
        const events = (rest + value).split("\n\n");
        rest = events.pop() ?? "";
        for (const lines of events.map((event) => event.split("\n"))) {
          const [name, data] = ["event: ", "data: "].map((field) => lines.find((it) => it.startsWith(field))?.slice(field.length));
          if (name && data && name !== "cutoff") take(name, JSON.parse(data));
        }
      }
    } catch (error) {
      if (error instanceof ApiError && error.status >= 400 && error.status < 500 && error.status !== 429) throw error;
    }
    if (!signal.aborted) server.dispatchEvent(new Event("disconnected"));
    await pause(1000);
  }
}
