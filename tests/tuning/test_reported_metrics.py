"""Which rows `tune` fits and evaluates, with features on which a head can memorise its labels."""

import zlib
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from compass.cli.tune_report import print_tuning
from compass.errors import UsageError
from compass.tuning import run
from compass.tuning.dataset import LabelSource, build_datasets
from compass.tuning.features import FeatureKey, Features, QuestionSize
from compass.versions.version import find_version
from tests.tuning.synthetic import make_cases


class StubExtractor:
    """A `FeatureExtractor` with no language model: a noisy embedding of the last word."""

    layer_count, bytes_per_state = 1, 0

    def __init__(self, signal):
        self._signal = signal

    def count_tokens(self, request):
        pass

    def measure_question(self, question):
        return QuestionSize(0, 0)

    def extract_state_features(self, states):
        for state in states:
            generator = torch.Generator().manual_seed(zlib.crc32(state.encode()))
            embedding = torch.randn(1, 60, generator=generator)
            word_index = ["order", "refund", "please"].index(state.split()[-1])
            embedding[0, word_index::3] += self._signal
            yield {FeatureKey(1, "state mean"): embedding}

    def extract_question_features(self, requests):
        for request in requests:
            yield {name: Features(torch.zeros(3), {}) for name in request.questions}


@pytest.fixture
def tune(tiny_directory, tmp_path):
    patch_numbers = count(2)

    def tune_with_stub(cases, base=None, signal=0.6, **options):
        name, base = f"compass-0.0.{next(patch_numbers)}", base or find_version(tiny_directory)
        extractor = StubExtractor(signal)
        return run.tune(cases, base, name, tmp_path / name, extractor=extractor, **options)

    return tune_with_stub


def label_by_model(cases, **fields):
    return [
        replace(case, soft={"team": np.eye(3)[case.labels["team"]].tolist()}, **fields)
        for case in cases
    ]


def test_an_inherited_head_is_refitted_and_never_scored(tune):
    first = tune(make_cases(150))
    second = tune(make_cases(150), first.version)
    assert second.results[0] == replace(first.results[0], replaces_head=True)
    assert second.version.digest == first.version.digest
    assert first.results[0].head.is_state_head


def test_corrections_alone_cannot_replace_a_head_but_change_it_with_the_earlier_rows(tune):
    cases = make_cases(150)
    base = tune(cases).version
    corrections = [replace(case, picked=True) for case in make_cases(25, seed=1)]
    answers = label_by_model(make_cases(200, seed=2), unconfirmed=frozenset({"team"}))
    for insufficient_cases in (corrections, corrections + answers):
        with pytest.raises(UsageError, match="on 150 labels, and these cases have 25"):
            tune(insufficient_cases, base)
    with pytest.raises(UsageError, match="Unconfirmed answers cannot refit"):
        tune(corrections[:5] + answers, base)
    with pytest.raises(UsageError, match="on 150 labels, and these cases have 25"):
        run.check_state_counts(corrections, base)
    tuning = tune(cases + corrections, base)
    assert (tuning.results[0].n_labels, tuning.results[0].after.n) == (175, 150)
    assert tuning.version.files != base.files


@pytest.mark.parametrize(
    "origin",
    [
        {"unconfirmed": frozenset({"team"})},
        {"logged_model": "compass-0.0.1"},
        {"logged_model": "compass-0.0.77"},
    ],
    ids=["run output", "log of the base", "log of a tuned version"],
)
def test_a_versions_own_answers_change_no_metric(tune, origin):
    log = label_by_model(make_cases(60), logged_model="jev-1")
    contradicting = [replace(case, labels={"team": 0}) for case in log]
    answers = label_by_model(make_cases(40, seed=1) + contradicting, **origin)
    [expected], [result] = tune(log).results, tune(answers + log).results
    assert result == replace(expected, ignored_label_count=40)
    [alone] = tune(answers[:40] + make_cases(10, seed=2)).results
    assert (alone.n_labels, alone.after, alone.threshold, alone.head.measured) == (50, *[None] * 3)


@pytest.mark.parametrize(
    ("logged_model", "expected_source"),
    [("compass-1.2.0", LabelSource.SELF), ("compass-2.0.0", LabelSource.MODEL)],
)
def test_a_log_of_other_catalogue_weights_is_independent(logged_model, expected_source):
    cases = label_by_model(make_cases(1), logged_model=logged_model)
    [dataset] = build_datasets(cases, find_version("compass-1.2.0"))
    assert dataset.rows[0].source is expected_source


def test_repeated_states_count_once(tune):
    [result] = tune(make_cases(25) * 8, signal=5).results
    assert (result.after.n, result.after.accuracy, result.threshold) == (25, 1, None)


def test_human_labels_take_precedence_and_are_the_evaluation_labels(tune, tiny_directory):
    human_cases = make_cases(60)
    model_cases = label_by_model(human_cases)
    incorrect = replace(human_cases[0], labels={"team": 2}, soft={"team": [0.0, 0.1, 0.9]})
    [dataset] = build_datasets([incorrect, *human_cases, incorrect], find_version(tiny_directory))
    assert all(row.source is LabelSource.HUMAN and row.target.max() == 1 for row in dataset.rows)
    for human_count, expected in ((0, ("model", 60)), (10, ("people", 10))):
        tuning = tune(model_cases + human_cases[:human_count])
        [result] = tuning.results
        assert (result.labelled_by, result.after.n, result.n_labels) == (*expected, 60)
        assert tuning.version.tuned[0].measured.labelled_by == expected[0]


def test_human_labels_that_a_tuned_teacher_may_have_seen_are_not_evaluated(tune):
    human_cases = make_cases(30)
    teacher_heads = tune(human_cases).version.tuned
    cases = human_cases + label_by_model(make_cases(40, seed=1))
    [result] = tune(cases, teacher_heads=teacher_heads).results
    assert (result.n_labels, result.labelled_by, result.after.n) == (70, "model", 40)


def test_uncertainty_sampled_cases_are_excluded_from_metrics(tune):
    cases = make_cases(20) + [replace(case, picked=True) for case in make_cases(90, seed=1)]
    [result] = tune(cases, signal=5).results
    assert (result.n_labels, result.after.n, result.threshold) == (110, 20, None)


def test_corrected_log_rows_stay_in_the_agreement_sample(tune):
    cases = make_cases(100)
    mislabelled = [replace(c, labels={"team": (c.labels["team"] + 1) % 3}) for c in cases[:20]]
    corrections = [replace(case, picked=True) for case in cases[:20]]
    [result] = tune(label_by_model(mislabelled + cases[20:]) + corrections, signal=5).results
    assert (result.labelled_by, result.after.n, result.after.accuracy) == ("model", 100, 0.8)


def test_a_rare_option_is_reported_and_blocks_a_threshold(tune, tmp_path, capsys):
    cases = [
        replace(case, labels={"team": int(index < 4)})
        for index, case in enumerate(make_cases(200, seed=1))
    ]
    tuning = tune(cases, signal=0)
    [result] = tuning.results
    assert (result.after.accuracy, result.majority_baseline, result.threshold) == (0.98, 0.98, None)
    print_tuning(tuning, 0.95, False, tmp_path)
    printed = capsys.readouterr().out
    assert "majority baseline  0.980, which is not clearly beaten" in printed
    assert "recall             b 0/4, a 196/196" in printed
    assert "no metric or threshold holds for: b, c" in printed
