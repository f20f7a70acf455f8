import numpy as np
import pytest
from scipy.stats import binomtest

from compass.evaluation.budget import (
    certify_budget,
    compute_required_row_count,
    find_rare_option_threshold,
)


def certify_correct_rows(row_count, sureness=0.9):
    labels = np.arange(row_count) % 2
    return certify_budget(np.full(row_count, sureness), labels, labels, 0.02)


def test_required_row_count_is_the_smallest_that_certifies():
    assert compute_required_row_count(0.02) == 149
    assert certify_correct_rows(0) is None
    assert certify_correct_rows(148) is None
    certificate = certify_correct_rows(149)
    assert (certificate.coverage, certificate.error_count) == (1, 0)
    assert 0.0199 < certificate.error_bound <= 0.02


def test_rows_outside_the_gate_are_never_accepted():
    assert certify_correct_rows(500, sureness=0.0) is None


def test_budget_is_exceeded_at_about_the_significance_level():
    """Sureness is uniform on [0.5, 1] and calibrated, so the error rate at t is (1 - t) ** 2."""
    generator, trial_count = np.random.default_rng(0), 1000
    row_count, exceeded_count = compute_required_row_count(0.02, 0.05, error_count=5), 0
    for _ in range(trial_count):
        sureness, labels = generator.uniform(0.5, 1, row_count), np.arange(row_count) % 2
        verdicts = np.where(generator.random(row_count) < sureness, labels, 1 - labels)
        certificate = certify_budget(sureness, verdicts, labels, 0.02)
        assert certificate.error_count <= 5
        exceeded_count += (1 - certificate.threshold) ** 2 > 0.02
    assert binomtest(exceeded_count, trial_count, 0.05).pvalue > 0.01


def test_rare_option_is_not_missed_within_the_budget():
    labels, verdicts = (np.arange(2000) < 10).astype(int), np.zeros(2000, int)
    assert certify_budget(np.full(2000, 0.995), verdicts, labels, 0.02) is None
    sureness = np.where(np.arange(2000) < 100, 0.9, 0.995)
    certificate = certify_budget(sureness, verdicts, labels, 0.02)
    assert (certificate.threshold, certificate.error_count) == (0.901, 0)


@pytest.mark.parametrize(("sureness", "expected"), [(0.8, 0.801), (1.0, np.inf)])
def test_min_threshold_protects_an_option_absent_from_the_held_out_rows(sureness, expected):
    threshold = find_rare_option_threshold(np.array([sureness]), np.array([0]), np.array([1]))
    assert threshold == expected
    labels = np.zeros(500, int)
    assert certify_budget(np.full(500, 0.8), labels, labels, 0.02, min_threshold=threshold) is None
