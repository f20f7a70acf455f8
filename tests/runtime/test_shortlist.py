"""Similarities and shortlists: which options are read, and how every option gets its score."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compass.contract.request import Choice, Option
from compass.contract.tuned import compute_wording_key
from compass.runtime.model import Model
from compass.runtime.shortlist import Shortlist, is_catch_all
from compass.versions.spec import Head, Similarity
from harness import tiny
from tests.runtime.scoring import (
    assert_scores_close,
    build_request,
    derive_version,
    run_request,
    score_request,
)

CONFIG = Similarity(weight=2, shortlist_size=3, shortlist_margin=0.15, max_full_options=4)
LONG = {"type": "choice", "criteria": dict.fromkeys([*"abcdefg", "other"])}
COSINES = [0.1, 0.9, 0.2, 0.6, 0.0, 0.5, 0.3, -0.2]
OPTION_VALUES = st.lists(
    st.tuples(st.sampled_from([-0.1, 0.2, 0.3, 0.31, 0.8]), st.floats(-9, 9), st.booleans()),
    min_size=1,
    max_size=12,
)
"""Each option's cosine, model score, and whether it is a catch-all. Cosines often tie."""


def combine_options(values):
    """Return the indices that are read, and the probability of every option."""
    cosines, model_scores, catch_alls = zip(*values, strict=True)
    criteria = {f"k{i:02}": "Anything else" if flag else None for i, flag in enumerate(catch_alls)}
    question = Choice(type="choice", criteria=criteria)
    shortlist = Shortlist.from_similarities(question, cosines, CONFIG)
    scores = shortlist.combine_scores(torch.tensor(model_scores)[shortlist.indices])
    return shortlist.indices, scores.double().softmax(0)


def derive_model(base, **fields):
    return Model(derive_version(base.version, similarity=CONFIG, **fields), runner=base.runner)


@given(OPTION_VALUES, st.randoms())
def test_every_option_has_a_probability_that_is_independent_of_order(values, rng):
    order = rng.sample(range(len(values)), len(values))
    indices, probabilities = combine_options(values)
    shuffled_indices, shuffled = combine_options([values[i] for i in order])
    assert sorted(order[i] for i in shuffled_indices) == indices
    assert shuffled.tolist() == pytest.approx(probabilities[order].tolist(), abs=1e-5)
    assert probabilities.min() > 0
    assert int(probabilities.argmax()) in indices


@given(OPTION_VALUES)
def test_catch_all_is_read_and_keeps_the_probability_from_the_language_model(values):
    indices, probabilities = combine_options(values)
    expected = torch.tensor([values[i][1] for i in indices]).softmax(0).tolist()
    for index, (_, _, flag) in enumerate(values):
        if flag:
            actual = probabilities[index].item()
            assert actual == pytest.approx(expected[indices.index(index)], abs=1e-5)


@pytest.mark.parametrize(
    ("cosines", "expected"),
    [
        ([0.9, 0.1, 0.5, 0.0], [0, 1, 2, 3]),  # within max_full_options
        ([0.9, 0.1, 0.5, 0.0, 0.4], [0, 2, 4]),
        ([0.9, 0.4, 0.5, 0.0, 0.4], [0, 1, 2, 4]),  # a tie at the cutoff
        ([0.2, 0.1, 0.15, 0.0, 0.12], [0, 1, 2, 4]),  # within shortlist_margin
    ],
)
def test_shortlist_indices(cosines, expected):
    assert combine_options([(cosine, 0.0, False) for cosine in cosines])[0] == expected


def test_catch_all_keys():
    keys = ["other", "Other", "none of these", "NONE_OF_THE_ABOVE", "somethingElse", "out_of_scope"]
    keys += ["N/A", "no-match", "unknown", "billing_other", "not stated", "cannot_tell", "misc."]
    assert [key for key in keys if not is_catch_all(Option(key, None))] == []


def test_catch_all_descriptions_and_regular_options():
    assert is_catch_all(Option("z", "None of the other options fits"))
    assert is_catch_all(Option("z", {"what": "Anything else"}))
    for key in ("mother", "card_not_working", "general_liability", "transfer_to_other_bank", ""):
        assert not is_catch_all(Option(key, "Send money to another account"))


def test_model_reads_only_the_shortlist(unchunked):
    model = derive_model(unchunked, temperatures={"choice": 2.0})
    request = build_request(questions={"long": LONG, "urgent": tiny.TICKET["urgent"]})
    short = {"type": "choice", "criteria": dict.fromkeys([*"bdf", "other"])}
    expected = run_request(
        model, build_request(questions=request.model_dump()["questions"] | {"long": short})
    )
    actual = run_request(model, request, similarities={"long": COSINES})
    assert actual.input_tokens == expected.input_tokens
    scores, expected_scores = actual.compute_scores(), expected.compute_scores()
    assert scores["urgent"] == pytest.approx(expected_scores["urgent"], abs=1e-5)
    assert len(scores["long"]) == len(COSINES)
    model_margin = expected_scores["long"][0] - expected_scores["long"][1]
    similarity_margin = CONFIG.weight * math.log(8 / 2) * (COSINES[1] - COSINES[3])
    margin = scores["long"][1] - scores["long"][3]
    assert margin == pytest.approx(model_margin + similarity_margin, abs=1e-4)


def test_version_without_similarity_ignores_similarities(unchunked):
    request = build_request(questions={"long": LONG})
    actual = score_request(unchunked, request, similarities={"long": COSINES})
    assert_scores_close(actual, score_request(unchunked, request))


def test_head_adds_to_the_base_scores_that_tuning_reads(unchunked):
    request = build_request(questions={"long": LONG, "team": tiny.TICKET["team"]})
    question, bias = request.questions["long"], list(range(8))
    team_size = len(request.questions["team"].options)
    similarities = {"long": COSINES, "team": COSINES[:team_size]}
    head = Head(scale=0.5, bias=bias, id="long", question=question)
    model = derive_model(unchunked, heads={compute_wording_key(question): head})
    [finished] = model.run_requests([model.prepare_question_features(request, (2,), similarities)])
    outputs = finished.get_question_outputs()
    expected = (0.5 * outputs["long"].base_scores + torch.tensor(bias)).tolist()
    actual = score_request(model, request, similarities=similarities)["long"]
    assert actual == pytest.approx(expected, abs=1e-4)
    assert [len(output.hidden_states[2]) for output in outputs.values()] == [1, 1 + team_size]
