"""Certifies the sureness above which answers reach a target accuracy."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import beta, betabinom, binom

from compass.evaluation.metrics import compute_wilson_interval

AUDIT_SIZE = 200
_SIGNIFICANCE_LEVEL = 0.05
_GRID_SIZE = 40
_START_COVERAGES = (1, 1 / 2, 1 / 4, 1 / 8)  # each is a point of the grid
_RESOLUTION = 1000  # a threshold has three decimals


@dataclass(frozen=True)
class Threshold:
    """Its field names are those of `compass tune --json`."""

    at_least: float
    """The minimum `sureness`, which is the probability of an answer's verdict."""
    share: float
    """Coverage: the fraction of answers that reach it."""
    share_interval: tuple[float, float]
    accuracy: float
    accuracy_interval: tuple[float, float]
    """The one-sided 95% Clopper-Pearson interval."""
    check_interval: tuple[float, float]
    """The 95% prediction interval for the accuracy of `AUDIT_SIZE` new accepted answers."""


def find_threshold(
    sureness: np.ndarray, is_correct: np.ndarray, labels: np.ndarray, target_accuracy: float
) -> Threshold | None:
    """Return the lowest certified threshold at which no option is mostly accepted as another.

    The arrays are [rows], and `labels` holds option indices. The probability that the threshold's
    true accuracy is below `target_accuracy` is at most 5%, if the rows are independent, are drawn
    from the traffic, and were not used to fit the model that scored them. A row with a
    sureness of 0, as outside a gate, is never accepted.
    """
    if not (is_eligible := sureness > 0).any():
        return None
    certified = _certify_thresholds(sureness[is_eligible], is_correct[is_eligible], target_accuracy)
    for threshold in reversed(certified):
        is_accepted = sureness >= threshold
        # Overall accuracy hides a rare option. Discarding certified thresholds keeps the guarantee.
        missed_counts = np.bincount(labels, weights=is_accepted & ~is_correct)
        if not (2 * missed_counts >= np.bincount(labels).clip(min=1)).any():
            return _describe_threshold(threshold, is_correct[is_accepted], len(labels))
    return None


def compute_min_row_count(target_accuracy: float) -> int:
    """Return the smallest number of rows that can certify a threshold, if all are correct."""
    return math.ceil(math.log(_SIGNIFICANCE_LEVEL, target_accuracy))


def _certify_thresholds(
    sureness: np.ndarray, is_correct: np.ndarray, target_accuracy: float
) -> list[float]:
    """Return the thresholds that pass fixed-sequence exact binomial tests, strictest first.

    The grid is fixed in coverage, so it does not depend on the labels. A sequence that starts at
    the strictest threshold has too few rows to pass, and one that starts at the loosest fails if
    errors concentrate in unsure answers. So the significance level is divided among several
    starts. A passed test hands its level to the next, and a failed one forfeits it, which bounds
    the family-wise error rate (the fallback procedure).
    """
    row_count, descending = len(sureness), np.sort(sureness)[::-1]
    starts = list(_START_COVERAGES)
    # Drop starts whose test would fail even with no errors.
    while starts and target_accuracy ** math.ceil(starts[-1] * row_count) > (
        _SIGNIFICANCE_LEVEL / len(starts)
    ):
        starts.pop()
    coverages = np.arange(1, _GRID_SIZE + 1) / _GRID_SIZE
    quantiles = descending[np.ceil(coverages * row_count).astype(int) - 1]
    thresholds = np.floor(quantiles * _RESOLUTION) / _RESOLUTION
    is_accepted = sureness >= thresholds[:, None]  # [thresholds, rows]
    p_values = binom.sf((is_accepted & is_correct).sum(1) - 1, is_accepted.sum(1), target_accuracy)
    certified, level = [], 0.0
    for coverage, threshold, p_value in zip(coverages, thresholds, p_values, strict=True):
        if coverage in starts:
            level += _SIGNIFICANCE_LEVEL / len(starts)
        if p_value < level:
            certified.append(float(threshold))
        else:
            level = 0.0
    return certified


def _describe_threshold(threshold: float, is_correct: np.ndarray, row_count: int) -> Threshold:
    """`is_correct` holds only the accepted rows."""
    correct_count, error_count = int(is_correct.sum()), int((~is_correct).sum())
    lower_bound = beta.ppf(_SIGNIFICANCE_LEVEL, correct_count, error_count + 1)
    low, high = betabinom.interval(0.95, AUDIT_SIZE, correct_count + 1, error_count + 1)
    return Threshold(
        at_least=threshold,
        share=len(is_correct) / row_count,
        share_interval=compute_wilson_interval(len(is_correct), row_count),
        accuracy=correct_count / len(is_correct),
        accuracy_interval=(float(lower_bound), 1.0),
        check_interval=(float(low / AUDIT_SIZE), float(high / AUDIT_SIZE)),
    )
