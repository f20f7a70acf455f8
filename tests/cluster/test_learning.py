"""Learning from traffic, with two ingress replicas on two nodes and a remote teacher.

The tests share one server and run in order, since each continues the traffic of the last.
"""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from compass import Compass, evaluate
from compass.contract.request import validate_request
from compass.contract.response import build_response
from compass.contract.wire.batch import BATCH_PATH
from compass.learning.control import LearningDirectory
from deployments.launcher.default_config import (
    build_learner_entry,
    build_serve_config,
    build_version_entry,
)
from harness import cluster, playground, prometheus, tiny
from harness.tiny_encoder import TEAM_WORDS, UNFAMILIAR_STATE, format_team_state
from tests.bulk import stubs

TEAMS = list(TEAM_WORDS)
FAMILIAR_STATE = format_team_state("shipping", 74)
OTHER_HEADERS = {"authorization": f"Bearer {cluster.OTHER_KEY}"}
ERROR_BUDGET = 0.1


class Teacher:
    """Each label is a function of the state's team word, and of `label_shift`."""

    name, label_shift = "teacher-1", 0

    def answer_body(self, body):
        request = validate_request(body)
        words = TEAM_WORDS.values()
        index = next((i for i, word in enumerate(words) if word in request.state), 0)
        index = (index + self.label_shift) % 3
        scores = {
            name: [5.0 * (i == min(index, len(q.options) - 1)) for i in range(len(q.options))]
            for name, q in request.questions.items()
        }
        return 200, build_response(request, self.name, scores, 7).model_dump()


@pytest.fixture(scope="module")
def deployment(tiny_encoder, tmp_path_factory):
    teacher, directory = Teacher(), tmp_path_factory.mktemp("learning") / "learned"
    with stubs.serve_stub(teacher.answer_body) as upstream, ExitStack() as stack:
        config = build_serve_config({}, aliases={"compass-latest": "unused"}, max_wait_s=100)
        config["applications"][0]["deployments"][0] |= {
            "num_replicas": 2,
            "max_replicas_per_node": 1,
        }
        args = {
            "directory": str(directory),
            "teacher": f"teacher@{upstream.url}",
            "error_budget": ERROR_BUDGET,
            "encoder": tiny_encoder.checkpoint,
        }
        config["applications"].append(build_learner_entry(**args, training_niceness=0))
        command, port = (sys.executable, "-m", "tests.cluster.two_nodes"), cluster.find_free_port()
        server = stack.enter_context(
            cluster.start_server(config, command, RAY_SERVE_WORKER_PROXY_HTTP_PORT=str(port))
        )
        urls = [server.url, f"http://127.0.0.1:{port}"]
        cluster.wait_until(
            lambda: all(server.http.get(f"{u}/v1/learning").is_success for u in urls)
        )
        cluster.wait_until(lambda: is_encoder_running(server), interval_s=1)
        yield SimpleNamespace(
            **{"server": server, "urls": urls, "teacher": teacher, "upstream": upstream},
            **{"directory": directory, "args": args, "stack": stack},
        )


def is_encoder_running(server):
    replicas = server.fetch_details()["applications"]["learner"]["deployments"]["encoder"]
    return any(replica["state"] == "RUNNING" for replica in replicas["replicas"])


def get_statuses(server, **options):
    questions = server.http.get("/v1/learning", **options).raise_for_status().json()["questions"]
    return {question["id"]: question for question in questions}


def list_event_kinds(server, name="team"):
    return [event["kind"] for event in get_statuses(server)[name]["events"]]


def post_state(deployment, state, node_index=0, questions=tiny.TICKET, headers=None, **fields):
    """Each node's proxy prefers the ingress replica on that node."""
    url = f"{deployment.urls[node_index % len(deployment.urls)]}/v1/systemone"
    body = {"state": state, "questions": questions, **fields}
    return deployment.server.http.post(url, json=body, headers=headers)


def post_feedback(deployment, response, labels, headers=None, **fields):
    body = {"request_id": response.headers["x-typesafe-request-id"], "labels": labels, **fields}
    url = f"{deployment.urls[-1]}/v1/feedback"
    return deployment.server.http.post(url, json=body, headers=headers)


