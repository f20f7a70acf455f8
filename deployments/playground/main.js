// The entry point: initializes the modules and registers event handlers.

import { copyCode, copyLink } from "./copy.js";
import { getElement } from "./dom.js";
import { initEditor } from "./editor.js";
import { EXAMPLE } from "./example.js";
import { initLearningView, isLearningView } from "./learning.js";
import { openLink } from "./link.js";
import { clearNotice } from "./notice.js";
import { initPasteHandler } from "./paste.js";
import { API_KEY_PATH, RUN_PATH, registerField } from "./problems.js";
import { clearEditedProblems, clearProblems } from "./problems.js";
import { cancelRequest, markOutdatedAnswers, restoreAnswers, runRequest } from "./run.js";
import { formatCurl, formatPython } from "./snippets.js";
import { renderTunedQuestions } from "./tuned.js";
import { refreshVersions } from "./versions.js";
import { getWorkspace, initWorkspace, saveWorkspace, updateWorkspace } from "./workspace.js";
import { recordEdit, redoEdit, undoEdit } from "./workspace.js";

registerField(getElement("key-field"), () => API_KEY_PATH);
registerField(getElement("controls"), () => RUN_PATH);
initEditor(saveWorkspace);
initPasteHandler();
initWorkspace((workspace) => {
  markOutdatedAnswers(workspace);
  renderTunedQuestions(workspace);
});
restoreAnswers();
openLink();
refreshVersions();
initLearningView();

getElement("run").onclick = ({ target, detail: clickCount }) => {
  target.focus(); // Safari would leave the focus in a textarea, which prevents scrolling to answers
  if (clickCount < 2) runRequest();
};
getElement("cancel").onclick = cancelRequest;
getElement("undo").onclick = undoEdit;
getElement("redo").onclick = redoEdit;
getElement("notice-undo").onclick = undoEdit;
getElement("notice-close").onclick = clearNotice;
getElement("example").onclick = () => updateWorkspace(EXAMPLE, "Went back to the example.");
getElement("copy-link").onclick = copyLink;
getElement("copy-curl").onclick = () => copyCode("curl", formatCurl);
getElement("copy-python").onclick = () => copyCode("Python", formatPython);

getElement("key").oninput = () => clearProblems(getElement("key-field"));
getElement("key").onchange = refreshVersions;
getElement("model").addEventListener("modelschange", () => renderTunedQuestions(getWorkspace()));
getElement("ask").oninput = ({ target }) => {
  clearEditedProblems(target);
  recordEdit(target);
};
window.onhashchange = openLink;
document.onkeydown = (event) => {
  const isRunShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (!isRunShortcut || isLearningView() || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  if (!event.repeat) runRequest();
};
