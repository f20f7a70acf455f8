"""`RemoteDecider` against a stub server that has the batch route."""

import json
from itertools import count

import pytest

from compass import errors
from compass.contract.limits import Limits
from compass.contract.request import validate_request
from compass.contract.wire.batch import BATCH_PATH, Batch, StateResult
from compass.deciders import connection
from compass.deciders.batches import BatchSizer
from compass.deciders.remote import RemoteDecider
from tests.bulk.stubs import MODEL_NAME, build_stub_response, serve_stub
from tests.test_remote import FIREWALL_PAGE, build_requests, drop_connection


@pytest.fixture
def server(monkeypatch):
    """`server.get_error(state)` may return the error of a state within a batch."""

    def answer_batch(body):
        if "states" not in body:
            return None
        batch = Batch.parse_request(json.dumps(body).encode(), Limits())
        bodies = [
            server.get_error(request.state) or build_stub_response(request, server.name)
            for request in batch.requests
        ]
        headers = [server.headers_by_state.get(request.state, {}) for request in batch.requests]
        results = list(map(StateResult, bodies, headers))
        return 200, batch.serialize_response(results)

    def list_models(handler):
        server.listing_count += 1
        content = json.dumps({"models": [{"name": MODEL_NAME, "x_limits": server.limits}]}).encode()
        handler.send_response(200)
        handler.send_header("content-length", len(content))
        handler.end_headers()
        handler.wfile.write(content)

    monkeypatch.setattr(connection, "_BACKOFF", lambda state: 0)
    with serve_stub(answer_batch) as server:
        monkeypatch.setattr(server.RequestHandlerClass, "do_GET", list_models, raising=False)
        server.limits, server.listing_count = {"max_batch_states": 20}, 0
        server.get_error, server.answer_batch = lambda state: None, answer_batch
        server.headers_by_state = {}
        server.remote = RemoteDecider(server.url, concurrency=4, retry_timeout_s=0.2)
        server.requests.clear()
        yield server


def list_batch_sizes(server):
    return [len(body["states"]) for path, _, body in server.requests if path == BATCH_PATH]


def list_single_states(server):
    return sorted(body["state"] for path, _, body in server.requests if path != BATCH_PATH)


def assert_answered(server, requests):
    assert list(server.remote.answer_each(requests)) == list(map(build_stub_response, requests))


def test_results_keep_their_order_and_a_permanent_error_is_not_retried(server):
    requests = build_requests(*map(str, range(60)))
    requests[3], [requests[9]] = errors.UsageError("Unreadable."), build_requests("too long")
    results = list(server.remote.answer_each(requests))
    assert (results[3], type(results[9])) == (requests[3], errors.TooManyTokens)
    for index in set(range(60)) - {3, 9}:
        assert results[index] == build_stub_response(requests[index])
    assert sum(list_batch_sizes(server)) + len(list_single_states(server)) == 59
    assert list_batch_sizes(server)[0] == 7
    assert max(list_batch_sizes(server)) <= 20
    assert (server.remote.tuned, server.listing_count) == ([], 1)


@pytest.mark.parametrize("limits", [{}, None, {"max_batch_states": 4}, {"max_batch_states": "?"}])
def test_the_route_is_never_tried_unless_the_listing_gives_its_limit(server, limits):
    server.limits = limits
    assert_answered(server, build_requests(*map(str, range(20))))
    assert (list_batch_sizes(server), len(server.requests)) == ([], 20)


def test_each_answer_gets_the_flags_in_its_own_states_headers(server):
    server.headers_by_state = {"b": {"x-compass-escalated": "1", "x-compass-clears-threshold": "0"}}
    flags = [
        [(answer.clears_threshold, answer.escalated) for answer in response.answers.values()]
        for response in server.remote.answer_each(build_requests(*"abcdefgh"))
    ]
    assert flags.pop(1) == [(True, False), (False, True)]
    assert (flags, list_batch_sizes(server)) == ([[(False, False)] * 2] * 7, [8])