def send_traffic(deployment, count=24):
    states = [format_team_state(random.choice(TEAMS), random.randrange(999)) for _ in range(count)]
    with ThreadPoolExecutor(4) as executor:
        responses = executor.map(post_state, [deployment] * count, states, range(count))
        return [response.raise_for_status() for response in responses]


def is_local(response):
    is_learned = response.json()["model"].startswith("compass-9.")
    return is_learned and "x-compass-escalated" not in response.headers


def send_until(deployment, condition, description):
    return cluster.wait_until(lambda: condition(send_traffic(deployment)), 300, description, 0.1)


def wait_for_local_answers(deployment):
    send_until(deployment, lambda responses: sum(map(is_local, responses)) > 16, "local answers")


def read_metric(server, name):
    """Return the value of each series, from the metrics agents of all nodes."""
    [job] = json.loads((server.directory / "ray/prom_metrics_service_discovery.json").read_text())
    headers = {"authorization": f"Bearer {cluster.TOKEN_FILE.read_text().strip()}"}
    urls = (f"http://127.0.0.1:{target.rpartition(':')[2]}/metrics" for target in job["targets"])
    text = "".join(httpx.get(url, headers=headers, trust_env=False).text for url in urls)
    pattern = rf"^ray_compass_learning_{name}{{.*}} (\S+)$"
    return list(map(float, re.findall(pattern, text, re.MULTILINE)))


def get_learner_process(server):
    [replica] = server.list_replicas("learner")
    return psutil.Process(replica["pid"])


def test_the_teacher_answers_at_first_and_a_question_that_does_not_recur_is_not_stored(deployment):
    response = post_state(deployment, "one-off state").raise_for_status()
    assert response.json()["model"] == "teacher-1"
    assert deployment.upstream.requests[-1][2]["model"] == "teacher"
    assert post_feedback(deployment, response, {"team": "billing"}).status_code == 404
    assert b"one-off" not in (deployment.directory / "learning.sqlite").read_bytes()
    assert deployment.server.list_models()["compass-latest"]["x_alias_of"] == "teacher"


def test_all_three_types_are_learned_and_the_name_can_be_asked_for_again(deployment):
    wait_for_local_answers(deployment)
    assert {s["state"] for s in get_statuses(deployment.server).values()} == {"serving"}
    response = next(filter(is_local, send_traffic(deployment)))
    state, name = json.loads(response.request.content)["state"], response.json()["model"]
    in_process = Compass(
        deployment.directory / "versions" / name, fallback_url=deployment.upstream.url
    )
    expected = in_process.decide(state, tiny.TICKET).answers
    for node_index in range(2):
        answers = post_state(deployment, state, node_index, model=name).json()["answers"]
        for question_id in ("team", "mood"):
            probabilities = answers[question_id]["probabilities"]
            assert probabilities == pytest.approx(expected[question_id].probabilities, abs=1e-3)
        assert answers["urgent"]["noul"] == pytest.approx(expected["urgent"].noul, abs=1e-3)
    assert deployment.server.list_models()[name]["x_fallback"]["error_budget"] == ERROR_BUDGET


def test_the_playground_charts_what_was_learned(deployment, browser):
    wait_for_local_answers(deployment)
    with browser.new_page() as page:
        page.goto(f"{deployment.server.url}/?learning")
        playground.enter_key(page, cluster.KEY)
        expect(page.locator("#learning-summary")).to_contain_text("3 of 3", timeout=30_000)
        expect(page.locator(".chart .line")).to_have_count(6)


def test_eval_measures_a_learned_version_on_the_exported_log(deployment, tmp_path, monkeypatch):
    monkeypatch.setenv("COMPASS_API_KEY", cluster.KEY)
    server, path = deployment.server, tmp_path / "log.jsonl"
    with LearningDirectory(deployment.directory) as control:
        control.export_log(path, control.select_questions(["team"]))
    name, fallback_url = get_statuses(server)["team"]["version"], deployment.upstream.url
    [cascade] = evaluate(path, models=name, url=server.url, fallback_url=fallback_url).cascades
    [question] = cascade.questions
    assert question.coverage > 0.5 and question.changed_count == question.head_errors
    assert cascade.cost.fallback_tokens == 7 * question.fallback_calls


