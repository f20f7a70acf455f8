"""Tuning with a tiny sentence encoder: its heads, its gate, the feature cache and cascades."""

import stat
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from compass import Compass
from compass.contract.request import validate_request
from compass.deciders.resolution import ModelReference
from compass.encoders.encoder import Encoder
from compass.errors import ModelError, UsageError
from compass.runtime import model
from compass.runtime.model_runner import ModelRunner
from compass.tuning import embeddings, run
from compass.tuning.cache import CACHE_FILE, FeatureCache
from compass.tuning.cascade import FallbackModel, split_cases
from compass.tuning.encoder_head import EmbeddedRows, fit_calibrated_head
from compass.versions.merge import merge_versions
from compass.versions.version import find_version
from harness import tiny
from harness.tiny_encoder import UNFAMILIAR_STATE, write_encoder
from tests.bulk import stubs
from tests.tuning.synthetic import TEAM, compute_accuracy, make_cases

NOUL = {"type": "noul", "instructions": "An order?"}
SCORE = {"type": "score", "instructions": "Level?", "criteria": ["Low", "Middle", "High"]}
RUBRIC = {"team": TEAM, "order": NOUL, "level": SCORE}


@pytest.fixture
def tune(tiny_directory, tiny_encoder, tmp_path):
    patch_numbers = count(2)

    def tune_with_encoder(cases, base=tiny_directory, encoder=tiny_encoder, fallback=None):
        name = f"compass-0.0.{next(patch_numbers)}"
        fallback = fallback and FallbackModel.from_reference(
            ModelReference.from_string(str(fallback)), 0.05
        )
        options = {"encoder": encoder, "fallback": fallback}
        return run.tune(cases, find_version(base), name, tmp_path / name, 0.9, **options)

    return tune_with_encoder