def test_a_few_requests_do_not_fetch_the_listing(server):
    assert_answered(server, build_requests("a", "b"))
    assert (server.listing_count, list_single_states(server)) == (0, ["a", "b"])


@pytest.mark.parametrize(
    "questions",
    [
        [{"instructions": {"a": 1, "b": 2}}, {"instructions": {"b": 2, "a": 1}}],
        [{"instructions": [1]}, {"instructions": [True]}],
        [{}, {"criteria": {"b": None, "a": None}}],
    ],
)
def test_questions_that_are_equal_only_as_dicts_are_not_batched_together(server, questions):
    choice = {"type": "choice", "criteria": {"a": None, "b": None}}
    bodies = [{"state": "s", "questions": {"q": choice | q}} for q in questions for _ in range(10)]
    assert_answered(server, list(map(validate_request, bodies)))
    sent = [
        json.dumps(validate_request(bodies[0] | {"questions": b["questions"]}).model_dump())
        for _, _, b in server.requests
        for _ in b.get("states", [0])
    ]
    assert sorted(sent) == sorted(json.dumps(validate_request(b).model_dump()) for b in bodies)
    assert list_batch_sizes(server)


@pytest.mark.parametrize(
    "error",
    [errors.RateLimited(""), errors.Overloaded(""), errors.ModelError(), errors.DeadlineExceeded()],
)
def test_only_a_state_with_a_transient_error_is_sent_again(server, error):
    server.get_error = lambda state: error if state == "3" else None
    assert_answered(server, build_requests(*map(str, range(8))))
    assert (list_batch_sizes(server), list_single_states(server)) == ([8], ["3"])


@pytest.mark.parametrize(
    "fail",
    [
        lambda: (403, FIREWALL_PAGE),
        lambda: (529, b""),
        lambda: (200, {"results": [], "x_metadata": []}),
        drop_connection,
    ],
)
def test_a_failed_batch_loses_only_the_state_that_fails_alone(server, fail):
    def handle_body(body):
        return (
            fail() if "states" in body else (403, FIREWALL_PAGE) if body["state"] == "0" else None
        )

    server.hook, requests = handle_body, build_requests(*map(str, range(8)))
    error, *results = server.remote.answer_each(requests)
    assert (type(error), results) == (
        errors.ModelError,
        list(map(build_stub_response, requests[1:])),
    )
    assert list_batch_sizes(server) == [8]


@pytest.mark.parametrize("status", [404, 413])
def test_a_route_that_a_gateway_rejects_is_tried_once(server, status):
    server.hook = lambda body: (status, b"") if "states" in body else None
    assert_answered(server, build_requests(*map(str, range(40))))
    assert list_batch_sizes(server) == [8]


@pytest.mark.parametrize(
    ("status", "error_class"), [(401, errors.Unauthorized), (529, errors.Unavailable)]
)
def test_a_client_wide_error_is_raised(server, status, error_class):
    server.hook = lambda body: (status, b"", ("Retry-After", 0.1))
    with pytest.raises(error_class):
        list(server.remote.answer_each(build_requests(*"abcdefgh")))


def test_a_changed_version_is_raised(server):
    server.name = "compass-2.0.0"
    with pytest.raises(errors.Unavailable, match="not mixed"):
        next(server.remote.answer_each(build_requests(*"abcdefgh")))


def test_prefetch_is_bounded(server):
    counter = count()
    results = server.remote.answer_each(build_requests(str(n))[0] for n in counter)
    next(results)
    results.close()
    assert next(counter) <= 20


def test_the_batch_size_follows_the_duration_within_its_bounds():
    sizer, sizes = BatchSizer(256), []
    for states_per_s in (1000, 1000, 1000, 50, 1):
        sizer.record_success(sizer.size, sizer.size / states_per_s)
        sizes.append(sizer.size)
    assert sizes == [32, 128, 256, 100, 8]
