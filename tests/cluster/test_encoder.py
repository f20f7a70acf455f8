"""Encoder heads and cascades on a server, against the same versions in process."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from playwright.sync_api import expect

from compass import Compass, evaluate
from compass.deciders.address import ServerAddress
from compass.deciders.resolution import ModelReference
from compass.encoders.encoder import Encoder
from compass.errors import TooManyTokens
from compass.tuning.cascade import FallbackModel
from compass.versions.version import find_version
from deployments.launcher.default_config import build_serve_config
from harness import cluster, playground, tiny
from harness.tiny_encoder import UNFAMILIAR_STATE, build_encoder_version, format_team_state
from tests.bulk import stubs
from tests.evaluation.test_cascade import write_cases

TUNED, LOCAL, REMOTE, ORPHAN = (f"compass-0.0.{patch}" for patch in range(3, 7))
FAMILIAR_STATE = format_team_state("shipping", 74)
TEAM = {"team": tiny.TICKET["team"]}


@pytest.fixture(scope="module")
def deployment(tiny_directory, tuned_directory, tiny_encoder, tmp_path_factory):
    base, root = find_version(tiny_directory), tmp_path_factory.mktemp("encoder")
    with stubs.serve_stub() as upstream:
        fallbacks = {
            TUNED: None,
            LOCAL: str(tiny_directory),
            REMOTE: f"{stubs.MODEL_NAME}@{upstream.url}",
            ORPHAN: str(tuned_directory),
        }
        for name, text in fallbacks.items():
            fallback = text and FallbackModel.from_reference(ModelReference.from_string(text), 0.02)
            build_encoder_version(base, tiny_encoder, name, fallback).write_directory(root / name)
        versions = {name: {"version": str(root / name)} for name in fallbacks}
        versions[REMOTE]["fallback_url"] = upstream.url + "?token=secret"
        versions["compass-0.0.1"] = {"version": str(tiny_directory), "on_demand": True}
        config = build_serve_config(versions, aliases={"compass-latest": TUNED}, max_wait_s=100)
        key_variable = ServerAddress.from_url(upstream.url, is_default=False).key_variable
        with cluster.start_server(config, **{key_variable: "upstream-key"}) as server:
            for name in (TUNED, LOCAL, REMOTE):
                server.wait_for_model(name, x_status="ready")
            yield SimpleNamespace(server=server, root=root, upstream=upstream)


def list_encoder_replicas(server):
    return [
        (name, replica["pid"])
        for name, application in server.fetch_details()["applications"].items()
        for replica in application["deployments"].get("encoder", {}).get("replicas", [])
        if replica["state"] == "RUNNING"
    ]


@pytest.mark.parametrize("name", [TUNED, LOCAL, REMOTE])
def test_a_server_answers_as_the_version_does_in_process(deployment, name):
    remote = Compass(name, url=deployment.server.url, key=deployment.server.key)
    local = Compass(deployment.root / name, fallback_url=deployment.upstream.url)
    states = [FAMILIAR_STATE, UNFAMILIAR_STATE, FAMILIAR_STATE * 40] * 3  # a batch, then one alone
    for questions in (TEAM, tiny.TICKET):
        responses = (compass.decide_many(states, questions) for compass in (remote, local))
        for actual, expected in zip(*responses, strict=True):
            assert (actual.model, actual.usage) == (name, expected.usage)
            for answer, other in zip(
                actual.answers.values(), expected.answers.values(), strict=True
            ):
                assert answer.sureness == pytest.approx(other.sureness, abs=1e-4)
                assert answer.clears_threshold == other.clears_threshold
                assert answer.escalated == other.escalated


def test_headers_give_the_cleared_and_the_escalated_questions(deployment):
    def get_headers(state, name):
        response = deployment.server.post_request(state, tiny.TICKET, name).raise_for_status()
        assert "clears" not in response.text and "escalated" not in response.text
        names = ("tuned", "clears-threshold", "escalated")
        return [response.headers.get(f"x-compass-{header}") for header in names]

    assert get_headers(FAMILIAR_STATE, TUNED) == ["1", "1", None]
    assert get_headers(UNFAMILIAR_STATE, TUNED) == ["1", None, None]
    assert get_headers(FAMILIAR_STATE, LOCAL) == ["1", "1", "0,2"]
    assert get_headers(UNFAMILIAR_STATE, LOCAL) == [None, None, "0,1,2"]


def test_the_listing_has_the_encoder_and_the_fallback_without_credentials(deployment, tiny_encoder):
    models = deployment.server.list_models()
    assert models[TUNED]["x_encoder"] == {"checkpoint": tiny_encoder.checkpoint}
    assert models[TUNED]["x_tuned"][0]["has_gate"] and "x_fallback" not in models[TUNED]
    assert models[LOCAL]["x_fallback"] == {"name": "compass-0.0.1", "error_budget": 0.02}
    assert models[REMOTE]["x_fallback"]["url"] == deployment.upstream.url
    assert "secret" not in str(models)


def test_eval_measures_a_cascade_on_a_server_as_in_process(deployment, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPASS_API_KEY", deployment.server.key)
    path, upstream = write_cases(tmp_path), deployment.upstream
    for name in (LOCAL, REMOTE):
        options = {"fallback_url": upstream.url}
        [actual] = evaluate(path, models=name, url=deployment.server.url, **options).cascades
        [expected] = evaluate(path, models=deployment.root / name, **options).cascades
        assert actual == expected and actual.against_fallback
    upstream.requests.clear()
    [cascade] = evaluate(path, models=REMOTE, url=deployment.server.url).cascades
    assert cascade.against_fallback is None and cascade.cost.alone_calls is None
    assert {path for path, _, _ in upstream.requests} == {"/v1/systemone?token=secret"}


def test_the_playground_shows_cleared_and_escalated_answers(deployment, browser):
    with browser.new_page(viewport=playground.MOBILE_VIEWPORT) as page:
        page.goto(deployment.server.url)
        playground.enter_key(page, deployment.server.key)
        playground.enter_questions(page, json.dumps(TEAM | {"urgent": tiny.TICKET["urgent"]}))
        playground.get_control(page, "Version").select_option(TUNED)
        playground.get_control(page, "Compare with").select_option(label=f"{LOCAL} (cascade)")
        expect(page.locator("#tuned")).to_contain_text(f"{LOCAL} escalates to compass-0.0.1")
        for state, team_badges in [
            (FAMILIAR_STATE, ["tuned", "clears threshold"] * 2),
            (UNFAMILIAR_STATE, ["tuned", "not cleared", "escalated"]),
        ]:
            playground.get_control(page, "State").fill(state)
            playground.run_request(page)
            expect(page.locator(".badge")).to_have_text([*team_badges, "not tuned", "escalated"])
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize(
    ("status", "expected_status"), [(529, 529), (429, 429), (500, 500), (401, 503)]
)
def test_a_failed_fallback_fails_only_the_requests_that_need_it(
    deployment, monkeypatch, status, expected_status
):
    server, upstream = deployment.server, deployment.upstream
    monkeypatch.setattr(upstream, "hook", lambda _: (status, {"error": "No."}))
    assert server.post_request(UNFAMILIAR_STATE, TEAM, REMOTE).status_code == expected_status
    assert upstream.requests[-1][1]["authorization"] == "Bearer upstream-key"
    assert server.post_request(FAMILIAR_STATE, TEAM, REMOTE).status_code == 200


def test_a_state_over_the_language_models_limit_is_rejected_before_it_is_embedded(
    deployment, monkeypatch
):
    state, local = "order " * 9000, Compass(deployment.root / TUNED)
    assert deployment.server.post_request(state, TEAM, TUNED).status_code == 200
    response = deployment.server.post_request(state, tiny.TICKET, TUNED)
    assert response.status_code == 400 and "The state has" in response.text
    monkeypatch.setattr(Encoder, "embed_windows", None)
    with pytest.raises(TooManyTokens, match="the limit is 8192"):
        local.decide(state, tiny.TICKET)


def test_a_cascade_whose_fallback_has_no_entry_fails_with_the_reason(deployment):
    response = deployment.server.post_request(FAMILIAR_STATE, TEAM, ORPHAN)
    assert response.status_code == 503 and "compass-0.0.2 has no entry" in response.text


def test_one_encoder_serves_every_version_through_its_death_and_its_hosts_removal(deployment):
    server = deployment.server
    [(host, pid)] = list_encoder_replicas(server)
    name = REMOTE if host != REMOTE else LOCAL
    psutil.Process(pid).kill()
    assert server.post_request(FAMILIAR_STATE, TEAM, name).status_code == 200

    versions = {app["name"]: app["args"] for app in server.config["applications"][1:]}
    del versions[host]
    config = build_serve_config(versions, aliases={"compass-latest": name}, max_wait_s=100)

    def is_replaced():
        assert server.post_request(FAMILIAR_STATE, TEAM, name).status_code == 200
        return host not in server.fetch_details()["applications"]

    with ThreadPoolExecutor() as pool:
        deployed = pool.submit(server.deploy_config, config)
        cluster.wait_until(is_replaced)
        deployed.result()
    assert len(list_encoder_replicas(server)) == 1
