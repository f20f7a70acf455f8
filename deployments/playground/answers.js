// Renders answers as probability bars, with one block per question and one column per version.
// A column is `{name, wasLoading, isTuned, hasThresholds}`, merged with `requestDecision`'s result.

import { createDiv, createElement, createHint, createSpan, formatCount } from "./dom.js";
import { formatPercent } from "./dom.js";
import { COMPACT, formatJson } from "./json.js";

const MIN_LOADING_MS = 500; // a shorter delay is normal server overhead

const preventWrap = (text) => text.replaceAll(" ", "\u00a0");
const formatContent = (tree) => (typeof tree === "string" ? tree : formatJson(tree, COMPACT));
const renderColumns = (columns, renderCell) => createDiv("columns", columns.map(renderCell));

export function renderVersionNames(columns) {
  return renderColumns(columns, (c) => createElement("strong", {}, c.data?.model ?? c.name));
}

export const renderSummaries = (columns) => renderColumns(columns, renderSummary);

/** `questions` is the JSON tree of the request. */
export function renderAnswers(questions, columns) {
  return questions.pairs.map(([id, question], position) => {
    const instructions = question.get("instructions");
    const renderCell = (column) => column.data
      && renderAnswer(question, column.data.answers[id], renderBadges(column, position));
    return createElement("article", { className: "answer" },
      createElement("h3", {},
        createSpan("code", id),
        instructions && createSpan("hint", formatContent(instructions)),
      ),
      renderColumns(columns, (column) => createElement("div", {}, renderCell(column))),
    );
  });
}

function renderSummary({ data, problems, timesMs, wasLoading }) {
  if (!data) return createHint(problems ? "No answer" : "No answer yet");
  const { total, model, queue } = timesMs;
  const overhead = total - (model ?? 0) - (queue ?? 0);
  const loading = wasLoading && overhead >= MIN_LOADING_MS ? overhead : undefined;
  const parts = Object.entries({ loading, model, queue })
    .filter(([, ms]) => ms !== undefined)
    .map(([name, ms]) => preventWrap(`${name} ${formatDuration(ms)}`));
  const tokenCount = formatCount(data.usage.input_tokens, "token");
  const totalHint = createHint(`Read ${tokenCount} in ${preventWrap(formatDuration(total))}`);
  return createDiv("summary", totalHint, createHint(parts.join(", ")));
}

function formatDuration(ms) {
  return Math.round(ms) < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

/** A version that was never tuned has no badges, since all would be identical. */
function renderBadges(column, position) {
  // A column that an earlier release stored has only `tunedPositions`.
  const { isTuned, hasThresholds, tunedPositions, clearedPositions, escalatedPositions } = column;
  const badges = [];
  if (escalatedPositions?.includes(position)) {
    badges.push(createSpan("badge escalated", "escalated"));
  } else if (tunedPositions.includes(position)) {
    badges.push(createSpan("badge tuned", "tuned"));
    if (clearedPositions?.includes(position)) {
      badges.push(createSpan("badge cleared", "clears threshold"));
    } else if (hasThresholds) {
      badges.push(createSpan("badge uncleared", "not cleared"));
    }
  } else if (isTuned) {
    badges.push(createSpan("badge", "not tuned"));
  }
  return badges.length > 0 && createDiv("badges", badges);
}

function renderAnswer(question, answer, badges) {
  const { verdict, rows } = buildAnswerRows(question.get("criteria"), answer);
  const maxProbability = Math.max(...rows.map(({ probability }) => probability));
  const metrics = [
    "score" in answer && `score ${answer.score.toFixed(2)} on a scale of 0 to ${rows.length - 1}`,
    "confidence" in answer && preventWrap(`confidence ${answer.confidence.toFixed(2)}`),
  ];
  return [
    createDiv("verdict",
      createElement("strong", {}, verdict),
      badges,
      createSpan("hint", metrics.filter(Boolean).join(", ")),
    ),
    createElement("ul", {}, rows.map((row) => renderBar(row, row.probability === maxProbability))),
  ];
}

/** Rows follow the request's order, which JSON.parse does not preserve for integer-like keys. */
function buildAnswerRows(criteria, { type, noul, choice, probabilities }) {
  const buildRow = (label, probability) => ({ label, probability });
  if (type === "noul") {
    const rows = [buildRow("yes", noul), buildRow("no", 1 - noul)];
    return { verdict: noul >= 0.5 ? "yes" : "no", rows };
  }
  if (type === "choice") {
    const formatKey = (key) => (key.trim() === "" ? JSON.stringify(key) : key);
    const rows = criteria.keys().map((key) => buildRow(formatKey(key), probabilities[key]));
    return { verdict: formatKey(choice), rows };
  }
  const rows = criteria.map((x, i) => buildRow(`${i} · ${formatContent(x)}`, probabilities[i]));
  const mostProbable = rows.reduce((a, b) => (b.probability > a.probability ? b : a));
  return { verdict: mostProbable.label, rows };
}

function renderBar({ label, probability }, isMax) {
  const fill = createDiv("fill");
  fill.style.width = `${100 * probability}%`;
  return createElement("li", { className: isMax ? "bar max" : "bar" },
    createSpan("label", label),
    Object.assign(createSpan("value", formatPercent(probability)), { title: String(probability) }),
    createDiv("track", fill),
  );
}