def forbid_call(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def make_rubric_cases(case_count, seed=0):
    cases = make_cases(case_count, seed, RUBRIC)
    return [replace(c, labels=c.labels | {"order": min(1, c.labels["order"])}) for c in cases]


def test_an_encoder_head_wins_and_answers_with_no_language_model(
    tune, tiny_directory, tmp_path, monkeypatch
):
    tuning = tune(make_cases(150))
    [result] = tuning.results
    assert (result.method, result.cost.tokens, result.cost.layers) == ("encoder head", 0, 0)
    assert {c.method: c.n for c in result.candidates} == {"encoder head": 150, "none": 24}
    assert not any(
        b"refund refund" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )
    with monkeypatch.context() as patch:
        forbid_call(patch, model.Model, "__init__")
        compass = Compass(tmp_path / "compass-0.0.2")
        cases = make_cases(100, seed=1)
        assert compute_accuracy(compass, cases) > 0.95
        responses = compass.answer_each(case.request for case in cases)
        assert 80 <= sum(response.answers["team"].clears_threshold for response in responses) < 100
        unfamiliar = compass.decide(UNFAMILIAR_STATE, {"team": TEAM}).answers["team"]
        assert not unfamiliar.clears_threshold and unfamiliar.sureness < 0.9
    expected = Compass(tiny_directory).decide("Late.", tiny.TICKET).answers
    assert compass.decide("Late.", tiny.TICKET | {"q": TEAM}).answers.items() > expected.items()


def test_the_language_model_is_searched_when_the_encoder_learns_little(tune):
    cases = [replace(c, labels={"team": int(c.id) % 3}) for c in make_cases(60)]
    [result] = tune(cases).results
    assert {"encoder head", "state head", "head", "none"} <= {c.method for c in result.candidates}
    assert result.before.n == 60


@pytest.mark.parametrize(("case_count", "has_threshold"), [(90, True), (24, False)])
def test_a_head_on_the_language_model_has_a_gate_if_it_has_a_threshold(
    tune, monkeypatch, case_count, has_threshold
):
    monkeypatch.setattr(embeddings, "predict_held_out", lambda rows, *_: 0 * rows.targets)
    version = tune(cases := make_cases(case_count)).version
    [head] = version.spec.heads.values()
    assert not head.is_encoder_head
    assert head.has_gate == (version.spec.encoder is not None) == has_threshold
    states = [cases[0].request.state, f"{UNFAMILIAR_STATE} {cases[0].request.state}"]
    responses = Compass(version).decide_many(states, {"team": TEAM})
    assert [r.answers["team"].clears_threshold for r in responses] == [has_threshold, False]


def test_tuning_again_after_rewording_an_option_loads_no_language_model(tune, monkeypatch):
    tune(make_cases(90))
    forbid_call(monkeypatch, model.Model, "__init__")
    embedded, embed_windows = [], Encoder.embed_windows
    monkeypatch.setattr(
        Encoder, "embed_windows", lambda self, w: embedded.extend(w) or embed_windows(self, w)
    )
    reworded = TEAM | {"criteria": TEAM["criteria"] | {"b": "Refunds"}}
    [result] = tune(make_cases(90, questions={"team": reworded})).results
    assert result.method == "encoder head"
    assert [window.text for window in embedded][-1:] == ["b: Refunds"] and len(embedded) < 9


def test_cached_hidden_states_give_the_same_heads(tune, tmp_path, monkeypatch):
    first = tune(make_cases(40), encoder=None)
    assert stat.S_IMODE((tmp_path / CACHE_FILE).stat().st_mode) == 0o600
    forbid_call(monkeypatch, ModelRunner, "launch_chunks")
    assert tune(make_cases(40), encoder=None).version.digest == first.version.digest


def test_the_cache_evicts_the_least_recently_used_and_survives_corruption(tmp_path, caplog):
    cache, entry = FeatureCache(tmp_path, max_bytes=3500), {"x": np.zeros(1000, np.uint8)}
    for key in (b"a", b"b", b"c", b"d"):
        cache.write_entries({key: entry})
        cache.read_entries([b"a"])
    assert cache.read_entries([b"a", b"b", b"c", b"d"]).keys() == {b"a", b"c", b"d"}
    cache.path.write_bytes(b"not a database" * 100)
    assert len(list(cache.map_cached(lambda items: iter([entry]), ["item"], [b"a"]))) == 1
    assert "without the feature cache" in caplog.text


@pytest.mark.parametrize("label_count", [0, 1])
def test_an_option_with_at_most_one_label_is_known_by_its_text(label_count):
    rng = np.random.default_rng(0)

    def draw_near(centres):
        vectors = centres + rng.normal(0, 0.08, centres.shape)
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    centres = np.eye(64)[:12]
    labels = np.array([*np.repeat(np.arange(1, 12), 3), *[0] * label_count])
    rows = EmbeddedRows(
        draw_near(centres[labels]), np.eye(12, dtype="f")[labels], draw_near(centres)
    )
    head, gate = fit_calibrated_head(rows)
    new = draw_near(centres[[0] * 100])
    assert (head.compute_scores(new, gate.compute_distances(new)).argmax(1) == 0).mean() > 0.9


def test_heads_merge_with_their_gates_and_only_on_one_encoder(tune, tmp_path):
    first = tune(make_cases(90)).version
    level_cases = make_cases(90, questions={"level": SCORE})
    merged = merge_versions([first, tune(level_cases).version], "compass-0.0.9")
    expected = Compass(first).decide("7 order", {"team": TEAM}).answers["team"]
    assert (
        Compass(merged).decide("7 order", {"team": TEAM, "level": SCORE}).answers["team"]
        == expected
    )
    other_encoder = write_encoder(tmp_path / "other", seed=1)
    with pytest.raises(UsageError, match="different encoders"):
        merge_versions([first, tune(level_cases, encoder=other_encoder).version], "compass-0.0.9")
    with pytest.raises(UsageError, match="needs the encoder that it was fitted on"):
        tune(level_cases, first, other_encoder)


def test_a_cascade_escalates_only_what_its_heads_are_unsure_of(tune, tuned_directory, tmp_path):
    tuning = tune(make_rubric_cases(300), fallback=tuned_directory)
    assert all(
        r.certificate.error_bound <= 0.05 and r.certificate.row_count == 100 for r in tuning.results
    )
    cascade = Compass((tmp_path / "compass-0.0.2").rename(tmp_path / "moved"))
    fallback, questions = Compass(tuned_directory), RUBRIC | {"new": tiny.TICKET["team"]}
    escalated_counts = []
    for state in [UNFAMILIAR_STATE, *(case.request.state for case in make_cases(12, seed=1))]:
        response = cascade.decide(state, questions)
        escalated = {n: questions[n] for n, answer in response.answers.items() if answer.escalated}
        expected = fallback.decide(state, escalated)
        for name, answer in response.answers.items():
            assert answer.clears_threshold != answer.escalated
            assert (
                not answer.escalated or answer.model_dump() == expected.answers[name].model_dump()
            )
        assert 0 < response.usage.input_tokens - expected.usage.input_tokens < 30
        escalated_counts.append(len(escalated))
    assert escalated_counts[0] == 4 and np.median(escalated_counts) == 1
    with pytest.raises(UsageError, match="is a cascade"):
        tune(make_cases(90), tmp_path / "moved")


def test_a_state_that_is_too_long_for_a_state_head_is_escalated(tune, tiny_directory):
    base = find_version(tiny_directory)
    base = replace(base, spec=base.spec.model_copy(update={"context_tokens": 200}))
    tuning = tune(make_cases(240), base, encoder=None, fallback=tiny_directory)
    assert tuning.results[0].method == "state head"
    states = ["5 " + "order " * 6, "order " * 300]
    responses = Compass(tuning.version).decide_many(states, {"team": TEAM})
    assert [response.answers["team"].escalated for response in responses] == [False, True]


def test_a_cascade_calls_a_url_only_if_it_is_named_and_returns_its_error(tune, tmp_path):
    with stubs.serve_stub() as server:
        url = server.url.replace("//", "//user:secret@")
        tune(make_cases(300), fallback=f"{stubs.MODEL_NAME}@{url}")
        directory = tmp_path / "compass-0.0.2"
        assert "secret" not in (directory / "version.json").read_text()
        with pytest.raises(UsageError, match="pass that URL as `fallback_url=`"):
            Compass(directory)
        assert not server.requests
        cascade = Compass(directory, fallback_url=server.url)
        assert cascade.decide(UNFAMILIAR_STATE, {"team": TEAM}).answers["team"].escalated
        server.hook = lambda body: (500, {}) if body["state"] == UNFAMILIAR_STATE else None
        with pytest.raises(ModelError):
            cascade.decide(UNFAMILIAR_STATE, {"team": TEAM})


def test_certification_counts_repeats_and_shares_no_state_with_fitting(tiny_directory):
    cases = make_cases(200)
    frequent = replace(cases[0], request=validate_request({"state": "Hi", "questions": RUBRIC}))
    fitting, held_out = split_cases(cases + [frequent] * 100, find_version(tiny_directory), 0.05)
    assert 20 < held_out.count(frequent) < 50
    assert {c.request.state for c in fitting}.isdisjoint(c.request.state for c in held_out)


def test_no_cascade_is_written_without_a_certified_head(tune, tiny_directory, tmp_path):
    with pytest.raises(UsageError, match="needs 59 held-out cases"):
        tune(make_cases(60), fallback=tiny_directory)
    cases = make_cases(300)
    _, held_out = split_cases(cases, find_version(tiny_directory), 0.05)
    # Only the held-out labels differ from what the head learns.
    cases = [replace(c, labels={"team": (c.labels["team"] + (c in held_out)) % 3}) for c in cases]
    with pytest.raises(UsageError, match="No head is certified"):
        tune(cases, fallback=tiny_directory)
    assert not list(tmp_path.glob("compass-*"))
