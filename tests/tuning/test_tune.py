"""Tuning a tiny model: the stored heads, and what they answer."""

from dataclasses import replace

import pytest
import torch

from compass import Compass
from compass.contract.request import validate_request
from compass.contract.tuned import check_wording
from compass.errors import UsageError
from compass.runtime.model import Model
from compass.tuning import run, search, tuner
from compass.tuning.selection import Candidate
from compass.versions.version import find_version
from harness import tiny
from tests.tuning.synthetic import TEAM, compute_accuracy, make_cases


@pytest.fixture
def tune_tiny(tiny_directory, tmp_path):
    return lambda cases: run.tune(
        cases, find_version(tiny_directory), "compass-0.0.2", tmp_path / "v"
    )


@pytest.fixture(scope="module", params=["state head", "head"])
def tuned(request, tiny_directory, tmp_path_factory):
    """For each kind of head: the tuning, its directory, and the final fit's states and scores."""
    directory, recorded, original_fit = tmp_path_factory.mktemp("tuned") / "v", {}, Candidate.fit

    def record_fit(self, features, targets, mask):
        recorded["inputs"] = self.select_inputs(features, mask)
        return original_fit(self, features, targets, mask)

    def record_search(*arguments):
        [result] = search.search_heads(*arguments)
        recorded["states"] = [row.state for row in result.dataset.rows]
        recorded["scores"] = result.head.compute_scores(*recorded["inputs"])
        return [result]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Candidate, "fit", record_fit)
        patch.setattr(tuner, "search_heads", record_search)
        if request.param == "head":
            patch.setattr(search, "MIN_LABELS_PER_OPTION", 1000)
        tuning = run.tune(
            make_cases(90), find_version(tiny_directory), "compass-0.0.2", directory, 0.8
        )
    assert tuning.results[0].method == request.param
    return tuning, directory, recorded


def test_a_head_learns_and_its_metrics_hold_on_new_cases(tuned):
    tuning, directory, _ = tuned
    [result], [stored] = tuning.results, find_version(directory).tuned
    assert result.before.accuracy < 0.6
    new_accuracy = compute_accuracy(Compass(directory), make_cases(60, seed=1))
    assert new_accuracy >= result.after.accuracy_interval[0] > 0.8
    assert result.threshold.accuracy_interval[0] >= 0.8
    assert (result.cost.tokens == 0) == (result.cost.layers < 4) == (result.method == "state head")
    assert (stored.id, stored.question.model_dump()) == ("team", TEAM)
    assert (stored.measured.n_labels, stored.measured.threshold) == (90, result.threshold.at_least)


def test_the_loaded_version_gives_the_scores_that_were_fitted(tuned):
    _, directory, recorded = tuned
    model = Model(find_version(directory))
    requests = (
        validate_request({"state": state, "questions": {"q": TEAM}}) for state in recorded["states"]
    )
    served = torch.tensor(
        [
            job.compute_scores()["q"]
            for job in model.run_requests(map(model.prepare_request, requests))
        ]
    )
    torch.testing.assert_close(served.softmax(1), recorded["scores"].softmax(1), atol=1e-3, rtol=0)


def test_a_state_head_is_uncertain_on_out_of_distribution_states(tune_tiny):
    version = tune_tiny(make_cases(90)).version
    states = [make_cases(1, seed=1)[0].request.state, "?", "zzz qqq"]
    typical, *outliers = Compass(version).decide_many(states, {"team": TEAM})
    assert typical.answers["team"].sureness > 0.9
    assert all(outlier.answers["team"].confidence < 0.5 for outlier in outliers)


