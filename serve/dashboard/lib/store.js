// A value that is shared by the whole page, and that components can follow.

import { useLayoutEffect, useState } from "./preact.js";

/** @template T */
export class Store {
  #listeners = new Set();

  /** @param {T} value */
  constructor(value) {
    this.value = value;
  }

  /** @param {T} value */
  set(value) {
    this.value = value;
    this.#listeners.forEach((listener) => listener());
  }

  /** Calls `listener` after each change, and returns a function that ends this. @param {() => void} listener */
  subscribe(listener) {
    this.#listeners.add(listener);
    return () => void this.#listeners.delete(listener);
  }
}

/** Returns the store's value, and renders the component again when it changes. @template T @param {Store<T>} store */
export function useStore(store) {
  const [, setRenders] = useState(0);
  useLayoutEffect(() => store.subscribe(() => setRenders((renders) => renders + 1)), [store]);
  return store.value;
}