@prometheus.requires_prometheus
def test_prometheus_answers_the_dashboards_queries_of_cascades(deployment, tmp_path):
    def send_requests():
        send_traffic(deployment, 4)
        post_state(deployment, UNFAMILIAR_STATE)

    queries = prometheus.list_dashboard_queries(of_cascades=True)
    prometheus.wait_for_queries(
        deployment.server, tmp_path, queries, send_requests, lambda _, value: value >= 0
    )


def test_only_unsure_and_unknown_questions_are_escalated(deployment):
    unfamiliar = post_state(deployment, UNFAMILIAR_STATE)
    assert unfamiliar.headers["x-compass-escalated"] == "0,1,2"
    questions = {"new": {"type": "noul", "instructions": "New?"}, "team": tiny.TICKET["team"]}
    states = (format_team_state("shipping", number) for number in range(20))
    responses = (post_state(deployment, state, questions=questions) for state in states)
    assert any(response.headers.get("x-compass-escalated") == "0" for response in responses)
    assert post_state(deployment, FAMILIAR_STATE * 1000).json()["model"] == "teacher-1"


def test_a_client_that_pins_the_teacher_is_never_rerouted(deployment):
    client = Compass(url=deployment.server.url, key=cluster.KEY)
    assert client.decide(FAMILIAR_STATE, tiny.TICKET).model == client.name == "teacher-1"


def test_another_key_cannot_see_ask_or_correct_what_was_learned(deployment):
    server, response = deployment.server, post_state(deployment, FAMILIAR_STATE)
    name = get_statuses(server)["team"]["version"]
    assert get_statuses(server, headers=OTHER_HEADERS) == {}
    assert "compass-9." not in server.http.get("/v1/models", headers=OTHER_HEADERS).text
    own = post_state(deployment, FAMILIAR_STATE, headers=OTHER_HEADERS)
    assert own.json()["model"] == "teacher-1"
    errors = [
        post_state(deployment, "a", model=model, headers=OTHER_HEADERS).text.replace(model[-6:], "")
        for model in (name, name[:-6] + "000000")
    ]
    assert "unknown_model" in errors[0] and errors[0] == errors[1]
    feedback = post_feedback(deployment, response, {"team": "billing"}, OTHER_HEADERS)
    assert feedback.status_code == 404


def test_feedback_reaches_the_learner_through_either_replica(deployment):
    response = post_state(deployment, FAMILIAR_STATE)
    labels = {"urgent": False, "team": "shipping", "mood": 1}
    assert post_feedback(deployment, response, labels).json()["recorded"] == list(labels)
    for invalid, status in [({"team": "sales"}, 400), ({"mood": 3}, 400), ({"team": []}, 422)]:
        assert post_feedback(deployment, response, invalid).status_code == status
    body = {"states": [FAMILIAR_STATE, "second refund"], "questions": tiny.TICKET}
    batch = deployment.server.http.post(BATCH_PATH, json=body).raise_for_status()
    assert post_feedback(deployment, batch, {"team": "billing"}, index=1).is_success
    assert get_statuses(deployment.server)["team"]["feedback_count"] == 2


def test_a_failed_teacher_fails_only_the_requests_that_need_it(deployment, monkeypatch):
    state = json.loads(next(filter(is_local, send_traffic(deployment))).request.content)["state"]
    monkeypatch.setattr(deployment.upstream, "hook", lambda _: (529, {"error": "Busy."}))
    assert post_state(deployment, UNFAMILIAR_STATE).status_code == 529
    assert sum(post_state(deployment, state).is_success for _ in range(10)) >= 8


def test_a_full_disk_stops_only_the_learning(deployment):
    server, learner = deployment.server, get_learner_process(deployment.server)
    response, limits = post_state(deployment, FAMILIAR_STATE), learner.rlimit(psutil.RLIMIT_FSIZE)
    assert post_feedback(deployment, response, {"team": "shipping"}).is_success
    learner.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    try:
        assert post_feedback(deployment, response, {"team": "billing"}).status_code == 503
        send_until(deployment, lambda _: read_metric(server, "up") == [0, 0], "the metric")
        assert any(map(is_local, send_traffic(deployment)))
    finally:
        learner.rlimit(psutil.RLIMIT_FSIZE, limits)
    send_until(deployment, lambda _: read_metric(server, "up") == [1, 1], "the recovery")
    assert sum(read_metric(server, "dropped_records_total")) > 0
    assert sum(read_metric(server, "local_decisions_total")) > 0
    assert max(read_metric(server, "certified_coverage")) > 0.5


