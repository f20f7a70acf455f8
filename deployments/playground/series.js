// Converts a question's history, which has the counts of each interval, to the charts' points.

// An interval has about 100 requests and 3 samples, and the last may have fewer.
const COVERAGE_WINDOW_REQUESTS = 100;
const ERROR_WINDOW_REQUESTS = 2000;
const Z_95 = 1.959964;

/** Returns `{time, requests, coverage, error}` for each interval. A rate may be null. */
export function buildPoints(history) {
  let requests = 0;
  return history.map(({ time, request_count: requestCount }, index) => {
    const sumWindow = (size, field) => sumTrailing(history, index, size, field);
    return {
      time,
      requests: (requests += requestCount),
      coverage: buildRate(
        sumWindow(COVERAGE_WINDOW_REQUESTS, "local_count"),
        sumWindow(COVERAGE_WINDOW_REQUESTS, "request_count"),
      ),
      error: buildRate(
        sumWindow(ERROR_WINDOW_REQUESTS, "error_count"),
        sumWindow(ERROR_WINDOW_REQUESTS, "sampled_count"),
      ),
    };
  });
}

/** Sums `field` over the fewest intervals up to `endIndex` that hold `windowRequests` requests. */
function sumTrailing(history, endIndex, windowRequests, field) {
  let total = 0;
  for (let index = endIndex, requests = 0; index >= 0 && requests < windowRequests; index--) {
    requests += history[index].request_count;
    total += history[index][field];
  }
  return total;
}

/** `low` and `high` are Wilson's 95% interval. */
function buildRate(count, total) {
  if (total === 0) return null;
  const denominator = total + Z_95 ** 2;
  const center = (count + Z_95 ** 2 / 2) / denominator;
  const variance = (count * (total - count)) / total + Z_95 ** 2 / 4;
  const halfWidth = (Z_95 * Math.sqrt(variance)) / denominator;
  const [low, high] = [Math.max(0, center - halfWidth), Math.min(1, center + halfWidth)];
  return { count, total, value: count / total, low, high };
}
