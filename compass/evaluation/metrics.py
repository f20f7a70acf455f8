"""Metrics of predicted distributions. Rows may differ in their number of options."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from compass.errors import UsageError

BIN_COUNT = 10
MIN_PROBABILITY = 1e-6
"""Log loss clips probabilities to this, because a rounded zero would make it infinite."""
UPPER_QUANTILE = 0.975
"""Of a two-sided 95% confidence interval."""


@dataclass(frozen=True)
class Summary:
    n: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    log_loss: float
    brier: float
    calibration_error: float
    mean_absolute_error: float | None


@dataclass(frozen=True)
class Bin:
    """The answers whose sureness lies in one tenth of the range."""

    n: int
    correct_count: int
    mean_sureness: float
    accuracy_interval: tuple[float, float]


def get_verdict(row: Sequence[float]) -> int:
    """Return the most probable option; on a tie the first, as in the API's answers."""
    return max(range(len(row)), key=row.__getitem__)


def compute_wilson_interval(successes: float, n: float) -> tuple[float, float]:
    """Return Wilson's 95% interval, or (0, 1) if `n` is 0.

    The counts may be fractions, which scipy rejects.
    """
    if n == 0:
        return 0.0, 1.0
    z = NormalDist().inv_cdf(UPPER_QUANTILE)
    failures = max(0.0, n - successes)
    centre = (successes + z**2 / 2) / (n + z**2)
    half_width = z * math.sqrt(successes * failures / n + z**2 / 4) / (n + z**2)
    low, high = float(centre - half_width), float(centre + half_width)
    return low if successes else 0.0, high if failures else 1.0


def compute_accuracy_interval(
    is_correct: Sequence[bool], states: Sequence[Hashable]
) -> tuple[float, float]:
    """Return the 95% confidence interval of accuracy, with answers clustered by state.

    So 20 states with four answers each count as 20. Where some states recur more than others, they
    count as fewer still (Kish's effective size), since those states then dominate the estimate.
    """
    if not is_correct:
        return compute_wilson_interval(0, 0)
    effective_count = len(states) ** 2 / sum(count**2 for count in Counter(states).values())
    accuracy = sum(is_correct) / len(is_correct)
    return compute_wilson_interval(accuracy * effective_count, effective_count)


def compute_reliability_bins(
    sureness: Sequence[float], is_correct: Sequence[bool], states: Sequence[Hashable]
) -> list[Bin]:
    """Return the non-empty bins in ascending order. A bin includes its upper edge."""
    bin_numbers = np.digitize(sureness, np.arange(1, BIN_COUNT) / BIN_COUNT, right=True)
    bins = []
    for number in np.unique(bin_numbers):
        members = np.flatnonzero(bin_numbers == number).tolist()
        bin_correct = [bool(is_correct[i]) for i in members]
        interval = compute_accuracy_interval(bin_correct, [states[i] for i in members])
        mean_sureness = math.fsum(sureness[i] for i in members) / len(members)
        bins.append(Bin(len(members), sum(bin_correct), mean_sureness, interval))
    return bins


def compute_summary(
    probabilities: Sequence[Sequence[float]],
    labels: Sequence[int],
    ordinal: bool = False,
    *,
    states: Sequence[Hashable] | None = None,
    verdicts: Sequence[int] | None = None,
) -> Summary:
    """With `ordinal` the options are levels, and the mean level is measured against the label.

    `states` tells which rows are about the same state; by default none are. `verdicts` are the
    options that were answered; by default, the most probable ones.
    """
    if (n := len(labels)) == 0:
        raise UsageError("There are no labelled answers to measure.")
    states = range(n) if states is None else states
    verdicts = list(map(get_verdict, probabilities)) if verdicts is None else verdicts
    is_correct = [bool(verdict == label) for verdict, label in zip(verdicts, labels, strict=True)]
    sureness = [row[verdict] for row, verdict in zip(probabilities, verdicts, strict=True)]
    pairs = list(zip(probabilities, labels, strict=True))
    losses = (-math.log(max(row[label], MIN_PROBABILITY)) for row, label in pairs)
    squares = (math.sumprod(row, row) - row[i] ** 2 + (1 - row[i]) ** 2 for row, i in pairs)
    distances = (abs(np.dot(row, range(len(row))) - label) for row, label in pairs)
    bins = compute_reliability_bins(sureness, is_correct, states)
    gaps = (abs(b.correct_count - b.n * b.mean_sureness) for b in bins)
    return Summary(
        n=n,
        accuracy=sum(is_correct) / n,
        accuracy_interval=compute_accuracy_interval(is_correct, states),
        log_loss=math.fsum(losses) / n,
        brier=math.fsum(squares) / n,
        calibration_error=math.fsum(gaps) / n,
        mean_absolute_error=math.fsum(distances) / n if ordinal else None,
    )