def test_a_dead_learner_stops_only_the_learning(deployment):
    server, learner = deployment.server, get_learner_process(deployment.server)
    request_count = get_statuses(server)["team"]["request_count"]
    learner.suspend()
    assert any(map(is_local, send_traffic(deployment)))
    learner.kill()
    assert any(map(is_local, send_traffic(deployment)))

    def has_recorded_the_buffers():
        """Each ingress replica notices the new learner at its own time."""
        responses = [server.http.get(f"{url}/v1/learning") for url in deployment.urls * 4]
        if not all(response.is_success for response in responses):
            return False
        return get_statuses(server)["team"]["request_count"] >= request_count + 48

    cluster.wait_until(has_recorded_the_buffers, 300)


def test_a_pause_and_changed_labels_each_return_the_questions_to_the_teacher(deployment):
    def uses_only_the_teacher(responses):
        return {response.json()["model"] for response in responses} == {"teacher-1"}

    with LearningDirectory(deployment.directory) as control:
        control.pause_questions(control.select_questions())
        send_until(deployment, uses_only_the_teacher, "the pause")
        control.resume_questions(control.select_questions())
    wait_for_local_answers(deployment)
    deployment.teacher.label_shift = 1
    send_until(deployment, uses_only_the_teacher, "the drift")
    assert "drift" in list_event_kinds(deployment.server)
    wait_for_local_answers(deployment)
    for response in filter(is_local, send_traffic(deployment)):
        expected = deployment.teacher.answer_body(json.loads(response.request.content))[1]
        assert response.json()["answers"]["team"]["choice"] == expected["answers"]["team"]["choice"]


def test_compass_serve_restores_promotions_and_feedback_after_sigkill(deployment):
    response = post_state(deployment, FAMILIAR_STATE)
    assert post_feedback(deployment, response, {"team": "technical"}).is_success
    statuses = get_statuses(deployment.server)
    deployment.stack.close()  # SIGKILL to every process

    flags = [f"--{n.replace('_', '-')}={value}" for n, value in deployment.args.items()]
    command = [cluster.BIN / "compass", "serve", *flags, "--config"]
    command[2] = command[2].replace("--directory", "--learn")
    config = build_serve_config({}, aliases={"compass-latest": "unused"}, max_wait_s=100)
    server = deployment.stack.enter_context(cluster.start_server(config, command))
    deployment.server, deployment.urls = server, [server.url]
    server.wait_for_log("Compass is ready")
    assert any(map(is_local, send_traffic(deployment)))
    assert get_statuses(server)["team"]["feedback_count"] == statuses["team"]["feedback_count"]
    assert post_state(deployment, FAMILIAR_STATE, model=statuses["team"]["version"]).is_success


def test_a_changed_teacher_is_learned_afresh(deployment, tiny_directory):
    """The remote teacher changes its model, and then a local version replaces it."""
    server, old_name = deployment.server, get_statuses(deployment.server)["team"]["version"]
    deployment.teacher.name = "teacher-2"
    post_state(deployment, UNFAMILIAR_STATE)
    assert post_state(deployment, FAMILIAR_STATE).json()["model"] == "teacher-2"
    cluster.wait_until(lambda: list_event_kinds(server)[-1] == "teacher_changed")

    name = "compass-0.0.1"
    entries = [
        build_version_entry(name, {"version": str(tiny_directory)}),
        build_learner_entry(**deployment.args | {"teacher": name}, training_niceness=0),
    ]
    server.deploy_config(server.config | {"applications": server.config["applications"] + entries})
    server.wait_for_model("compass-latest", x_alias_of=name, x_status="ready")
    call_count = len(deployment.upstream.requests)
    send_until(deployment, lambda r: r[-1].json()["model"].startswith("compass-9."), "a version")
    new_name = post_state(deployment, UNFAMILIAR_STATE).json()["model"]
    assert server.list_models()[new_name]["x_fallback"]["name"] == name
    assert post_state(deployment, UNFAMILIAR_STATE, model=new_name).is_success
    assert post_state(deployment, FAMILIAR_STATE, model=name).json()["model"] == name
    assert post_state(deployment, UNFAMILIAR_STATE, model=old_name).status_code == 503
    assert len(deployment.upstream.requests) == call_count
