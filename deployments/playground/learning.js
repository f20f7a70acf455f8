// The Learning view, at `?learning`. It displays GET /v1/learning for the API key in the header.

import { fetchLearningStatus } from "./api.js";
import { formatShortPercent } from "./chart.js";
import { formatCount, getElement } from "./dom.js";
import { announceStatus, clearNotice } from "./notice.js";
import { renderProgress } from "./progress.js";

const NOT_FOUND = 404;
const REFRESH_INTERVAL_MS = 10_000;
const INITIAL_OPEN_COUNT = 3;
const AXES = ["requests", "time"];

const list = getElement("learned-questions");
let status = null;
let axis = AXES[0];
let refreshCount = 0;

export const isLearningView = () => !getElement("learning").hidden;

export function initLearningView() {
  getElement("show-ask").onclick = () => selectView(false);
  getElement("show-learning").onclick = () => selectView(true);
  getElement("refresh").onclick = async () => announceStatus(await refreshStatus());
  getElement("key").addEventListener("change", () => {
    status = null; // it was another key's
    renderQuestions();
    if (isLearningView()) refreshStatus();
  });
  for (const name of AXES) getElement(`by-${name}`).onclick = () => selectAxis(name);
  setInterval(() => {
    if (isLearningView() && !document.hidden) refreshStatus({ isAutomatic: true });
  }, REFRESH_INTERVAL_MS);
  if (new URLSearchParams(location.search).has("learning")) selectView(true);
}

function selectView(isLearning) {
  getElement("ask").hidden = isLearning;
  getElement("learning").hidden = !isLearning;
  getElement("show-ask").ariaPressed = !isLearning;
  getElement("show-learning").ariaPressed = isLearning;
  const search = isLearning ? "?learning" : "";
  history.replaceState(null, "", location.pathname + search + location.hash);
  clearNotice();
  if (isLearning) refreshStatus();
}

function selectAxis(selected) {
  axis = selected;
  for (const name of AXES) getElement(`by-${name}`).ariaPressed = name === selected;
  renderQuestions();
}

/** Returns the displayed summary. After a failure, the previous charts remain. */
async function refreshStatus({ isAutomatic = false } = {}) {
  const refreshId = ++refreshCount;
  const { data, problems, statusCode } = await fetchLearningStatus();
  // Rendering would discard the focus, the selected point and any selected text.
  const isInUse = list.querySelector(":focus-visible, input:focus, svg:hover")
    || (!getSelection().isCollapsed && getSelection().containsNode(list, true));
  if (refreshId !== refreshCount || (isAutomatic && isInUse)) return "";

  let summary;
  if (data || statusCode === NOT_FOUND) {
    status = data;
    summary = describeStatus();
    renderQuestions();
  } else {
    summary = problems[0].message + (status ? " The charts are from an earlier refresh." : "");
  }
  return (getElement("learning-summary").textContent = summary);
}

function describeStatus() {
  if (!status) return "This server is not learning. Start it with: compass serve --learn DIRECTORY";
  const { teacher, error_budget: errorBudget, questions } = status;
  const budget = `The error budget is ${formatShortPercent(errorBudget)}.`;
  if (questions.length === 0) return `No question of yours has recurred yet. ${budget}`;
  const servingCount = questions.filter(({ state }) => state === "serving").length;
  return `Heads answer ${servingCount} of ${formatCount(questions.length, "question")}. `
    + `${teacher ? `The teacher is ${teacher}. ` : ""}${budget}`;
}

function renderQuestions() {
  const wasOpen = new Map([...list.children].map(({ dataset, open }) => [dataset.key, open]));
  list.replaceChildren(...(status?.questions ?? []).map((question, index) => {
    const isOpen = wasOpen.get(question.key) ?? index < INITIAL_OPEN_COUNT;
    const element = renderProgress(question, { errorBudget: status.error_budget, axis, isOpen });
    element.dataset.key = question.key;
    return element;
  }));
}
