// The client for the public HTTP API. The token is kept in this tab's session storage, and is sent only in a header.

import { Store } from "./store.js";

/** @typedef {Record<string, any>} Json */
/** @typedef {(string | number | boolean | undefined)[][]} Params A query's parameters, as pairs. Undefined ones are left out. */

export class ApiError extends Error {
  /** @param {number} status The HTTP status, or 0 if there was no answer. @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = new Store(sessionStorage.getItem("token"));
token.subscribe(() => (token.value ? sessionStorage.setItem("token", token.value) : sessionStorage.removeItem("token")));

/** The number of changes that this tab has attempted. Every panel loads again when it grows. */
export const writes = new Store(0);

/**
 * Sends a request to `v1/<path>`, and reads its answer with `read`. Throws an `ApiError` unless it is a success.
 * @template T
 * @param {string} path @param {Params} params @param {RequestInit} init @param {(response: Response) => Promise<T>} read
 */
async function call(path, params, init, read) {
  const query = new URLSearchParams(params.filter(([, value]) => value !== undefined).map((pair) => pair.map(String)));
  const headers = new Headers(token.value ? { authorization: `Bearer ${token.value}` } : {});
  const unanswered = () => Promise.reject(new ApiError(0, "The server has not answered."));
  const response = await fetch(`v1/${path}?${query}`, { ...init, headers }).catch(unanswered);
  if (response.ok) return read(response).catch(unanswered);
  const answer = await response.json().catch(() => ({}));
  throw new ApiError(response.status, answer.error?.message ?? `The server answered ${response.status}.`);
}

/**
 * Calls a route that changes nothing, and returns its JSON answer.
 * @param {string} path @param {Params} params @param {RequestInit} init @returns {Promise<Json>}
 */
export function ask(path, params = [], init = {}) {
  return call(path, params, init, (response) => response.json());
}

/**
 * Calls a route that changes something, and returns its JSON answer.
 * @param {string} method @param {string} path @param {Params} params @param {BodyInit} [body]
 */
export async function change(method, path, params = [], body = undefined) {
  try {
    return await ask(path, params, { method, body });
  } catch (error) {
    if (!(error instanceof ApiError) || error.status !== 0) throw error;
    throw new ApiError(0, "The server has not answered, so the change may or may not have been made. It is safe to repeat.");
  } finally {
    writes.set(writes.value + 1);
  }
}

/**
 * Saves a route's answer as a CSV file, whose name is made of `names`. A plain link could not send the token.
 * @param {(string | null | undefined)[]} names @param {string} path @param {Params} params
 */
export async function download(names, path, params) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await call(path, [...params, ["format", "csv"]], {}, (response) => response.blob()));
  const parts = names.flatMap((name) => (name ? [name.replace(/[^\p{L}\p{N}_+-]+/gu, "-").slice(0, 40)] : []));
  link.download = `${parts.join("_").slice(0, 200)}.csv`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
