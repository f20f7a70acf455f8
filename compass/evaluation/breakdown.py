"""Per-question results for the report: each model's threshold, and its recall by option."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compass.contract.tuned import Measured
from compass.evaluation.aggregation import (
    QuestionMetrics,
    find_shared_head,
    group_by_question,
    select_decidable,
)
from compass.evaluation.comparison import Difference, Pair, compute_difference, pair_answers
from compass.evaluation.diagnostics import SelectiveMetrics, compute_selective_metrics
from compass.evaluation.evaluate import Evaluation
from compass.evaluation.predictions import Prediction
from compass.evaluation.recall import OptionCounts, count_options, sort_by_recall
from compass.evaluation.threshold import find_threshold

DEFAULT_TARGET_ACCURACY = 0.95

type QuestionKey = tuple[str, str]
"""A task and a question id."""


@dataclass(frozen=True)
class ThresholdResult:
    target_accuracy: float | None
    """None in a cascade, whose thresholds are for an error budget."""
    row_count: int
    """The number of answers that `decided` was measured on."""
    decided: SelectiveMetrics | None
    """None if no threshold is certified."""
    stored: Measured | None = None
    """The head's stored metrics, if the threshold is the one that `tune` certified."""
    has_gate: bool = False

    @property
    def decided_count(self) -> int:
        return round(self.decided.share * self.row_count) if self.decided else 0


@dataclass(frozen=True)
class Series:
    """One model's answers to one question, or to all. `number` is the model's index."""

    number: int
    name: str
    answers: Sequence[Prediction]
    decidable: Sequence[Prediction]
    """The `answers` that are neither escalated nor known to be outside a gate."""


@dataclass(frozen=True)
class QuestionSeries(Series):
    metrics: QuestionMetrics
    threshold: ThresholdResult
    options: dict[str, OptionCounts]
    recall_changes: dict[str, Difference]
    """By option key, against the first model, on the cases that both answered."""

    @property
    def worst_option(self) -> OptionCounts:
        return sort_by_recall(self.options.values())[0]


@dataclass(frozen=True)
class QuestionBreakdown:
    task: str
    question: str
    all_series: list[QuestionSeries]
    option_names: dict[str, str]
    """Display names by option key, ordered by lowest recall in any model. Unlabelled come last."""

    @property
    def title(self) -> str:
        return f"{self.task} / {self.question}"

    @property
    def has_head(self) -> bool:
        return any(series.metrics.has_head for series in self.all_series)


def build_breakdowns(evaluation: Evaluation) -> list[QuestionBreakdown]:
    answers: dict[QuestionKey, dict[int, list[Prediction]]] = defaultdict(dict)
    for number, model_run in enumerate(evaluation.model_runs):
        for key, group in group_by_question(model_run.case_results).items():
            answers[key][number] = group
    metrics = [
        {(entry.task, entry.question): entry for entry in model.questions}
        for model in evaluation.models
    ]
    changes = [_compare_recalls(evaluation, number) for number in range(len(metrics))]
    breakdowns = []
    for key, by_model in answers.items():
        names = get_option_names([answer for group in by_model.values() for answer in group])
        thresholds = _evaluate_thresholds(evaluation, by_model)
        all_series = [
            QuestionSeries(
                number,
                evaluation.models[number].name,
                group,
                select_decidable(
                    group, find_shared_head(group, evaluation.model_runs[number].tuned)
                ),
                metrics[number][key],
                thresholds[number],
                _count_answer_options(list(names), group),
                changes[number].get(key, {}),
            )
            for number, group in by_model.items()
        ]
        ranked = sort_by_recall(item for series in all_series for item in series.options.values())
        ranked_names = {item.option: names[item.option] for item in ranked} | names
        breakdowns.append(QuestionBreakdown(*key, all_series, ranked_names))
    return breakdowns


def get_option_names(answers: Sequence[Prediction]) -> dict[str, str]:
    """Return display names by option key. A level whose text varies by case is named by index."""
    names: dict[str, str] = {}
    for answer in {answer.question.fingerprint: answer for answer in answers}.values():
        for index, option in enumerate(answer.question.options):
            name = answer.format_option(index)
            if names.setdefault(option.key, name) != name:
                names[option.key] = f"level {option.key}"
    return names


def _count_answer_options(
    keys: Sequence[str], answers: Sequence[Prediction]
) -> dict[str, OptionCounts]:
    labels = [answer.get_option_key(answer.label) for answer in answers]
    verdicts = [answer.get_option_key(answer.verdict) for answer in answers]
    return {item.option: item for item in count_options(keys, labels, verdicts)}


def _compare_recalls(
    evaluation: Evaluation, number: int
) -> dict[QuestionKey, dict[str, Difference]]:
    """An option's recall is the accuracy on its labels, so the paired accuracy test applies."""
    if number == 0:
        return {}
    groups: dict[QuestionKey, dict[str, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    baseline, candidate = evaluation.model_runs[0], evaluation.model_runs[number]
    for old, new in pair_answers(baseline.case_results, candidate.case_results):
        groups[old.case.task, old.question_id][old.get_option_key(old.label)].append((old, new))
    return {
        key: {option: compute_difference(pairs) for option, pairs in by_option.items()}
        for key, by_option in groups.items()
    }


def _evaluate_thresholds(
    evaluation: Evaluation, by_model: dict[int, list[Prediction]]
) -> dict[int, ThresholdResult]:
    """Models with no stored threshold take the first stored target, to keep coverage comparable."""
    results = {}
    for number, answers in by_model.items():
        head, count = find_shared_head(answers, evaluation.model_runs[number].tuned), len(answers)
        if head and (stored := head.measured) and stored.threshold is not None:
            target = stored.threshold_accuracy or DEFAULT_TARGET_ACCURACY
            decidable = select_decidable(answers, head)
            decided = compute_selective_metrics(stored.threshold, decidable, count)
            results[number] = ThresholdResult(
                None if stored.error_budget else target, count, decided, stored, head.has_gate
            )
        elif any(answer.escalated for answer in answers):
            results[number] = ThresholdResult(None, count, None)
    targets = (item.target_accuracy for item in results.values())
    target = next(filter(None, targets), DEFAULT_TARGET_ACCURACY)
    return {
        number: results.get(number) or _certify_threshold(answers, target)
        for number, answers in by_model.items()
    }


def _certify_threshold(answers: Sequence[Prediction], target_accuracy: float) -> ThresholdResult:
    """The test needs independent rows, so only the first answer about each state is used."""
    rows = list({answer.state_key: answer for answer in reversed(answers)}.values())
    # An option's index may differ between cases, so classes are numbered by key.
    _, labels = np.unique([row.get_option_key(row.label) for row in rows], return_inverse=True)
    threshold = find_threshold(
        np.array([row.sureness for row in rows]),
        np.array([row.is_correct for row in rows]),
        labels,
        target_accuracy,
    )
    decided = compute_selective_metrics(threshold.at_least, rows) if threshold else None
    return ThresholdResult(target_accuracy, len(rows), decided)
