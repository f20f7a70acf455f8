"""Fitting and selecting heads on synthetic features."""

import numpy as np
import pytest
import torch
from scipy.optimize import approx_fprime

from compass.tuning import linear_head
from compass.tuning.features import FeatureKey, Features
from compass.tuning.selection import (
    Candidate,
    cross_validate,
    is_token_free_head_clearly_best,
    select_candidate,
)
from compass.tuning.temperature import fit_temperature
from tests.tuning.synthetic import build_targets


@pytest.mark.parametrize(
    ("distort", "method"),
    [
        (lambda scores: scores, "none"),
        (lambda scores: 4 * scores, "temperature"),
        (lambda scores: scores + torch.tensor([3, 0, 0]), "bias"),
    ],
)
def test_the_simplest_method_is_selected_and_noise_is_not_learnt(distort, method):
    torch.manual_seed(1)
    true_scores = 2 * torch.randn(400, 3)
    labels = torch.multinomial(true_scores.softmax(1), 1)[:, 0]
    targets, noise = build_targets(labels, 3), torch.randn(400, 1, 200)
    predictions = {Candidate("none"): distort(true_scores)}
    for scores, feature in ((distort(true_scores), "last"), (0 * true_scores, "state mean")):
        predictions |= cross_validate(Features(scores, {FeatureKey(1, feature): noise}), targets)
    selection = select_candidate(predictions, targets)
    assert selection.candidate.method == method
    max_accuracy = (true_scores.argmax(1) == labels).float().mean()
    assert abs((selection.held_out_scores.argmax(1) == labels).float().mean() - max_accuracy) < 0.03


def test_the_lowest_state_head_that_is_as_good_as_any_is_selected():
    torch.manual_seed(0)
    true_scores = 2 * torch.randn(400, 3)
    targets = build_targets(torch.multinomial(true_scores.softmax(1), 1)[:, 0], 3)
    predictions = {Candidate("none"): true_scores}
    for layer, noise in ((4, 2.0), (8, 0.1), (12, 0.0)):
        noisy_scores = true_scores + noise * torch.randn(400, 3)
        predictions[Candidate("state head", FeatureKey(layer, "state mean"))] = noisy_scores
    assert select_candidate(predictions, targets).candidate.feature_key.layer == 8
    assert not is_token_free_head_clearly_best(predictions, targets)
    assert is_token_free_head_clearly_best(
        predictions | {Candidate("none"): 0 * true_scores}, targets
    )


def test_each_row_is_held_out_once_and_then_neither_fitted_nor_calibrated_on():
    is_sampled = np.arange(53) >= 40
    folds = list(build_targets(np.arange(53) % 3, 3, is_sampled).split.iterate_folds())
    assert sum(fold.held_out.int() for fold in folds).tolist() == [1] * 53
    for fold in folds:
        assert fold.fitting.equal(~fold.held_out)
        assert fold.calibration.equal(fold.fitting & ~torch.tensor(is_sampled))


@pytest.mark.parametrize("branch_count", [1, 3])
def test_the_analytic_gradient_matches_finite_differences(branch_count):
    rng = np.random.default_rng(0)
    arrays = (rng.random(shape, np.float32) for shape in ((9, 3), (9, branch_count, 4), (9, 3)))
    objective = linear_head._Objective(
        *arrays, linear_head._build_mixing_matrix(3, True, True), 0.3
    )
    parameters = rng.normal(0, 0.3, 1 + 3 + 5 * 4)
    expected = approx_fprime(parameters, lambda x: objective.compute_loss_and_gradient(x)[0], 1e-3)
    assert objective.compute_loss_and_gradient(parameters)[1] == pytest.approx(expected, abs=0.01)


def test_a_temperature_is_recovered_from_rows_of_any_length_and_from_soft_labels():
    rng = np.random.default_rng(0)
    rows = [rng.normal(0, 2, rng.integers(2, 6)) for _ in range(3000)]
    hard_labels = [(row + rng.gumbel(size=len(row))).argmax() for row in rows]
    for labels in (hard_labels, [np.exp(row) / np.exp(row).sum() for row in rows]):
        assert fit_temperature([2.5 * row for row in rows], labels) == pytest.approx(2.5, rel=0.1)
