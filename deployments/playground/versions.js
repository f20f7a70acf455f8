// The two version selectors, and the cached response of GET /v1/models.

import { listModels } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { parseJson } from "./json.js";
import { API_KEY_PATH, clearProblems, showProblem } from "./problems.js";

export const LATEST = "compass-latest";
const STATUS_LABELS = { on_demand: "loads on first use", loading: "loading", failed: "failed" };

const modelSelect = getElement("model");
const compareSelect = getElement("compare-model");
let listingText = "";
let versions = new Map();
let refreshCount = 0;

export const getSelectedVersions = () => ({ model: modelSelect.value, rival: compareSelect.value });

/** Returns the one or two versions that a workspace queries. */
export const listVersionNames = ({ model, rival }) => (rival ? [model, rival] : [model]);

/** An unlisted name is still selected, since listing the models may require an API key. */
export function selectVersions({ model, rival }) {
  populateSelect(modelSelect, [...versions.keys()], model);
  populateSelect(compareSelect, ["", ...versions.keys()], rival);
}

/** Returns whether a version must load its weights before it can answer. */
export function needsLoading(name) {
  return ["on_demand", "loading"].includes(versions.get(name)?.x_status);
}

/** Returns the JSON tree of each entry of a version's `x_tuned`. */
export const getTunedQuestions = (name) => versions.get(name)?.tuned ?? [];
export const isTunedVersion = (name) => getTunedQuestions(name).length > 0;
export const getFallback = (name) => versions.get(name)?.x_fallback;

export function hasThresholds(name) {
  return versions.get(name)?.x_tuned?.some((entry) => entry.measured?.threshold != null) ?? false;
}

/** Refetches the model list, and fires a "modelschange" event if it has changed. */
export async function refreshVersions() {
  const refreshId = ++refreshCount;
  const { data, text, problems = [] } = await listModels();
  if (refreshId !== refreshCount) return;
  clearProblems(getElement("key-field"));
  problems.filter(({ path }) => path === API_KEY_PATH).forEach(showProblem);
  if (!data || text === listingText) return;

  listingText = text;
  // Heads are matched by exact question content, which JSON.parse does not always preserve.
  const trees = parseJson(text).get("models");
  versions = new Map(data.models.map((entry, index) => {
    return [entry.name, { ...entry, tuned: trees[index].get("x_tuned") }];
  }));
  selectVersions(getSelectedVersions());
  modelSelect.dispatchEvent(new Event("modelschange"));
}

function populateSelect(select, names, selected) {
  select.replaceChildren(...[...new Set([...names, selected])].map(createOption));
  select.value = selected;
}

function createOption(name) {
  if (name === "") return createElement("option", { value: "" }, "None");
  const version = versions.get(name);
  const title = version?.x_reason ?? version?.description ?? "";
  const label = getStatusLabel(name);
  return createElement("option", { value: name, title }, label ? `${name} (${label})` : name);
}

function getStatusLabel(name) {
  if (!versions.has(name)) return listingText && "not listed";
  const kind = getFallback(name) ? "cascade" : isTunedVersion(name) && "tuned";
  return STATUS_LABELS[versions.get(name).x_status] ?? kind;
}
