"""The metrics of requests and their answers."""

from collections.abc import Sequence

from ray.serve.metrics import Counter, Histogram

from compass.contract.wire.batch import BATCH_PATH
from compass.errors import CompassError
from deployments.ingress.app import RequestContext
from deployments.ingress.dispatch import DecisionResult
from deployments.metrics import TAGS, TIME_BINS, UNIT_BINS, CounterTotals, increment_counters

_KEY_TAGS = (*TAGS, "key_name")


class IngressMetrics:
    def __init__(self) -> None:
        self._requests = Counter("compass_requests", "Requests by status.", (*TAGS, "status"))
        self._batch_requests = Counter(
            "compass_batch_requests", "Calls of the batch route by status.", (*TAGS, "status")
        )
        self._seconds = Histogram("compass_request_seconds", "Request latency.", TIME_BINS, TAGS)
        self._decisions = Counter("compass_decisions", "Questions answered.", TAGS)
        self._tuned = Counter("compass_tuned_decisions", "Questions answered by a head.", TAGS)
        self._cleared = Counter("compass_cleared_decisions", "Answers at their threshold.", TAGS)
        self._escalated = Counter("compass_escalated_decisions", "Answers by a fallback.", TAGS)
        self._near_matches = Counter("compass_near_match_decisions", "Near matches.", TAGS)
        self._tokens = Counter("compass_input_tokens", "Input tokens, as in usage.", TAGS)
        self._sureness = Histogram("compass_sureness", "Top-1 probability.", UNIT_BINS, TAGS)
        self._key_requests = Counter(
            "compass_key_requests", "Requests by key name and status.", (*_KEY_TAGS, "status")
        )
        self._key_decisions = Counter("compass_key_decisions", "Questions by key name.", _KEY_TAGS)
        self._key_tokens = Counter("compass_key_input_tokens", "Tokens by key name.", _KEY_TAGS)

    def record_requests(self, contexts: Sequence[RequestContext]) -> None:
        """Each state of a batch counts as a request, with its own status and no latency."""
        totals, key_totals = CounterTotals(), CounterTotals()
        for context in contexts:
            model, key_name = context.model, context.tenant.name
            if context.path == BATCH_PATH:
                totals[self._batch_requests, model, str(context.status)] += 1
            elif context.result:
                self._seconds.observe(context.duration_s, {"model": model})
            for outcome in context.batch_outcomes or (context.result,):
                status = outcome.status if isinstance(outcome, CompassError) else context.status
                totals[self._requests, model, str(status)] += 1
                if key_name:
                    key_totals[self._key_requests, model, key_name, str(status)] += 1
                if outcome and not isinstance(outcome, CompassError):
                    self._record_result(outcome, key_name, totals, key_totals)
        increment_counters(totals)
        increment_counters(key_totals, _KEY_TAGS)

    def _record_result(
        self,
        result: DecisionResult,
        key_name: str,
        totals: CounterTotals,
        key_totals: CounterTotals,
    ) -> None:
        response, model = result.response, result.response.model
        totals[self._decisions, model] += len(response.answers)
        totals[self._tuned, model] += len(result.tuned_indices)
        totals[self._near_matches, model] += len(result.near_match_indices)
        totals[self._tokens, model] += response.usage.input_tokens
        if key_name:
            key_totals[self._key_decisions, model, key_name] += len(response.answers)
            key_totals[self._key_tokens, model, key_name] += response.usage.input_tokens
        for answer in response.answers.values():
            totals[self._cleared, model] += answer.clears_threshold
            totals[self._escalated, model] += answer.escalated
            self._sureness.observe(answer.sureness, {"model": model})
