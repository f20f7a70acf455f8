"""Batched recording gives the same totals as recording each request."""

from unittest.mock import Mock, call

from compass.contract.request import validate_request
from compass.contract.response import ANSWER_FLAG_HEADERS, apply_flag_headers, build_response
from compass.contract.wire.batch import BATCH_PATH
from compass.errors import TooManyTokens
from deployments.ingress import metrics
from deployments.ingress.app import RequestContext
from deployments.ingress.auth import Tenant
from deployments.ingress.dispatch import DecisionResult
from harness import tiny


def build_context(model, token_count, tuned=(), near_matches=()):
    request = validate_request(
        {"state": "", "questions": dict.fromkeys("ab", tiny.TICKET["urgent"])}
    )
    response = build_response(request, model, {"a": [0, 0], "b": [0, 0]}, token_count)
    return RequestContext(
        "", model=model, result=DecisionResult(response, [], [*tuned], [*near_matches]), status=200
    )


def test_counters_are_summed_by_model_and_status(monkeypatch):
    instruments = {}
    for kind in ("Counter", "Histogram"):
        monkeypatch.setattr(metrics, kind, lambda name, *_: instruments.setdefault(name, Mock()))
    rejected = RequestContext("", model="one", status=529)
    contexts = [
        build_context("one", 10),
        rejected,
        build_context("two", 5, [1]),
        build_context("one", 20, [], [0]),
    ]
    metrics.IngressMetrics().record_requests(contexts)
    one, two = {"model": "one"}, {"model": "two"}
    assert instruments["compass_requests"].inc.mock_calls == [
        call(2, one | {"status": "200"}),
        call(1, one | {"status": "529"}),
        call(1, two | {"status": "200"}),
    ]
    assert instruments["compass_input_tokens"].inc.mock_calls == [call(30, one), call(5, two)]
    assert instruments["compass_decisions"].inc.mock_calls == [call(4, one), call(2, two)]
    assert instruments["compass_tuned_decisions"].inc.mock_calls == [call(1, two)]
    assert instruments["compass_near_match_decisions"].inc.mock_calls == [call(1, one)]
    assert instruments["compass_sureness"].observe.call_count == 6


def test_cleared_and_escalated_decisions_are_counted(monkeypatch):
    instruments = {}
    for kind in ("Counter", "Histogram"):
        monkeypatch.setattr(metrics, kind, lambda name, *_: instruments.setdefault(name, Mock()))
    contexts = [build_context("one", 10) for _ in range(2)]
    for context, indices in zip(contexts, [("0", "1"), ("", "0,1")], strict=True):
        headers = dict(zip(ANSWER_FLAG_HEADERS.values(), indices, strict=True))
        apply_flag_headers(context.result.response.answers, "ab", headers)
    metrics.IngressMetrics().record_requests(contexts)
    assert instruments["compass_cleared_decisions"].inc.mock_calls == [call(1, {"model": "one"})]
    assert instruments["compass_escalated_decisions"].inc.mock_calls == [call(3, {"model": "one"})]


def test_usage_is_counted_by_key_name_and_never_by_tenant_id(monkeypatch):
    instruments = {}
    for kind in ("Counter", "Histogram"):
        monkeypatch.setattr(metrics, kind, lambda name, *_: instruments.setdefault(name, Mock()))
    contexts = [build_context("one", token_count) for token_count in (10, 20, 40)]
    contexts.append(RequestContext("", model="one", status=429))
    named, unnamed = Tenant("digest-1", "support"), Tenant("digest-2")
    for context, tenant in zip(contexts, (named, named, unnamed, named), strict=True):
        context.tenant = tenant
    metrics.IngressMetrics().record_requests(contexts)
    tags = {"model": "one", "key_name": "support"}
    assert instruments["compass_key_requests"].inc.mock_calls == [
        call(2, tags | {"status": "200"}),
        call(1, tags | {"status": "429"}),
    ]
    assert instruments["compass_key_decisions"].inc.mock_calls == [call(4, tags)]
    assert instruments["compass_key_input_tokens"].inc.mock_calls == [call(30, tags)]
    assert "digest" not in str([instrument.mock_calls for instrument in instruments.values()])


def test_each_state_of_a_batch_counts_as_a_request(monkeypatch):
    instruments = {}
    for kind in ("Counter", "Histogram"):
        monkeypatch.setattr(metrics, kind, lambda name, *_: instruments.setdefault(name, Mock()))
    outcomes = [build_context("one", 10).result, TooManyTokens(), build_context("one", 5).result]
    context = RequestContext(BATCH_PATH, model="one", batch_outcomes=outcomes, status=200)
    metrics.IngressMetrics().record_requests([context])
    tags = {"model": "one"}
    assert instruments["compass_requests"].inc.mock_calls == [
        call(2, tags | {"status": "200"}),
        call(1, tags | {"status": "400"}),
    ]
    assert instruments["compass_batch_requests"].inc.mock_calls == [
        call(1, tags | {"status": "200"})
    ]
    assert instruments["compass_input_tokens"].inc.mock_calls == [call(15, tags)]
    assert instruments["compass_request_seconds"].observe.call_count == 0
