// Sends the request to each selected version. Displayed answers remain until new ones arrive.

import { renderAnswers, renderSummaries, renderVersionNames } from "./answers.js";
import { requestDecision } from "./api.js";
import { getElement } from "./dom.js";
import { cloneTree, formatJson } from "./json.js";
import { announceStatus, clearNotice, showNotice } from "./notice.js";
import { reportProblems } from "./problems.js";
import { loadValue, saveValue } from "./storage.js";
import { validateRequest } from "./validation.js";
import { hasThresholds, isTunedVersion, listVersionNames } from "./versions.js";
import { needsLoading, refreshVersions } from "./versions.js";
import { buildRequest, getWorkspace, hasSameInput } from "./workspace.js";

const TICK_MS = 1000;
let displayed = null; // `{work, columns}`, as stored: the workspace that was sent and its results
let abortController = null; // of the run in progress
let pendingWorkspace = null; // of the run in progress
let isFromEarlierRun = false; // a later run has started, and has returned no answer

export function restoreAnswers() {
  const saved = loadValue("answers");
  if (!saved) return;
  const [state, questions] = cloneTree([saved.work.state, saved.work.questions]);
  displayAnswers({ ...saved.work, state, questions }, saved.columns);
}

export async function runRequest() {
  const workspace = getWorkspace();
  clearNotice();
  if (pendingWorkspace && hasSameRequests(workspace, pendingWorkspace)) return;
  if (reportProblems(validateRequest(buildRequest(workspace)))) return;
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  pendingWorkspace = workspace;
  isFromEarlierRun = true;

  // Sequential, since versions that share a device would distort each other's latency.
  const columns = listVersionNames(workspace).map((name) => ({ name }));
  for (const column of columns) {
    await fetchColumn(column, workspace, signal);
    if (signal.aborted) return;
    if (columns.some(({ data }) => data)) displayAnswers(workspace, columns);
  }
  finishRun();

  // Scrolling must not move a textarea out of the viewport while the user types in it.
  const isEditing = document.activeElement.matches("#editor :is(input, textarea)");
  const scroll = !isEditing || hasSameInput(workspace, getWorkspace());
  const problems = collectProblems(columns);
  if (reportProblems(problems, { moveFocus: false, scroll })) {
    if (!scroll) showNotice(problems[0].message);
    return;
  }
  const status = `Answered by ${columns.map(({ data }) => data.model).join(" and ")}.`;
  const isBelowViewport = getElement("answers").getBoundingClientRect().top > innerHeight;
  if (isEditing && isBelowViewport) showNotice(`${status} The answers are below.`);
  else announceStatus(status);
  if (!isEditing) getElement("output").scrollIntoView({ block: "nearest" });
  refreshVersions();
}

export function cancelRequest() {
  abortController.abort();
  finishRun();
  announceStatus("Cancelled.");
}

/** Displays a warning if the answers do not correspond to `workspace`. */
export function markOutdatedAnswers(workspace) {
  const reason = displayed ? getOutdatedReason(workspace) : "";
  getElement("outdated").textContent = reason;
  getElement("results").classList.toggle("outdated", reason !== "");
}

function hasSameRequests(a, b) {
  return hasSameInput(a, b) && formatJson(listVersionNames(a)) === formatJson(listVersionNames(b));
}

function getOutdatedReason(workspace) {
  if (!hasSameInput(workspace, displayed.work)) return "Edited since these answers. Run again.";
  if (!hasSameRequests(workspace, displayed.work)) {
    return "These answers are from another choice of versions. Run again.";
  }
  return isFromEarlierRun ? "These answers are from an earlier run." : "";
}

/** Stores one version's result in `column`, and displays progress while it is pending. */
async function fetchColumn(column, workspace, signal) {
  const { name } = column;
  let seconds = 0;

  function renderProgress() {
    column.wasLoading ||= needsLoading(name);
    getElement("progress-text").textContent = column.wasLoading
      ? `Loading ${name}, which only its first answer waits for. A download can take minutes.`
      : `Asking ${name}…`;
    getElement("elapsed-time").textContent = seconds > 0 ? `${seconds} s` : "";
  }

  renderProgress();
  getElement("progress").hidden = false;
  announceStatus(getElement("progress-text").textContent);
  const timer = setInterval(() => {
    // The model list may be stale, and a slow response may mean that the version is reloading.
    if (++seconds === 1) refreshVersions();
    renderProgress();
  }, TICK_MS);
  const request = buildRequest({ ...workspace, model: name });
  const result = await requestDecision(formatJson(request), signal);
  clearInterval(timer);
  Object.assign(column, result, {
    isTuned: isTunedVersion(name),
    hasThresholds: hasThresholds(name),
  });
}

/** If only one of two versions failed, its problems are prefixed with its name. */
function collectProblems(columns) {
  const anySucceeded = columns.some(({ data }) => data);
  return columns.flatMap(({ name, problems = [] }) => problems.map(({ path, message }) => {
    return { path, message: anySucceeded ? `${name}: ${message}` : message };
  }));
}

function finishRun() {
  pendingWorkspace = null;
  if (document.activeElement === getElement("cancel")) getElement("run").focus();
  getElement("progress").hidden = true;
  markOutdatedAnswers(getWorkspace());
}

function displayAnswers(workspace, columns) {
  displayed = { work: workspace, columns };
  isFromEarlierRun = false;
  saveValue("answers", displayed);
  getElement("no-answers").hidden = true;
  getElement("results").hidden = false;
  getElement("names").replaceChildren(renderVersionNames(columns));
  getElement("summaries").replaceChildren(renderSummaries(columns));
  getElement("answers").replaceChildren(...renderAnswers(workspace.questions, columns));
  markOutdatedAnswers(getWorkspace());
}
