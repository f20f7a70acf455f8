"""The ingress in this process, with no keys and a stub for the replicas."""

import asyncio
import gzip
import json
from types import SimpleNamespace
from unittest.mock import Mock

import httpx
import pytest
from pydantic import ValidationError

from compass.contract.response import build_response
from deployments import metrics
from deployments.config import IngressConfig
from deployments.ingress import deployment as module
from deployments.ingress.auth import KEYS_ENV, KEYS_FILE_ENV
from deployments.ingress.learning import client as learner_client
from deployments.ingress.learning import router

pytestmark = pytest.mark.anyio

ROUTE = "/v1/systemone"
MIB = 2**20
ALIASES = {"aliases": {"compass-latest": "compass-1.0.0"}}


def build_body(state="Hi"):
    questions = {"q": {"type": "noul", "instructions": "?"}}
    return json.dumps({"state": state, "questions": questions}).encode()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(monkeypatch):
    """A request whose state begins with "wait" is answered only once `client.release` is set."""
    waiting, release = asyncio.Queue(), asyncio.Event()

    async def dispatch_request(registry, message):
        if message.request.state == "fail":
            raise KeyError(message.request.state)
        if message.request.state.startswith("wait"):
            waiting.put_nowait(message)
            await release.wait()
        return SimpleNamespace(
            response=build_response(message.request, "m", {"q": [0, 0]}, 1),
            headers={"x-length": str(len(message.request.state))},
        )

    for name in (KEYS_ENV, KEYS_FILE_ENV):
        monkeypatch.delenv(name, raising=False)
    registry = Mock(get_version=lambda _: SimpleNamespace(status="ready"), learner=None)
    monkeypatch.setattr(
        module, "fetch_serve_details", lambda: {"http_options": {"host": "127.0.0.1"}}
    )
    monkeypatch.setattr(module, "ModelRegistry", lambda _: registry)
    monkeypatch.setattr(module, "IngressMetrics", Mock)
    monkeypatch.setattr(router, "dispatch_request", dispatch_request)
    for name in ("Gauge", "Counter"):
        monkeypatch.setattr(learner_client, name, Mock())
    ingress = object.__new__(module.Ingress.__base__)  # the class without Serve's wrapper
    await ingress.__init__()
    await ingress.reconfigure(ALIASES)
    transport = httpx.ASGITransport(await ingress.__serve_build_asgi_app__())
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as http:

        async def post_body(content=None, **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            return await http.post(ROUTE, content=content or build_body(), headers=headers)

        yield SimpleNamespace(
            ingress=ingress, http=http, post_body=post_body, waiting=waiting, release=release
        )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://127.0.0.1:8000"}, 200),
        ({"host": "LocalHost:9000", "origin": "http://localhost:9000"}, 200),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "http://127.0.0.1:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "evil.example:8000", "origin": "http://evil.example:8000"}, 403),
        ({"host": "127.0.0.1.evil.example"}, 403),
        ({"host": "notlocalhost"}, 403),
    ],
)
async def test_with_no_keys_other_origins_are_rejected(client, headers, status):
    response = await client.post_body(content_type="text/plain", **headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


async def test_a_foreign_host_may_only_probe(client):
    paths = ("/healthz", "/readyz", "/v1/models", "/")
    responses = [await client.http.get(path, headers={"host": "lb.example"}) for path in paths]
    assert [response.status_code for response in responses] == [200, 200, 403, 403]
    assert "'lb.example'. Add that to the ingress's allowed_hosts" in responses[-1].text


async def test_the_config_allows_hosts_and_origins(client):
    allowlists = {
        "allowed_hosts": ["Compass.example:8443"],
        "allowed_origins": ["https://App.example:443/"],
    }
    await client.ingress.reconfigure(ALIASES | allowlists)
    proxied = await client.post_body(host="compass.example", origin="https://compass.example")
    assert proxied.status_code == 200
    for content, status in ((build_body(), 200), (b"{", 400), (build_body("fail"), 500)):
        response = await client.post_body(content, origin="https://app.example")
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert (await client.post_body(origin="https://other.example")).status_code == 403
    await client.ingress.reconfigure(ALIASES)
    assert (await client.post_body(origin="https://app.example")).status_code == 403


@pytest.mark.parametrize(
    "setting",
    [
        {"allowed_origins": ["app.example"]},
        {"allowed_origins": ["https://app.example/page"]},
        {"allowed_hosts": ["https://compass.example"]},
    ],
)
def test_an_origin_or_host_that_could_never_match_is_rejected(setting):
    with pytest.raises(ValidationError, match="such as"):
        IngressConfig.model_validate(ALIASES | setting)


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
async def test_large_bodies_share_a_limit_that_does_not_block_smaller_ones(client, encoding):
    limits = {"max_bytes_in_flight": 4 * MIB, "limits": {"max_body_bytes": 3 * MIB}}
    await client.ingress.reconfigure(ALIASES | limits)

    async def post_body(state):
        content = gzip.compress(build_body(state), 1) if encoding == "gzip" else build_body(state)
        return await client.post_body(content, content_encoding=encoding)

    large = "wait".ljust(2 * MIB)
    first = asyncio.create_task(post_body(large))
    await client.waiting.get()
    rejected = await post_body(large)
    assert (rejected.status_code, rejected.headers["retry-after"]) == (529, "1")
    assert [(await post_body(" " * size)).status_code for size in (10, MIB // 4)] == [200, 200]
    client.release.set()
    assert (await first).status_code == 200
    assert (await post_body(" " * 3 * MIB)).status_code == 413
    assert (await post_body(large)).status_code == 200  # every reservation was released


async def test_each_decision_is_logged_and_counted_once(client, monkeypatch):
    monkeypatch.setattr(module, "logger", logger := Mock())
    contents = build_body(), b"{", build_body("fail"), build_body()
    responses = [await client.post_body(content, x_request_id="mine\x1b") for content in contents]
    await client.http.get(ROUTE)
    await client.http.post("/nowhere")
    await asyncio.sleep(2 * metrics._FLUSH_DELAY_S)
    lines = [
        (line, "extra" not in call.kwargs)
        for call in logger.info.call_args_list
        for line in call.args[0].splitlines()
        if "req_" in line
    ]
    assert len(lines) == len(responses)
    for response in responses:
        [(line, is_on_stderr)] = (
            e for e in lines if response.headers["x-typesafe-request-id"] in e[0]
        )
        assert f" {response.status_code} " in line
        assert line.endswith(r"'mine\x1b'")
        assert is_on_stderr == (response.status_code == 500)
    recorded = client.ingress._metrics.record_requests.call_args_list
    assert [context.status for call in recorded for context in call.args[0]] == [200, 400, 500, 200]


async def test_a_drain_finishes_complete_requests_and_aborts_a_stalled_upload(client, monkeypatch):
    monkeypatch.setattr(module, "_DRAIN_IDLE_S", 0.05)

    async def stream_partial_body():
        yield build_body()[:10]
        await asyncio.Event().wait()

    stalled = asyncio.create_task(client.post_body(stream_partial_body()))
    complete = asyncio.create_task(client.post_body(build_body("wait")))
    await client.waiting.get()
    async with asyncio.timeout(30):
        drain = asyncio.create_task(client.ingress.drain_requests())
        assert (await stalled).status_code == (await client.post_body()).status_code == 503
        assert (await client.http.get("/readyz")).status_code == 503
        assert not drain.done()
        client.release.set()
        await drain
    assert (await complete).status_code == 200


async def post_batch(client, states, path=ROUTE + "/batch"):
    body = {"states": states, "questions": json.loads(build_body())["questions"]}
    return await client.http.post(path, json=body)


async def test_a_batch_has_each_states_single_response_and_one_log_line(client, monkeypatch):
    monkeypatch.setattr(module, "logger", logger := Mock())
    states = ["a", None, "fail", "bb"]
    response = await post_batch(client, states, "/systemone/batch/")
    body, singles = response.json(), [await client.post_body(build_body(s)) for s in states]
    assert [entry["status"] for entry in body["x_metadata"]] == [200, 422, 500, 200]
    for index in (0, 1, 3):
        assert body["results"][index] == singles[index].json()
    assert [body["x_metadata"][index]["headers"] for index in (0, 3)] == [
        {"x-length": "1"},
        {"x-length": "2"},
    ]
    assert body["total_usage"] == {"input_tokens": 2, "output_tokens": 0}
    request_id = response.headers["x-typesafe-request-id"]
    assert request_id in body["results"][2]["error"]["message"]
    await asyncio.sleep(2 * metrics._FLUSH_DELAY_S)
    [line] = (call.args[0] for call in logger.info.call_args_list if request_id in call.args[0])
    assert line.endswith("states=4 failed=2")


@pytest.mark.parametrize(
    ("rates", "answered_range"),
    [({"requests_per_minute": 5}, [5]), ({"tokens_per_minute": 5}, range(5, 75))],
)
async def test_rate_limits_count_every_state_of_a_batch(client, rates, answered_range):
    await client.ingress.reconfigure(ALIASES | {"rates": rates})
    metadata = (await post_batch(client, ["a"] * 100)).json()["x_metadata"]
    statuses = [entry["status"] for entry in metadata]
    assert (answered_count := statuses.count(200)) in answered_range
    assert statuses[answered_count:] == [429] * (100 - answered_count)
    assert 0 < int(metadata[-1]["headers"]["retry-after"]) <= 60
    for response in (await post_batch(client, ["a"]), await client.post_body()):
        assert response.status_code == 429


async def test_the_answers_of_a_batch_count_towards_the_bytes_in_flight(client):
    await client.ingress.reconfigure(ALIASES | {"max_bytes_in_flight": MIB // 2})
    first = asyncio.create_task(post_batch(client, ["wait"] * 256))
    await client.waiting.get()
    assert (await post_batch(client, ["a"] * 256)).status_code == 529
    assert (await client.post_body()).status_code == 200
    client.release.set()
    assert (await first).status_code == (await post_batch(client, ["a"] * 256)).status_code == 200
