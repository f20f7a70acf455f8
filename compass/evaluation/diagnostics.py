"""Error analysis: the data behind the report's charts."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compass.evaluation.metrics import Bin, compute_accuracy_interval, compute_reliability_bins
from compass.evaluation.predictions import Prediction, get_option_keys

_MAX_THRESHOLDS = 40


@dataclass(frozen=True)
class SelectiveMetrics:
    """Coverage (`share`) and accuracy of the answers whose sureness reaches `threshold`."""

    threshold: float
    share: float
    accuracy: float | None
    """None if no answer reaches it."""
    accuracy_interval: tuple[float, float]


@dataclass(frozen=True)
class Confusion:
    keys: list[str]
    counts: Counter[tuple[int, int]]
    """By label and verdict. It holds only the pairs that occur."""
    totals: Counter[int]
    """By label."""


def compute_selective_metrics(
    threshold: float, answers: Sequence[Prediction], total_count: int | None = None
) -> SelectiveMetrics:
    """`total_count` also counts the answers that no threshold decides, which `answers` omits."""
    accepted = [answer for answer in answers if answer.sureness >= threshold]
    is_correct = [answer.is_correct for answer in accepted]
    return SelectiveMetrics(
        threshold=threshold,
        share=len(accepted) / (total_count or len(answers)),
        accuracy=sum(is_correct) / len(is_correct) if is_correct else None,
        accuracy_interval=compute_accuracy_interval(
            is_correct, [answer.state_key for answer in accepted]
        ),
    )


def compute_answer_bins(answers: Sequence[Prediction]) -> list[Bin]:
    return compute_reliability_bins(
        [answer.sureness for answer in answers],
        [answer.is_correct for answer in answers],
        [answer.state_key for answer in answers],
    )


def compute_coverage_curve(
    answers: Sequence[Prediction], total_count: int | None = None
) -> list[SelectiveMetrics]:
    """Return metrics from the strictest threshold to the loosest, at even steps of coverage."""
    if not answers:
        return []
    coverages = np.linspace(0, 1, _MAX_THRESHOLDS)
    thresholds = np.quantile([answer.sureness for answer in answers], coverages, method="nearest")
    descending = sorted(set(thresholds.tolist()), reverse=True)
    return [compute_selective_metrics(threshold, answers, total_count) for threshold in descending]


def compute_confusion_matrix(answers: Sequence[Prediction]) -> Confusion | None:
    """Return None if the option keys differ between cases."""
    key_sets = {get_option_keys(answer.question) for answer in answers}
    if len(key_sets) != 1:
        return None
    return Confusion(
        list(key_sets.pop()),
        Counter((answer.label, answer.verdict) for answer in answers),
        Counter(answer.label for answer in answers),
    )


def find_top_confusions(
    answers: Sequence[Prediction], max_count: int
) -> list[tuple[tuple[str, str], int]]:
    """Return the most frequent pairs of a label and an incorrect verdict."""
    errors = (answer for answer in answers if not answer.is_correct)
    pairs = Counter(
        (answer.get_option_key(answer.label), answer.get_option_key(answer.verdict))
        for answer in errors
    )
    return pairs.most_common(max_count)


def find_most_confident_errors(answers: Sequence[Prediction], max_count: int) -> list[Prediction]:
    errors = (answer for answer in answers if not answer.is_correct)
    return heapq.nlargest(max_count, errors, key=lambda answer: answer.sureness)
