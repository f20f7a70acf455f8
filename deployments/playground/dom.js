// DOM helpers. A string child becomes a text node, so text is never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

/** Children that are false, null or undefined are omitted. */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  // After Back or Forward, a browser restores control values by position without firing events.
  // The displayed values would then differ from the request that is sent.
  if (element.matches("input, textarea, select")) element.autocomplete = "off";
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const createHint = (...children) => createElement("p", { className: "hint" }, ...children);
export const createSpan = (className, text) => createElement("span", { className }, text);
export const createDiv = (className, ...nodes) => createElement("div", { className }, ...nodes);

/** Fires an `input` event for an edit made with a button, as the browser does for typing. */
export function dispatchInput(element) {
  element.dispatchEvent(new Event("input", { bubbles: true }));
}

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
