// Small parts that several views use: figures, fields, buttons that do something, and the choice of a file.

import { ask } from "../lib/api.js";
import { html, useEffect, useId, useRef, useState } from "../lib/preact.js";
import { Failure } from "./panel.js";

/** @typedef {import("../lib/preact.js").Content} Content */
/** @typedef {{name: string, bytes: Promise<ArrayBuffer>}} ChosenFile A file's contents at the moment it was chosen. */

/** Headline figures, each with its name and perhaps a remark. @param {{figures: ([string, Content, Content?] | false)[]}} props */
export function Figures({ figures }) {
  const figure = (/** @type {[string, Content, Content?]} */ [name, value, remark]) =>
    html`<div key=${name}><dt>${name}</dt><dd>${value}</dd>${remark && html`<dd class="remark">${remark}</dd>`}</div>`;
  return html`<dl class="figures">${figures.filter((it) => it !== false).map(figure)}</dl>`;
}

/** A labelled input. @param {{label: string, value: string, onValue: (value: string) => void, children?: Content}} props */
export function Input({ label, onValue, children, ...rest }) {
  const onInput = (/** @type {Event} */ event) => onValue(/** @type {HTMLInputElement} */ (event.target).value);
  return html`<label>${label}<input autocomplete="off" onInput=${onInput} ...${rest} />${children}</label>`;
}

/** A labelled choice among pairs of a value and its text. @param {{label: string, value: string, options: string[][], onValue: (value: string) => void}} props */
export function Select({ label, value, options, onValue }) {
  const [id, onChange] = [useId(), (/** @type {Event} */ event) => onValue(/** @type {HTMLSelectElement} */ (event.target).value)];
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      <select id=${id} value=${value} onChange=${onChange}>${options.map(([value, text]) => html`<option key=${value} value=${value}>${text}</option>`)}</select>
    </div>`;
}

/** @param {{checked: boolean, onValue: (checked: boolean) => void, children: Content}} props */
export function Checkbox({ onValue, children, ...rest }) {
  const onChange = (/** @type {Event} */ event) => onValue(/** @type {HTMLInputElement} */ (event.target).checked);
  return html`<label class="check"><input type="checkbox" onChange=${onChange} ...${rest} />${children}</label>`;
}

/**
 * An input that suggests the values of `dimension`, among the events that `within` selects.
 * @param {{label: string, dimension: string, within: import("../lib/api.js").Params, value: string, onValue: (value: string) => void}} props
 */
export function ValueInput({ dimension, within, ...rest }) {
  const [id, [values, setValues], [isFocused, setFocused]] = [useId(), useState(/** @type {string[]} */ ([])), useState(false)];
  useEffect(() => {
    const wanted = new AbortController();
    const params = [...within, ["field", dimension], ["prefix", rest.value], ["limit", 20]];
    // Suggestions are a convenience, so a failure only leaves them out.
    const suggest = () => ask("values", params, wanted).then((answer) => setValues(answer.values), () => setValues([]));
    const timer = isFocused ? setTimeout(suggest, 200) : undefined;
    return () => [clearTimeout(timer), wanted.abort()];
  }, [dimension, rest.value, isFocused]);
  return html`
    <${Input} list=${id} onFocus=${() => setFocused(true)} onBlur=${() => setFocused(false)} ...${rest} />
    <datalist id=${id}>${values.map((value) => html`<option value=${value} />`)}</datalist>`;
}

/**
 * Returns a function that runs some work unless earlier work is still running, whether any is, and its last error.
 * @returns {[(work: () => Promise<unknown>) => Promise<void>, boolean, unknown]}
 */
export function useWork() {
  const [isRunning, [state, setState]] = [useRef(false), useState({ isBusy: false, error: /** @type {unknown} */ (null) })];
  const run = async (/** @type {() => Promise<unknown>} */ work) => {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true, error: null });
    setState({ isBusy: false, error: await work().then(() => null, (error) => error) });
    isRunning.current = false;
  };
  return [run, state.isBusy, state.error];
}

/**
 * A button that runs `work`, once a `question` has been confirmed, and shows the error beside itself if that fails.
 * @param {{work: () => Promise<unknown>, question?: string, children: Content}} props
 */
export function Action({ work, question, children, ...rest }) {
  const [run, isBusy, error] = useWork();
  return html`
    <button type="button" aria-disabled=${isBusy} onClick=${() => isBusy || (question && !confirm(question)) || run(work)} ...${rest}>${children}</button>
    ${error && html`<${Failure} error=${error} />`}`;
}

/** A place to drop or choose a file. @param {{label: string, file?: ChosenFile, onFile: (file: ChosenFile) => void}} props */
export function FilePicker({ label, file, onFile }) {
  const [isOver, setOver] = useState(false);
  const take = (/** @type {File | undefined} */ file) => file && onFile({ name: file.name, bytes: file.arrayBuffer() });
  const onChange = (/** @type {Event} */ event) => {
    const input = /** @type {HTMLInputElement} */ (event.target);
    take(input.files?.[0]);
    // A browser reports no change when the same file is chosen again, although it may have been edited since.
    input.value = "";
  };
  const onDrag = (/** @type {DragEvent} */ event) => {
    event.preventDefault();
    setOver(event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer?.files[0]);
  };
  return html`
    <label class=${isOver ? "drop over" : "drop"} onDragOver=${onDrag} onDragLeave=${onDrag} onDrop=${onDrag}>
      <input type="file" class="hidden" onChange=${onChange} />
      <span>${label}</span>${file && html`<strong>${file.name}</strong>`}
    </label>`;
}

/** Returns a form's submit handler, which keeps the browser from loading another page. @param {() => void} submit */
export const submitting = (submit) => (/** @type {Event} */ event) => {
  event.preventDefault();
  submit();
};
