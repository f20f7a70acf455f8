// The HTTP client. Each function returns its result, or `{problems}` on failure.
// The API key is stored only in its input element, which no other module reads.

import { getElement } from "./dom.js";
import { API_KEY_PATH, RUN_PATH } from "./problems.js";

/** Relative to the page, so that a proxy may serve both under a prefix. */
export const BASE_URL = new URL(".", document.baseURI).href.replace(/\/$/, "");

const UNAUTHORIZED = 401;
const NOT_PRINTABLE_ASCII = /[^ -~]/;
const SERVER_TIMING_SPAN = /(\w+);dur=([\d.]+)/g;
const POSITION_HEADERS = {
  tunedPositions: "x-compass-tuned",
  clearedPositions: "x-compass-clears-threshold",
  escalatedPositions: "x-compass-escalated",
};

const getApiKey = () => getElement("key").value.trim();
let isKeyRequired = false;

export const usesKey = () => isKeyRequired || getApiKey() !== "";

/** Returns `{data, text}`: the parsed and the raw response body. */
export const listModels = () => fetchJson("/v1/models");
export const fetchLearningStatus = () => fetchJson("/v1/learning");

/** Returns `{data, timesMs}`, and the question indexes in each of `POSITION_HEADERS`. */
export async function requestDecision(body, signal) {
  const startTime = performance.now();
  const result = await fetchJson("/v1/systemone", { method: "POST", body, signal });
  if (result.problems) return result;

  const timesMs = { total: performance.now() - startTime };
  const spans = (result.headers.get("Server-Timing") ?? "").matchAll(SERVER_TIMING_SPAN);
  for (const [, name, ms] of spans) timesMs[name] = Number(ms);
  const positions = Object.entries(POSITION_HEADERS).map(([name, header]) => {
    return [name, result.headers.get(header)?.split(",").map(Number) ?? []];
  });
  return { data: result.data, timesMs, ...Object.fromEntries(positions) };
}

async function fetchJson(route, options = {}) {
  const key = getApiKey();
  if (NOT_PRINTABLE_ASCII.test(key)) {
    return buildError(API_KEY_PATH, "A key holds only printable ASCII characters.");
  }
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;

  let response, text, data;
  try {
    response = await fetch(BASE_URL + route, { ...options, headers });
    text = await response.text();
  } catch {
    return buildError(RUN_PATH, "The server cannot be reached. Check that it is up, and retry.");
  }
  try {
    data = JSON.parse(text);
  } catch {
    // A proxy may return an HTML error page, which is reported below by its status code.
  }
  if (response.ok && data) return { data, text, headers: response.headers };
  return { ...parseErrorResponse(response, data, key), statusCode: response.status };
}

function parseErrorResponse({ status, headers }, body, key) {
  if (status === UNAUTHORIZED) {
    isKeyRequired = true;
    const message = key ? "The server does not accept this key." : "This server needs an API key.";
    return buildError(API_KEY_PATH, message);
  }
  if (!body?.error?.message) return buildError(RUN_PATH, `Bad response, with status ${status}.`);

  const { error, detail } = body;
  if (Array.isArray(detail)) {
    // Each `loc` is "body", followed by a path in the request.
    return { problems: detail.map(({ loc: [, ...path], msg }) => ({ path, message: msg })) };
  }
  const path = detail?.error_type === "max_tokens_exceeded" ? ["state"] : RUN_PATH;
  const seconds = headers.get("Retry-After");
  return buildError(path, error.message + (seconds ? ` Try again in ${seconds} s.` : ""));
}

function buildError(path, message) {
  return { problems: [{ path, message }] };
}
