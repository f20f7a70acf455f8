// Renders one question's learning progress: its state, its two charts and its version history.

import { createChart, formatShortPercent } from "./chart.js";
import { createDiv, createElement, createHint, createSpan, formatCount } from "./dom.js";
import { formatPercent } from "./dom.js";
import { buildPoints } from "./series.js";

const KEY_CHARS = 12;
const ERROR_AXIS_BUDGETS = 4;
const EVENT_LABELS = {
  promoted: "Promoted",
  rejected: "A new head was not promoted",
  drift: "Returned to the teacher: the audit showed the budget broken",
  withdrawn: "The head was withdrawn",
  teacher_changed: "Restarted: the teacher changed",
  budget_changed: "Restarted: the error budget changed",
  rolled_back: "Rolled back",
  paused: "Paused",
  resumed: "Resumed",
};

const formatNumber = (count) => count.toLocaleString("en");
const formatTime = (seconds) => new Date(1000 * seconds).toLocaleString("en-GB", {
  day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", second: "2-digit",
});

/** `axis` is "requests" or "time". The charts are built when the element first opens. */
export function renderProgress(question, { errorBudget, axis, isOpen }) {
  const points = buildPoints(question.history);
  const details = createElement("details", { className: "card learned", open: isOpen },
    renderSummary(question, points.at(-1)),
  );
  function renderBody() {
    if (!details.open || details.children.length > 1) return;
    details.append(
      createHint(describeState(question)),
      ...(points.length > 0 ? renderCharts(question, points, errorBudget, axis) : []),
      ...renderEvents(question.events),
    );
  }
  details.ontoggle = renderBody;
  renderBody();
  return details;
}

function renderSummary({ id, key, key_name: keyName, type, state }, latest) {
  const identity = [type, key.slice(0, KEY_CHARS), keyName].filter(Boolean).join(" · ");
  const rates = [
    latest?.coverage && `coverage ${formatPercent(latest.coverage.value)}`,
    latest?.error && `audited error ${formatPercent(latest.error.value)}`,
  ];
  return createElement("summary", {},
    createElement("h3", { className: "code" }, id), " ",
    createSpan(state === "serving" ? "badge tuned" : "badge", state), " ",
    createSpan("rates", rates.filter(Boolean).join(", ")), " ",
    createSpan("hint", identity),
  );
}

function describeState(question) {
  const { state, version, audit_count: auditCount, required_audit_count: requiredCount } = question;
  const labels = `It has ${formatCount(question.label_count, "label")}, `
    + `${formatNumber(question.feedback_count)} from feedback.`;
  if (state === "paused") return `The teacher answers it, and nothing is recorded. ${labels}`;
  const head = state === "serving"
    ? `${version} answers from a sureness of ${question.threshold}, certified for a coverage of `
      + `${formatPercent(question.certified_coverage)} and an error of at most `
      + `${formatPercent(question.error_bound)}.`
    : "The teacher answers it until a head is certified.";
  return `${head} The next test has ${formatNumber(auditCount)} of its `
    + `${formatCount(requiredCount, "audit")}. ${labels}`;
}

function renderCharts({ id, events }, points, errorBudget, axis) {
  const eventPositions = events.map((event) => event[axis === "time" ? "time" : "request_count"]);
  const start = axis === "time" ? points[0].time : 0;
  const end = Math.max(points.at(-1)[axis], ...eventPositions);
  const toX = (position) => (end > start ? Math.max(0, (position - start) / (end - start)) : 1);
  const xs = points.map((point) => toX(point[axis]));
  const selectRates = (name) => points.flatMap((point, index) => {
    return point[name] ? [{ ...point[name], x: xs[index] }] : [];
  });
  const shared = {
    xLabels: axis === "time" ? [start, end].map(formatTime) : ["0", formatCount(end, "request")],
    markers: events.flatMap(({ kind, threshold }, index) => {
      const className = threshold === null ? "marker stopped" : "marker";
      return kind === "rejected" ? [] : [{ x: toX(eventPositions[index]), className }];
    }),
  };
  const errors = selectRates("error");
  const errorStep = ERROR_AXIS_BUDGETS * errorBudget;
  const maxError = Math.max(errorStep, ...errors.map(({ value }) => value));
  const charts = [
    createChart({
      ...shared,
      title: "Coverage",
      note: "Vertical lines are the events below",
      points: selectRates("coverage"),
      maxValue: 1,
    }),
    createChart({
      ...shared,
      title: "Audited error",
      note: `Shaded: 95% range. Dashed: the ${formatShortPercent(errorBudget)} budget`,
      points: errors,
      maxValue: Math.min(1, errorStep * Math.ceil(maxError / errorStep)),
      hasBand: true,
      limit: errorBudget,
    }),
  ];
  const figures = createDiv("charts", charts.map(({ figure }) => figure));
  return [figures, ...renderCursor(id, charts, points, xs)];
}

/** A slider, or a pointer over either chart, selects the point whose values are displayed. */
function renderCursor(id, charts, points, xs) {
  const slider = createElement("input", {
    type: "range", min: 0, max: points.length - 1, ariaLabel: `History of ${id}`,
  });
  const readout = createElement("p", { className: "readout" });
  function selectPoint(index) {
    slider.value = index;
    slider.ariaValueText = readout.textContent = describePoint(points[index]);
    for (const { moveCursor } of charts) moveCursor(xs[index]);
  }
  slider.oninput = () => selectPoint(slider.valueAsNumber);
  for (const { plot } of charts) {
    plot.onpointerdown = plot.onpointermove = ({ clientX }) => {
      const { left, width } = plot.getBoundingClientRect();
      const distances = xs.map((x) => Math.abs(x - (clientX - left) / width));
      selectPoint(distances.indexOf(Math.min(...distances)));
    };
  }
  selectPoint(points.length - 1);
  return [slider, readout];
}

function describePoint({ time, requests, coverage, error }) {
  const formatRate = ({ value, count, total }, noun) => {
    return `${formatPercent(value)} (${formatNumber(count)} of ${formatCount(total, noun)})`;
  };
  const formatRange = ({ low, high }) => `${formatPercent(low)} to ${formatPercent(high)}`;
  return [
    `At request ${formatNumber(requests)}, ${formatTime(time)}.`,
    coverage && `Coverage ${formatRate(coverage, "request")}.`,
    error && `Audited error ${formatRate(error, "sample")}, 95% range ${formatRange(error)}.`,
  ].filter(Boolean).join(" ");
}

function renderEvents(events) {
  const items = events.toReversed().map((event) => {
    const { time, request_count: requestCount, kind, version, coverage, threshold } = event;
    const head = threshold !== null && `${version ? ` ${version},` : ""} with a coverage of `
      + `${formatPercent(coverage)} at a threshold of ${threshold}`;
    return createElement("li", {},
      createSpan("hint", `${formatTime(time)}, request ${formatNumber(requestCount)}`), " ",
      createElement("span", { className: kind }, EVENT_LABELS[kind], head && `:${head}`),
    );
  });
  return [
    createElement("h4", {}, "Version history"),
    items.length > 0
      ? createElement("ol", { className: "events" }, items)
      : createHint("No head has been tested yet."),
  ];
}
