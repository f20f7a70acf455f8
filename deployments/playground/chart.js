// A line chart of a rate. The plot is a stretched SVG. Its labels are HTML, so they never scale.

import { createDiv, createElement, createSpan } from "./dom.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SIZE = 1000;

export const formatShortPercent = (rate) => `${Number((100 * rate).toPrecision(3))}%`;

/**
 * Each x is from 0 to 1. `points` are `{x, value, low, high}`, and `markers` are `{x, className}`.
 * Returns `{figure, plot, moveCursor}`.
 */
export function createChart({ title, note, points, maxValue, xLabels, markers, hasBand, limit }) {
  const toX = (x) => (SIZE * x).toFixed(1);
  const toY = (value) => (SIZE * (1 - Math.min(1, value / maxValue))).toFixed(1);
  const trace = (field) => points.map((point) => `${toX(point.x)},${toY(point[field])}`);
  const formatVertical = (x) => `M${toX(x)},0V${SIZE}`;
  const formatHorizontal = (value) => `M0,${toY(value)}H${SIZE}`;
  const ticks = [maxValue, maxValue / 2, 0];

  const cursor = createPath("cursor", "");
  const plot = createSvgElement("svg", {
    viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img", "aria-label": title,
  });
  plot.append(createPath("grid", ticks.map(formatHorizontal).join("")));
  if (hasBand && points.length > 0) {
    plot.append(createPath("band", `M${[...trace("high"), ...trace("low").reverse()].join("L")}Z`));
  }
  plot.append(...markers.map(({ x, className }) => createPath(className, formatVertical(x))));
  if (limit) plot.append(createPath("limit", formatHorizontal(limit)));
  // The zero-length segment makes a single point visible.
  if (points.length > 0) plot.append(createPath("line", `M${trace("value").join("L")}h0`));
  plot.append(cursor);

  const figure = createElement("figure", { className: "chart" },
    createElement("figcaption", {},
      createElement("strong", {}, title), " ", createSpan("hint", note),
    ),
    createDiv("y-labels hint", ticks.map((tick) => createSpan("", formatShortPercent(tick)))),
    plot,
    createDiv("x-labels hint", xLabels.map((label) => createSpan("", label))),
  );
  return { figure, plot, moveCursor: (x) => cursor.setAttribute("d", formatVertical(x)) };
}

const createPath = (className, d) => createSvgElement("path", { class: className, d });

function createSvgElement(tag, attributes) {
  const element = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