def test_a_head_answers_its_question_in_any_spacing_and_no_other(tuned, tiny_directory):
    questions = {
        "team": TEAM,
        "reordered": TEAM | {"criteria": dict(reversed(TEAM["criteria"].items()))},
        "spaced": TEAM | {"instructions": "Team?\n", "criteria": {"a": "", "b": " B", "c": None}},
        "reworded": TEAM | {"instructions": "Which team?"},
    }
    base, new = (
        {
            name: a.probabilities
            for name, a in Compass(f).decide("7 order", questions).answers.items()
        }
        for f in (tiny_directory, tuned[1])
    )
    assert new["reordered"] == pytest.approx(new["team"], abs=1e-4)
    assert new["spaced"] == pytest.approx(new["team"], abs=1e-4)
    assert new["team"] != pytest.approx(base["team"], abs=1e-3)
    assert new["reworded"] == pytest.approx(base["reworded"], abs=1e-5)


def test_a_reworded_question_under_a_tuned_id_is_named(tiny_directory):
    structured = TEAM | {"instructions": {"task": "Pick a team", "hint": "Be brief"}}
    tuned = tiny.build_tuned_version(
        find_version(tiny_directory), questions={"team": structured}
    ).tuned

    def check_instructions(name, instructions):
        question = TEAM | {"instructions": instructions}
        check_wording(
            tuned, validate_request({"state": "", "questions": {name: question}}).questions
        )

    check_instructions("team", {"hint": "Be brief\n", "task": "Pick a team"})
    check_instructions("other", "Anything")
    with pytest.raises(UsageError, match=r"instructions had 'team.*now 'queue"):
        check_instructions("team", {"task": "Pick a queue", "hint": "Be brief"})


def test_tuning_again_keeps_the_other_heads(tuned, tmp_path):
    cases = make_cases(30, questions={"mood": tiny.TICKET["mood"]}) + make_cases(3)
    tuning = run.tune(cases, find_version(tuned[1]), "compass-0.0.3", tmp_path / "v")
    assert (len(tuning.version.spec.heads), tuning.too_few) == (2, {"team": 3})
    first, second = (
        Compass(path).decide("s", {"q": TEAM}).answers for path in (tuned[1], tmp_path / "v")
    )
    assert first == second


def test_an_option_with_too_few_labels_rules_out_a_state_head(tune_tiny):
    question = TEAM | {"criteria": TEAM["criteria"] | {"d": None}}
    [result] = tune_tiny(make_cases(40, questions={"team": question})).results
    assert (result.head.is_state_head, result.rare_options) == (False, ["d"])


@pytest.mark.parametrize(("is_best", "row_count"), [(True, 15), (False, 40)])
def test_a_long_question_is_sampled_if_a_state_head_is_best(
    tune_tiny, monkeypatch, is_best, row_count
):
    monkeypatch.setattr(search, "_SAMPLE_TOKENS", 1)
    monkeypatch.setattr(search, "_MIN_SAMPLE_ROWS", 15)
    monkeypatch.setattr(search, "is_token_free_head_clearly_best", lambda *_: is_best)
    [result] = tune_tiny(make_cases(40)).results
    assert (result.before.n, result.after.n) == (row_count, 40)


@pytest.mark.parametrize("cases", [make_cases(19), make_cases(5) * 20], ids=["few", "repeated"])
def test_too_few_labels_change_nothing(tune_tiny, tmp_path, cases):
    with pytest.raises(UsageError, match="Too few labels"):
        tune_tiny(cases)
    assert not list(tmp_path.iterdir())


def test_states_over_the_token_limit_are_skipped(tiny_directory, tmp_path, caplog):
    base = find_version(tiny_directory)
    base = replace(base, spec=base.spec.model_copy(update={"context_tokens": 200}))
    cases = make_cases(32)
    # The first exceeds the limit only together with the question.
    for index, word_count in enumerate((60, 5000)):
        request = cases[index].request.model_copy(update={"state": "word " * word_count})
        cases[index] = replace(cases[index], request=request)
    [result] = run.tune(cases, base, "compass-0.0.2", tmp_path / "v").results
    assert (result.n_labels, result.after.n) == (30, 30)
    assert "Skipped 2 states over the token limit" in caplog.text
