"""`eval` on cascades and on versions with a gate, with tiny models and a stub server."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from compass import evaluate
from compass.cli import app
from compass.deciders.resolution import ModelReference, ResolvedModel
from compass.evaluation.breakdown import build_breakdowns
from compass.evaluation.cascade.fallback import resolve_fallbacks
from compass.evaluation.evaluate import Evaluation
from compass.runtime.model_runner import ModelRunner
from compass.tuning.cascade import FallbackModel
from compass.versions.head_files import replace_heads
from compass.versions.version import find_version
from harness import tiny
from harness.tiny_encoder import UNFAMILIAR_STATE, build_encoder_version, format_team_state
from tests.bulk import stubs
from tests.evaluation.fixed_answers import run_cascade

NAME = "compass-0.0.3"
STATES = [format_team_state("shipping", 37 * n) for n in (1, 4, 7)] + [UNFAMILIAR_STATE]


def write_cases(directory):
    """A head answers `team` for three states, the third wrongly. Only the first has `urgent`."""
    labels = [{"team": team} for team in ("shipping", "shipping", "billing", "billing")]
    labels[0]["urgent"] = True
    cases = [
        {"state": state, "questions": tiny.TICKET, "labels": case_labels}
        for state, case_labels in zip(STATES, labels, strict=True)
    ]
    (path := directory / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return path


@pytest.fixture
def write_cascade(tiny_directory, tiny_encoder, tmp_path):
    def write_version(text):
        fallback = FallbackModel.from_reference(ModelReference.from_string(str(text)), 0.02)
        version = build_encoder_version(find_version(tiny_directory), tiny_encoder, NAME, fallback)
        version.write_directory(tmp_path / NAME)
        return tmp_path / NAME

    return write_version


def test_the_fallback_alone_equals_a_run_of_the_fallback(
    write_cascade, tiny_directory, tmp_path, monkeypatch
):
    path, directory = write_cases(tmp_path), write_cascade(tiny_directory)
    loads, load_runner = [], ModelRunner.__init__
    monkeypatch.setattr(
        ModelRunner, "__init__", lambda *args, **kw: loads.append(1) or load_runner(*args, **kw)
    )
    evaluation = evaluate(path, models=directory)
    assert len(loads) == 1
    [cascade], [model_run] = evaluation.cascades, evaluation.model_runs
    team, urgent = sorted(cascade.questions, key=lambda question: question.question)
    assert (team.n, team.coverage, team.fallback_calls, team.error_rate) == (4, 0.75, 1, 0.25)
    assert (urgent.coverage, urgent.head_errors, urgent.finding) == (0, 0, "no head")

    expected_results = evaluate(path, models=tiny_directory).model_runs[0].case_results
    for actual, expected in zip(model_run.fallback_run.case_results, expected_results, strict=True):
        assert [a.probabilities for a in actual.answers] == [
            pytest.approx(a.probabilities, abs=1e-4) for a in expected.answers
        ]
    token_counts, cost = [result.input_tokens for result in expected_results], cascade.cost
    assert (cost.fallback_calls, cost.alone_calls) == (2, 4)
    assert cost.alone_tokens[0] < sum(token_counts) < cost.alone_tokens[1]
    assert token_counts[3] < cost.fallback_tokens < token_counts[0] + token_counts[3]


@pytest.mark.parametrize("names_fallback", [False, True])
def test_the_fallback_is_asked_each_question_once(write_cascade, tmp_path, names_fallback):
    with stubs.serve_stub() as server:
        fallback = f"{stubs.MODEL_NAME}@{server.url}"
        models = [*[fallback] * names_fallback, write_cascade(fallback)]
        evaluation = evaluate(write_cases(tmp_path), models=models, fallback_url=server.url)
    bodies = [body for _, _, body in server.requests if body["state"] in STATES]
    counts = Counter((body["state"], name) for body in bodies for name in body["questions"])
    assert list(counts.values()) == [1] * 5
    [cascade] = evaluation.cascades
    assert (cascade.cost.fallback_tokens, cascade.cost.alone_tokens) == (2 * 7, (4 * 7, 5 * 7))
    assert [model.name for model in evaluation.models] == [stubs.MODEL_NAME, NAME][-len(models) :]
    assert not names_fallback or evaluation.comparisons[0].overall == cascade.against_fallback


def test_the_command_prints_a_cascade_and_can_skip_its_fallback(write_cascade, tmp_path):
    with stubs.serve_stub() as server:
        directory = write_cascade(f"{stubs.MODEL_NAME}@{server.url}")
        command = ["eval", str(write_cases(tmp_path)), "--model", str(directory)]
        command += ["--fallback-url", server.url]
        text = " ".join(CliRunner().invoke(app, command).stdout.split())
        server.requests.clear()
        output = CliRunner().invoke(app, [*command, "--json", "--no-compare-fallback"]).stdout
    assert "team 4 75.0% 25.0% 4.6-69.9% 2% over" in text
    assert f"{stubs.MODEL_NAME} alone 4 28 to 35 0" in text
    [cascade] = json.loads(output)["cascades"]
    assert cascade["against_fallback"] is None and cascade["cost"]["fallback_calls"] == 2
    assert sum(body["state"] in STATES for _, _, body in server.requests) == 2


def test_a_url_that_only_a_server_lists_is_never_called():
    with stubs.serve_stub() as server:
        info = run_cascade().fallback.model_copy(update={"url": server.url})
        models = [ResolvedModel(NAME, "", "", [], pytest.fail, fallback=info)]
        references = [ModelReference.from_string(NAME, "http://127.0.0.1:1")]
        assert resolve_fallbacks(references, models, None) == {} and not server.requests
        assert resolve_fallbacks(references, models, server.url)[0].identity == server.url


def test_a_state_outside_the_gate_is_not_decided_however_sure(
    tiny_directory, tiny_encoder, tmp_path
):
    version = build_encoder_version(find_version(tiny_directory), tiny_encoder, NAME)
    [(key, head)] = version.spec.heads.items()
    measured = head.measured.model_copy(update={"threshold": 0.1})  # below any sureness
    version = replace_heads(version, {key: head.model_copy(update={"measured": measured})})
    version.write_directory(tmp_path / NAME)
    evaluation = evaluate(write_cases(tmp_path), models=tmp_path / NAME)
    [series] = next(b.all_series for b in build_breakdowns(evaluation) if b.question == "team")
    assert series.metrics.decided == series.threshold.decided
    assert (series.metrics.decided.share, series.metrics.decided.accuracy) == (3 / 4, 2 / 3)


def test_failed_requests_count_in_the_denominator():
    [cascade] = Evaluation.from_runs([run_cascade(failed_count=40)]).cascades
    team = cascade.questions[0]
    assert (team.n, team.coverage, team.error_rate, team.fallback_calls) == (200, 0.75, 0.015, 30)
    assert (cascade.cost.cases, cascade.cost.alone_tokens) == (360, (360, 360))


@pytest.mark.parametrize(
    ("error_budget", "labelled_by", "expected"),
    [(0.05, "people", ["within", "unclear"]), (0.02, "model", ["other labels"] * 2)],
)
def test_the_finding_depends_on_the_budget_and_its_labels(error_budget, labelled_by, expected):
    model_run = run_cascade()
    measured = model_run.tuned[0].measured.model_copy(update={"labelled_by": labelled_by})
    model_run = replace(
        model_run,
        tuned=[head.model_copy(update={"measured": measured}) for head in model_run.tuned],
        fallback=model_run.fallback.model_copy(update={"error_budget": error_budget}),
    )
    [cascade] = Evaluation.from_runs([model_run]).cascades
    assert [question.finding for question in cascade.questions] == expected
