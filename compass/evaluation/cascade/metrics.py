"""The metrics of a cascade. Its rates are fractions of all requests, as its error budget is."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from compass.evaluation.aggregation import find_heads, group_by_question
from compass.evaluation.comparison import Difference, Pair, compute_difference, pair_answers
from compass.evaluation.metrics import compute_accuracy_interval
from compass.evaluation.predictions import CaseResult, ModelRun, Prediction, compute_state_key

BudgetFinding = Literal["within", "over", "unclear", "no head", "other labels"]


@dataclass(frozen=True)
class CascadeQuestion:
    task: str
    question: str
    n: int
    """The requests with a label for it. Failed ones count, and got no verdict from a head."""
    coverage: float
    fallback_calls: int
    head_errors: int
    error_rate: float
    error_interval: tuple[float, float]
    finding: BudgetFinding
    """`other labels`: the budget was certified against a model's labels, and these are human."""
    against_fallback: Difference | None
    """The baseline is the fallback alone."""
    changed_count: int | None
    """The verdicts that differ from the fallback's."""


@dataclass(frozen=True)
class CascadeCost:
    """Totals over the cases that the cascade answered, and its fallback too if it was asked."""

    cases: int
    input_tokens: int
    """As in `usage`, so with `fallback_tokens`."""
    fallback_calls: int
    fallback_tokens: int
    alone_calls: int | None = None
    alone_tokens: tuple[int, int] | None = None
    """Lower and upper bounds, which are equal unless a case was partly escalated."""


@dataclass(frozen=True)
class CascadeMetrics:
    model: str
    fallback: str
    fallback_url: str | None
    error_budget: float
    questions: list[CascadeQuestion]
    cost: CascadeCost
    against_fallback: Difference | None
    fallback_failed: int | None
    """The cases that the fallback alone failed on. None if it was not measured alone."""

    @property
    def over_budget_questions(self) -> list[CascadeQuestion]:
        return [question for question in self.questions if question.finding == "over"]


def compute_cascade_metrics(model_run: ModelRun) -> CascadeMetrics:
    fallback = model_run.fallback
    assert fallback
    results, alone_run = model_run.case_results, model_run.fallback_run
    alone_results = alone_run.case_results if alone_run else None
    all_pairs = pair_answers(alone_results, results) if alone_results else []
    pairs, failed_states = defaultdict(list), defaultdict(list)
    for pair in all_pairs:
        pairs[pair[0].case.task, pair[0].question_id].append(pair)
    for case in (result.case for result in results if result.error is not None):
        for name in case.labels:
            failed_states[case.task, name].append(compute_state_key(case))
    return CascadeMetrics(
        model=model_run.name,
        fallback=alone_run.name if alone_run else fallback.name,
        fallback_url=fallback.url,
        error_budget=fallback.error_budget,
        questions=[
            _measure_question(model_run, answers, failed_states[key], pairs[key])
            for key, answers in group_by_question(results).items()
        ],
        cost=_compute_cost(results, alone_results),
        against_fallback=compute_difference(all_pairs) if all_pairs else None,
        fallback_failed=sum(r.error is not None for r in alone_results) if alone_results else None,
    )


def _measure_question(
    model_run: ModelRun,
    answers: Sequence[Prediction],
    failed_states: Sequence[int],
    pairs: Sequence[Pair],
) -> CascadeQuestion:
    is_error = [not (answer.escalated or answer.is_correct) for answer in answers]
    is_error += [False] * len(failed_states)
    states = [*(answer.state_key for answer in answers), *failed_states]
    interval = compute_accuracy_interval(is_error, states)
    escalated_count = sum(answer.escalated for answer in answers)
    return CascadeQuestion(
        task=answers[0].case.task,
        question=answers[0].question_id,
        n=len(states),
        coverage=(len(answers) - escalated_count) / len(states),
        fallback_calls=escalated_count,
        head_errors=sum(is_error),
        error_rate=sum(is_error) / len(states),
        error_interval=interval,
        finding=_compare_with_budget(model_run, answers, interval),
        against_fallback=compute_difference(pairs) if pairs else None,
        changed_count=sum(old.verdict != new.verdict for old, new in pairs) if pairs else None,
    )


def _compare_with_budget(
    model_run: ModelRun, answers: Sequence[Prediction], interval: tuple[float, float]
) -> BudgetFinding:
    assert model_run.fallback
    heads = list(filter(None, find_heads(answers, model_run.tuned)))
    if not heads and all(answer.escalated for answer in answers):
        return "no head"
    has_human_labels = any(answer.question_id not in answer.case.soft for answer in answers)
    if has_human_labels and any(h.measured and h.measured.labelled_by == "model" for h in heads):
        return "other labels"
    (low, high), budget = interval, model_run.fallback.error_budget
    return "over" if low > budget else "within" if high <= budget else "unclear"


def _compute_cost(
    results: Sequence[CaseResult], alone_results: Sequence[CaseResult] | None
) -> CascadeCost:
    pairs = zip(results, alone_results or results, strict=True)
    answered = [(r, alone) for r, alone in pairs if r.error is None and alone.error is None]
    max_tokens = sum(alone.input_tokens for _, alone in answered)
    min_tokens = max_tokens - sum(alone.max_overcounted_tokens for _, alone in answered)
    return CascadeCost(
        cases=len(answered),
        input_tokens=sum(result.input_tokens for result, _ in answered),
        fallback_calls=sum(bool(result.escalated_ids) for result, _ in answered),
        fallback_tokens=sum(result.fallback_tokens for result, _ in answered),
        alone_calls=len(answered) if alone_results else None,
        alone_tokens=(min_tokens, max_tokens) if alone_results else None,
    )
