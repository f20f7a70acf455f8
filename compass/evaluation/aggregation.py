"""One model's metrics: overall, by task and by question."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from compass.contract.tuned import TunedQuestion, find_tuned_question
from compass.evaluation.diagnostics import SelectiveMetrics, compute_selective_metrics
from compass.evaluation.metrics import Summary, compute_summary
from compass.evaluation.predictions import CaseResult, ModelRun, Prediction, collect_answers


@dataclass(frozen=True)
class Latency:
    n: int
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Aggregate:
    """The metrics of one task's cases, or of all cases."""

    cases: int
    failed: int
    summary: Summary | None
    """None if every case failed."""
    latency: Latency | None


@dataclass(frozen=True)
class QuestionMetrics:
    task: str
    question: str
    summary: Summary
    decided: SelectiveMetrics | None
    """Coverage and accuracy on these cases at the version's stored threshold."""
    has_head: bool
    """Whether a tuned head gave any of the answers. It may have been fitted on these cases."""


@dataclass(frozen=True)
class Failure:
    task: str
    id: str
    error: str


@dataclass(frozen=True)
class ModelMetrics:
    name: str
    source: str
    overall: Aggregate
    mean_task_accuracy: float | None
    """None unless every task has an answer: a mean over fewer tasks is not comparable."""
    tasks: dict[str, Aggregate]
    questions: list[QuestionMetrics]
    failures: list[Failure]


def compute_model_metrics(model_run: ModelRun) -> ModelMetrics:
    tasks = {
        task: _aggregate_results(case_results)
        for task, case_results in group_by_task(model_run.case_results).items()
    }
    accuracies = [task.summary.accuracy for task in tasks.values() if task.summary]
    return ModelMetrics(
        name=model_run.name,
        source=model_run.source,
        overall=_aggregate_results(model_run.case_results),
        mean_task_accuracy=fmean(accuracies) if 0 < len(accuracies) == len(tasks) else None,
        tasks=tasks,
        questions=[
            QuestionMetrics(
                task,
                question,
                _summarise_answers(answers),
                _evaluate_stored_threshold(answers, model_run.tuned),
                has_head=any(find_heads([a for a in answers if not a.escalated], model_run.tuned)),
            )
            for (task, question), answers in group_by_question(model_run.case_results).items()
        ],
        failures=[
            Failure(case_result.case.task, case_result.case.id, case_result.error)
            for case_result in model_run.case_results
            if case_result.error is not None
        ],
    )


def group_by_task(case_results: Iterable[CaseResult]) -> dict[str, list[CaseResult]]:
    groups = defaultdict(list)
    for case_result in case_results:
        groups[case_result.case.task].append(case_result)
    return groups


def group_by_question(
    case_results: Iterable[CaseResult],
) -> dict[tuple[str, str], list[Prediction]]:
    """Group by task and question id. Instructions, options and type may vary within a group."""
    groups = defaultdict(list)
    for task, task_results in group_by_task(case_results).items():
        for answer in collect_answers(task_results):
            groups[task, answer.question_id].append(answer)
    return groups


def _aggregate_results(case_results: Sequence[CaseResult]) -> Aggregate:
    answers = collect_answers(case_results)
    times_ms = [1000 * result.seconds for result in case_results if result.seconds is not None]
    latency = None
    if times_ms:
        percentiles = np.percentile(times_ms, [50, 99], method="inverted_cdf")
        latency = Latency(len(times_ms), *percentiles.tolist())
    return Aggregate(
        cases=len(case_results),
        failed=sum(case_result.error is not None for case_result in case_results),
        summary=_summarise_answers(answers) if answers else None,
        latency=latency,
    )


def _summarise_answers(answers: Sequence[Prediction]) -> Summary:
    return compute_summary(
        [answer.probabilities for answer in answers],
        [answer.label for answer in answers],
        ordinal=all(answer.question.type == "score" for answer in answers),
        states=[answer.state_key for answer in answers],
        verdicts=[answer.verdict for answer in answers],
    )


def find_shared_head(
    answers: Sequence[Prediction], tuned: Sequence[TunedQuestion]
) -> TunedQuestion | None:
    """Return None unless the questions of all `answers` have the same head."""
    head, *others = find_heads(answers, tuned)
    return head if all(other is head for other in others) else None


def select_decidable(answers: Sequence[Prediction], head: TunedQuestion | None) -> list[Prediction]:
    """Omit the escalated answers, and those that reach the threshold but are outside the gate.

    Without a gate `clears_threshold` is not read, since a server of an earlier release omits it.
    """
    threshold = head.measured.threshold if head and head.measured and head.has_gate else None
    return [
        answer
        for answer in answers
        if not answer.escalated
        and (threshold is None or answer.clears_threshold or answer.sureness < threshold)
    ]


def find_heads(
    answers: Sequence[Prediction], tuned: Sequence[TunedQuestion]
) -> list[TunedQuestion | None]:
    """Return the head for each distinct wording in `answers`."""
    if not tuned:
        return [None]
    wordings = {answer.question.fingerprint: answer.question for answer in answers}
    return [find_tuned_question(tuned, question) for question in wordings.values()]


def _evaluate_stored_threshold(
    answers: Sequence[Prediction], tuned: Sequence[TunedQuestion]
) -> SelectiveMetrics | None:
    head = find_shared_head(answers, tuned)
    if not (head and head.measured) or (threshold := head.measured.threshold) is None:
        return None
    return compute_selective_metrics(threshold, select_decidable(answers, head), len(answers))
