// Preact, its hooks and htm, which index.html loads as globals. A value in an `html` template only ever becomes a text
// node or an attribute, so users' data is never parsed as markup.

/** @type {{preact: typeof import("preact"), preactHooks: typeof import("preact/hooks"), htm: typeof import("htm").default}} */
const { preact, preactHooks, htm } = /** @type {any} */ (globalThis);

export const { render } = preact;
export const { useEffect, useErrorBoundary, useId, useLayoutEffect, useMemo, useRef, useState } = preactHooks;
export const html = htm.bind(preact.h);

/** @typedef {import("preact").ComponentChildren} Content */
