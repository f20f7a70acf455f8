// Displays a button that loads the questions that a selected version was tuned on.

import { createElement, createHint, formatCount, getElement } from "./dom.js";
import { JsonObject, formatJson } from "./json.js";
import { getFallback, getTunedQuestions, isTunedVersion, listVersionNames } from "./versions.js";
import { updateWorkspace } from "./workspace.js";

export function renderTunedQuestions(workspace) {
  const names = [...new Set(listVersionNames(workspace))].filter(isTunedVersion);
  const hints = names.map((name) => renderVersionHint(name, workspace.questions));
  getElement("tuned").replaceChildren(...hints);
}

function renderVersionHint(name, currentQuestions) {
  const entries = getTunedQuestions(name);
  const fallback = getFallback(name);
  const subject = fallback ? `${name} escalates to ${fallback.name}, and` : name;
  const summary = `${subject} is tuned on ${formatCount(entries.length, "question")}`;
  const visible = entries.filter((entry) => entry.get("id") && entry.get("question"));
  if (visible.length === 0) return createHint(`${summary}, which this server does not show.`);
  const questions = new JsonObject(visible.map((item) => [item.get("id"), item.get("question")]));
  if (formatJson(questions) === formatJson(currentQuestions)) {
    return createHint(`${summary}, which you are asking.`);
  }
  const button = createElement("button", { className: "text-button" }, "Use its questions");
  button.onclick = () => updateWorkspace({ questions }, `The questions are now those of ${name}.`);
  return createHint(`${summary}. `, button);
}
