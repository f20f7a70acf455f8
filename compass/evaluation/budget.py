"""Certifies the sureness above which a head stays within an error budget.

The error rate at a threshold is the probability that a request reaches it and gets a verdict that
differs from its label. The denominator is all requests, not only the accepted ones.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy.stats import beta, binom

SIGNIFICANCE_LEVEL = 0.05
_THRESHOLDS = np.arange(1000, 0, -1) / 1000  # fixed, strictest first; none accepts a sureness of 0


@dataclass(frozen=True)
class Certificate:
    threshold: float
    """The minimum sureness of an accepted row."""
    row_count: int
    accepted_count: int
    error_count: int
    """The accepted rows whose verdict differs from their label."""
    error_bound: float
    """The one-sided Clopper-Pearson upper bound on the error rate. It is at most the budget."""

    @property
    def coverage(self) -> float:
        return self.accepted_count / self.row_count


def certify_budget(
    sureness: np.ndarray,
    verdicts: np.ndarray,
    labels: np.ndarray,
    error_budget: float,
    significance_level: float = SIGNIFICANCE_LEVEL,
    min_threshold: float = 0.0,
) -> Certificate | None:
    """Return the loosest certified threshold from `min_threshold` up, or None if it accepts no row.

    The arrays are [rows], repeats included. `verdicts` and `labels` hold option indices, and a row
    outside the gate has a sureness of 0. If the rows are independent draws from the traffic, and
    the head does not depend on them, the probability that the returned threshold's error rate
    exceeds `error_budget` is at most `significance_level`.

    Exact binomial tests run from the strictest threshold and stop at the first failure, so a
    threshold over the budget is returned only if the strictest such threshold passed its one test.
    """
    row_count = len(labels)
    error_counts = _count_accepted(sureness[verdicts != labels])
    is_certified = binom.cdf(error_counts, row_count, error_budget) <= significance_level
    # Discarding certified thresholds keeps the guarantee.
    min_threshold = max(min_threshold, find_rare_option_threshold(sureness, verdicts, labels))
    passed_count = np.logical_and.accumulate(is_certified & (min_threshold <= _THRESHOLDS)).sum()
    if passed_count == 0:
        return None
    threshold, error_count = _THRESHOLDS[passed_count - 1], int(error_counts[passed_count - 1])
    accepted_count = int(_count_accepted(sureness)[passed_count - 1])
    if accepted_count == 0:
        return None
    error_bound = float(beta.isf(significance_level, error_count + 1, row_count - error_count))
    return Certificate(float(threshold), row_count, accepted_count, error_count, error_bound)


def find_rare_option_threshold(
    sureness: np.ndarray, verdicts: np.ndarray, labels: np.ndarray
) -> float:
    """Return the loosest threshold at which under half of each option's rows get another verdict.

    An option with 1% of the traffic could otherwise be missed entirely within a budget of 2%. The
    result is infinite if there is no such threshold. `certify_budget` applies this to its own rows.
    An option may be absent from those, so pass the result for cross-validated training rows as its
    `min_threshold`.
    """
    is_allowed = np.ones(len(_THRESHOLDS), bool)
    is_error = verdicts != labels
    for option in np.unique(labels[is_error]):
        has_label = labels == option
        is_allowed &= 2 * _count_accepted(sureness[has_label & is_error]) < has_label.sum()
    return float(_THRESHOLDS[is_allowed].min(initial=np.inf))


def compute_required_row_count(
    error_budget: float, significance_level: float = SIGNIFICANCE_LEVEL, error_count: int = 0
) -> int:
    """Return the smallest number of rows that certifies a threshold with `error_count` errors."""
    return bisect_left(
        range(2**40),
        True,
        key=lambda count: bool(binom.cdf(error_count, count, error_budget) <= significance_level),
    )


def _count_accepted(sureness: np.ndarray) -> np.ndarray:
    """Return [thresholds]: the number of rows that reach each."""
    return len(sureness) - np.searchsorted(np.sort(sureness).astype(float), _THRESHOLDS)
